"""Sampling importance resampling."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, bytes_of, namespace
from jaxmcmc.core.inputs import count, require_memory
from jaxmcmc.core.noise import STARTING
from jaxmcmc.core.struct import is_valid
from jaxmcmc.diagnostics import pareto_k
from jaxmcmc.importance.result import ImportanceResult, fault_problems
from jaxmcmc.importance.weigher import (
    MAX_PROPOSALS,
    Weigher,
    blame_data,
    in_batches,
    spoil,
    weighing,
)
from jaxmcmc.importance.weights import effective_size, normalise, resample, usable
from jaxmcmc.problems import Problem, warn

_MAX_PARETO_K = 0.5
"""Above it the weights' variance is infinite."""


class SIRResult(ImportanceResult):
    ess: Any
    """How many independent draws the weighted proposals are worth."""
    log_weights: Any
    """One for each proposal. NaN and +inf count as zero weights."""

    @functools.cached_property
    def pareto_k(self) -> Any:
        """The tail shape of the weights. It needs a sort, which is slow in XLA, so it waits."""
        xp = namespace(self.log_weights)
        return xp.apply_along_axis(pareto_k, -1, usable(xp.asarray(self.log_weights)))[()]

    def report(self) -> str:
        return (
            f"log evidence {self.log_evidence:.4f}, weight ESS {self.ess:,.0f} of "
            f"{len(self.log_weights):,} proposals, Pareto k {self.pareto_k:.2f}"
        )

    def own_problems(self) -> Iterator[Problem]:
        log_weights, proposals = self.log_weights, len(self.log_weights)
        nan, infinite = int(np.isnan(log_weights).sum()), int((log_weights == np.inf).sum())
        if not self.ess:
            yield Problem(
                "no_weight",
                f"None of the {proposals:,} proposals has a valid weight: {nan:,} are NaN, "
                f"{infinite:,} infinite and the rest zero. Check the density, and use a proposal "
                "that covers the target.",
            )
            return
        yield from fault_problems(nan, infinite, proposals)
        # An infinite k with a large ESS is a few slightly heavier proposals among many ties.
        if self.pareto_k > _MAX_PARETO_K and (self.pareto_k < np.inf or self.ess < proposals / 2):
            yield Problem(
                "pareto_k",
                f"A few proposals carry much of the weight: Pareto k is {self.pareto_k:.2f}, and "
                f"should be under {_MAX_PARETO_K}. The draws and the evidence may miss part of the "
                "target. Use a proposal with heavier tails, or one closer to the target.",
            )
        enough = np.clip(len(jax.tree.leaves(self.draws)[0]), 100, 400)
        if round(self.ess) < enough:
            yield Problem(
                "ess",
                f"The effective sample size (ESS) of the weights is {self.ess:.0f}, and should be "
                f"at least {enough}. Take more proposals, or use one closer to the target.",
            )


def sir(
    key: jax.Array,
    logdensity: Callable[..., Any],
    proposal: Any,
    *,
    proposals: int,
    draws: int,
    data: PyTree = None,
    dtype: Any = None,
) -> SIRResult:
    """Weigh proposals by target / proposal, and resample them. Works under `jit` and `vmap`.

    Args:
        key: A JAX random key. The same key and arguments give the same bits.
        logdensity: `logdensity(position)`, or `logdensity(position, data)` if `data` is given.
        proposal: A distribution from `mc.dist`, another object with `sample(key)` and
            `log_prob(x)`, or a pytree of them. It must reach everywhere that the target does.
        proposals: How many to weigh.
        draws: How many to pick. They repeat unless there are many more proposals.
        data: A pytree for `logdensity`. New values do not compile again.
        dtype: float64 by default at the top level, and the caller's precision under a trace.
    """
    proposals, draws = count(proposals, "proposals"), count(draws, "draws")
    if max(proposals, draws) > MAX_PROPOSALS:
        raise ValueError(f"proposals and draws must each be at most {MAX_PROPOSALS:,}.")
    with weighing(key, logdensity, proposal, data, dtype) as (weigher, top_level):
        if not top_level:
            return _traced(weigher, proposals, draws)
        needed = draws * (bytes_of(weigher.template) + 32) + proposals * 32
        require_memory(needed, "That includes the weights. Ask for fewer proposals or draws.")
        result = _sir(weigher, np.arange(proposals, dtype=np.int32), draws, np.True_)
        if not result.ess:
            raise ValueError(result.problems[-1] + blame_data(data))
    warn(result.problems)
    return result


def _sir(weigher: Weigher, numbers: Any, draws: int, valid: Any) -> SIRResult:
    log_weights = in_batches(Weigher.log_weight, weigher, numbers)
    weights, log_evidence = normalise(log_weights)
    chosen = resample(weigher.reseeded(STARTING).seed, weights, draws)
    values = in_batches(Weigher.draw, weigher, chosen)
    return SIRResult(values, log_evidence, valid, effective_size(weights), log_weights)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _traced(weigher: Weigher, proposals: int, draws: int) -> SIRResult:
    result = _sir(weigher, jax.lax.iota(np.int32, proposals), draws, is_valid(weigher.law))
    return result.replace(draws=spoil(result.draws, (result.ess == 0) | ~result.valid_proposal))
