"""Convergence diagnostics for draws shaped (chain, draw, ...).

They run in NumPy on concrete arrays and in JAX under `jit` or `vmap`. A variable with a NaN or
infinite draw gets NaN. One that is constant in every chain gets an ESS of 0 and an infinite R-hat.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jaxmcmc.diagnostics import estimators
from jaxmcmc.diagnostics.arrays import Array, chain_array, map_variables
from jaxmcmc.diagnostics.batch import MIN_DRAWS, Batch
from jaxmcmc.diagnostics.pareto import pareto_k

__all__ = [
    "Convergence",
    "autocorrelation",
    "convergence",
    "ess",
    "mcse",
    "nested_rhat",
    "pareto_k",
    "rhat",
]

_ESS_METHODS = {
    "bulk": estimators.ess_bulk,
    "tail": estimators.ess_tail,
    "mean": estimators.ess_mean,
}


class Convergence(NamedTuple):
    """The three usual checks, each shaped like one draw."""

    rhat: Array
    ess_bulk: Array
    ess_tail: Array


def convergence(x: ArrayLike) -> Convergence:
    """R-hat, bulk ESS and tail ESS at once. Too few draws give NaN without a warning."""
    return Convergence(*estimators.evaluate(estimators.convergence, chain_array(x)))


def rhat(x: ArrayLike) -> Array:
    """Rank-normalised split R-hat: the larger of the bulk and folded values. Aim below 1.01."""
    return _of_split_chains(estimators.rhat, x, "R-hat")


def ess(x: ArrayLike, method: Literal["bulk", "tail", "mean"] = "bulk") -> Array:
    """The effective sample size of all chains together.

    "bulk" is that of the normal scores, "tail" the smaller of those for the 5% and 95%
    quantiles, and "mean" that of the draws as they are.
    """
    if not isinstance(method, str) or method not in _ESS_METHODS:
        raise ValueError(f"method must be 'bulk', 'tail' or 'mean', not {method!r}")
    return _of_split_chains(_ESS_METHODS[method], x, "ESS")


def mcse(x: ArrayLike) -> Array:
    """The Monte Carlo standard error of the mean."""
    return _of_split_chains(estimators.mcse, x, "MCSE")


def nested_rhat(x: ArrayLike, superchains: int | Sequence[int] | np.ndarray) -> Array:
    """Rank-normalised nested R-hat, for many short chains (Margossian et al. 2024).

    A superchain is a group of chains that started from one point. `superchains` is their number,
    if each is a run of consecutive chains, or else one label per chain. Chains of fewer than four
    draws are not split, so a single draw each is enough.
    """
    draws = chain_array(x)
    members = _members(superchains, chains=len(draws))
    if members.shape[1] == draws.shape[1] == 1:
        raise ValueError("each superchain needs more than one chain or more than one draw")
    return estimators.evaluate(estimators.nested_rhat, draws, members)[0]


def autocorrelation(x: ArrayLike, max_lag: int | None = None) -> Array:
    """Each chain's autocorrelation at lags 0 to `max_lag`, shaped (chain, lag, ...).

    Lags stop at the last one there is. A constant chain gives NaN.
    """
    draws = chain_array(x)
    last = draws.shape[1] - 1
    if max_lag is not None:
        if not isinstance(max_lag, int | np.integer):
            raise TypeError(f"max_lag must be an integer or None, not {max_lag!r}")
        if max_lag < 0:
            raise ValueError(f"max_lag must not be negative, but it is {max_lag}")
        last = min(last, int(max_lag))
    return map_variables(lambda block: [estimators.autocorrelation(block, last)], draws)[0]


def _of_split_chains(estimator: Callable[[Batch], Array], x: ArrayLike, name: str) -> Array:
    draws = chain_array(x)
    if draws.shape[1] < MIN_DRAWS:
        warnings.warn(
            f"{name} needs at least {MIN_DRAWS} draws per chain, so it is NaN for draws shaped "
            f"(chain, draw, ...) = {draws.shape}",
            stacklevel=3,
        )
        estimator = estimators.unknown
    return estimators.evaluate(estimator, draws)[0]


def _members(superchains: int | Sequence[int] | np.ndarray, chains: int) -> np.ndarray:
    """The chains of each superchain, one row each."""
    if isinstance(superchains, int | np.integer):
        if superchains < 2 or chains % superchains:
            raise ValueError(
                f"superchains must be at least 2 and divide the {chains} chains, not {superchains}"
            )
        return np.arange(chains).reshape(superchains, -1)
    labels = np.asarray(superchains)
    if labels.shape != (chains,):
        raise ValueError(
            f"superchains must be an integer or one label for each of the {chains} chains, "
            f"not {labels.dtype} shaped {labels.shape}"
        )
    sizes = np.unique(labels, return_counts=True)[1]
    if len(sizes) < 2 or sizes.min() < sizes.max():
        raise ValueError(f"there must be two or more superchains of equal size, not sizes {sizes}")
    return np.argsort(labels, kind="stable").reshape(len(sizes), -1)
