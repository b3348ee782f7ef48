"""Questions put to the density where the chains ended."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_float, namespace
from jaxmcmc.core.target import nudged
from jaxmcmc.problems.base import FAR


def _leap(dtype: np.dtype) -> float:
    """A factor that takes any proper density, however wide, into its tail."""
    return float(np.finfo(dtype).max) ** 0.2


def probe_points(positions: PyTree) -> list[PyTree]:
    """The positions, their floating-point neighbours, and their huge elements made huger."""
    xp = namespace(positions)

    def farther(x: Any) -> Any:
        if not is_float(x.dtype):
            return x
        limit = np.finfo(x.dtype).max / (2 * _leap(x.dtype))
        return xp.where(abs(x) > FAR, xp.clip(x, -limit, limit) * _leap(x.dtype), x)

    return [positions, nudged(positions, 1), nudged(positions, 3), jax.tree.map(farther, positions)]


def probe(positions: PyTree, evaluate: Callable[[list[PyTree]], Any]) -> tuple[Any, Any]:
    """For each chain, the rounding noise in the log density, and whether it looks improper.

    `evaluate` gives the log densities, shaped (probe, chain), of a list of stacked positions.
    """
    lps = evaluate(probe_points(positions))
    xp = namespace(lps)
    with np.errstate(invalid="ignore", over="ignore"):
        change = abs(lps[1:-1] - lps[:1])
        rounding = xp.max(xp.where(xp.isfinite(change), change, 0), axis=0)
        rounding += np.finfo(lps.dtype).eps * abs(lps[0])
        # A proper density falls faster than 1/x far out.
        flat = lps[-1] - lps[0] > -math.log(_leap(lps.dtype)) - 1e-3
    escaped = xp.zeros(lps.shape[1], bool)
    for x in filter(lambda x: is_float(x.dtype), jax.tree.leaves(positions)):
        escaped |= xp.any(abs(x.reshape(len(x), -1)) > FAR, axis=1)
    return rounding, escaped & flat
