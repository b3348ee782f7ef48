"""Questions put to the density where the chains ended."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_float, namespace
from jaxmcmc.core.target import nudged
from jaxmcmc.results.problems.base import FAR


def _leap(dtype: np.dtype) -> float:
    """A factor that takes any proper density, however wide, into its tail."""
    return float(np.finfo(dtype).max) ** 0.2


def _farther(x: Any) -> Any:
    """Huge elements made huger."""
    if not is_float(x.dtype):
        return x
    xp, limit = namespace(x), np.finfo(x.dtype).max / (2 * _leap(x.dtype))
    return xp.where(abs(x) > FAR, xp.clip(x, -limit, limit) * _leap(x.dtype), x)


def probe(positions: PyTree, evaluate: Callable[[list[PyTree]], Any]) -> tuple[Any, Any]:
    """For each chain, the rounding noise in the log density, and whether it looks improper.

    `evaluate` gives the log densities, shaped (probe, chain), of a list of stacked positions.
    """
    xp, leaves = namespace(positions), jax.tree.leaves(positions)
    escaped = xp.zeros(len(leaves[0]), bool)
    for x in filter(lambda x: is_float(x.dtype), leaves):
        escaped |= xp.any(abs(x.reshape(len(x), -1)) > FAR, axis=1)
    far = [jax.tree.map(_farther, positions)] if xp is not np or escaped.any() else []
    lps = evaluate([positions, nudged(positions, 1), nudged(positions, 3), *far])
    with np.errstate(invalid="ignore", over="ignore"):
        change = abs(lps[1:3] - lps[:1])
        rounding = xp.max(xp.where(xp.isfinite(change), change, 0), axis=0)
        rounding += np.finfo(lps.dtype).eps * abs(lps[0])
        # A proper density falls faster than 1/x far out.
        flat = lps[-1] - lps[0] > -math.log(_leap(lps.dtype)) - 1e-3
    return rounding, escaped & flat
