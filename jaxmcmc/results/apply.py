"""A function of every draw, a batch of draws at a time."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, bytes_of, is_traced, take, template_of
from jaxmcmc.core.inputs import as_data, precision, require_memory, under_trace
from jaxmcmc.core.random import APPLYING, chain_seeds, key_of, key_template, seed_of
from jaxmcmc.tracing.batching import in_batches
from jaxmcmc.tracing.indexing import require_lookups_in_range
from jaxmcmc.tracing.staging import Staged, stage

_BATCH_NUMBERS, _WIDEST = 2**20, 4096
"""A batch's largest array, and its draws: enough to hide the cost of a call."""


def apply(
    function: Callable[..., PyTree],
    draws: PyTree,
    leading: tuple[int, ...],
    dtype: np.dtype,
    key: Any = None,
    data: PyTree = None,
    name: str = "fn",
) -> PyTree:
    """`function(key, draw, data)`, without those that are None, over the `leading` axes."""
    total, traced = math.prod(leading), is_traced((draws, key, data)) or under_trace()
    with contextlib.nullcontext() if traced else precision(dtype):
        templates, seeds = [template_of(draws, len(leading))], None
        if key is not None:
            templates, seeds = (
                [key_template(), *templates],
                chain_seeds(seed_of(key), APPLYING, total),
            )
        staged = stage(function, *templates, name=name, data=as_data(data, dtype), then=_arrays)
        width = min(max(_BATCH_NUMBERS // max(staged.trace.largest, 1), 1), _WIDEST, max(total, 1))
        if traced:
            rows = jax.tree.map(lambda x: x.reshape(total, *x.shape[len(leading) :]), draws)
            table = _mapped(width, staged, seeds, rows)
        else:
            if total:
                require_lookups_in_range(staged, take(draws, (0,) * len(leading)), name)
            table = _on_host(width, staged, seeds, draws, leading)
    return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), table)


def _arrays(result: PyTree) -> PyTree:
    return jax.tree.map(jnp.asarray, result)


@functools.partial(jax.jit, static_argnums=0)
def _mapped(width: int, staged: Staged, seeds: Any, rows: PyTree) -> PyTree:
    def one(seed: Any, draw: PyTree) -> PyTree:
        return staged(draw) if seed is None else staged(key_of(seed), draw)

    return in_batches(one, width)(seeds, rows)


def _on_host(
    width: int, staged: Staged, seeds: Any, draws: PyTree, leading: tuple[int, ...]
) -> PyTree:
    """Only a batch of draws is read at once, since they may lie on a disk."""
    total, draws = math.prod(leading), jax.tree.map(np.asarray, draws)
    advice = "Reduce within the function, or apply it to fewer draws."
    require_memory(total * bytes_of(staged.output), advice, "The values for every draw")
    table = jax.tree.map(lambda x: np.empty((total, *x.shape), x.dtype), staged.output)
    staged = jax.device_put(staged)

    def start(first: int) -> PyTree:
        index = np.minimum(np.arange(first, first + width), total - 1)
        rows = take(draws, np.unravel_index(index, leading))
        return _mapped(width, staged, take(seeds, index), rows)

    following = start(0) if total else None
    for first in range(0, total, width):  # JAX computes the next batch while this one is copied
        batch, following = following, start(first + width) if first + width < total else None
        for whole, part in zip(jax.tree.leaves(table), jax.tree.leaves(batch)):
            whole[first : first + width] = np.asarray(part)[: total - first]
    return table
