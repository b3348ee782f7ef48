"""Taking many points a batch at a time."""

from collections.abc import Callable

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, take
from jaxmcmc.core.backend import point_width
from jaxmcmc.tracing.staging import traces_in

BUFFER = 2**20
"""The most numbers in one array of a batch."""


def batch_width(functions: PyTree, size: int, cached: int | None = None) -> int:
    """For staged `functions` of points of `size` numbers."""
    largest = max(size, *(trace.largest for trace in traces_in(functions)))
    # A few at once even if each is large: they then share one pass over the data.
    return min(point_width(largest, cached), max(4, 2 ** (BUFFER // largest).bit_length() // 2))


def from_host(program: Callable[[PyTree], PyTree], items: PyTree, width: int) -> PyTree:
    """Call `program` on whole batches of the rows of `items`, and gather NumPy results."""
    length, results = len(jax.tree.leaves(items)[0]), None
    for start in range(0, length, width):
        whole = start + width <= length
        rows = slice(start, start + width) if whole else np.arange(start, start + width) % length
        batch = jax.tree.map(np.asarray, program(take(items, rows)))
        if results is None:
            results = jax.tree.map(lambda x: np.empty((length, *x.shape[1:]), x.dtype), batch)
        store(results, start, batch)
    return results


def store(buffers: PyTree, start: int, rows: PyTree) -> None:
    """Write as many `rows` as fit into NumPy `buffers`, from `start` on."""
    for buffer, x in zip(jax.tree.leaves(buffers), jax.tree.leaves(rows)):
        buffer[start : start + len(x)] = x[: len(buffer) - start]
