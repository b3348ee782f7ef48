"""What is done with log weights, in NumPy on the host and in JAX under a trace."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import default_float, namespace
from jaxmcmc.core.noise import SAMPLING, Seed, Stream


def usable(log_weights: Any) -> Any:
    """With NaN and +inf made zero weights."""
    return namespace(log_weights).where(log_weights < np.inf, log_weights, -np.inf)


def normalise(log_weights: Any) -> tuple[Any, Any]:
    """Weights whose largest is 1, and the log of the mean weight, along the last axis."""
    xp, weights = namespace(log_weights), usable(log_weights)
    peak = xp.maximum(weights.max(axis=-1), np.finfo(weights.dtype).min)
    with np.errstate(divide="ignore", over="ignore"):
        weights -= peak[..., None]
        weights = xp.exp(weights)
        return weights, peak + xp.log(weights.mean(axis=-1))


def effective_size(weights: Any) -> Any:
    """Kish's effective sample size of what `normalise` returns; 0 if every weight is zero."""
    return weights.sum(axis=-1) ** 2 / namespace(weights).maximum((weights**2).sum(axis=-1), 1)


def resample(seed: Seed, weights: Any, draws: int) -> Any:
    """Indices by systematic resampling, in random order.

    Each index appears its expected number of times, rounded up or down; never if its weight is 0.
    """
    xp = namespace((seed, weights))
    offset, ranks = map(xp.asarray, _noise(seed, draws))
    if xp is np:
        ends: Any = np.cumsum(weights, dtype=np.float64)
    else:  # a parallel sum rounds each entry apart, which could give a zero weight some width
        ends = jax.lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights), 0))
    points = (xp.arange(draws, dtype=ends.dtype) + offset) * (ends[-1] / draws)
    points = xp.minimum(points, ends[-1] * (1 - np.finfo(ends.dtype).eps))
    return xp.searchsorted(ends, points, side="right").astype(np.int32)[xp.argsort(ranks)]


def _make_noise(seed: Seed, draws: int) -> tuple[jax.Array, jax.Array]:
    stream = Stream(seed, SAMPLING, default_float())
    return stream.uniform(), stream.uniform((draws,))


_noise = jax.jit(_make_noise, static_argnums=1)
