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
from jaxmcmc.core.backend import on_cpu
from jaxmcmc.core.random import Seed, Stream
from jaxmcmc.core.transition import Info
from jaxmcmc.engine.batching import lanes, over_chains
from jaxmcmc.engine.job import Job
from jaxmcmc.tracing.staging import stage

_COMMON = (np.uint32(0x243F6A88), np.uint32(0x85A308D3))  # any fixed seed serves
_STRETCH = 16

Tally = dict[str, dict[str, jax.Array]]
"""Counts of acceptances and faults, by Gibbs block ("" without blocks) and then by name."""


class Routine(NamedTuple):
    """What one chain does."""

    noise: Callable[[Stream], PyTree]
    step: Callable[[PyTree, PyTree], tuple[PyTree, Info, PyTree]]
    """From the noise and the carry to the next carry, the step's info and a row to record. It is
    called several times for its shapes, so jit it."""
    store: Callable[[PyTree], PyTree]
    """From a row to what is stored. It runs outside the inner loop, on a block of rows at once."""
    job: Job


def block_length(routine: Routine, carry: PyTree, limit: int) -> int:
    """As many steps as keep a block's arrays in cache, or on a GPU keep it busy."""
    chains = len(jax.tree.leaves(carry)[0])
    word = jax.ShapeDtypeStruct((), jnp.uint32)
    noise = stage(
        lambda n: routine.noise(Stream((n, n), n, routine.job.target.dtype)), word, name="noise"
    )
    row = jax.eval_shape(routine.step, noise.output, template_of(carry, skip_axes=1))[2]
    store = stage(routine.store, row, name="keep")
    sizes = (size_of(noise.output), size_of(row) // 2, noise.trace.largest, store.trace.largest)
    size, cache = max(1, *sizes), 2**14 if on_cpu() else 2**22
    length = min(max(cache // (lanes(routine.job, chains) * size), 16), 512)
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
    carry: PyTree,
    start: Any,
    stop: Any,
    *,
    block: int,
    capacity: int,
    thin: int = 1,
    origin: Any = 0,
) -> tuple[PyTree, Tally, PyTree]:
    """Take steps `start` to `stop` of a group of chains, on the noise of `origin` steps later.

    Returns the carry, the tally and `capacity` rows from `first_row` on, all with a leading chain
    axis. Only the rows whose last step was taken in this call are meaningful.
    """
    chains, starts_at_zero = len(seeds[0]), isinstance(start, int) and start == 0
    start, stop = jnp.asarray(start, jnp.int32), jnp.asarray(stop, jnp.int32)
    rows, base = min(rows_per_block(block, thin), capacity), first_row(start, block, thin)

    @jax.jit
    def noise_at(t: jax.Array, seed: Seed) -> PyTree:
        return routine.noise(Stream(seed, origin + t, routine.job.target.dtype, _COMMON))

    seed, own = template_of((seeds, carry), skip_axes=1)
    _, info, row = jax.eval_shape(routine.step, jax.eval_shape(noise_at, start, seed), own)
    store, nothing = jax.jit(jax.vmap(routine.store)), jax.eval_shape(_tally, info)
    stretch = 1 if on_cpu() or routine.job.ragged else min(block, _STRETCH)

    def run_block(index: jax.Array, state: PyTree) -> PyTree:
        first = index * block
        low, high = jnp.maximum(start, first), jnp.minimum(stop, first + block)
        offset = jnp.minimum(first // thin - base, capacity - rows)

        def run_chain(seed: Seed, carry: PyTree) -> PyTree:
            noise = jax.vmap(noise_at, (0, None))(first + jnp.arange(block, dtype=jnp.int32), seed)

            def run_step(t: jax.Array, state: PyTree, keep: Callable[..., PyTree]) -> PyTree:
                carry, tally, recent = state
                moved, info, row = routine.step(_get(noise, t - first), carry)
                if rows:
                    # Every step overwrites its draw's row, which is cheaper than asking whether to.
                    slot = lax.div(t, jnp.int32(thin)) - base - offset
                    recent = _put(recent, take(keep(row, _get(recent, slot)), None), slot, 0)
                counted = jax.tree.map(jnp.add, tally, _tally(info))
                return *keep((moved, counted), (carry, tally)), recent

            fresh = carry, zeros_of(nothing), zeros_of(row, rows)
            carry, tally, recent = _steps(low, high, run_step, fresh, stretch)
            return carry, tally, store(recent)

        def merge(whole: jax.Array, new: jax.Array) -> jax.Array:
            if thin > 1 or capacity % block:  # the last block may overlap the one before
                fresh = jnp.arange(rows) >= first // thin - base - offset
                old = lax.dynamic_slice_in_dim(whole, offset, rows, 1)
                new = jnp.where(fresh.reshape(1, rows, *[1] * (new.ndim - 2)), new, old)
            return _put(whole, new, offset, 1)

        carry, tally, recent = over_chains(routine.job, run_chain)(seeds, state[0])
        stored = jax.tree.map(merge, state[2], recent) if rows else state[2]
        return carry, jax.tree.map(jnp.add, state[1], tally), stored

    kept = jax.eval_shape(routine.store, row)
    stored = jax.tree.map(lambda x: lax.empty((chains, capacity, *x.shape), x.dtype), kept)
    state = carry, zeros_of(nothing, chains), stored
    if capacity == block and thin == 1 and starts_at_zero:  # one block, so less to compile
        return run_block(jnp.int32(0), state)
    return lax.fori_loop(start // block, -(-stop // block), run_block, state)


def _steps(low: Any, high: Any, step: Callable[..., PyTree], state: PyTree, stretch: int) -> PyTree:
    """A loop of `step(t, state, keep)`, in which `keep(new, old)` picks what a step leaves behind.

    The host waits for a GPU at each turn of a loop of unknown length, but not of a fixed stretch.
    The steps that fill up the last stretch leave nothing behind.
    """
    if stretch == 1:
        return lax.fori_loop(low, high, lambda t, state: step(t, state, lambda new, _: new), state)

    def run_stretch(index: jax.Array, state: PyTree) -> PyTree:
        def masked(state: PyTree, t: jax.Array) -> tuple[PyTree, None]:
            return step(jnp.minimum(t, high - 1), state, functools.partial(select, t < high)), None

        return lax.scan(masked, state, low + index * stretch + lax.iota(np.int32, stretch))[0]

    return lax.fori_loop(0 * low, -((low - high) // stretch), run_stretch, state)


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
