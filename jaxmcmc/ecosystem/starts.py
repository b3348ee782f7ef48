"""Initial values for a NumPyro model. `values` holds those that the user gave, by site."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import select, take, zeros_of
from jaxmcmc.core.target import split_leaves
from jaxmcmc.ecosystem import supports
from jaxmcmc.ecosystem.posterior import Values
from jaxmcmc.ecosystem.sites import (
    Position,
    Site,
    Sites,
    drawn,
    dtype_of,
    entry,
    log_prob,
    shape_of,
)
from jaxmcmc.tracing.conversions import own_views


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
# A start's rank is 1 if its log density is finite, and this if its gradient is too.
_SOUND = 2

_NAN = "observes NaN{}. Drop or fill it, or leave it out with numpyro.handlers.mask."
_NO_DENSITY = (
    "has no finite log density{}, at any start that was tried. Look for a value outside its "
    "support, and for a NaN in the data that its parameters use. Or give init."
)
_NO_GRADIENT = (
    "has no finite gradient at any start that was tried. A NaN in the data has that effect, even "
    "under a mask or a jnp.where."
)


def first_trial(sites: Sites, values: Values, key: jax.Array) -> Position:
    """A start that is quick to compile; NaN, for `mc.sample` to refuse, if it is not sound."""
    position = _propose(sites, values, key, _Trial())
    sound = _rank(sites, position) == _SOUND
    return dict(position) | {n: jnp.where(sound, position[n], jnp.nan) for n in _continuous(sites)}


def search(sites: Sites, values: Values, key: jax.Array) -> Position:
    """The first start of the highest rank, over all trials."""
    trials = _Trial(*map(jnp.asarray, zip(*_TRIALS)))

    def propose(count: Any) -> Position:
        return _propose(sites, values, jax.random.fold_in(key, count), take(trials, count))

    def goes_on(carry: tuple[Any, Any, Position]) -> jax.Array:
        count, best_rank, _ = carry
        return (count < len(_TRIALS)) & (best_rank < _SOUND)

    def try_next(carry: tuple[Any, Any, Position]) -> tuple[Any, Any, Position]:
        count, best_rank, best = carry
        rank = _rank(sites, position := propose(count))
        return count + 1, *select(rank > best_rank, (rank, position), (best_rank, best))

    blank = zeros_of(jax.eval_shape(propose, 0))
    _, _, best = jax.lax.while_loop(goes_on, try_next, (0, -1, blank))
    return best


def why_no_start(sites: Sites, values: Values) -> str | None:
    """What is wrong, and at which site, if the search fails."""

    @jax.jit
    def examine(key: jax.Array) -> Mapping[tuple[str, str], jax.Array]:
        position = search(sites, values, key)
        faults = OrderedDict()  # JAX would sort a dict, and the first fault is the cause
        for name, site in sites.at(position).items():
            if site["type"] == "sample":
                infinite = ~jnp.isfinite(log_prob(site))
                nan = jnp.isnan(site["value"]).any(axis=tuple(range(-site["fn"].event_dim, 0)))
                faults[name, _NAN] = infinite & nan & site["is_observed"]
                faults[name, _NO_DENSITY] = infinite
        for name, gradient in _with_gradient(sites, position)[1].items():
            faults[name, _NO_GRADIENT] = ~jnp.isfinite(gradient).all()
        return faults

    for (name, message), flags in jax.device_get(examine(jax.random.key(0))).items():
        if flags.any():
            where = f" at index {np.argwhere(flags)[0].tolist()}" if flags.ndim else ""
            return f"the site {name!r} {message.format(where)}"
    return None


def _propose(sites: Sites, values: Values, key: jax.Array, trial: _Trial) -> Position:
    noise_key, key = jax.random.split(key)
    uniform = _uniform(sites, noise_key, trial.radius)
    if trial.from_prior is False and not values and len(uniform) == len(sites.latent):
        return uniform
    given = {n: jnp.broadcast_to(jnp.asarray(x), sites.latent[n].shape) for n, x in values.items()}
    free = {name for name, latent in sites.latent.items() if not latent.constraint}

    def choose(site: Site) -> tuple[jax.Array, Any]:
        def as_entry(value: jax.Array) -> jax.Array:
            value = jnp.asarray(value, dtype_of(site))
            return supports.unconstrain(support, value) if name in free else value

        name, support = site["name"], site["fn"].support
        if name in given:
            x = as_entry(entry(given, site))
        elif support.is_discrete:
            _, highest = supports.bounds_of(support)  # type: ignore[misc]
            x = as_entry(jnp.minimum(_prior_draw(site) + trial.lift, highest))
        elif trial.from_prior is False:
            x = entry(uniform, site)
        else:
            x = jnp.where(trial.from_prior, as_entry(_prior_draw(site)), entry(uniform, site))
        return sites.natural(site, x)[0], x

    trace = sites.run(choose, key)
    return {name: trace[name]["args" if name in free else "value"] for name in sites.latent}


def _uniform(sites: Sites, key: jax.Array, radius: Any) -> Position:
    """For the continuous sites, from one draw: each call of the generator is compiled anew."""
    shapes = _continuous(sites)
    noise = jax.random.uniform(key, (sum(map(math.prod, shapes.values())),), minval=-1)
    position = {}
    for name, x in zip(shapes, split_leaves(noise * radius, list(shapes.values()))):
        latent = sites.latent[name]
        if latent.is_matrix:  # a triangle of entries of order 1 is all but singular
            x /= math.sqrt(latent.shape[-1])
        position[name] = own_views(latent.constraint).constrain(x)[0] if latent.constraint else x
    return position


def _prior_draw(site: Site) -> jax.Array:
    try:
        return drawn(site)
    except NotImplementedError, ImportError:  # it is improper, or its sampler needs TensorFlow
        return site["fn"].support.feasible_like(jnp.zeros(shape_of(site)))


def _rank(sites: Sites, position: Position) -> jax.Array:
    lp, gradient = _with_gradient(sites, position)
    finite = jnp.isfinite(lp)
    for name, latent in sites.latent.items():
        if latent.constraint:
            finite &= own_views(latent.constraint).contains(position[name])
    smooth = [jnp.isfinite(each).all() for each in gradient.values()]
    return finite.astype(int) + jnp.array([finite, *smooth]).all()


def _with_gradient(sites: Sites, position: Position) -> tuple[jax.Array, Position]:
    continuous = {name: position[name] for name in _continuous(sites)}
    try:
        return jax.value_and_grad(lambda x: sites.logdensity({**position, **x}))(continuous)
    except NotImplementedError, TypeError, ValueError:  # JAX cannot differentiate the model
        return sites.logdensity(position), {}


def _continuous(sites: Sites) -> dict[str, tuple[int, ...]]:
    return {name: x.free_shape for name, x in sites.latent.items() if x.free_shape is not None}
