"""Pytrees of arrays as rows of bytes. A row holds one draw of every leaf, so a table only grows."""

import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.results.storage.trees import Node, build, describe

BUFFER_BYTES = 2**25
"""Rows pass through memory this many bytes at a time."""

_MAPPED_BYTES = 2**27
"""Larger tables stay on disk."""


class Table(NamedTuple):
    tree: Node
    """Each leaf has its dtype, its shape in one row, and its offset in the row."""
    axis: int
    """Where the row number goes in each array's shape."""
    row_bytes: int
    offset: int
    rows: int = 0
    crc32: int = 0

    @classmethod
    def of(cls, arrays: PyTree, axis: int, offset: int) -> Table:
        """An empty table for arrays like these."""
        used, widest = 0, 1

        def place(x: Any) -> dict[str, Any]:
            nonlocal used, widest
            shape, size = [*x.shape[:axis], *x.shape[axis + 1 :]], x.dtype.itemsize
            start, widest = _aligned(used, size), max(widest, size)
            used = start + math.prod(shape) * size
            return {"dtype": x.dtype.name, "shape": shape, "offset": start}

        tree = describe(arrays, place)
        return cls(tree, axis, _aligned(used, widest), _aligned(offset, 16))

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.row_bytes

    @property
    def buffer_rows(self) -> int:
        return max(1, BUFFER_BYTES // max(1, self.row_bytes))

    def pack(self, arrays: PyTree) -> Iterator[np.ndarray]:
        """The arrays as bytes, shaped (row, byte), a buffer at a time."""
        leaves, places = jax.tree.leaves(arrays), list(_places(self.tree))
        rows = leaves[0].shape[self.axis] if leaves else 0
        for first in range(0, rows, self.buffer_rows):
            packed = np.zeros((min(self.buffer_rows, rows - first), self.row_bytes), np.uint8)
            span = (slice(None),) * self.axis + (slice(first, first + len(packed)),)
            for place, leaf in zip(places, leaves, strict=True):
                _copy(np.asarray(leaf)[span], self._column(packed, place))
            yield packed

    def extended(self, packed: np.ndarray) -> Table:
        crc32 = zlib.crc32(packed.ravel().data, self.crc32)
        return self._replace(rows=self.rows + len(packed), crc32=crc32)

    def unpack(self, source: Any) -> PyTree:
        """The arrays in a buffer that holds the table: copies, or views if it is large."""
        size = self.end - self.offset
        flat = np.frombuffer(source, np.uint8)[self.offset : self.end]
        packed = flat.reshape(self.rows, self.row_bytes)
        columns = build(self.tree, lambda place: self._column(packed, place))
        if size > _MAPPED_BYTES:
            return columns
        return jax.tree.map(lambda x: _copy(x, np.empty(x.shape, x.dtype)), columns)

    def _column(self, packed: np.ndarray, place: dict[str, Any]) -> np.ndarray:
        dtype, shape, start = np.dtype(place["dtype"]), place["shape"], place["offset"]
        if not (jnp.issubdtype(dtype, jnp.number) or dtype.kind == "b"):
            raise TypeError(f"Only numbers are stored, not {dtype}.")
        own = packed[:, start : start + math.prod(shape) * dtype.itemsize]
        return np.moveaxis(own.view(dtype).reshape(len(packed), *shape), 0, self.axis)


def _copy(source: np.ndarray, into: np.ndarray) -> np.ndarray:
    """A few chains at a time: swapping the axes of a whole large array falls out of the cache."""
    step = max(16, 2**15 * len(source) // max(1, source.size)) if source.ndim > 1 else 2**62
    new, old = into, source
    if old.dtype == new.dtype and _holds_vectors(old) and _holds_vectors(new):
        # NumPy copies a short vector faster as one item.
        new, old = (x.reshape(*x.shape[:2], -1).view(f"V{x[0, 0].nbytes}") for x in (new, old))
    for first in range(0, len(old), step):
        new[first : first + step] = old[first : first + step]
    return into


def _holds_vectors(x: np.ndarray) -> bool:
    return x.ndim > 2 and x.size > 0 and x[0, 0].flags.c_contiguous


def _places(node: Node) -> Iterator[dict[str, Any]]:
    if node is not None and "node" not in node:
        yield node
    elif node is not None:
        for _, child in node["children"]:
            yield from _places(child)


def _aligned(offset: int, size: int) -> int:
    return -(-offset // size) * size
