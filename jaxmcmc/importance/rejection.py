"""Rejection sampling."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, as_array, bytes_of, is_float, is_traced, take, zeros_of
from jaxmcmc.core.errors import checked_call
from jaxmcmc.core.inputs import count, require_memory
from jaxmcmc.core.promotion import usual_promotion
from jaxmcmc.core.struct import Struct, is_valid, static
from jaxmcmc.importance.batches import store
from jaxmcmc.importance.bound import describe, find_bound
from jaxmcmc.importance.findings import blame_data, check, spoiled
from jaxmcmc.importance.sampler import MAX_PROPOSALS, ImportanceSampler, prepare
from jaxmcmc.importance.tails import MARGIN, missing_mass, tail_problems
from jaxmcmc.importance.weights import normalise, usable
from jaxmcmc.results.particles import Findings, Particles, fault_problems
from jaxmcmc.results.problems import Problem, warn

_ATTEMPTS = 5
_SLACK = 1e-5
"""How far a log bound may be exceeded, beyond rounding: it may be given to a few decimals."""


class Totals(Struct):
    """Totals over every proposal so far."""

    proposed: Any
    accepted: Any
    nan: Any
    infinite: Any
    log_total: Any
    """The log of the sum of the weights."""
    peak: Any
    """The largest log weight, less its possible rounding."""

    @classmethod
    def empty(cls, dtype: np.dtype) -> Totals:
        zero, nothing = np.int32(0), dtype.type(-np.inf)
        return cls(zero, zero, zero, zero, nothing, nothing)

    def violates(self, log_bound: Any) -> Any:
        return self.peak > log_bound + _SLACK

    @usual_promotion()
    def goes_on(self, log_bound: Any, draws: int, limit: int) -> Any:
        """Whether draws are missing, and an optimistic acceptance rate would get them in time."""
        hoped = self.accepted + 5 * self.accepted**0.5 + 15
        in_reach = (self.proposed < limit) & (hoped * (limit / draws) > self.proposed)
        return (self.accepted < draws) & in_reach & ~self.violates(log_bound)


class RejectionFindings(Findings):
    log_bound: Any
    totals: Totals
    missing: Any
    """The target's share where the bound is far exceeded, though no proposal went there."""
    bound_estimated: bool = static()
    """Whether the bound was found by a search, and so is not proven."""

    figures = ("log_evidence", "acceptance_rate", "log_bound", "bound_estimated")

    @property
    def acceptance_rate(self) -> Any:
        return self.totals.accepted / self.totals.proposed

    def caption(self) -> str:
        return (
            f"log evidence {self.log_evidence:.4f}, acceptance rate {self.acceptance_rate:.4g}, "
            f"log bound {self.log_bound:.7g} ({'estimated' if self.bound_estimated else 'given'})"
        )

    def problems(self, draws: int) -> Iterator[Problem]:
        totals = self.totals
        yield from fault_problems(totals.nan, totals.infinite, totals.proposed)
        if failure := _failure(totals, self.log_bound, draws):
            yield failure
        else:
            yield from tail_problems(self.missing)


def _failure(totals: Totals, log_bound: Any, draws: int, where: str = "") -> Problem | None:
    if totals.violates(log_bound):
        return Problem(
            "bound",
            f"The bound is violated: logdensity - proposal.log_prob reaches {totals.peak:.7g}"
            f"{where}, above the log bound {log_bound:.7g}. Raise log_bound, or leave it out to "
            "have it estimated. If no bound holds, use a proposal with heavier tails.",
        )
    if totals.accepted >= draws:
        return None
    seen = f"The largest log weight was {totals.peak:.7g}, and the log bound is {log_bound:.7g}."
    if totals.peak == -np.inf:
        seen = f"None had a valid weight: {totals.nan:,} were NaN and {totals.infinite:,} infinite."
    return Problem(
        "acceptance",
        f"The acceptance rate is too low for {draws:,} draws: {totals.accepted:,} of "
        f"{totals.proposed:,} proposals were accepted. {seen} Use a proposal closer to the target "
        "or a tighter bound, raise max_proposals, or use mc.sample.",
    )


