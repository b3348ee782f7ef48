"""What is done with log weights, in NumPy on the host and in JAX under a trace."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import default_float, default_int, namespace
from jaxmcmc.core.random import SAMPLING, Seed, Stream, stream_in_loop

_SHUFFLE_ROUNDS = 32


def usable(log_weights: Any) -> Any:
    """With NaN and +inf made zero weights."""
    return namespace(log_weights).where(log_weights < np.inf, log_weights, -np.inf)


def normalise(log_weights: Any) -> tuple[Any, Any]:
    """Weights whose largest is 1, unless all are zero, and the log of the original weights' sum."""
    xp = namespace(log_weights)
    if xp is not np or not log_weights.max() < np.inf:  # on the host, spare a sound array the copy
        log_weights = usable(log_weights)
    peak = xp.maximum(log_weights.max(), np.finfo(log_weights.dtype).min)
    with np.errstate(divide="ignore", over="ignore"):
        weights = xp.exp(log_weights - peak)
        return weights, peak + xp.log(weights.sum())


def effective_size(weights: Any) -> Any:
    """Of weights whose largest is 1, unless all are zero."""
    return weights.sum() ** 2 / namespace(weights).maximum((weights**2).sum(), 1)


def resample(seed: Seed, step: Any, weights: Any, draws: int) -> Any:
    """Ascending indices, by systematic resampling.

    Each index appears its expected number of times, rounded up or down; never if its weight is 0.
    """
    xp, whole = namespace((seed, step, weights)), default_int()
    # Whole numbers add up exactly in any order, so a zero weight gets no width.
    scale = 2.0 ** min(8 * whole.itemsize - 2, 52) / xp.maximum(weights.sum(), 1e-9)
    ends = xp.cumsum((weights * scale + 0.5).astype(whole))
    offset = xp.asarray(_uniform(seed, step))
    spacing = ends[-1].astype(offset.dtype) / draws
    points = (xp.arange(draws, dtype=offset.dtype) + offset) * spacing
    return xp.searchsorted(ends[:-1], xp.minimum(points.astype(whole), ends[-1] - 1), side="right")


@jax.jit
def _uniform(seed: Seed, step: Any) -> jax.Array:
    return jax.lax.optimization_barrier(stream_in_loop(seed, step, default_float()).uniform())


@functools.partial(jax.jit, static_argnums=1)
def shuffled(seed: Seed, length: int) -> jax.Array:
    """The numbers below `length` in random order, with no sort, which is slow in XLA.

    Each round of this swap-or-not shuffle pairs them all off, and swaps half of the pairs.
    """
    size = np.uint32(length)

    def swap(x: jax.Array, words: Seed) -> tuple[jax.Array, None]:
        pivot = words[0] % size
        partner = jnp.where(x > pivot, size, np.uint32(0)) + pivot - x
        coin = (jnp.maximum(x, partner) + words[0]) * (words[1] | 1)
        coin = (coin ^ (coin >> 15)) * np.uint32(0x9E3779B1)
        return jnp.where(coin >> 31 == 1, partner, x), None

    words = Stream(seed, SAMPLING, np.float32).seed((_SHUFFLE_ROUNDS,))
    return jax.lax.scan(swap, jax.lax.iota(np.uint32, length), words)[0].astype(np.int32)
