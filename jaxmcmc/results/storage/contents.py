"""Writing and reading a whole file, as plain data."""

import contextlib
import functools
from pathlib import Path
from typing import Any, NamedTuple

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.results.storage.file import File, Index
from jaxmcmc.results.storage.paths import PathLike, file_at, replacing
from jaxmcmc.results.storage.tables import Table


class Contents(NamedTuple):
    facts: dict[str, Any]
    """Plain JSON."""
    values: dict[str, PyTree]
    """Small arrays."""
    tables: dict[str, PyTree]
    """Arrays with a row for each draw: "draws", and perhaps "warmup" before it."""
    axis: int
    """The axis that counts the rows."""


def write(path: PathLike, contents: Contents) -> None:
    target = file_at(path, create=True).resolve()
    # A folder's checkpoint has the name that a saved result would get. Only naming it replaces it.
    if Path(path).expanduser().is_dir() and _is_in_checkpoint(target, contents):
        return
    with replacing(target) as stream:
        file = File(stream)
        file.create()
        for name, rows in contents.tables.items():
            file.append(name, rows, contents.axis)
        file.commit(Index(contents.facts, contents.values, file.tables))


def read(path: PathLike) -> Contents:
    with open(file_at(path), "rb", buffering=0) as stream:
        file = File(stream)
        if not (index := file.read()):
            raise ValueError(f"{stream.name} is empty: nothing has been saved in it.")
        tables = {name: file.arrays(name) for name in index.tables}
    return Contents(index.facts, index.values, tables, index.tables["draws"].axis)


def _is_in_checkpoint(target: Path, contents: Contents) -> bool:
    """Whether `target` is a checkpoint with these draws in it. Raises for one with other draws."""
    with contextlib.ExitStack() as stack:
        try:
            file = File(stack.enter_context(open(target, "rb", buffering=0)))
            index = file.read_index()
        except FileNotFoundError, ValueError:
            return False
        if not index or "identity" not in index.facts:
            return False
        stored, draws = index.tables["draws"], contents.tables["draws"]
        empty = Table.of(draws, contents.axis, stored.offset)
        new = functools.reduce(Table.extended, empty.pack(draws), empty)
        if new.tree == stored.tree and new.rows <= stored.rows and file.checksum(new) == new.crc32:
            return True
    raise ValueError(
        f"{target} is a checkpoint, and saving over it would lose its {stored.rows:,} draws in "
        f"each chain. Name another file, such as {str(target.with_name('fit.mcmc'))!r}."
    )
