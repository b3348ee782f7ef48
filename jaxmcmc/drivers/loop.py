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

from jaxmcmc.core.arrays import PyTree, size_of, take, template_of, zeros_of
from jaxmcmc.core.hardware import on_cpu
from jaxmcmc.core.kernel import Info
from jaxmcmc.core.noise import Seed, Stream
from jaxmcmc.core.staging import stage

_COMMON = (np.uint32(0x243F6A88), np.uint32(0x85A308D3))  # any fixed seed serves

Tally = dict[str, dict[str, jax.Array]]
"""Counts of acceptances and faults, by Gibbs block ("" without blocks) and then by name."""


class Walk(NamedTuple):
    """What one chain does."""

    noise: Callable[[Stream], PyTree]
    step: Callable[[PyTree, PyTree], tuple[PyTree, Info, PyTree]]
    """From the noise and the carry to the next carry, the step's info and a row to record. It is
    called several times for its shapes, so jit it."""
    store: Callable[[PyTree], PyTree]
    """From a row to what is stored. It runs outside the inner loop, on a block of rows at once."""
    dtype: Any
    ragged: bool


def over_chains(
    function: Callable[..., PyTree], chains: int, one_by_one: bool = False, **axes: PyTree
) -> Callable[..., PyTree]:
    """Like `vmap`, except that a lone chain keeps real branches and scalar loops."""
    if chains > 1 and one_by_one:
        return lambda *arguments: lax.map(lambda each: function(*each), arguments)
    if chains > 1:
        return jax.vmap(function, **axes)
    return lambda *arguments: take(function(*take(arguments, 0)), None)


def _chain_axes(function: Callable[[Seed], PyTree], seeds: Seed) -> PyTree:
    """For each output, 0 if it depends on the chain's seed and None if all chains share it."""
    found = []
    watched = jax.custom_batching.custom_vmap(lambda seed, output: output)

    @watched.def_vmap
    def watch(chains: int, batched: PyTree, seed: Seed, output: PyTree) -> PyTree:
        found.append(batched[1])
        return output, batched[1]

    jax.eval_shape(jax.vmap(lambda seed: watched(seed, function(seed))), seeds)
    return jax.tree.map(lambda batched: 0 if batched else None, found[0])


def block_length(walk: Walk, carry: PyTree, limit: int) -> int:
    """As many steps as keep a block's arrays in cache, or on a GPU keep it busy."""
    chains = len(jax.tree.leaves(carry)[0])
    word = jax.ShapeDtypeStruct((), jnp.uint32)
    noise = stage(lambda n: walk.noise(Stream((n, n), n, walk.dtype)), word, name="noise")
    row = jax.eval_shape(walk.step, noise.output, template_of(carry, skip_axes=1))[2]
    store = stage(walk.store, row, name="keep")
    sizes = (size_of(noise.output), size_of(row) // 2, noise.trace.largest, store.trace.largest)
    per_step = chains * max(1, *sizes)
    cache = 2**14 if on_cpu() else 2**22
    length = min(max(cache // per_step, min(16, 2**20 // per_step), 1), 512)
    return min(1 << (length.bit_length() - 1), limit)


def rows_per_block(block: int, thin: int) -> int:
    return block if thin == 1 else (block - 1) // thin + 2


def first_row(start: Any, block: int, thin: int) -> Any:
    """The number of the draw that `advance` stores first."""
    return start // block * block // thin


def advance(
    walk: Walk,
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
    def own_noise(t: jax.Array, seed: Seed) -> PyTree:
        return walk.noise(Stream(seed, origin + t, walk.dtype, _COMMON))

    # Shared noise stays out of a batch, so the branches and loops that it steers stay real.
    batched = chains > 1 and not walk.ragged
    axes = _chain_axes(functools.partial(own_noise, start), seeds) if batched else 0
    step = jax.jit(over_chains(walk.step, chains, walk.ragged, in_axes=(axes, 0)))

    def noise_at(t: jax.Array) -> PyTree:
        return over_chains(functools.partial(own_noise, t), chains, out_axes=axes)(seeds)

    noise_at = jax.jit(noise_at)
    _, info, row = jax.eval_shape(step, jax.eval_shape(noise_at, start), carry)
    store = jax.jit(jax.vmap(jax.vmap(walk.store), in_axes=1))
    nothing = zeros_of(jax.eval_shape(_tally, info))
    blank = zeros_of(row, rows)

    def run_block(index: jax.Array, state: PyTree) -> PyTree:
        carry, tally, stored = state
        first = index * block
        noise = jax.vmap(noise_at)(first + jnp.arange(block, dtype=jnp.int32))
        offset = jnp.minimum(first // thin - base, capacity - rows)

        def run_step(t: jax.Array, state: PyTree) -> PyTree:
            carry, tally, recent = state
            carry, info, row = step(jax.tree.map(lambda x: _get(x, t - first), noise), carry)
            if rows:
                # Every step overwrites its draw's row, which is cheaper than asking whether to.
                slot = lax.div(t, jnp.int32(thin)) - base - offset
                recent = jax.tree.map(lambda a, x: _put(a, x[None], slot, 0), recent, row)
            return carry, jax.tree.map(jnp.add, tally, _tally(info)), recent

        low, high = jnp.maximum(start, first), jnp.minimum(stop, first + block)
        carry, counted, recent = lax.fori_loop(low, high, run_step, (carry, nothing, blank))
        tally = jax.tree.map(jnp.add, tally, counted)

        def merge(whole: jax.Array, new: jax.Array) -> jax.Array:
            if thin > 1 or capacity % block:  # the last block may overlap the one before
                fresh = jnp.arange(rows) >= first // thin - base - offset
                old = lax.dynamic_slice_in_dim(whole, offset, rows, 1)
                new = jnp.where(fresh.reshape(rows, *[1] * (new.ndim - 2)), new, old)
            return _put(whole, new, offset, 1)

        return carry, tally, jax.tree.map(merge, stored, store(recent)) if rows else stored

    stored = jax.tree.map(
        lambda x: lax.empty((chains, capacity, *x.shape[2:]), x.dtype), jax.eval_shape(store, blank)
    )
    if capacity == block and thin == 1 and starts_at_zero:  # one block, so less to compile
        return run_block(jnp.int32(0), (carry, nothing, stored))
    return lax.fori_loop(start // block, -(-stop // block), run_block, (carry, nothing, stored))


def _get(array: jax.Array, index: jax.Array) -> jax.Array:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.clone(array)  # the key-reuse checker cannot tell that the index moves on
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _put(array: jax.Array, update: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(array, update, index, axis, allow_negative_indices=False)


def _tally(info: Info) -> Tally:
    def number(event: jax.Array) -> jax.Array:
        return event.astype(jnp.int32) if event.dtype == bool else event

    blocks = info.blocks or {"": info}
    events = {name: each.faults | {"accepted": each.accepted} for name, each in blocks.items()}
    return jax.tree.map(number, events)
