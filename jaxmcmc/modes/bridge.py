"""The ratio of two laws' normalising constants, from draws of both (Meng and Wong 1996).

Throughout, r is the second law's unnormalised density over the first's.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import namespace
from jaxmcmc.core.struct import Struct
from jaxmcmc.importance.weights import usable

_NEWTON_STEPS = 4


class Bridge(Struct):
    """Running sums for E_first[sqrt(r)] / E_second[1 / sqrt(r)], whose terms have finite variance.

    Each is exp(peak) * total, and the last axis holds the two.
    """

    peak: Any
    total: Any

    @classmethod
    def of(cls, at_first: jax.Array, at_second: jax.Array) -> Bridge:
        """From log r at one draw of the second law, and at any number (last axis) of the first."""
        lowest = jnp.finfo(at_second.dtype).min

        def mean(terms: jax.Array) -> tuple[jax.Array, jax.Array]:
            terms = jnp.where(terms < jnp.inf, terms, -jnp.inf)
            peak = jnp.maximum(jnp.max(terms, axis=-1), lowest)
            return peak, jnp.mean(jnp.exp(terms - peak[..., None]), axis=-1)

        sides = zip(mean(at_first / 2), mean(-at_second[..., None] / 2))
        return cls(*(jnp.stack(pair, axis=-1) for pair in sides))

    @classmethod
    def empty(cls, links: int, dtype: Any) -> Bridge:
        return cls(jnp.full((links, 2), jnp.finfo(dtype).min, dtype), jnp.zeros((links, 2), dtype))

    def __add__(self, other: Bridge) -> Bridge:
        return jax.tree.map(lambda *both: jnp.stack(both), self, other).summed(0)

    def summed(self, axis: int) -> Bridge:
        xp, peak = namespace(self), self.peak.max(axis, keepdims=True)
        with np.errstate(over="ignore"):
            return Bridge(peak.squeeze(axis), (self.total * xp.exp(self.peak - peak)).sum(axis))

    def estimate(self, count: Any) -> tuple[Any, Any]:
        """The log ratio, and its variance if the `count` terms of each sum were independent."""
        xp = namespace(self)
        with np.errstate(all="ignore"):
            first, second = xp.moveaxis(self.peak + xp.log(self.total), -1, 0)
            # The product of the two means is the square of the laws' Bhattacharyya overlap.
            variance = 2 * abs(xp.expm1(2 * xp.log(count) - first - second)) / count
            return first - second, xp.where(variance >= 0, variance, np.inf)


def optimal_bridge(at_first: Any, at_second: Any, guess: Any, families: Any) -> tuple[Any, Any]:
    """The most precise log ratio and its variance, where every draw's log r is at hand.

    The second law's draws need be independent only of those in other `families`.
    """
    xp, odds = namespace((at_first, at_second, guess)), math.log(len(at_second) / len(at_first))
    with np.errstate(all="ignore"):
        # Each draw's odds of belonging to the second law, whose chances Newton's method balances.
        first, second = (xp.exp(usable(x) - guess + odds) for x in (at_first, at_second))
        for _ in range(_NEWTON_STEPS):
            terms = 1 / (1 + 1 / first), 1 / (1 + second)
            slope = sum(1 - (x**2).sum() / x.sum() for x in terms)
            step = xp.log(terms[0].sum() / terms[1].sum()) / xp.maximum(slope, 1)
            first, second, guess = first * xp.exp(-step), second * xp.exp(-step), guess + step
        first, second = (x / x.sum() - 1 / len(x) for x in terms)
    variance = (first**2).sum() + xp.maximum(
        (second**2).sum(), (by_family(second, families) ** 2).sum()
    )
    return guess, variance + len(first) ** -2.0  # for what is too rare to have been drawn


def by_family(terms: Any, families: Any) -> Any:
    """The sum of each family's terms. There may be as many families as terms."""
    if namespace((terms, families)) is np:
        return np.bincount(families, terms, len(terms)).astype(terms.dtype)
    return jax.ops.segment_sum(terms, families, len(terms))
