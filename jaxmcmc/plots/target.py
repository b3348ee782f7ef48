"""Normalise a one-dimensional log density numerically."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

CURVE_POINTS = 1001
TAIL_POINTS = 10_000
TAIL_REACH = 1e6  # in widths of the picture
MAX_INTEGERS = 20_000  # on each side
BATCH = 64


class Curve(NamedTuple):
    points: np.ndarray
    heights: np.ndarray
    cut: bool  # it did not die away on some side, so there it ends with the bins


def target_curve(
    logdensity: Callable[..., Any],
    data: Any,
    edges: np.ndarray,
    support: tuple[float, float],
    *,
    discrete: bool,
) -> Curve:
    """The normalised density over the bins, and over any mass that lies beyond them.

    The integral reaches far past the draws, so that a mode which they missed still counts.
    """
    low, high = edges[0], edges[-1]
    points, widths = _integers(low, high) if discrete else _cells(low, high)
    log_heights = _evaluate(logdensity, data, points)
    log_heights[(points < support[0]) | (points > support[1])] = -np.inf

    # A density that relies on a declared constraint, such as exp(-x), may not die away outside it.
    log_masses = log_heights + np.log(widths)
    inner = log_masses[(points >= low) & (points <= high)].max()
    cut = False
    for end, beyond in (0, points < low), (-1, points > high):
        if log_masses[end] > -np.inf and log_masses[end] > max(inner, log_masses[beyond].max()) - 1:
            log_heights[beyond], cut = -np.inf, True

    if not np.isfinite(log_heights).any():
        raise ValueError("logdensity is not finite anywhere near the draws")
    heights = np.exp(log_heights - log_heights.max())
    heights /= (heights * widths).sum()

    # Widen the picture for mass that is high enough to see, which heavy tails are not.
    masses = heights * widths
    central = (masses.cumsum() > 0.001) & (masses[::-1].cumsum()[::-1] > 0.001)
    seen = np.hstack([low, high, points[central & (heights > 0.005 * heights.max())]])
    shown = (points >= seen.min()) & (points <= seen.max())
    return Curve(points[shown], heights[shown], cut)


def _cells(low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """Midpoints and widths of cells: equal over the picture, then growing geometrically."""
    beyond = (high - low) * (np.geomspace(1, TAIL_REACH, TAIL_POINTS)[1:] - 1)
    within = np.linspace(low, high, CURVE_POINTS)
    edges = np.unique(np.hstack([low - beyond, within, high + beyond]))
    return (edges[:-1] + edges[1:]) / 2, np.diff(edges)


def _integers(low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    step = int(np.ceil((high - low) / MAX_INTEGERS))
    points = int(low) + step * np.arange(-MAX_INTEGERS, 2 * MAX_INTEGERS)
    return points, np.full(len(points), step)


def _evaluate(logdensity: Callable[..., Any], data: Any, points: np.ndarray) -> np.ndarray:
    def widened(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | jax.Array):
            return leaf
        return jnp.asarray(leaf, float if jnp.issubdtype(leaf.dtype, jnp.floating) else None)

    with jax.enable_x64(True):
        extra = () if data is None else (jax.tree.map(widened, data),)
        # In batches, since each point may need an array as large as the data.
        batches = jnp.asarray(np.resize(points, (-(-len(points) // BATCH), BATCH)))
        values = np.asarray(jax.lax.map(jax.vmap(lambda x: logdensity(x, *extra)), batches), float)
    if values.size != batches.size:
        raise ValueError(f"logdensity must return a scalar, not shape {values.shape[2:]}")
    values = values.ravel()[: len(points)]
    return np.where(np.isfinite(values), values, -np.inf)
