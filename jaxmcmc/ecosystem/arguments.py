"""A model's arguments at the run's precision."""

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import default_float, default_int, is_float


def at_precision(node: Any) -> Any:
    """`node` with its arrays in the run's precision, and otherwise as the user gave it.

    `jax.tree.map` would sort dicts, and the model may use concrete arrays for shapes.
    """
    if isinstance(node, np.ndarray | np.generic | jax.Array):
        narrow = jnp.issubdtype(node.dtype, jnp.integer) and node.dtype.itemsize < 4
        dtype = default_int() if narrow or node.dtype == np.int32 else node.dtype
        dtype = default_float() if is_float(node.dtype) else dtype
        with jax.ensure_compile_time_eval():
            return node if dtype == node.dtype else node.astype(dtype)
    children, rebuild = _open(node)
    converted = list(map(at_precision, children))
    return node if all(map(operator.is_, converted, children)) else rebuild(converted)


def _open(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """What a container holds, and a function that makes one like it from other contents."""

    def refill(children: list[Any]) -> Any:
        clone = copy.copy(node)
        contents = clone if isinstance(node, dict) else vars(clone)
        for name, child in zip(list(contents), children):
            contents[name] = child
        return clone

    if isinstance(node, dict):
        return list(node.values()), refill
    if type(node) in (frozendict, MappingProxyType):
        return list(node.values()), lambda children: type(node)(dict(zip(node, children)))
    if jax.tree_util.all_leaves([node]) or isinstance(node, Mapping):
        is_record = isinstance(node, SimpleNamespace) or dataclasses.is_dataclass(type(node))
        return list(getattr(node, "__dict__", {}).values()) if is_record else [], refill
    children, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
    return children, functools.partial(jax.tree.unflatten, structure)
