"""A BlackJAX algorithm as one of our kernels."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_float, select
from jaxmcmc.core.struct import static
from jaxmcmc.core.target import Point, Target, join_leaves, split_leaves
from jaxmcmc.core.transition import Info
from jaxmcmc.dist.law import key_template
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
        numbers = {name: x for name, x in settings.items() if _is_numeric(x)}
        options = tuple((name, x) for name, x in settings.items() if name not in numbers)
        # BlackJAX's own objects cannot be hashed, but their methods can.
        call = algorithm if inspect.isroutine(algorithm) else algorithm.__call__
        vars(self).update(numbers=numbers, options=options, algorithm=call, gradient=False)

    @property
    def uses_gradient(self) -> bool:  # type: ignore[override]
        return self.gradient

    @property
    def runs_user_code(self) -> bool:
        functions = filter(callable, (self.algorithm, *dict(self.options).values()))
        return any(getattr(f, "__module__", "").split(".")[0] != "blackjax" for f in functions)

    def prepare(self, target: Target, data: PyTree) -> Kernel:
        # The density is not staged yet, and any will show what the algorithm keeps and reports.
        flat = stage(lambda _: jnp.zeros((), target.dtype), target.position_template, name="")
        leaves = tuple(leaf.template for leaf in target.leaves)

        def trial(key: jax.Array, x: jax.Array, context: Any) -> PyTree:
            block = target.replace(density=flat, context=target.context and context)
            sampler, state = self._start(block, key, x)
            return sampler.step(key, state)

        if not all(is_float(leaf.dtype) for leaf, _ in target.moving_leaves):
            return self  # `check` refuses these, unless the driver makes them real first
        x = jax.ShapeDtypeStruct((target.size,), target.dtype)
        state, info = jax.eval_shape(trial, key_template(), x, leaves)
        corrected = hasattr(info, "is_accepted") or hasattr(info, "acceptance_rate")
        if not corrected or hasattr(state, "U_x"):  # marginal gradients, which add a prior
            raise ValueError(
                f"The BlackJAX algorithm behind {type(info).__name__} would not sample logdensity "
                "itself: it has no accept step, or it expects a likelihood alone."
            )
        return self.replace(gradient=hasattr(state, "logdensity_grad"))

    def move(
        self, target: Target, key: jax.Array, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        starting, stepping = jax.random.split(key)
        sampler, state = self._start(target, starting, point.x)
        # With these known, the compiler drops the evaluation in `init`.
        state = state._replace(logdensity=point.logdensity)
        if self.gradient:
            state = state._replace(logdensity_grad=_unravel(target, point.gradient))
        state, report = sampler.step(stepping, state)

        x = _ravel(state.position)
        log_jacobian = target.constrain(x)[1]
        lp = state.logdensity if log_jacobian is None else state.logdensity - log_jacobian
        slope = _ravel(state.logdensity_grad) if self.gradient else None
        stats = {new: getattr(report, old) for old, new in _STATS.items() if hasattr(report, old)}
        faults = {"infinite": lp == jnp.inf, "nan": jnp.isnan(lp)}
        faults |= {"diverging": stats["diverging"]} if "diverging" in stats else {}
        moved = jnp.isfinite(lp) & jnp.any(x != point.x)
        accepted = stats["accepted" if "accepted" in stats else "acceptance_rate"]
        after = select(moved, Point(x, lp, log_jacobian, slope), point)
        return after, Info(accepted, faults, stats)

    def _start(self, target: Target, key: jax.Array, x: jax.Array) -> tuple[Any, Any]:
        def cast(value: Any) -> jax.Array:
            value = jnp.asarray(value)
            return value.astype(target.dtype) if is_float(value.dtype) else value

        def logdensity(free: PyTree) -> jax.Array:
            return target.evaluate(_ravel(free)).logdensity

        settings = dict(self.options) | jax.tree.map(cast, self.numbers)
        sampler = self.algorithm(logdensity, **settings)
        needs_key = len(inspect.signature(sampler.init).parameters) > 1
        return sampler, sampler.init(_unravel(target, x), *[key] * needs_key)


def _is_numeric(setting: Any) -> bool:
    leaves = jax.tree.leaves(setting)
    numeric = float | np.floating | np.ndarray | jax.Array
    return bool(leaves) and all(isinstance(leaf, numeric) for leaf in leaves)


def _ravel(free: PyTree) -> jax.Array:
    return join_leaves(jax.tree.leaves(free))


def _unravel(target: Target, x: jax.Array) -> PyTree:
    return target.moving.structure.unflatten(split_leaves(x, target.free_shapes))
