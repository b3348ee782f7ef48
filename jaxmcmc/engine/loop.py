"""The stepping loop, which all three interfaces compile.

An outer loop draws the noise of a block of steps at once and an inner loop spends it. On a CPU,
XLA turns a small inner loop into a single kernel. On an accelerator it is unrolled. Blocks lie at
fixed step numbers, so cutting a run into calls changes no bit of it. The gradient kernels
take the loops of `stepwise` instead.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, empty_of, put, select, size_of, take, template_of, zeros_of
from jaxmcmc.core.backend import block_steps, fused_steps, policy
from jaxmcmc.core.random import Seed, Stream
from jaxmcmc.engine.batching import over_chains
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.routine import Progress, Routine, tally_of
from jaxmcmc.engine.stepwise import Span, advance_apart, advance_together
from jaxmcmc.tracing.outline import outline
from jaxmcmc.tracing.staging import stage


def block_length(routine: Routine, carry: PyTree, limit: int) -> int:
    """How many steps share one batch of noise."""
    if routine.job.stepwise:
        return 1
    chains, own = len(jax.tree.leaves(carry)[0]), template_of(carry, skip_axes=1)
    routine = routine.with_more_noise(own) if _is_straight(routine.job) else routine
    noise = routine.staged_noise()
    row = jax.eval_shape(routine.step, noise.output, own)[2]
    store = stage(routine.store, row, name="keep")
    sizes = (size_of(noise.output), size_of(row) // 2, noise.trace.largest, store.trace.largest)
    return min(block_steps(routine.job.cost, chains, max(1, *sizes)), limit)


def rows_per_block(block: int, thin: int) -> int:
    return block if thin == 1 else (block - 1) // thin + 2


def first_row(start: Any, block: int, thin: int) -> Any:
    """The number of the draw that `advance` stores first."""
    return start // block * block // thin


def advance(
    routine: Routine,
    seeds: Seed,
    common: Seed,
    carry: PyTree,
    start: Any,
    stop: Any,
    *,
    block: int,
    capacity: int,
    thin: int = 1,
    origin: Any = 0,
) -> Progress:
    """Take steps `start` to `stop` of a group of chains, on the noise of `origin` steps later.

    The `common` seed is for what all the chains share.

    Returns the carry, the tally and `capacity` rows from `first_row` on, all with a leading chain
    axis. Only the rows whose last step was taken in this call are meaningful.
    """
    job, own = routine.job, template_of(carry, skip_axes=1)
    one_block = capacity == block and thin == 1 and isinstance(start, int) and start == 0
    start, stop = jnp.asarray(start, jnp.int32), jnp.asarray(stop, jnp.int32)
    if straight := _is_straight(job):
        routine = routine.with_more_noise(own)

    @jax.jit
    def noise_at(t: jax.Array, seed: Seed) -> PyTree:
        return routine.noise(Stream(seed, origin + t, job.target.dtype, common), t)

    if job.stepwise:
        loop = advance_apart if job.flat else advance_together
        return loop(routine, noise_at, seeds, carry, Span(start, stop, capacity, thin))
    chains, base = len(seeds[0]), first_row(start, block, thin)
    rows, store = min(rows_per_block(block, thin), capacity), jax.jit(jax.vmap(routine.store))
    noise = jax.eval_shape(noise_at, start, template_of(seeds, skip_axes=1))
    _, info, row = jax.eval_shape(routine.step, noise, own)
    nothing = jax.eval_shape(tally_of, info)

    def run_block(index: jax.Array, state: Progress) -> Progress:
        first = index * block
        low, high = jnp.maximum(start, first) - first, jnp.minimum(stop - first, block)
        offset = jnp.minimum(first // thin - base, capacity - rows)
        window = _Rows(block, rows, thin, (base + offset) * thin - first)

        def run_chain(seed: Seed, carry: PyTree) -> Progress:
            noise = jax.vmap(noise_at, (0, None))(first + jnp.arange(block, dtype=jnp.int32), seed)
            fresh = Progress(carry, zeros_of(nothing), zeros_of(row, rows))
            steps = _all_steps if straight else _some_steps
            done = steps(routine, noise, fresh, low, high, window)
            return done._replace(rows=store(done.rows))

        def merge(whole: jax.Array, new: jax.Array) -> jax.Array:
            if thin > 1 or capacity % block:  # the last block may overlap the one before
                fresh = jnp.arange(rows) >= first // thin - base - offset
                old = lax.dynamic_slice_in_dim(whole, offset, rows, 1)
                new = jnp.where(fresh.reshape(1, rows, *[1] * (new.ndim - 2)), new, old)
            return put(whole, new, offset, 1)

        carry, tally, recent, _ = over_chains(job, run_chain)(seeds, state.carry)
        stored = jax.tree.map(merge, state.rows, recent) if rows else state.rows
        return Progress(carry, jax.tree.map(jnp.add, state.tally, tally), stored)

    stored = empty_of(jax.eval_shape(routine.store, row), chains, capacity)
    state = Progress(carry, zeros_of(nothing, chains), stored)
    if one_block:  # less to compile
        return run_block(jnp.int32(0), state)
    return lax.fori_loop(start // block, -(-stop // block), run_block, state)


class _Rows(NamedTuple):
    """The draws that a block of so many steps stores."""

    block: int
    number: int
    thin: int
    begin: jax.Array
    """The first step of the first one, counted from the block's."""


