"""The statistics of a batch of variables, as in Vehtari et al. (2021) and Margossian et al. (2024).

Each function returns one value per variable, or a tuple of such values.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import namespace
from jaxmcmc.core.backend import variables_on_device
from jaxmcmc.diagnostics.arrays import Array, as_float, map_on_device, map_variables
from jaxmcmc.diagnostics.batch import MIN_DRAWS, Batch, Moments, padded_length, power
from jaxmcmc.diagnostics.ranks import fold, normal_scores


def evaluate(estimator: Callable[..., Any], x: Array, *arguments: Array) -> list[Array]:
    """Each of the estimator's values for every variable of `x`; NaN if a draw is not finite."""
    if namespace(x) is np and (count := variables_on_device(*x.shape[:2])) and x.size:
        return map_on_device(lambda block: _compiled(estimator, block, *arguments), x, count)
    return map_variables(lambda block: _of_block(estimator, block, *arguments), x)


def _of_block(estimator: Callable[..., Any], block: Array, *arguments: Array) -> list[Array]:
    batch = Batch(block)
    values = jax.tree.leaves(estimator(batch, *arguments))
    return [batch.xp.where(batch.finite, value, np.nan) for value in values]


@functools.partial(jax.jit, static_argnums=0)
def _compiled(estimator: Callable[..., Any], block: Array, *arguments: Array) -> list[Array]:
    return _of_block(estimator, block.transpose(2, 0, 1), *arguments)


def rhat(batch: Batch) -> Array:
    return _rank_rhat(batch, _split_rhat)


def nested_rhat(batch: Batch, members: np.ndarray) -> Array:
    """`members` holds the indices of one superchain's chains in each row."""
    if batch.draws >= MIN_DRAWS:
        members = namespace(members).hstack([members, members + members.size])

    def ratio(moments: Moments) -> Array:
        means = moments.means[:, members]
        between = means.mean(axis=2).var(axis=1, ddof=1)
        among_chains = means.var(axis=2, ddof=1).mean(axis=1) if members.shape[1] > 1 else 0
        return batch.xp.sqrt(1 + between / (among_chains + moments.within))

    return _rank_rhat(batch, ratio)


def ess_bulk(batch: Batch) -> Array:
    return _ess(batch, _bulk(batch, batch.sorted_halves(), lags=True))


def ess_tail(batch: Batch) -> Array:
    return _ess_tail(batch, batch.quantiles_and_sorted_halves()[0])


def ess_mean(batch: Batch) -> Array:
    return _ess(batch, batch.moments(batch.standardize, lags=True))


def mcse(batch: Batch) -> Array:
    return _mcse(batch, batch.mean_and_sd()[1])


def convergence(batch: Batch) -> tuple[Array, ...]:
    """R-hat, bulk ESS and tail ESS."""
    return _quantiles_and_convergence(batch)[1]


def description(batch: Batch) -> tuple[Array, ...]:
    """The mean, the sd and three quantiles."""
    return *batch.mean_and_sd(), *batch.quantiles_and_sorted_halves()[0]


def full_description(batch: Batch) -> tuple[Array, ...]:
    """`description`, then MCSE, bulk ESS, tail ESS and R-hat."""
    mean, sd = batch.mean_and_sd()
    quantiles, (r, bulk, tail) = _quantiles_and_convergence(batch)
    error = _mcse(batch, sd) if batch.draws >= MIN_DRAWS else unknown(batch)
    return mean, sd, *quantiles, error, bulk, tail, r


def unknown(batch: Batch) -> Array:
    return batch.xp.full_like(batch.origin, np.nan)


def autocorrelation(block: Array, max_lag: int) -> Array:
    """Shaped (variable, chain, lag). Each chain stands alone, so this needs no `Batch`."""
    xp = namespace(block)
    values = as_float(block)
    values = values - values[..., :1]
    values /= xp.ptp(values, axis=2, keepdims=True)
    values -= values.mean(axis=2, keepdims=True)
    padded = padded_length(values.shape[2], max_lag)
    products = xp.fft.irfft(power(values, padded), padded)
    return products[..., : max_lag + 1] / products[..., :1]


