"""The one stepping loop, which all three interfaces compile.

An outer loop draws the noise of a block of steps at once and an inner loop spends it. XLA turns a
small inner loop into a single kernel. Blocks lie at fixed step numbers, so cutting a run into
calls changes no bit of it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import PyTree, select, size_of, take, template_of, zeros_of
from jaxmcmc.core.backend import batch_width, policy
from jaxmcmc.core.random import MAX_STEPS, Seed, Stream
from jaxmcmc.core.target import Point
from jaxmcmc.core.transition import Info
from jaxmcmc.engine.batching import over_chains
from jaxmcmc.engine.job import Job
from jaxmcmc.tracing.staging import Staged, stage

EXACT_STEPS = {np.dtype(np.float32): 2**12, np.dtype(np.float64): MAX_STEPS}
"""Shares of acceptance are rounded so that this many add up exactly, wherever a run is cut."""

_FIXED_STEPS = 16

Tally = dict[str, dict[str, jax.Array]]
"""Counts of acceptances and faults, by Gibbs block ("" without blocks) and then by name."""


class Routine(NamedTuple):
    """What one chain does."""

    noise: Callable[[Stream, jax.Array], PyTree]
    """From a step's stream and its number."""
    step: Callable[[PyTree, PyTree], tuple[PyTree, Info, PyTree]]
    """From the noise and the carry to the next carry, the step's info and a row to record. It is
    called several times for its shapes, so jit it."""
    store: Callable[[PyTree], PyTree]
    """From a row to what is stored. It runs outside the inner loop, on a block of rows at once."""
    job: Job


class Progress(NamedTuple):
    carry: PyTree
    tally: Tally
    rows: PyTree


def moving(job: Job, tuning: PyTree) -> Routine:
    """The kernel's moves. The carry is a point, and what is stored is a draw and its stats."""
    kernel, target = job.kernel, job.target

    @jax.jit
    def step(noise: PyTree, point: Point) -> tuple[Point, Info, PyTree]:
        point, info = kernel.move(target, noise, point, tuning)
        stats = info.stats | ({} if point.lp is None else {"lp": point.lp})
        return point, _summable(info), (point.x, stats)

    return Routine(
        lambda stream, _: kernel.noise(target, stream, tuning),
        step,
        lambda row: (job.kept(row[0]), row[1]),
        job,
    )


def watched(
    routine: Routine,
    points: Point,
    observe: Callable[[Point, Info], PyTree],
    room: int,
    slot: Callable[[jax.Array], jax.Array],
) -> tuple[Routine, tuple[Point, PyTree]]:
    """Moves whose carry also has `room` rows for what `observe` sees. Step t fills `slot(t)`."""

    @jax.jit
    def step(noise: PyTree, carry: tuple[Point, PyTree]) -> tuple[PyTree, Info, PyTree]:
        (own, index), (point, seen) = noise, carry
        point, info, row = routine.step(own, point)
        return (point, _put(seen, take(observe(point, info), None), index, 0)), info, row

    point, info, _ = jax.eval_shape(routine.step, _noise_of(routine).output, template_of(points, 1))
    seen = zeros_of(jax.eval_shape(observe, point, info), len(points.lp), room)
    watching = routine._replace(noise=lambda s, t: (routine.noise(s, t), slot(t)), step=step)
    return watching, (points, seen)


def _noise_of(routine: Routine) -> Staged:
    def noise(t: jax.Array) -> PyTree:
        word = t.astype(np.uint32)
        return routine.noise(Stream((word, word), t, routine.job.target.dtype), t)

    return stage(noise, jax.ShapeDtypeStruct((), np.int32), name="noise")


