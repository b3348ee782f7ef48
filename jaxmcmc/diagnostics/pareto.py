"""The tail shape of importance weights."""

import math

import numpy as np
from jax.typing import ArrayLike

from jaxmcmc.core.arrays import namespace
from jaxmcmc.core.promotion import usual_promotion
from jaxmcmc.diagnostics.arrays import Array, as_float, real_array

MIN_TAIL = 5
PRIOR_SHAPE, PRIOR_WEIGHT = 0.5, 10
FLAT_TAIL = math.log(1.25)


def pareto_k(log_weights: ArrayLike) -> Array:
    """The shape k of a generalised Pareto law fitted to the largest importance weights.

    Estimates made with the weights are unreliable above 0.7 (Vehtari et al. 2024). Weights
    whose log is -inf or NaN count as zero. The result is inf if fewer than five weights stand
    out, and at most 0.5 if the largest weights are all within 25% of each other.
    """
    log_weights = real_array(log_weights, "log_weights")
    if log_weights.ndim != 1 or not log_weights.size:
        raise ValueError(f"log_weights must be 1-D and not empty, not shaped {log_weights.shape}")
    xp, size = namespace(log_weights), log_weights.size
    tail_size = max(1, int(min(size / 5, 3 * math.sqrt(size))))
    values, first = xp.fmax(as_float(log_weights), -np.inf), max(size - tail_size - 1, 0)
    ordered = xp.sort(xp.partition(values, first)[first:] if xp is np else values)
    tail, cutoff = ordered[-tail_size:], ordered[first - size]
    with np.errstate(all="ignore"):
        excess = xp.where(tail > cutoff, -xp.exp(tail - tail[-1]) * xp.expm1(cutoff - tail), 0)
        k = _shape(excess)
        # The fit is blind to scale, so it can find a heavy tail in rounding errors.
        flat = tail[-1] - cutoff < FLAT_TAIL
    return xp.where(flat & (k > PRIOR_SHAPE), 0, k)[()]


@usual_promotion()
def _shape(excess: Array) -> Array:
    """Zhang and Stephens's (2009) estimate from sorted excesses, of which the zeros are ignored."""
    xp = namespace(excess)
    count = (excess > 0).sum()
    quartile = excess[len(excess) - count + (count + 2) // 4 - 1]
    points = 30 + math.isqrt(len(excess))
    thetas = 1 / excess[-1] + (1 - xp.sqrt(points / (xp.arange(points) + 0.5))) / (3 * quartile)

    def shape_given(theta: Array) -> Array:
        return xp.log1p(-theta[..., None] * excess).sum(axis=-1) / count

    shapes = shape_given(thetas)
    log_likelihood = xp.fmax(count * (xp.log(-thetas / shapes) - shapes - 1), -np.inf)
    weights = xp.exp(log_likelihood - log_likelihood.max())
    k = shape_given((weights * thetas).sum() / weights.sum())
    k = (count * k + PRIOR_WEIGHT * PRIOR_SHAPE) / (count + PRIOR_WEIGHT)
    return xp.where((count < MIN_TAIL) | xp.isnan(k), np.inf, k)