def _quantiles_and_convergence(batch: Batch) -> tuple[list[Array], tuple[Array, ...]]:
    quantiles, ordered = batch.quantiles_and_sorted_halves()
    if batch.draws < MIN_DRAWS:
        return quantiles, (unknown(batch),) * 3
    bulk = _bulk(batch, ordered, lags=True)
    r = _worse_rhat(batch, _split_rhat(bulk), _split_rhat(_folded(batch, ordered)))
    del ordered
    return quantiles, (r, _ess(batch, bulk), _ess_tail(batch, quantiles))


def _bulk(batch: Batch, ordered: Array, *, lags: bool) -> Moments:
    return batch.moments(lambda x: normal_scores(x, ordered), lags=lags)


def _folded(batch: Batch, ordered: Array) -> Moments:
    """Of the distance from the median, which shows unequal spreads. Uses up `ordered`."""
    median, distances = fold(ordered)
    centre = median[:, None, None]
    return batch.moments(lambda x: normal_scores(abs(x - centre), distances), lags=False)


def _rank_rhat(batch: Batch, ratio: Callable[[Moments], Array]) -> Array:
    ordered = batch.sorted_halves()
    bulk = ratio(_bulk(batch, ordered, lags=False))
    return _worse_rhat(batch, bulk, ratio(_folded(batch, ordered)))


def _worse_rhat(batch: Batch, bulk: Array, folded: Array) -> Array:
    xp = batch.xp
    # Two equally common values fold into a constant, whose NaN says nothing about mixing.
    worse = xp.fmax(bulk, folded)
    # A chain of one draw only looks frozen. Infinity, unlike NaN, fails a test from either side.
    return xp.where(batch.frozen if batch.length > 1 else xp.isnan(worse), np.inf, worse)


def _pooled_variance(moments: Moments) -> Array:
    n = moments.length
    return moments.within * (n - 1) / n + moments.means.var(axis=1, ddof=1)


def _split_rhat(moments: Moments) -> Array:
    return (_pooled_variance(moments) / moments.within) ** 0.5


def _ess(batch: Batch, moments: Moments) -> Array:
    xp = batch.xp
    size = moments.means.shape[1] * moments.length
    variance = _pooled_variance(moments)
    time = _autocorrelation_time(moments, variance)
    ess = size / xp.maximum(time, 1 / math.log10(size))
    # A series that is constant though the draws move, such as "at most the largest of three
    # values", is known without error.
    return xp.where(batch.frozen, 0, xp.where(variance > 0, ess, size))


def _autocorrelation_time(moments: Moments, variance: Array) -> Array:
    """Geyer's initial monotone sequence: sum pairs of lags while they stay positive."""
    xp = namespace(variance)
    assert moments.autocovariance is not None
    usable = max((moments.length - 3) // 2, 0)
    autocovariance = moments.autocovariance[:, : 2 * usable + 2]
    rho = 1 - (moments.within[:, None] - autocovariance) / variance[:, None]
    even = xp.where(xp.arange(usable + 1) == 0, 1, rho[:, ::2])
    pairs = even + rho[:, 1::2]
    monotone = xp.maximum(xp.minimum.accumulate(pairs, axis=1)[:, :usable], 0)
    # Half of the first unused pair steadies the estimate for antithetic chains.
    stop = xp.arange(len(pairs)), (monotone > 0).sum(axis=1)
    last = xp.where(pairs[stop] >= 0, even[stop], xp.maximum(even[stop], 0))
    return 2 * monotone.sum(axis=1) + last - 1


def _ess_tail(batch: Batch, quantiles: list[Array]) -> Array:
    def at(quantile: Array) -> Array:
        bound = quantile[:, None, None]
        # Relative to the first draw, so that a constant indicator is exactly zero.
        side = batch.origin[:, None, None] <= bound
        return _ess(batch, batch.moments(lambda x: as_float((x <= bound) ^ side), lags=True))

    return batch.xp.minimum(at(quantiles[0]), at(quantiles[-1]))


def _mcse(batch: Batch, sd: Array) -> Array:
    return sd / batch.xp.sqrt(ess_mean(batch))
