"""What is done with log weights, in NumPy on the host and in JAX under a trace."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import default_float, namespace
from jaxmcmc.core.noise import SAMPLING, Seed, Shape, Stream


def usable(log_weights: Any) -> Any:
    """With NaN and +inf made zero weights."""
    return namespace(log_weights).where(log_weights < np.inf, log_weights, -np.inf)


def normalise(log_weights: Any) -> tuple[Any, Any]:
    """Weights whose largest is 1, unless all are zero, and the log of the original weights' sum."""
    xp, weights = namespace(log_weights), usable(log_weights)
    peak = xp.maximum(weights.max(), np.finfo(weights.dtype).min)
    with np.errstate(divide="ignore", over="ignore"):
        weights = xp.exp(weights - peak)
        return weights, peak + xp.log(weights.sum())


def resample(seed: Seed, step: Any, weights: Any, draws: int) -> Any:
    """Ascending indices, by systematic resampling.

    Each index appears its expected number of times, rounded up or down; never if its weight is 0.
    """
    xp = namespace((seed, step, weights))
    if xp is np:
        ends: Any = np.cumsum(weights, dtype=np.float64)
    else:  # a parallel sum rounds each entry apart, which could give a zero weight some width
        ends = jax.lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights), 0))
    offset = xp.asarray(_uniform(seed, step, ()))
    points = (xp.arange(draws, dtype=ends.dtype) + offset) * (ends[-1] / draws)
    points = xp.minimum(points, ends[-1] * (1 - np.finfo(ends.dtype).eps))
    return xp.minimum(xp.searchsorted(ends, points, side="right"), len(ends) - 1)


def shuffle(seed: Seed, items: Any) -> Any:
    xp = namespace((seed, items))
    return items[xp.argsort(xp.asarray(_uniform(seed, SAMPLING, items.shape)))]


@functools.partial(jax.jit, static_argnums=2)
def _uniform(seed: Seed, step: Any, shape: Shape) -> jax.Array:
    return Stream(seed, step, default_float()).uniform(shape)
