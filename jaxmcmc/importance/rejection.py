"""Rejection sampling."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, as_array, bytes_of, is_float, is_traced, take, zeros_of
from jaxmcmc.core.inputs import count, require_memory
from jaxmcmc.core.promotion import usual_promotion
from jaxmcmc.core.struct import Struct, is_valid, static
from jaxmcmc.importance.batches import store
from jaxmcmc.importance.bound import describe, find_bound
from jaxmcmc.importance.result import ImportanceResult, fault_problems
from jaxmcmc.importance.weigher import MAX_PROPOSALS, Weigher, blame_data, spoil, weighing
from jaxmcmc.importance.weights import normalise, usable
from jaxmcmc.problems import Problem, warn

_ATTEMPTS = 5
_SLACK = 1e-5
"""How far a log bound may be exceeded, beyond rounding: it may be given to a few decimals."""


class Tally(Struct):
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
    def empty(cls, dtype: np.dtype) -> "Tally":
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


class RejectionResult(ImportanceResult):
    log_bound: Any
    tally: Tally
    bound_estimated: bool = static()
    """Whether the bound was found by a search, and so is not proven."""

    @property
    def acceptance_rate(self) -> Any:
        return self.tally.accepted / self.tally.proposed

    def report(self) -> str:
        return (
            f"log evidence {self.log_evidence:.4f}, acceptance rate {self.acceptance_rate:.4g}, "
            f"log bound {self.log_bound:.7g} ({'estimated' if self.bound_estimated else 'given'})"
        )

    def own_problems(self) -> Iterator[Problem]:
        tally, draws = self.tally, len(jax.tree.leaves(self.draws)[0])
        yield from fault_problems(tally.nan, tally.infinite, tally.proposed)
        if failure := _failure(tally, self.log_bound, draws):
            yield failure


def _failure(tally: Tally, log_bound: Any, draws: int, where: str = "") -> Problem | None:
    if tally.violates(log_bound):
        return Problem(
            "bound",
            f"The bound is violated: logdensity - proposal.log_prob reaches {tally.peak:.7g}"
            f"{where}, above the log bound {log_bound:.7g}. Raise log_bound, or leave it out to "
            "have it estimated. If no bound holds, use a proposal with heavier tails.",
        )
    if tally.accepted >= draws:
        return None
    seen = f"The largest log weight was {tally.peak:.7g}, and the log bound is {log_bound:.7g}."
    if tally.peak == -np.inf:
        seen = f"None had a valid weight: {tally.nan:,} were NaN and {tally.infinite:,} infinite."
    return Problem(
        "acceptance",
        f"The acceptance rate is too low for {draws:,} draws: {tally.accepted:,} of "
        f"{tally.proposed:,} proposals were accepted. {seen} Use a proposal closer to the target "
        "or a tighter bound, raise max_proposals, or use mc.sample.",
    )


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
) -> RejectionResult:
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
    with weighing(key, logdensity, proposal, data, dtype, log_bound) as (weigher, top_level):
        if log_bound is not None:
            log_bound = _read_bound(log_bound, weigher.dtype)
        elif not top_level:
            raise ValueError("Under jit or vmap, rejection needs a log_bound: it cannot search.")
        if top_level:
            require_memory(draws * bytes_of(weigher.template), "Ask for fewer draws.")
        limit = _limit(max_proposals, draws, weigher.work)
        if not top_level:
            return _traced(weigher, log_bound, draws, limit)
        result = _on_host(weigher, log_bound, draws, limit, data)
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


def _try(weigher: Weigher, number: jax.Array) -> tuple[PyTree, jax.Array, jax.Array, jax.Array]:
    value, uniform = weigher.propose(number)
    return value, uniform, *weigher.weigh(value)


@functools.partial(jax.jit, static_argnums=3)
def _screen(
    weigher: Weigher, log_bound: Any, tally: Tally, size: int
) -> tuple[Tally, PyTree, jax.Array, jax.Array]:
    """The next batch: the new tally, the proposals, which are accepted, and their log weights."""
    numbers = tally.proposed + jax.lax.iota(np.int32, size)
    # Or XLA repeats part of the densities' work for each total below.
    values, uniforms, raw, lq = jax.lax.optimization_barrier(weigher.over(_try, numbers))
    log_weights = usable(raw)
    accepted = uniforms < jnp.exp(log_weights - log_bound)
    rounding = 4 * np.finfo(weigher.dtype).eps * (abs(log_weights) + 2 * abs(lq))
    tally = Tally(
        tally.proposed + size,
        tally.accepted + accepted.sum(dtype=np.int32),
        tally.nan + jnp.isnan(raw).sum(dtype=np.int32),
        tally.infinite + (raw == jnp.inf).sum(dtype=np.int32),
        jnp.logaddexp(tally.log_total, normalise(log_weights)[1]),
        jnp.maximum(tally.peak, usable(log_weights - rounding).max()),
    )
    return tally, values, accepted, log_weights


def _result(
    values: PyTree, tally: Tally, log_bound: Any, valid: Any, estimated: bool
) -> RejectionResult:
    # The mean weight has less variance than the acceptance rate times the bound.
    proposed = tally.proposed.astype(tally.log_total.dtype)
    log_evidence = tally.log_total - (jnp if is_traced(tally) else np).log(proposed)
    return RejectionResult(values, log_evidence, valid, log_bound, tally, estimated)


def _on_host(
    weigher: Weigher, log_bound: Any, draws: int, limit: int, data: PyTree
) -> RejectionResult:
    kept = jax.tree.map(lambda x: np.empty((draws, *x.shape), x.dtype), weigher.template)
    size, estimated, highest = weigher.batch_size(4 * draws), log_bound is None, None
    for _ in range(_ATTEMPTS if estimated else 1):
        if estimated:
            log_bound = weigher.dtype.type(find_bound(weigher, highest))
        tally = Tally.empty(weigher.dtype)
        while tally.goes_on(log_bound, draws, limit):
            filled, batch = tally.accepted, _screen(weigher, log_bound, tally, size)
            tally, values, accepted, log_weights = jax.tree.map(lambda x: np.asarray(x)[()], batch)
            store(kept, filled, take(values, np.flatnonzero(accepted)))
        highest = take(values, [log_weights.argmax()])
        if not tally.violates(log_bound):
            break
    else:
        if estimated:
            raise ValueError(
                f"Proposals exceeded the estimated bound {_ATTEMPTS} times, last at "
                f"{describe(take(highest, 0))}. Give a log_bound, or use a proposal with heavier "
                "tails."
            )
    where = f" at {describe(take(highest, 0))}" if tally.violates(log_bound) else ""
    if failure := _failure(tally, log_bound, draws, where):
        raise ValueError(failure + (blame_data(data) if tally.nan else ""))
    return _result(kept, tally, log_bound, np.True_, estimated)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _traced(weigher: Weigher, log_bound: Any, draws: int, limit: int) -> RejectionResult:
    size, valid = weigher.batch_size(draws), is_valid(weigher.law)

    def goes_on(carry: tuple[Tally, PyTree]) -> jax.Array:
        hopeful = valid & (log_bound < jnp.inf) & carry[0].goes_on(log_bound, draws, limit)
        return hopeful | (carry[0].proposed == 0)

    def fill(carry: tuple[Tally, PyTree]) -> tuple[Tally, PyTree]:
        before, kept = carry
        tally, values, accepted, _ = _screen(weigher, log_bound, before, size)
        rows = jnp.where(
            accepted, before.accepted + jnp.cumsum(accepted, dtype=np.int32) - 1, draws
        )
        return tally, jax.tree.map(lambda k, x: k.at[rows].set(x, mode="drop"), kept, values)

    start = Tally.empty(weigher.dtype), zeros_of(weigher.template, draws)
    tally, kept = jax.lax.while_loop(goes_on, fill, start)
    failed = ~valid | tally.violates(log_bound) | (tally.accepted < draws)
    return _result(spoil(kept, failed), tally, log_bound, valid, False)
