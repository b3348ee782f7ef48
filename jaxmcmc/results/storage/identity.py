"""Digests that are the same in every process, to tell whether a checkpoint is this job's."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping, Set
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.names import named_leaves
from jaxmcmc.tracing.staging import Trace

# An object's address, and the file and line that JAX appends to a function's name.
_LOCATION = re.compile(r"0x[0-9a-fA-F]{6,}| at .*:\d+$")


def digests(parts: Mapping[str, Any]) -> dict[str, str]:
    """For each part, a digest of its numbers, names and traces."""
    # Data is listed by every staged function, and inner traces by every caller.
    known: dict[int, tuple[Any, bytes]] = {}

    def digest(value: Any) -> bytes:
        if id(value) not in known:
            known[id(value)] = value, b""  # in case it refers to itself
            hashed = hashlib.sha256()
            for piece in pieces(value):
                hashed.update(piece)
            known[id(value)] = value, hashed.digest()
        return known[id(value)][1]

    def pieces(value: Any) -> list[Any]:
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            return _array(value)
        if isinstance(value, bytes):
            return [b"bytes", value]
        if isinstance(value, Set):
            return [b"set", *sorted(map(digest, value))]
        if (children := _children(value)) is not None:
            return [type(value).__name__.encode(), *map(digest, children)]
        text = getattr(value, "__qualname__", None) or repr(value)
        return [ascii(_LOCATION.sub("", value if isinstance(value, str) else text)).encode()]

    return {name: digest(part).hex() for name, part in parts.items()}


def _children(value: Any) -> list[Any] | None:
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, Mapping):
        return [frozenset(_Pair(*item) for item in value.items())]
    if isinstance(value, Trace):
        return [value.fingerprint, jax.tree.structure(value.output)]
    if isinstance(value, jax.tree_util.PyTreeDef):
        # What else a user's class holds shows in the traces, if it matters.
        return [name for name, _ in named_leaves(value.unflatten(range(value.num_leaves)))]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None if jax.tree_util.all_leaves([value]) else list(named_leaves(value))


@dataclasses.dataclass(eq=False)
class _Pair:
    key: Any
    value: Any


def _array(array: Any) -> list[Any]:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if array.dtype.kind == "O":
        return [b"objects"]
    flat = np.ascontiguousarray(array).reshape(-1)
    return [f"{array.dtype}{array.shape}".encode(), flat.view(np.uint8)]