def block_length(routine: Routine, carry: PyTree, limit: int) -> int:
    """As many steps as keep a block's arrays in cache, or on a GPU keep it busy."""
    chains = len(jax.tree.leaves(carry)[0])
    noise = _noise_of(routine)
    row = jax.eval_shape(routine.step, noise.output, template_of(carry, skip_axes=1))[2]
    store = stage(routine.store, row, name="keep")
    sizes = (size_of(noise.output), size_of(row) // 2, noise.trace.largest, store.trace.largest)
    size, cache = max(1, *sizes), policy().block_numbers
    # Steps with loops of their own cost far more than their noise, and gain little from a block.
    cost = routine.job.cost
    length = min(max(cache // (batch_width(cost, chains) * size), 16), 32 if cost.ragged else 512)
    length = min(length, max(1, max(cache, 2**20) // (chains * size)))
    return min(1 << (length.bit_length() - 1), limit)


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
    chains, starts_at_zero = len(seeds[0]), isinstance(start, int) and start == 0
    start, stop = jnp.asarray(start, jnp.int32), jnp.asarray(stop, jnp.int32)
    rows, base = min(rows_per_block(block, thin), capacity), first_row(start, block, thin)

    @jax.jit
    def noise_at(t: jax.Array, seed: Seed) -> PyTree:
        return routine.noise(Stream(seed, origin + t, routine.job.target.dtype, common), t)

    seed, own = template_of((seeds, carry), skip_axes=1)
    _, info, row = jax.eval_shape(routine.step, jax.eval_shape(noise_at, start, seed), own)
    store, nothing = jax.jit(jax.vmap(routine.store)), jax.eval_shape(_tally, info)
    together = 1 if policy().branches or routine.job.ragged else min(block, _FIXED_STEPS)

    def run_block(index: jax.Array, state: Progress) -> Progress:
        first = index * block
        low, high = jnp.maximum(start, first), jnp.minimum(stop, first + block)
        offset = jnp.minimum(first // thin - base, capacity - rows)

        def run_chain(seed: Seed, carry: PyTree) -> Progress:
            noise = jax.vmap(noise_at, (0, None))(first + jnp.arange(block, dtype=jnp.int32), seed)

            def run_step(t: jax.Array, state: Progress, keep: Callable[..., PyTree]) -> Progress:
                carry, tally, recent = state
                moved, info, row = routine.step(_get(noise, t - first), carry)
                if rows:
                    # Every step overwrites its draw's row, which is cheaper than asking whether to.
                    slot = lax.div(t, jnp.int32(thin)) - base - offset
                    recent = _put(recent, take(keep(row, _get(recent, slot)), None), slot, 0)
                counted = jax.tree.map(jnp.add, tally, _tally(info))
                return Progress(keep(moved, carry), keep(counted, tally), recent)

            fresh = Progress(carry, zeros_of(nothing), zeros_of(row, rows))
            carry, tally, recent = _steps(low, high, run_step, fresh, together)
            return Progress(carry, tally, store(recent))

        def merge(whole: jax.Array, new: jax.Array) -> jax.Array:
            if thin > 1 or capacity % block:  # the last block may overlap the one before
                fresh = jnp.arange(rows) >= first // thin - base - offset
                old = lax.dynamic_slice_in_dim(whole, offset, rows, 1)
                new = jnp.where(fresh.reshape(1, rows, *[1] * (new.ndim - 2)), new, old)
            return _put(whole, new, offset, 1)

        carry, tally, recent = over_chains(routine.job, run_chain)(seeds, state.carry)
        stored = jax.tree.map(merge, state.rows, recent) if rows else state.rows
        return Progress(carry, jax.tree.map(jnp.add, state.tally, tally), stored)

    kept = jax.eval_shape(routine.store, row)
    stored = jax.tree.map(lambda x: lax.empty((chains, capacity, *x.shape), x.dtype), kept)
    state = Progress(carry, zeros_of(nothing, chains), stored)
    if capacity == block and thin == 1 and starts_at_zero:  # one block, so less to compile
        return run_block(jnp.int32(0), state)
    return lax.fori_loop(start // block, -(-stop // block), run_block, state)


def _steps(
    low: Any, high: Any, step: Callable[..., PyTree], state: PyTree, together: int
) -> PyTree:
    """A loop of `step(t, state, keep)`, in which `keep(new, old)` picks what a step leaves behind.

    The host waits for a GPU at each turn of a loop of unknown length, but not of one of fixed
    length, so steps go `together`. Those that fill up the last such loop leave nothing behind.
    """
    if together == 1:
        return lax.fori_loop(low, high, lambda t, state: step(t, state, lambda new, _: new), state)

    def run_together(index: jax.Array, state: PyTree) -> PyTree:
        def masked(state: PyTree, t: jax.Array) -> tuple[PyTree, None]:
            return step(jnp.minimum(t, high - 1), state, functools.partial(select, t < high)), None

        return lax.scan(masked, state, low + index * together + lax.iota(np.int32, together))[0]

    return lax.fori_loop(0 * low, -((low - high) // together), run_together, state)


def _get(tree: PyTree, index: jax.Array) -> PyTree:
    def get(x: jax.Array) -> jax.Array:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.clone(x)  # the key-reuse checker cannot tell that the index moves on
        return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)

    return jax.tree.map(get, tree)


def _put(tree: PyTree, update: PyTree, index: jax.Array, axis: int) -> PyTree:
    def put(x: jax.Array, new: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(x, new, index, axis, allow_negative_indices=False)

    return jax.tree.map(put, tree, update)


def _tally(info: Info) -> Tally:
    def number(event: jax.Array) -> jax.Array:
        return event.astype(jnp.int32) if event.dtype == bool else event

    blocks = info.blocks or {"": info}
    events = {name: each.faults | {"accepted": each.accepted} for name, each in blocks.items()}
    return jax.tree.map(number, events)


def _summable(info: Info) -> Info:
    def rounded(share: Any) -> Any:
        if (dtype := jnp.result_type(share)) not in EXACT_STEPS:
            return share
        grid = 2 ** (np.finfo(dtype).nmant + 1) / EXACT_STEPS[dtype]
        return jnp.round(share * grid) / grid

    blocks = info.blocks and {name: _summable(each) for name, each in info.blocks.items()}
    return info.replace(accepted=jax.tree.map(rounded, info.accepted), blocks=blocks)
