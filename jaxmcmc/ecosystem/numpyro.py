"""A NumPyro model as a log density, with its constraints and starts."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
lazy import numpyro

from jaxmcmc.constraints import Constraint
from jaxmcmc.core.arrays import as_array, default_int, select, take, zeros_of
from jaxmcmc.core.inputs import precision
from jaxmcmc.core.target import split_leaves
from jaxmcmc.ecosystem import sites, supports
from jaxmcmc.ecosystem.sites import Site
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.results.result import Result
from jaxmcmc.sampling.sample import sample

type Position = dict[str, Any]


class _Trial(NamedTuple):
    """One way to propose a start. Discrete sites are always drawn from their prior."""

    radius: Any = 2.0
    """Unconstrained values are uniform within this of zero, as in Stan."""
    from_prior: Any = False
    lift: Any = 0
    """Added to discrete sites, up to their bound: a latent count must reach the observed ones."""


# Mildest first, since a draw from a vague prior can be finite and yet far from the mass.
_TRIALS = [
    *[_Trial()] * 20,
    *[_Trial(from_prior=True)] * 50,
    *[_Trial(lift=2**power) for power in range(20)],
    *[_Trial(radius=radius) for radius in (1.0, 0.1, *range(3, 31))],
]
# How a start ranks: the number of its log density and its gradient that are finite.
_SOUND = 2


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Model:
    """The posterior of `model(*args, **kwargs)`: `mc.from_numpyro(model, x, y=y).sample(key)`."""
    return Model(model, args, kwargs)


class Model:
    """`sample` runs it. `logdensity`, `init`, `constraints` and `keep` also suit `run` and `bind`.

    A position is a dict of the latent sites. It holds natural values, except for the `free` sites.
    """

    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if not callable(model):
            raise TypeError(f"from_numpyro takes a model function; got {model!r}.")
        self._model, self._arguments = model, (args, kwargs)
        self.constraints: dict[str, Constraint] = {}
        self.free: set[str] = set()
        """Sites whose support is unusual, or depends on other sites. They are unconstrained."""
        self.dims: dict[str, list[str | None]] = {}
        """The plate along each axis of each site, for `to_arviz`."""
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._continuous: dict[str, tuple[int, ...]] = {}
        """The unconstrained shapes of the sites that are not discrete."""
        self._matrices: set[str] = set()
        with precision(None):
            jax.eval_shape(self._survey, 0)
        if not self._shapes:
            raise ValueError("The model has no latent sites: every sample statement is observed.")

    def sample(
        self, key: jax.Array, kernel: Kernel | None = None, *, init: Any = None, **options: Any
    ) -> Result:
        """`mc.sample`, with its options. The draws are the latent and deterministic sites.

        `init` may be a dict of natural values for some of the sites, or an earlier `result.state`.
        """
        if own := options.pop("keep", None):
            options["keep"] = lambda position: own(self.keep(position))
        elif self.free or self.dims.keys() - self.constraints.keys():
            options["keep"] = self.keep

        def run(init: Any) -> Result:
            return sample(
                key, self.logdensity, init, kernel, constraints=self.constraints, **options
            )

        if not isinstance(init, Mapping | None):
            return run(init)
        values = self._checked(init)
        # The first trial nearly always serves, and the search is slow to compile.
        with contextlib.suppress(ValueError):
            return run(functools.partial(self._first_trial, values=values))
        try:
            return run(functools.partial(self.init, values=values))
        except ValueError as error:
            with precision(options.get("dtype")):
                if cause := self._why_no_start(values):
                    raise ValueError(f"Cannot start: {cause}") from error
            raise

    def logdensity(self, position: Position) -> jax.Array:
        return sum(
            jnp.sum(sites.log_prob(site)) + (jnp.sum(site["args"]) if name in self.free else 0)
            for name, site in self._trace(position).items()
            if site["type"] == "sample"
        )  # type: ignore[return-value]

    def keep(self, position: Position) -> Position:
        """The natural values of the latent and deterministic sites."""
        trace = self._trace(position)
        return {name: trace[name]["value"] for name in self.dims}

    def init(self, key: jax.Array, values: Mapping[str, Any] | None = None) -> Position:
        """A random position with a finite density and gradient, and `values` at their sites."""
        values = self._checked(values)
        trials = _Trial(*map(jnp.asarray, zip(*_TRIALS)))

        def propose(count: Any) -> Position:
            return self._propose(jax.random.fold_in(key, count), values, take(trials, count))

        def goes_on(search: tuple[Any, Any, Position]) -> jax.Array:
            count, best_rank, _ = search
            return (count < len(_TRIALS)) & (best_rank < _SOUND)

        def try_next(search: tuple[Any, Any, Position]) -> tuple[Any, Any, Position]:
            count, best_rank, best = search
            rank = self._rank(position := propose(count))
            return count + 1, *select(rank > best_rank, (rank, position), (best_rank, best))

        blank = zeros_of(jax.eval_shape(propose, 0))
        return jax.lax.while_loop(goes_on, try_next, (0, -1, blank))[2]

    def _survey(self, zero: jax.Array) -> None:
        """Every latent value is traced, so a bound that depends on one is traced too."""

        def placeholder(site: Site) -> tuple[jax.Array, Any]:
            return jnp.full(sites.shape_of(site), zero, sites.dtype_of(site)), ()

        watched = sites.refuse_subsampling(self._model)
        for name, site in sites.trace(watched, self._arguments, placeholder).items():
            if site["type"] == "deterministic":
                self.dims[name] = []
            if not sites.is_latent(site):
                continue
            support, shape = site["fn"].support, jnp.shape(site["value"])
            batch = len(shape) - len(site["fn"].event_shape)
            plates = {batch + frame.dim: frame.name for frame in site["cond_indep_stack"]}
            self.dims[name], self._shapes[name] = [plates.get(i) for i in range(batch)], shape
            if (constraint := supports.translate(name, support)) is None:
                self.free.add(name)
                self._continuous[name] = supports.free_shape(support, shape)
            else:
                self.constraints[name] = constraint
                if not support.is_discrete:
                    self._continuous[name] = constraint.free_shape(shape)
            if supports.event_axes(support) == 2:
                self._matrices.add(name)

    def _trace(self, position: Position) -> dict[str, Site]:
        """The sites at a position. The note of a free site is its log Jacobian."""

        def choose(site: Site) -> tuple[jax.Array, Any]:
            return self._natural(site, sites.entry(position, site))

        return sites.trace(self._model, self._arguments, choose)

    def _natural(self, site: Site, x: jax.Array) -> tuple[jax.Array, Any]:
        if site["name"] not in self.free:
            return x, ()
        if x.shape != supports.free_shape(site["fn"].support, sites.shape_of(site)):
            raise ValueError(
                f"The site {site['name']!r} cannot be transformed: it is in a cond inside a scan, "
                "or the position gives it the wrong shape."
            )
        return supports.constrain(site["fn"].support, x)

    def _constraint(self, name: str) -> Constraint:
        """With fresh views of its bounds, which may have been traced at another precision."""
        return jax.tree.map(as_array, self.constraints[name])

    def _checked(self, values: Mapping[str, Any] | None) -> Mapping[str, Any]:
        if unknown := (values or {}).keys() - self._shapes.keys():
            raise ValueError(f"init names {min(unknown)!r}, which is not a latent site.")
        return values or {}

    def _first_trial(self, key: jax.Array, values: Mapping[str, Any]) -> Position:
        """A start, or NaN in place of one that is not sound, for `mc.sample` to refuse."""
        position = self._propose(key, values, _Trial())
        sound = self._rank(position) == _SOUND
        return position | {
            name: jnp.where(sound, position[name], jnp.nan) for name in self._continuous
        }

    def _propose(self, key: jax.Array, values: Mapping[str, Any], trial: _Trial) -> Position:
        noise_key, key = jax.random.split(key)
        # One draw for all sites: each call of the generator is compiled on its own.
        shapes = list(self._continuous.values())
        noise = jax.random.uniform(noise_key, (sum(map(math.prod, shapes)),), minval=-1)
        uniform = {}
        for name, x in zip(self._continuous, split_leaves(noise * trial.radius, shapes)):
            if name in self._matrices:  # a triangle of entries of order 1 is all but singular
                x /= math.sqrt(self._shapes[name][-1])
            uniform[name] = x if name in self.free else self._constraint(name).constrain(x)[0]
        if trial.from_prior is False and not values and len(uniform) == len(self._shapes):
            return uniform
        given = {n: jnp.broadcast_to(jnp.asarray(x), self._shapes[n]) for n, x in values.items()}

        def choose(site: Site) -> tuple[jax.Array, Any]:
            def as_position(value: jax.Array) -> jax.Array:
                value = jnp.asarray(value, sites.dtype_of(site))
                return supports.unconstrain(support, value) if name in self.free else value

            name, support = site["name"], site["fn"].support
            if name in given:
                x = as_position(sites.entry(given, site))
            elif support.is_discrete:
                highest = supports.bounds_of(support)[1]  # type: ignore[index]
                x = jnp.minimum(_draw(site) + trial.lift, highest).astype(default_int())
            else:
                x = sites.entry(uniform, site)
                if trial.from_prior is not False:
                    x = jnp.where(trial.from_prior, as_position(_draw(site)), x)
            return self._natural(site, x)[0], x if name in self.free else ()

        trace = sites.trace(self._model, self._arguments, choose, key)
        return {
            name: trace[name]["args" if name in self.free else "value"] for name in self._shapes
        }

    def _rank(self, position: Position) -> jax.Array:
        lp, gradient = self._with_gradient(position)
        inside = [self._constraint(name).contains(position[name]) for name in self.constraints]
        smooth = [jnp.isfinite(each).all() for each in gradient.values()]
        finite = jnp.array([jnp.isfinite(lp), *inside]).all()
        return finite.astype(int) + jnp.array([finite, *smooth]).all()

    def _with_gradient(self, position: Position) -> tuple[jax.Array, Position]:
        continuous = {name: position[name] for name in self._continuous}
        try:
            return jax.value_and_grad(lambda x: self.logdensity(position | x))(continuous)
        except NotImplementedError, TypeError, ValueError:  # JAX cannot differentiate the model
            return self.logdensity(position), {}

    def _why_no_start(self, values: Mapping[str, Any]) -> str | None:
        """The site to blame, if the search for a start fails."""

        def examine(key: jax.Array) -> tuple[Position, Position]:
            position = self.init(key, values)
            trace = self._trace(position).items()
            samples = {name: site for name, site in trace if site["type"] == "sample"}
            faults = {name: sites.faults(site) for name, site in samples.items()}
            order.extend(samples)
            return faults, self._with_gradient(position)[1]

        order: list[str] = []
        faults, gradient = jax.device_get(jax.jit(examine)(jax.random.key(0)))
        for name in order:
            nan, impossible = faults[name]
            if nan.any():
                return (
                    f"the site {name!r} observes NaN{_at(nan)}. Drop or fill it, or leave it out "
                    "with numpyro.handlers.mask."
                )
            if impossible.any():
                return (
                    f"the site {name!r} has no finite log density{_at(impossible)}, at any start "
                    "that was tried. Look for a value outside its support, and for a NaN in the "
                    "data that its parameters use. Or give init."
                )
        for name, x in gradient.items():
            if not np.isfinite(x).all():
                return (
                    f"the gradient for the site {name!r} is not finite at any start that was "
                    "tried. A NaN in the data has that effect, even under a mask or a jnp.where."
                )
        return None


def _draw(site: Site) -> jax.Array:
    """From the site's prior, or some value in its support if the prior has no sampler."""
    shape = site["kwargs"]["sample_shape"]
    try:
        return site["fn"].sample(numpyro.prng_key(), shape)
    except NotImplementedError, ImportError:
        return site["fn"].support.feasible_like(jnp.zeros(sites.shape_of(site)))


def _at(flags: np.ndarray) -> str:
    return f" at index {np.argwhere(flags)[0].tolist()}" if flags.ndim else ""
