"""A function of one chain or particle, mapped over many."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from jaxmcmc.core.arrays import PyTree, take, template_of
from jaxmcmc.core.backend import policy
from jaxmcmc.tracing.batching.loops import Lanes
from jaxmcmc.tracing.jaxpr import Primitive, Values, evaluate
from jaxmcmc.tracing.outline import outline

# Those that can be batched one at a time. A reference cannot, nor can a primitive whose rule looks
# across the batch, as Equinox's do.
_SAFE = {
    each.name
    for module in (primitives, lax, lax.linalg)
    for each in vars(module).values()
    if isinstance(each, Primitive)
} - {"get", "swap"} | {
    *("call_hi_primitive", "empty", "geqrf", "platform_index", "pvary"),
    *("jaxmcmc_flattenable", "jaxmcmc_padding", "jaxmcmc_retype"),
    *("random_clone", "random_gamma_grad", "random_poisson", "random_unwrap", "random_wrap"),
}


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
    """Like `jax.vmap(function)`, which it becomes if the function uses an unknown primitive.

    If `ragged`, a CPU takes the last few lanes of a loop of loops one by one, so that they do not
    hold up the rest. That loop then compiles twice.
    """

    def mapped(*stacked: PyTree) -> PyTree:
        jaxpr, output = jax.make_jaxpr(function, return_shape=True)(*template_of(stacked, 1))
        leaves = jax.tree.leaves(stacked)
        if outline(jaxpr, rules=False).primitives <= _SAFE:
            width = len(leaves[0])
            lanes = Lanes(width, stragglers=width // 8 if ragged and policy().branches else 0)
            results = lanes.evaluate(jaxpr, [jnp.moveaxis(x, 0, -1) for x in leaves], True)
            results = [jnp.moveaxis(x, -1, 0) for x in results]
        else:
            results = _by_vmap(functools.partial(evaluate, jaxpr), leaves)
        return jax.tree.unflatten(jax.tree.structure(output), results)

    return mapped


def _by_vmap(function: Callable[[Values], Values], stacked: Values) -> Values:
    try:
        return jax.vmap(function)(stacked)
    except Exception:  # it was traced alone, so only batching can have failed, as a callback may
        return lax.map(function, stacked)
