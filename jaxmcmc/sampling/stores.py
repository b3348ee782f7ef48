"""Where `sample` keeps its draws: in memory, or in a checkpoint file.

A store has the tables "warmup" and "draws". The driver asks for a `window` of rows shaped
(chain, row, ...), fills it, and hands it back to `append`.
"""

import os

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, bytes_of, take
from jaxmcmc.core.inputs import require_memory, total_memory
from jaxmcmc.results.storage.checkpoint import Checkpoint
from jaxmcmc.results.storage.tables import BUFFER_BYTES
from jaxmcmc.results.storage.trees import recast

_ADVICE = "Store fewer draws with `thin`, or less of each draw with `keep`"


def allocate(row: PyTree, chains: int, rows: int) -> PyTree:
    return jax.tree.map(lambda x: np.empty((chains, rows, *x.shape), x.dtype), row)


class InMemory:
    checkpoint: Checkpoint | None = None
    shortest_segment = 1.0
    """In seconds. Threads wait for one another at the end of a segment."""

    def __init__(self, chains: int) -> None:
        self.chains = chains
        self._tables: dict[str, PyTree] = {}

    def require_room(self, row: PyTree, rows: int, besides: int = 0) -> None:
        needed = self.chains * (rows * bytes_of(row) + besides)
        require_memory(needed, f"{_ADVICE}, or keep them on disk with `checkpoint`.")

    def most_rows(self, row: PyTree) -> int:
        """How far a table can grow. Growing takes a copy."""
        return int(0.4 * total_memory()) // max(1, self.chains * bytes_of(row))

    def reserve(self, name: str, row: PyTree, rows: int) -> None:
        earlier, self._tables[name] = self._tables.get(name), allocate(row, self.chains, rows)
        for old, new in zip(jax.tree.leaves(earlier), jax.tree.leaves(self._tables[name])):
            new[:, : old.shape[1]] = old

    def window(self, name: str, first: int, most: int) -> tuple[PyTree, int]:
        """Up to `most` rows from number `first` on, and how many that is."""
        return take(self._tables[name], np.s_[:, first:]) if first else self._tables[name], most

    def append(self, name: str, window: PyTree, rows: int) -> None:
        pass

    def read(self, name: str, rows: int) -> PyTree:
        return jax.tree.map(lambda x: x if x.shape[1] == rows else x[:, :rows], self._tables[name])


class OnDisk(InMemory):
    checkpoint: Checkpoint
    shortest_segment = 0.2

    def __init__(self, chains: int, path: str | os.PathLike[str]) -> None:
        self.chains, self.checkpoint = chains, Checkpoint(path)
        self._rows: dict[str, PyTree] = {}

    def require_room(self, row: PyTree, rows: int, besides: int = 0) -> None:
        require_memory(4 * self.chains * bytes_of(row), "Use fewer chains.")
        needed, room = self.chains * (rows * bytes_of(row) + besides), self.checkpoint.room()
        if needed > room:
            raise ValueError(
                f"The draws would take {needed / 2**30:,.1f} GiB, and the checkpoint's disk has "
                f"room for {room / 2**30:,.1f} GiB. {_ADVICE}."
            )

    def most_rows(self, row: PyTree) -> int:
        return int(0.8 * self.checkpoint.room()) // max(1, self.chains * bytes_of(row))

    def reserve(self, name: str, row: PyTree, rows: int) -> None:
        self._rows[name] = row

    def window(self, name: str, first: int, most: int) -> tuple[PyTree, int]:
        row = self._rows[name]
        rows = min(most, max(1, BUFFER_BYTES // max(1, self.chains * bytes_of(row))))
        return allocate(row, self.chains, rows), rows

    def append(self, name: str, window: PyTree, rows: int) -> None:
        if rows:
            self.checkpoint.append(name, take(window, np.s_[:, :rows]))

    def read(self, name: str, rows: int) -> PyTree:
        if not rows or not bytes_of(self._rows[name]):
            return allocate(self._rows[name], self.chains, rows)
        return recast(self.checkpoint.arrays(name, rows), self._rows[name])
