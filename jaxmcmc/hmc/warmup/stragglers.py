"""Telling a chain that is lost from one that has found another mode, by mass and not by density.

A region's log mass is the mean log density of its draws plus their entropy. A chain is behind
only if an upper bound on that, for its own region, is far under a lower bound for another chain's.
Both bounds hold for any shape:

- The entropy is at least that of a normal with the same Fisher information (Stam 1959). With the
  diagonal alone, that is sum(log(scale)) + d/2 log(2 pi e), where scale = 1 / sd(score).
- It is at most that of a round normal about *any* point with the same mean squared distance r^2:
  in those units, sum(log(scale)) + d/2 log(2 pi e r^2 / d). A chain that has not explored its
  mode cannot know its width. But a draw of a wide mode is seldom near a point that was chosen
  without it, such as the other chain's centre, so the distance from there bounds the width.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxmcmc.core.arrays import cond, fetched, namespace, where_they_lie
from jaxmcmc.hmc.warmup.settings import SETTINGS


class Standing(NamedTuple):
    """Each chain's place after a round."""

    height: Any
    """The mean log density over the round's second half."""
    trend: Any
    """1 if it rose by more than chance explains, -1 if it fell by as much, and otherwise 0."""
    leader: Any
    """The chain whose region surely holds the most mass."""
    behind: Any
    """Whether its region holds negligible mass beside the leader's."""
    stalled: Any
    """Whether it is behind, and not catching up."""


def standing(x: Any, score: Any, logdensity: Any, before: Any) -> Standing:
    """From one round, shaped (chain, step, ...), and each chain's height in the round `before`."""
    xp, (chains, length, size) = namespace(logdensity), x.shape
    height = logdensity[:, length // 2 :].mean(axis=1)
    rise = height - logdensity[:, : max(1, length // 2)].mean(axis=1)
    trend = xp.where(abs(rise) > SETTINGS.climb * (1 + math.sqrt(size)), xp.sign(rise), 0)
    margin = SETTINGS.negligible + SETTINGS.climb * math.sqrt(size)

    def compare() -> tuple[Any, Any]:
        leader, deficits = fetched(where_they_lie(_deficits)(x, score, logdensity, height, trend))
        return leader, deficits > margin

    def level() -> tuple[Any, Any]:
        return np.int32(0), np.zeros(chains, bool)

    leader, behind = cond(height.max() - height.min() > margin, compare, level)
    slow = height[leader] - height > SETTINGS.catch_up_rounds * (height - before)
    return Standing(height, trend, leader, behind, behind & slow & (trend <= 0))


def _deficits(x: Any, score: Any, logdensity: Any, height: Any, trend: Any) -> tuple[Any, Any]:
    """The leader, and by how much its log mass surely exceeds that of each chain's region."""
    xp, size = namespace(x), x.shape[2]
    # Walls confine a chain without a score, so count no more than it has covered.
    scales = xp.minimum(x.std(axis=1), 1 / score.std(axis=1))
    masses = logdensity.mean(axis=1) + xp.log(scales).sum(axis=1)
    masses = xp.where(xp.isfinite(masses) & (trend == 0), masses, -np.inf)
    leader = xp.argmax(masses).astype(np.int32)
    squares = (((x - x[leader].mean(axis=0)) / scales[leader]) ** 2).mean(axis=(1, 2))
    bounds = height + xp.log(scales[leader]).sum() + size / 2 * xp.log(xp.maximum(squares, 1))
    return leader, masses[leader] - bounds
