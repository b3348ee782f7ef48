"""The file that a run saves to as it goes, and continues from."""

import math
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, NoReturn, Protocol

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.results.storage.contents import Contents
from jaxmcmc.results.storage.file import File, Index
from jaxmcmc.results.storage.paths import PathLike, file_at, lock, sync_folder_of, unlock
from jaxmcmc.results.storage.tables import Table
from jaxmcmc.version import VERSION

_SAVING_SHARE = 0.01
"""Of the run's time. It spaces out the saves of a large state."""

_LONGEST_WAIT = 60.0


class Savable(Protocol):
    def _contents(self) -> Contents: ...


type Snapshot = Callable[[], tuple[Savable, PyTree]]
"""Makes a result without draws, and what the driver needs to go on from there."""


class Checkpoint:
    """Call `open`, then `append` and `record` as the run goes, `finish`, and always `close`.

    A thread does the writing while the chains go on. Its errors are raised by a later call.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = file_at(path, create=True)
        self._stream: BinaryIO | None = None
        self._writer = ThreadPoolExecutor(1, "jaxmcmc-checkpoint")
        self._writing: Future[Any] | None = None
        self._pending: tuple[Snapshot, Future[dict[str, Table]]] | None = None
        self._saved: Index | None = None
        self._finished = False
        """Whether the file holds a finished run, to which this one has added no row."""
        self._due = 0.0

    def open(self, identity: dict[str, str], start_lp: np.ndarray) -> PyTree:
        """Lock the file, and return what was last recorded in it, if anything."""

        def create_if_missing(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_CREAT, 0o666)

        self._stream = open(self.path, "r+b", buffering=0, opener=create_if_missing)  # noqa: SIM115
        lock(self._stream)
        self.file, self._identity, self._start_lp = File(self._stream), identity, start_lp
        if not (index := self.file.read()):
            self.file.create()
            sync_folder_of(self.path)
            return None
        self._require_same_job(index)
        self._saved = index
        self._finished = all(kind != "unfinished" for kind, _ in index.facts["problems"])
        self.file.tables = {name: table for name, table in index.tables.items() if table.rows}
        return index.values["internal"]["resume"]

    def close(self) -> None:
        self._writer.shutdown()
        if self._stream:
            unlock(self._stream)
            self._stream.close()

    def room(self) -> int:
        """The most bytes that the file could hold."""
        used = self.path.stat().st_size if self.path.exists() else 0
        return used + shutil.disk_usage(self.path.parent).free

    def append(self, name: str, rows: PyTree) -> None:
        self._wait()  # so that rows cannot pile up in memory
        self._finished = False
        self._submit(lambda: self.file.append(name, rows, axis=1))

    def arrays(self, name: str, rows: int) -> PyTree:
        self._wait()
        return self.file.arrays(name, rows)

    def record(self, snapshot: Snapshot) -> None:
        """Note that the run has come this far, and save that unless the last save is recent."""
        if self._finished:
            return
        if self._writing and self._writing.done():
            self._wait()
        self._pending = snapshot, self._submit(lambda: dict(self.file.tables))
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        """Save the last record, once the rows before it are written."""
        if not self._pending:
            return
        began, (snapshot, tables) = time.monotonic(), self._pending
        result, resume = snapshot()
        state = self._index(result._contents(), resume, {})
        preparing = time.monotonic() - began

        def commit() -> None:
            began = time.thread_time()
            index = state._replace(tables=state.tables | tables.result())
            grown = _size(index) - _size(self._saved or index)
            self.file.commit(index, room=2 * grown + 2**12)
            work = preparing + time.thread_time() - began
            self._saved = index
            self._due = time.monotonic() + min(_LONGEST_WAIT, work / _SAVING_SHARE)

        self._due = math.inf
        self._submit(commit)
        self._pending = None

    def finish(self, result: Savable, resume: PyTree) -> None:
        """Save the result's problems too, if it covers all the draws in the file."""
        self._wait()
        contents = result._contents()
        index = self._index(contents, resume, self.file.tables)
        rows = jax.tree.leaves(contents.tables["draws"])
        whole = all(x.shape[1] == index.tables["draws"].rows for x in rows)
        # Of draws that are there already, a call that skips the diagnostics knows nothing new.
        rechecked = index.facts["diagnosed"] and self._saved and index.facts != self._saved.facts
        if whole and (rechecked or not self._finished):
            self.file.commit(index)
        else:
            self.flush()
            self._wait()

    def _submit(self, task: Callable[[], Any]) -> Future[Any]:
        previous = self._writing

        def in_turn() -> Any:
            if previous:
                previous.result()  # nothing may be saved on top of a failed write
            return task()

        self._writing = self._writer.submit(in_turn)
        return self._writing

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _index(self, contents: Contents, resume: PyTree, tables: dict[str, Table]) -> Index:
        unbegun = {name: Table.of(rows, 1, 0) for name, rows in contents.tables.items()}
        contents.values["internal"] |= {"resume": resume, "start_lp": self._start_lp}
        facts = contents.facts | {"identity": self._identity}
        return Index(facts, contents.values, unbegun | tables)

    def _require_same_job(self, index: Index) -> None:
        facts, versions = index.facts, index.facts["versions"]
        if "identity" not in facts:
            self.refuse("it is a saved result, not a checkpoint")
        if versions["jaxmcmc"] != VERSION:
            self.refuse(f"jaxmcmc {versions['jaxmcmc']} wrote it, and this is {VERSION}")
        stored, moved = facts["identity"], versions["jax"] != jax.__version__
        for name, digest in self._identity.items():
            if stored.get(name) != digest:
                hint = f", or JAX {versions['jax']} traced it differently" if moved else ""
                self.refuse(f"it was made with a different `{name}`{hint}")
        # A trace does not show what a host callback computes. Other hardware may round otherwise.
        before = index.values["internal"]["start_lp"]
        rounding = np.finfo(before.dtype).eps ** 0.5
        if not np.allclose(before, self._start_lp, rtol=rounding, atol=rounding):
            self.refuse("it was made with a different `logdensity`")

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(
            f"Cannot continue the checkpoint {self.path}: {reason}. It has been left as it was. "
            "Use another path to start afresh. mc.load opens it, and its state serves as an init."
        )


def _size(index: Index) -> int:
    return max(table.end for table in index.tables.values())
