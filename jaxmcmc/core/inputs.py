"""Turning what users pass into checked arrays, on the host wherever possible."""

import contextlib
import dataclasses
import math
import numbers
import os
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, as_array, default_int, is_float, is_traced
from jaxmcmc.core.frame import Frame, keep_order
from jaxmcmc.core.names import named_leaves
from jaxmcmc.tracing.staging import Staged, stage

# Not uint32, which may be a random key.
_NARROW = (np.int8, np.uint8, np.int16, np.uint16, np.int32)
_ABSURD = 10**40
"""Below this, products of counts fit in a float, so callers can say what they would cost."""


def precision(dtype: Any) -> contextlib.AbstractContextManager[Any]:
    """Compute in `dtype`, float64 if None, in this thread alone."""
    chosen = np.dtype(np.float64 if dtype is None else dtype)
    if chosen not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64; got {chosen}.")
    return jax.enable_x64(bool(chosen == np.float64))


def under_trace() -> bool:
    """Whether the caller is inside `jit`, `scan` or the like, even with no traced arguments."""
    return is_traced(jax.device_put(np.int32(0)))


def count(value: Any, name: str, least: int = 1) -> int:
    if is_traced(value):
        raise TypeError(f"{name} sets an array's shape, so it must be a Python int, not a tracer.")
    if isinstance(value, int | float) and _ABSURD < abs(value) < math.inf:
        raise ValueError(f"{name} has more than 40 digits, and no machine could count that far.")
    number = np.asarray(float(value) if type(value) is int and abs(value) > 2**62 else value)
    if number.shape or number.dtype.kind not in "iuf" or not float(number).is_integer():
        raise TypeError(f"{name} must be a whole number; got {value!r}.")
    if number < least:
        raise ValueError(f"{name} must be at least {least}; got {value}.")
    return int(number)


def total_memory() -> int:
    if not hasattr(os, "sysconf"):  # Windows refuses the allocation itself
        return sys.maxsize
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def require_memory(needed: int, advice: str, what: str = "The draws") -> None:
    """Refuse now what would otherwise be killed later: the system hands out memory on first use."""
    if needed > 0.8 * (total := total_memory()):
        raise ValueError(
            f"{what} would take {needed / 2**30:,.1f} GiB, and this machine has "
            f"{total / 2**30:,.1f} GiB of memory in all. {advice}"
        )


def as_data(data: PyTree, dtype: np.dtype | None = None) -> PyTree:
    """Numbers and lists of them as arrays, and a table as a `Frame`. Other leaves stay as is.

    With a `dtype`, floats are cast to it and narrow integers follow the precision: they overflow
    silently, and their mean, log or quotient is float32 even in float64 mode.
    """

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
            raise ValueError("JAX ignores masks. Pass the values and the mask as separate data.")
        fields = leaf.dtype.names if isinstance(leaf, np.ndarray) else None
        if names := fields or list(getattr(leaf, "columns", ())):
            if len(set(names)) < len(names):
                raise ValueError(f"Two columns of the data have one name: {names}.")
            return Frame({name: convert(leaf[name]) for name in names})
        if not isinstance(leaf, jax.Array):
            if not (isinstance(leaf, numbers.Number | list | range) or hasattr(leaf, "__array__")):
                return leaf
            array = np.asarray(leaf)
            if array.dtype.kind not in "biufc":
                return leaf
            leaf = _narrow(array)
        if dtype is None:
            return leaf
        if leaf.dtype in _NARROW and leaf.dtype != default_int():
            return as_array(leaf, default_int())
        return as_array(leaf, dtype) if is_float(leaf.dtype) and leaf.dtype != dtype else leaf

    return jax.tree.map(convert, keep_order(data), is_leaf=lambda node: bool(list_shape(node)))


def list_shape(node: Any) -> tuple[int, ...] | None:
    """The shape of a number or of a rectangular nest of lists of numbers; else None."""
    if isinstance(node, numbers.Number):
        return ()
    if not isinstance(node, list) or len(shapes := set(map(list_shape, node))) != 1:
        return None
    inner = shapes.pop()
    return None if inner is None else (len(node), *inner)


def _narrow(array: np.ndarray) -> np.ndarray:
    """In a dtype that JAX has at its current precision."""
    narrow = as_array(array, jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
    if array.dtype.kind in "iu" and narrow.dtype != array.dtype and np.any(narrow != array):
        raise ValueError(f"Some integers do not fit in {default_int()}. Use float64 precision.")
    return narrow


def as_position(position: PyTree) -> PyTree:
    """Arrays of real numbers. A function in a module's field becomes part of the structure."""

    def fix_function(path: tuple[Any, ...], leaf: Any) -> Any:
        in_field = any(isinstance(entry, jax.tree_util.GetAttrKey) for entry in path)
        return jax.tree_util.Partial(leaf) if in_field and callable(leaf) else leaf

    if any(map(callable, jax.tree.leaves(position))):
        position = jax.tree.map_with_path(fix_function, position)
    leaves = []
    for name, leaf in named_leaves(position):
        array = leaf if is_traced(leaf) else np.asarray(leaf)
        if not is_float(array.dtype) and array.dtype.kind not in "biu":
            hint = " Register its class with jax.tree_util.register_dataclass."
            raise TypeError(
                f"init must hold real numbers, but {name!r} is {leaf!r}."
                + hint * dataclasses.is_dataclass(leaf)
            )
        leaves.append(array if is_traced(array) else _narrow(array))
    if not any(leaf.size for leaf in leaves):
        raise ValueError("init holds no numbers. Give a starting position, such as 0.0.")
    return jax.tree.unflatten(jax.tree.structure(position), leaves)


def stage_density(
    logdensity: Callable[..., Any], template: PyTree, data: PyTree, dtype: np.dtype
) -> Staged:
    def scalar(lp: Any) -> jax.Array:
        if not isinstance(lp, jax.Array | np.ndarray | float | int | np.generic):
            raise TypeError(f"logdensity must return one number, not {type(lp).__name__}.")
        if jnp.shape(lp) != ():
            raise ValueError(
                "logdensity must return one number (a scalar), but returned shape "
                f"{jnp.shape(lp)}. Add up its terms with jnp.sum."
            )
        if jnp.result_type(lp).kind in "bc":
            raise TypeError(f"logdensity must return a real number, not {jnp.result_type(lp)}.")
        return jnp.asarray(lp, dtype)

    staged = stage(logdensity, template, name="logdensity", data=data, then=scalar)
    return staged.with_free_numbers()


def nan_in(data: PyTree) -> str | None:
    """The name of the first array in `data` that holds a NaN."""
    for name, leaf in named_leaves({"data": keep_order(data)}):
        concrete = isinstance(leaf, np.ndarray | jax.Array) and not is_traced(leaf)
        if concrete and is_float(leaf.dtype) and np.isnan(np.asarray(leaf)).any():
            return name
    return None
