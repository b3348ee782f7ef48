"""A function of one chain or particle, mapped over many."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, take, template_of
from jaxmcmc.core.backend import on_cpu
from jaxmcmc.tracing.batching.loops import Lanes


def in_batches(
    function: Callable[..., PyTree], width: int, ragged: bool = False
) -> Callable[..., PyTree]:
    """`in_lanes`, at most `width` at a time. With 1, branches stay real and nothing is batched."""

    def mapped(*stacked: PyTree) -> PyTree:
        length = len(jax.tree.leaves(stacked)[0])
        if length == 1:
            return take(function(*take(stacked, 0)), None)
        if width == 1:
            return lax.map(lambda each: function(*each), stacked)
        batched, batches = in_lanes(function, ragged), -(-length // width)
        if batches == 1:
            return batched(*stacked)
        # Whole batches alone: a remainder would compile the function a second time.
        if padding := -length % batches:
            stacked = take(stacked, jnp.minimum(jnp.arange(length + padding), length - 1))
        split = jax.tree.map(lambda x: x.reshape(batches, len(x) // batches, *x.shape[1:]), stacked)
        results = lax.map(lambda each: batched(*each), split)
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:length], results)

    return mapped


def in_lanes(function: Callable[..., PyTree], ragged: bool = False) -> Callable[..., PyTree]:
    """Like `jax.vmap(function)`.

    If `ragged`, a CPU takes the last few lanes of a loop of loops one by one, so that they do not
    hold up the rest. That loop then compiles twice.
    """

    def mapped(*stacked: PyTree) -> PyTree:
        leaves = [jnp.moveaxis(x, 0, -1) for x in jax.tree.leaves(stacked)]
        closed, output = jax.make_jaxpr(function, return_shape=True)(*template_of(stacked, 1))
        width = leaves[0].shape[-1]
        lanes = Lanes(width, stragglers=width // 8 if ragged and on_cpu() else 0)
        results = lanes.evaluate(closed, leaves, [True] * len(closed.out_avals))
        return jax.tree.unflatten(
            jax.tree.structure(output), [jnp.moveaxis(x, -1, 0) for x in results]
        )

    return mapped