@checked_call
def rejection(
    key: jax.Array,
    logdensity: Callable[..., Any],
    proposal: Any,
    *,
    log_bound: Any = None,
    draws: int,
    data: PyTree = None,
    dtype: Any = None,
    max_proposals: int | None = None,
) -> Particles:
    """Exact, independent draws. With a given bound it works under `jit` and `vmap`.

    Args:
        key: A JAX random key. The same key and arguments give the same bits.
        logdensity: `logdensity(position)`, or `logdensity(position, data)` if `data` is given.
        proposal: A distribution from `mc.dist`, another object with `sample(key)` and
            `log_prob(x)`, or a pytree of them. It must reach everywhere that the target does.
        log_bound: At least `logdensity(x) - proposal.log_prob(x)` for every x. If it is left out,
            it is estimated, and `result.bound_estimated` says so.
        draws: How many to return.
        data: A pytree for `logdensity`. New values do not compile again.
        dtype: float64 by default at the top level, and the caller's precision under a trace.
        max_proposals: Give up as soon as it is clear that more than these are needed. By default,
            from a thousand to a million for each draw, the more the cheaper the density is.
    """
    draws = count(draws, "draws")
    with prepare(key, logdensity, proposal, data, dtype, log_bound) as (sampler, top_level):
        if log_bound is not None:
            log_bound = _read_bound(log_bound, sampler.dtype)
        elif not top_level:
            raise ValueError("Under jit or vmap, rejection needs a log_bound: it cannot search.")
        if top_level:
            require_memory(draws * bytes_of(sampler.template), "Ask for fewer draws.")
        limit = _limit(max_proposals, draws, sampler.work)
        if not top_level:
            return _traced(sampler, log_bound, draws, limit)
        result = _on_host(sampler, log_bound, draws, limit, data)
        check(result, sampler.density, data)
    warn(result.problems)
    return result


def _read_bound(log_bound: Any, dtype: np.dtype) -> Any:
    bound = as_array(log_bound)
    if bound.shape or not (is_float(bound.dtype) or bound.dtype.kind in "iu"):
        raise TypeError(f"log_bound must be one real number; got {log_bound!r}.")
    if not is_traced(bound) and not np.isfinite(bound):
        raise ValueError(f"log_bound must be finite; got {log_bound}.")
    # A bound that was worked out in float32 may have been rounded down.
    coarser = is_float(bound.dtype) and bound.dtype.itemsize < dtype.itemsize
    wide = bound.astype(dtype)[()]
    return wide + abs(wide) * float(jnp.finfo(bound.dtype).eps) if coarser else wide


