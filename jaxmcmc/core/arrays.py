"""Small array helpers that work on the host and under a trace."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.backend import policy

PyTree = Any


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def namespace(tree: PyTree) -> Any:
    """NumPy for concrete values, which saves compiling each small operation; else jax.numpy."""
    return jnp if is_traced(tree) else np


def as_array(value: Any, dtype: Any = None) -> Any:
    """On the host, a view of its own, of which JAX has no old conversion (see `conversions`)."""
    return jnp.asarray(value, dtype) if is_traced(value) else np.asarray(value, dtype).view()


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def default_float() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def float_for(leaves: Iterable[Any]) -> np.dtype:
    """The widest of their floats, and at least float32; the default if they have none."""
    floats = [leaf.dtype for leaf in leaves if is_float(leaf.dtype)]
    return jnp.result_type(np.float32, *floats) if floats else default_float()


def is_numeric_array(x: Any) -> bool:
    return isinstance(x, jax.Array) or (isinstance(x, np.ndarray) and x.dtype.kind not in "OSUMm")


def default_int() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.int64))


def template_of(tree: PyTree, skip_axes: int = 0) -> PyTree:
    """Shapes and dtypes alone, without the first `skip_axes` axes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[skip_axes:], x.dtype), tree)


def zeros_of(template: PyTree, *leading: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((*leading, *x.shape), x.dtype), template)


def blank_of(template: PyTree, *leading: int) -> PyTree:
    """`zeros_of`, on the host."""
    return jax.tree.map(lambda x: np.zeros((*leading, *x.shape), x.dtype), template)


def empty_of(template: PyTree, *leading: int) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.empty((*leading, *x.shape), x.dtype), template)


def stacked(template: PyTree, *leading: int) -> PyTree:
    """The template with further leading axes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), template)


def size_of(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def bytes_of(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def repeat(tree: PyTree, *counts: int) -> PyTree:
    """Add leading axes of so many copies; on the host they share their memory."""
    xp = namespace(tree)
    return jax.tree.map(lambda x: xp.broadcast_to(x, (*counts, *x.shape)), tree)


def take(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)


def put(tree: PyTree, update: PyTree, index: Any, axis: int) -> PyTree:
    """With `update` written along an axis, from `index` on."""
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda x, new: write(x, new, index, axis), tree, update)


def select(condition: Any, chosen: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def branch(condition: Any, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`select` for a scalar. On a CPU, outside `vmap`, a real branch that can be predicted."""
    if not is_traced(condition):
        return chosen if condition else otherwise
    if not policy().branches:
        return select(condition, chosen, otherwise)
    first, second = (lambda a, _: jax.lax.optimization_barrier(a)), (lambda _, b: b)
    return jax.lax.cond(condition, first, second, chosen, otherwise)


def computed_once[T](tree: T) -> T:
    """XLA for a CPU repeats cheap operations in every fusion that reads them, but not past this."""
    return jax.lax.optimization_barrier(tree) if policy().branches else tree


def cond[T](condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond`, or on the host an `if`."""
    if is_traced(condition):
        return jax.lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def when[T](condition: jax.Array, update: Callable[[T], T], state: T) -> T:
    """`update(state)` if the condition holds. Unlike a branch, this loop of at most one turn is
    skipped under `vmap` too, if no member of the batch needs it."""
    return jax.lax.fori_loop(0, condition.astype(np.int32), lambda _, old: update(old), state)


@functools.cache
def where_they_lie[T](function: Callable[..., T], *static: Any) -> Callable[..., T]:
    """`function` of `static` and some arrays, compiled if any is on a device, to spare a copy."""
    plain = functools.partial(function, *static)
    compiled = jax.jit(plain)

    def call(*arrays: PyTree) -> T:
        on_device = any(isinstance(x, jax.Array) for x in jax.tree.leaves(arrays))
        return (compiled if on_device and not is_traced(arrays) else plain)(*arrays)

    return call


def fetched[T](tree: T) -> T:
    """On the host, with all the copies made at once. Traced values stay as they are."""
    if is_traced(tree):
        return tree
    for x in jax.tree.leaves(tree) if not policy().branches else ():
        if isinstance(x, jax.Array):
            x.copy_to_host_async()
    return jax.tree.map(np.asarray, tree)


def matmul(a: Any, b: Any) -> Any:
    """A product at full precision."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a @ b
    return jnp.matmul(a, b, precision=policy().matmul_precision)
