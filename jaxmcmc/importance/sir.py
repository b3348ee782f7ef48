"""Sampling importance resampling."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, bytes_of, namespace
from jaxmcmc.core.errors import checked_call
from jaxmcmc.core.inputs import count, require_memory
from jaxmcmc.core.random import STARTING, Seed
from jaxmcmc.core.struct import Struct, is_valid, static
from jaxmcmc.diagnostics import pareto_k
from jaxmcmc.importance.findings import WeightFindings, check, spoiled
from jaxmcmc.importance.sampler import MAX_PROPOSALS, ImportanceSampler, prepare
from jaxmcmc.importance.tails import missing_mass
from jaxmcmc.importance.weights import normalise, resample, shuffled, usable
from jaxmcmc.results.particles import Particles
from jaxmcmc.results.problems import Problem, warn

_MAX_PARETO_K = 0.5
"""Above it the weights' variance is infinite."""

_ROUND, _ROUND_SHARE = 2**20, 4
"""The most proposals whose weights are held at once: in all, or else for each draw."""


class SIRFindings(WeightFindings):
    log_weights: Any
    """One for each proposal; in a run of over a million, for the first round of them."""
    proposals: int = static()

    figures = ("log_evidence", "log_weights", "ess", "pareto_k")

    @functools.cached_property
    def pareto_k(self) -> Any:
        """The tail shape of the weights. It needs a sort, which is slow in XLA, so it waits."""
        xp = namespace(self.log_weights)
        return xp.apply_along_axis(pareto_k, -1, usable(xp.asarray(self.log_weights)))[()]

    def caption(self) -> str:
        return (
            f"log evidence {self.log_evidence:.4f}, weight ESS {self.ess:,.0f} of "
            f"{self.proposals:,} proposals, Pareto k {self.pareto_k:.2f}"
        )

    def problems(self, draws: int) -> Iterator[Problem]:
        proposals = self.proposals
        yield from self.weight_problems(proposals, "proposals")
        if not self.ess:
            return
        # An infinite k with a large ESS is a few slightly heavier proposals among many ties.
        if self.pareto_k > _MAX_PARETO_K and (self.pareto_k < np.inf or self.ess < proposals / 2):
            yield Problem(
                "pareto_k",
                f"A few proposals carry much of the weight: Pareto k is {self.pareto_k:.2f}, and "
                f"should be under {_MAX_PARETO_K}. The draws and the evidence may miss part of the "
                "target. Use a proposal with heavier tails, or one closer to the target.",
            )
        enough = np.clip(draws, 100, 400)
        if round(self.ess) < enough:
            yield Problem(
                "ess",
                f"The effective sample size (ESS) of the weights is {self.ess:.0f}, and should be "
                f"at least {enough}. Take more proposals, or use one closer to the target.",
            )


@checked_call
def sir(
    key: jax.Array,
    logdensity: Callable[..., Any],
    proposal: Any,
    *,
    proposals: int,
    draws: int,
    data: PyTree = None,
    dtype: Any = None,
) -> Particles:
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
    with prepare(key, logdensity, proposal, data, dtype) as (sampler, top_level):
        if not top_level:
            return _traced(sampler, proposals, draws)
        require_memory(draws * (bytes_of(sampler.template) + 240), "Ask for fewer draws.")
        result = _sir(sampler, proposals, draws, np.True_)
        check(result, sampler.density, data)
    warn(result.problems)
    return result


class _Pool(Struct):
    """The numbers of the proposals picked so far, which stand for all that were weighed."""

    picked: Any
    log_total: Any
    ess: Any
    nan: Any
    infinite: Any

    def absorb(self, seed: Seed, start: Any, log_weights: Any, draws: int) -> _Pool:
        """Resample any earlier picks, which share their weight, and proposals from `start` on."""
        xp, held = namespace(log_weights), len(self.picked)
        shares = xp.full(held, self.log_total - math.log(draws), log_weights.dtype)
        pooled = xp.concatenate([shares, log_weights]) if held else log_weights
        weights, log_total = normalise(pooled)
        earlier, new = weights[:held].sum(), weights[held:]
        squares = earlier**2 / xp.maximum(self.ess, 1) + (new**2).sum()
        chosen = resample(seed, start, weights, draws).astype(np.int32)
        fresh = chosen + (start - held)
        return _Pool(
            xp.where(chosen < held, self.picked.take(chosen, mode="clip"), fresh)
            if held
            else fresh,
            log_total,
            (earlier + new.sum()) ** 2 / xp.maximum(squares, np.finfo(weights.dtype).tiny),
            self.nan + xp.count_nonzero(xp.isnan(log_weights)),
            self.infinite + xp.count_nonzero(log_weights == np.inf),
        )


def _sir(sampler: ImportanceSampler, proposals: int, draws: int, valid: Any) -> Particles:
    xp, seed = namespace(sampler), sampler.reseeded(STARTING).seed
    rounds = -(-proposals // max(_ROUND, _ROUND_SHARE * draws))
    size = -(-proposals // rounds)

    def absorb(pool: _Pool, start: Any) -> tuple[_Pool, Any]:
        numbers = start + xp.arange(size, dtype=np.int32)
        log_weights = sampler.over(ImportanceSampler.log_weight, numbers)
        if proposals % size:
            log_weights = xp.where(numbers < proposals, log_weights, -np.inf)
        return pool.absorb(seed, start, log_weights, draws), log_weights

    pool, first = absorb(_Pool(xp.zeros(0, np.int32), -np.inf, 0.0, 0, 0), 0)
    if xp is np:
        for start in range(size, proposals, size):
            pool = absorb(pool, start)[0]
    elif rounds > 1:
        starts = np.arange(size, proposals, size, dtype=np.int32)
        pool = jax.lax.scan(lambda pool, start: (absorb(pool, start)[0], None), pool, starts)[0]
    values = sampler.over(ImportanceSampler.draw, pool.picked[xp.asarray(shuffled(seed, draws))])
    # Where one proposal would outweigh all the others, none can be expected.
    missing = missing_mass(sampler, values, pool.log_total, proposals // 4)
    figures = pool.ess, pool.nan, pool.infinite, missing, first, proposals
    return Particles(values, SIRFindings(pool.log_total - math.log(proposals), valid, *figures))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _traced(sampler: ImportanceSampler, proposals: int, draws: int) -> Particles:
    return spoiled(_sir(sampler, proposals, draws, is_valid(sampler.proposal)))