def _limit(max_proposals: int | None, draws: int, work: int) -> int:
    if max_proposals is not None:
        limit = count(max_proposals, "max_proposals", least=draws)
    else:
        some = max(draws, 10)
        limit = min(max(10**11 // work, some * 10**3), some * 10**6, MAX_PROPOSALS)
    if max(limit, draws) > MAX_PROPOSALS:
        raise ValueError(f"draws and max_proposals must each be at most {MAX_PROPOSALS:,}.")
    return limit


def _try(
    sampler: ImportanceSampler, number: jax.Array
) -> tuple[PyTree, jax.Array, jax.Array, jax.Array]:
    value, uniform = sampler.propose(number)
    return value, uniform, *sampler.weigh(value)


@functools.partial(jax.jit, static_argnums=3)
def _screen(
    sampler: ImportanceSampler, log_bound: Any, totals: Totals, size: int
) -> tuple[Totals, PyTree, jax.Array, jax.Array]:
    """The next batch: the new totals, the proposals, which are accepted, and their log weights."""
    numbers = totals.proposed + jax.lax.iota(np.int32, size)
    # Or XLA repeats part of the densities' work for each total below.
    values, uniforms, raw, lq = jax.lax.optimization_barrier(sampler.over(_try, numbers))
    log_weights = usable(raw)
    accepted = uniforms < jnp.exp(log_weights - log_bound)
    rounding = 4 * np.finfo(sampler.dtype).eps * (abs(log_weights) + 2 * abs(lq))
    totals = Totals(
        totals.proposed + size,
        totals.accepted + accepted.sum(dtype=np.int32),
        totals.nan + jnp.isnan(raw).sum(dtype=np.int32),
        totals.infinite + (raw == jnp.inf).sum(dtype=np.int32),
        jnp.logaddexp(totals.log_total, normalise(log_weights)[1]),
        jnp.maximum(totals.peak, usable(log_weights - rounding).max()),
    )
    return totals, values, accepted, log_weights


def _result(
    sampler: ImportanceSampler,
    values: PyTree,
    totals: Totals,
    log_bound: Any,
    valid: Any,
    estimated: bool,
) -> Particles:
    # The mean weight has less variance than the acceptance rate times the bound.
    proposed = totals.proposed.astype(totals.log_total.dtype)
    log_evidence = totals.log_total - (jnp if is_traced(totals) else np).log(proposed)
    missing = missing_mass(sampler, values, log_bound + MARGIN, len(jax.tree.leaves(values)[0]))
    return Particles(
        values, RejectionFindings(log_evidence, valid, log_bound, totals, missing, estimated)
    )


def _on_host(
    sampler: ImportanceSampler, log_bound: Any, draws: int, limit: int, data: PyTree
) -> Particles:
    kept = jax.tree.map(lambda x: np.empty((draws, *x.shape), x.dtype), sampler.template)
    size, estimated, highest = sampler.batch_size(4 * draws), log_bound is None, None
    for _ in range(_ATTEMPTS if estimated else 1):
        if estimated:
            log_bound = sampler.dtype.type(find_bound(sampler, highest))
        totals = Totals.empty(sampler.dtype)
        while totals.goes_on(log_bound, draws, limit):
            filled, batch = totals.accepted, _screen(sampler, log_bound, totals, size)
            totals, values, accepted, log_weights = jax.tree.map(lambda x: np.asarray(x)[()], batch)
            store(kept, filled, take(values, np.flatnonzero(accepted)))
        highest = take(values, [log_weights.argmax()])
        if not totals.violates(log_bound):
            break
    else:
        if estimated:
            raise ValueError(
                f"Proposals exceeded the estimated bound {_ATTEMPTS} times, last at "
                f"{describe(take(highest, 0))}. Give a log_bound, or use a proposal with heavier "
                "tails."
            )
    where = f" at {describe(take(highest, 0))}" if totals.violates(log_bound) else ""
    if failure := _failure(totals, log_bound, draws, where):
        raise ValueError(failure + (blame_data(data) if totals.nan else ""))
    return _result(sampler, kept, totals, log_bound, np.True_, estimated)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _traced(sampler: ImportanceSampler, log_bound: Any, draws: int, limit: int) -> Particles:
    size, valid = sampler.batch_size(draws), is_valid(sampler.proposal)

    def goes_on(carry: tuple[Totals, PyTree]) -> jax.Array:
        hopeful = valid & (log_bound < jnp.inf) & carry[0].goes_on(log_bound, draws, limit)
        return hopeful | (carry[0].proposed == 0)

    def fill(carry: tuple[Totals, PyTree]) -> tuple[Totals, PyTree]:
        before, kept = carry
        totals, values, accepted, _ = _screen(sampler, log_bound, before, size)
        rows = jnp.where(
            accepted, before.accepted + jnp.cumsum(accepted, dtype=np.int32) - 1, draws
        )
        return totals, jax.tree.map(lambda k, x: k.at[rows].set(x, mode="drop"), kept, values)

    start = Totals.empty(sampler.dtype), zeros_of(sampler.template, draws)
    totals, kept = jax.lax.while_loop(goes_on, fill, start)
    failed = totals.violates(log_bound) | (totals.accepted < draws)
    return spoiled(_result(sampler, kept, totals, log_bound, valid, False), failed)