def _some_steps(
    routine: Routine, noise: PyTree, first: Progress, low: Any, high: Any, rows: _Rows
) -> Progress:
    """Steps `low` to `high` of a block."""

    def run_step(index: jax.Array, state: Progress) -> Progress:
        carry, info, row = routine.step(_get(noise, index), state.carry)
        # Every step overwrites its draw's row, which is cheaper than asking whether to.
        slot = lax.div(index - rows.begin, jnp.int32(rows.thin))
        recent = put(state.rows, take(row, None), slot, 0) if rows.number else state.rows
        return Progress(carry, jax.tree.map(jnp.add, state.tally, tally_of(info)), recent)

    return lax.fori_loop(low, high, run_step, first)


def _all_steps(
    routine: Routine, noise: PyTree, first: Progress, low: Any, high: Any, rows: _Rows
) -> Progress:
    """The same in a loop of fixed length, for which an accelerator's host need not wait."""

    def run_step(state: PyTree, each: tuple[jax.Array, PyTree]) -> tuple[PyTree, PyTree]:
        (carry, tally), (taken, noise) = state, each
        moved, info, row = routine.step(noise, carry)
        after = moved, jax.tree.map(jnp.add, tally, tally_of(info))
        return select(taken, after, state), row

    step = outline(routine.traced_step(template_of(first.carry))[0], rules=False)
    fused = 0 if {"while", "scan"} & step.primitives else fused_steps(step.operations)
    index = jnp.arange(rows.block, dtype=jnp.int32)
    steps = lax.optimization_barrier((low <= index) & (index < high)), noise
    scan = functools.partial(_unrolled, fused) if fused else lax.scan
    (carry, tally), every = scan(jax.jit(run_step), first[:2], steps)
    last = rows.begin + rows.thin * jnp.arange(1, rows.number + 1, dtype=jnp.int32) - 1
    return Progress(carry, tally, take(every, jnp.clip(last, 0, rows.block - 1)))


def _unrolled(fused: int, step: Callable[..., PyTree], state: PyTree, steps: PyTree) -> PyTree:
    """`lax.scan`, written out. XLA's time to fuse a chain of steps grows with its square."""
    length, rows = len(jax.tree.leaves(steps)[0]), []
    for first in range(0, length, fused):
        recent = []
        for index in range(first, min(first + fused, length)):
            state, row = step(state, take(steps, index))
            recent.append(row)
        # Squeezed, since one kernel writes only arrays of one shape.
        ends = lax.optimization_barrier(jax.tree.map(jnp.squeeze, (state, recent)))
        state, recent = jax.tree.map(lambda x, like: x.reshape(like.shape), ends, (state, recent))
        rows += recent
    return state, jax.tree.map(lambda *each: jnp.stack(each), *rows)


def _is_straight(job: Job) -> bool:
    return not job.ragged and not policy().branches


def _get(tree: PyTree, index: jax.Array) -> PyTree:
    def get(x: jax.Array) -> jax.Array:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.clone(x)  # the key-reuse checker cannot tell that the index moves on
        return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)

    return jax.tree.map(get, tree)
