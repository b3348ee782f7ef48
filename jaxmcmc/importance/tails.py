"""Probing the target's tails for mass that a proposal cannot reach.

The weights of its own draws cannot show that: a Cauchy over N(0, 100) is bounded on all of them.
So a draw is stretched away from another, in one coordinate or in all, by powers of 4. On that orbit
each point's probability is its density times the Jacobian (the generalised Gibbs step of Liu and
Sabatti 2000). The chance of stepping into a region estimates a lower bound on the region's mass.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_float, namespace, select, size_of, take
from jaxmcmc.importance.sampler import ImportanceSampler
from jaxmcmc.importance.weights import usable
from jaxmcmc.results.problems import Problem

MARGIN = math.log(2)
"""Added to a limit that weights may reach, so that ties and rounding do not count."""

_NEGLIGIBLE = 0.001
"""A share of the mass."""
_STRETCHES = 4.0 ** np.arange(-2, 6)
_ALL = -1
"""In place of a coordinate's number: every real one."""


def missing_mass(sampler: ImportanceSampler, draws: PyTree, log_limit: Any, budget: int) -> Any:
    """The target's share at log weights above the limit, from about `budget` evaluations."""
    xp, size = namespace((sampler, draws)), size_of(sampler.template)
    numbers = np.arange(8 * min(max(budget // len(_STRETCHES) // 8, 2), 32), dtype=np.int32)
    radial, length = numbers % 4 == 3, len(jax.tree.leaves(draws)[0])
    axes = np.where(radial, _ALL, (numbers - numbers // 4) % size)
    pairs = take(draws, numbers % length), take(draws, (numbers + 1) % length)
    lp, lq = sampler.over(_orbit, (*pairs, axes))

    reals = size_of([x for x in jax.tree.leaves(sampler.template) if is_float(x.dtype)])
    log_masses = lp + np.outer(np.where(radial, reals, 1), np.log(_STRETCHES)).astype(lp.dtype)
    with np.errstate(invalid="ignore"):
        masses = xp.exp(log_masses - log_masses.max(axis=1, keepdims=True))
        beyond, own = lp - lq > log_limit, (slice(None), np.flatnonzero(_STRETCHES == 1))
        # A density that rises out there is no tail: it was not meant to be evaluated there.
        beyond &= ~beyond[own] & (lp <= lp[own].max())
        shares = xp.where(beyond, masses / masses.sum(axis=1, keepdims=True), 0).sum(axis=1)
    # A heavy tail shows in both halves of the orbits, and one lucky orbit in one alone.
    along_all, along_one = (shares[kind].reshape(2, -1).mean(1).min() for kind in (radial, ~radial))
    return xp.maximum(along_all, -xp.expm1(-size * along_one))


def _orbit(sampler: ImportanceSampler, line: PyTree) -> tuple[jax.Array, jax.Array]:
    """The log densities of target and proposal at each stretch, within the second's support."""
    draw, centre, axis = line
    leaves, structure = jax.tree.flatten(draw)
    starts = np.cumsum([0, *(x.size for x in leaves)]).tolist()

    def evaluate(stretch: jax.Array) -> tuple[jax.Array, jax.Array]:
        def stretched(x: jax.Array, origin: jax.Array, start: int) -> jax.Array:
            numbers = start + jnp.arange(x.size, dtype=axis.dtype).reshape(x.shape)
            moves = (numbers == axis) | (axis == _ALL) & is_float(x.dtype)
            far = stretch * x.astype(stretch.dtype) + (1 - stretch) * origin.astype(stretch.dtype)
            return jnp.where(moves, far.astype(x.dtype), x)

        value = jax.tree.unflatten(
            structure, map(stretched, leaves, jax.tree.leaves(centre), starts)
        )
        lq = sampler.proposal.log_prob(value).astype(sampler.dtype)
        lp = sampler.density(select(jnp.isfinite(lq), value, draw))
        return jnp.where(jnp.isfinite(lq), usable(lp), -jnp.inf), lq

    return jax.lax.map(evaluate, _STRETCHES.astype(sampler.dtype))


def tail_problems(missing: Any) -> Iterator[Problem]:
    if missing > _NEGLIGIBLE:
        yield Problem(
            "tails",
            f"The target's tails are heavier than the proposal's: {missing:.1%} of its mass, or "
            "more, is missing from the draws and may be from the evidence. Use a proposal with "
            "heavier tails, such as mc.dist.StudentT, and check that the density is proper.",
        )
