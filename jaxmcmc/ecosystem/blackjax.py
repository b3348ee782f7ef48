"""A BlackJAX algorithm as one of our kernels."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_float, select
from jaxmcmc.core.struct import static
from jaxmcmc.core.target import Point, Target, join_leaves, split_leaves
from jaxmcmc.core.transition import Info
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.tracing.staging import stage

_STATS = {
    "is_accepted": "accepted",
    "acceptance_rate": "acceptance_rate",
    "is_divergent": "diverging",
    "energy": "energy",
    "num_integration_steps": "n_steps",
    "num_trajectory_expansions": "tree_depth",
}
# Each step starts from `init`. That is exact for a state that follows from the position, or that
# only seeds a random choice. `init` need not draw any other state from its stationary law.
_MEMORYLESS = {"position", "logdensity", "logdensity_grad", "random_generator_arg"}


class BlackJAX(Kernel):
    """`BlackJAX(blackjax.nuts, step_size=..., inverse_mass_matrix=...)`, or any other function
    `algorithm(logdensity, **settings)` that returns an object with `init` and `step`.

    The algorithm sees the position's structure, on the unconstrained scale. It is not tuned.
    """

    numbers: dict[str, Any]
    """The settings that are floats or arrays. New values do not compile again."""
    options: tuple[tuple[str, Any], ...] = static()
    algorithm: Callable[..., Any] = static()
    gradient: bool = static()

    ragged = True

    def __init__(self, algorithm: Any, /, **settings: Any) -> None:
        if not callable(algorithm) or isinstance(algorithm, tuple):
            raise TypeError(
                "BlackJAX takes the algorithm and its settings, without the density: "
                "mc.BlackJAX(blackjax.mala, step_size=0.1)."
            )
        # A static field must be hashable. Callable objects may not be, but their methods are.
        if _module(type(algorithm)) == "blackjax":
            algorithm = algorithm.differentiable
        elif not inspect.isroutine(algorithm) and not isinstance(algorithm, functools.partial):
            algorithm = algorithm.__call__
        numbers = {name: x for name, x in settings.items() if _is_numeric(x)}
        options = tuple((name, x) for name, x in settings.items() if name not in numbers)
        vars(self).update(numbers=numbers, options=options, algorithm=algorithm, gradient=False)

    def __replace__(self, /, **changes: Any) -> Self:
        algorithm = changes.pop("algorithm", self.algorithm)
        return type(self)(algorithm, **dict(self.options) | self.numbers | changes)

    @property
    def uses_gradient(self) -> bool:  # type: ignore[override]
        return self.gradient

    @property
    def runs_user_code(self) -> bool:
        functions = filter(callable, (self.algorithm, *dict(self.options).values()))
        return not all(_module(function).startswith("blackjax.") for function in functions)

    def prepare(self, target: Target, data: PyTree) -> Kernel:
        if (module := _module(self.algorithm)).startswith("blackjax."):
            first = next(iter(inspect.signature(self.algorithm).parameters))
            if not module.startswith("blackjax.mcmc."):
                self._refuse("it is not a Markov kernel with an accept step")
            if first != "logdensity_fn":
                self._refuse(f"it takes {first} instead")
        if not all(is_float(leaf.dtype) for leaf, _ in target.moving_leaves):
            return self  # `check` refuses these, unless the driver makes them real first

        # The density is not staged yet, and any will show what the algorithm keeps and reports.
        flat = stage(lambda _: jnp.zeros((), target.dtype), target.position_template, name="")

        def trial(x: jax.Array, context: Any) -> dict[str, Any]:
            block = target.replace(density=flat, context=target.context and context)
            sampler, state = self._start(block, jax.random.key(0), x)
            if not {"position", "logdensity"} <= _fields(state).keys():
                self._refuse("its state is not one position with its log density")
            report = _fields(sampler.step(jax.random.key(1), state)[1])
            if not {"is_accepted", "acceptance_rate"} & report.keys():
                self._refuse("it has no accept step")
            if report.get("is_accepted") is True and "num_integration_steps" in report:
                # Multinomial HMC needs the current point at a random place in the trajectory.
                self._refuse("it picks from a trajectory that only runs forward, which is biased")
            if (extra := _fields(state).keys() - _MEMORYLESS) and not self._is_ghmc:
                self._refuse(f"its state holds {min(extra)!r}, which would be reset each step")
            return _fields(state)

        x = jax.ShapeDtypeStruct((target.size,), target.dtype)
        state = jax.eval_shape(trial, x, tuple(leaf.template for leaf in target.leaves))
        return self.replace(gradient="logdensity_grad" in state)

    def move(
        self, target: Target, key: jax.Array, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        starting, stepping = jax.random.split(key)
        sampler, state = self._start(target, starting, point.x)
        # With these known, the compiler drops the evaluation in `init`.
        state = state._replace(logdensity=point.logdensity)
        if self.gradient:
            state = state._replace(logdensity_grad=_unravel(target, point.gradient))
        state, info = sampler.step(stepping, state)

        x, report = _ravel(state.position), _fields(info)
        log_jacobian = target.constrain(x)[1]
        lp = state.logdensity if log_jacobian is None else state.logdensity - log_jacobian
        gradient = _ravel(state.logdensity_grad) if self.gradient else None
        stats = {ours: report[theirs] for theirs, ours in _STATS.items() if theirs in report}
        faults = {"infinite": lp == jnp.inf, "nan": jnp.isnan(lp)}
        if "diverging" in stats:
            faults["diverging"] = stats["diverging"]
        if "is_turning" in report:
            stats["reached_max_treedepth"] = ~(report["is_turning"] | report["is_divergent"])
        moved = jnp.isfinite(lp) & jnp.any(x != point.x)
        accepted = stats["accepted" if "accepted" in stats else "acceptance_rate"]
        after = select(moved, Point(x, lp, log_jacobian, gradient), point)
        return after, Info(accepted, faults, stats)

    @property
    def _is_ghmc(self) -> bool:
        return _module(self.algorithm) == "blackjax.mcmc.ghmc"

    def _start(self, target: Target, key: jax.Array, x: jax.Array) -> tuple[Any, Any]:
        def cast(value: Any) -> jax.Array:
            value = jnp.asarray(value)
            return value.astype(target.dtype) if is_float(value.dtype) else value

        def logdensity(free: PyTree) -> jax.Array:
            return target.evaluate(_ravel(free)).logdensity

        settings = dict(self.options) | jax.tree.map(cast, self.numbers)
        if self._is_ghmc:
            settings["alpha"] = 1.0  # a whole refresh: `init` ignores the momentum's scale
        sampler = self.algorithm(logdensity, **settings)
        needs_key = len(inspect.signature(sampler.init).parameters) > 1
        return sampler, sampler.init(_unravel(target, x), *[key] * needs_key)

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(
            f"The algorithm from {_module(self.algorithm)} would not sample logdensity exactly: "
            f"{reason}. Use one such as blackjax.nuts, blackjax.hmc or blackjax.mala."
        )


def _module(function: Any) -> str:
    """Where a function is defined. For a partial one, that may be where an argument of it is."""
    if not isinstance(function, functools.partial):
        return getattr(function, "__module__", None) or ""
    modules = [_module(x) for x in (function.func, *function.keywords.values()) if callable(x)]
    return next((name for name in modules if not name.startswith("blackjax.")), modules[0])


def _fields(record: Any) -> dict[str, Any]:
    """Those of a named tuple or a dataclass; none for anything else."""
    if dataclasses.is_dataclass(record):
        return vars(record)
    return record._asdict() if hasattr(record, "_asdict") else {}


def _is_numeric(setting: Any) -> bool:
    leaves = jax.tree.leaves(setting)
    numeric = float | np.floating | np.ndarray | jax.Array
    return bool(leaves) and all(isinstance(leaf, numeric) for leaf in leaves)


def _ravel(free: PyTree) -> jax.Array:
    return join_leaves(jax.tree.leaves(free))


def _unravel(target: Target, x: jax.Array) -> PyTree:
    return target.moving.structure.unflatten(split_leaves(x, target.free_shapes))
