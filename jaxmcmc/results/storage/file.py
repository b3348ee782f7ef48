"""One file: a header, tables that only grow, and an index that the header points to.

A save writes to unused space and then rewrites the 32-byte header, so it happens whole or not at
all. Every byte that matters is under a checksum.
"""

import json
import mmap
import os
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, take
from jaxmcmc.results.storage.tables import Table

FORMAT = 1

_MAGIC = b"\x89JAXMCMC"
_HEADER = struct.Struct("<8sIIQQ")
_LENGTH = struct.Struct("<Q")
_CACHED_BYTES = 2**19


class Header(NamedTuple):
    magic: bytes = _MAGIC
    format: int = FORMAT
    crc32: int = 0
    offset: int = 0
    size: int = 0
    """Of the index; 0 until the first save."""


class Contents(NamedTuple):
    facts: dict[str, Any]
    """Plain JSON."""
    values: PyTree
    """Small arrays, which every save writes anew."""
    tables: dict[str, Table]


def file_at(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a path, such as 'run.mcmc'; got {type(path).__name__}.")
    found = Path(path).expanduser()
    if not found.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {found.parent} for the file {found.name}.")
    return found / "run.mcmc" if found.is_dir() else found


def lock(stream: BinaryIO) -> None:
    """Hold the file until `unlock`, or until it is closed or the process dies."""
    import fcntl  # not on Windows, which can still save and load

    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ValueError(
            f"{stream.name} is in use: another run is saving its checkpoints there. Wait for it, "
            "or use another path."
        ) from None


def unlock(stream: BinaryIO) -> None:
    """Closing is not enough while a memory map or a forked child shares the descriptor."""
    import fcntl

    fcntl.flock(stream, fcntl.LOCK_UN)


class File:
    """Reads and writes the format through an unbuffered stream."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream
        self.tables: dict[str, Table] = {}

    def read(self) -> Contents | None:
        """The last save, checked from end to end; None if there has been none."""
        if not os.fstat(self.stream.fileno()).st_size:
            return None
        header = self._header()
        index = self._read(header.offset, header.size)
        if header != self._header():  # a live run has just saved again
            return self.read()
        if header == Header():
            return None
        self._require(len(index) == header.size, "it is truncated")
        self._require(zlib.crc32(index) == header.crc32, "its index fails its checksum")
        try:
            contents = _decode(index)
            for table in contents.tables.values():
                self._require(self._checksum(table) == table.crc32, "its draws fail their checksum")
        except (KeyError, IndexError, TypeError, struct.error) as error:
            self._require(False, f"its index makes no sense ({error!r})")
        self.tables = dict(contents.tables)
        return contents

    def arrays(self, name: str, rows: int | None = None) -> PyTree:
        """A table's arrays, or their first `rows`."""
        table = self.tables[name]
        mapped = mmap.mmap(self.stream.fileno(), 0, access=mmap.ACCESS_READ)
        return table._replace(rows=table.rows if rows is None else rows).unpack(mapped)

    def create(self) -> None:
        self._write(0, _HEADER.pack(*Header()))

    def append(self, name: str, arrays: PyTree, axis: int) -> None:
        """Add rows to the last table, or start a new one. They count from the next `commit`."""
        if name not in self.tables:
            self.tables[name] = Table.of(arrays, axis, self._end)
        for packed in self.tables[name].pack(arrays):
            table, header = self.tables[name], self._header()
            if header.size and _overlap(header, table.end, packed.size):
                index = self._read(header.offset, header.size)
                self._point_to(index, table.end + 2 * packed.size)
            self._write(table.end, packed)
            self.tables[name] = table.extended(packed)

    def commit(self, contents: Contents, room: int = 0) -> None:
        """Save, leaving `room` bytes for rows to come; with none, the file ends up compact."""
        index, place = _encode(contents), self._end + room
        if self._point_to(index, place) != place and not room:
            self._point_to(index, place)
        if not room:
            header = self._header()
            self.stream.truncate(header.offset + header.size)

    @property
    def _end(self) -> int:
        return max([_HEADER.size, *(table.end for table in self.tables.values())])

    def _point_to(self, index: bytes, place: int) -> int:
        """Write an index at `place`, or farther on if the live one is in the way."""
        if _overlap(live := self._header(), place, len(index)):
            place = max(live.offset + live.size, place + len(index))
        self._write(place, index)
        os.fsync(self.stream.fileno())
        self._write(0, _HEADER.pack(_MAGIC, FORMAT, zlib.crc32(index), place, len(index)))
        os.fsync(self.stream.fileno())
        return place

    def _header(self) -> Header:
        start = self._read(0, _HEADER.size)
        if not _MAGIC.startswith(start[: len(_MAGIC)]):
            raise ValueError(f"{self.stream.name} is not a jaxmcmc file, or it is damaged.")
        self._require(len(start) == _HEADER.size, "it is truncated")
        header = Header(*_HEADER.unpack(start))
        if header.format != FORMAT:
            raise ValueError(
                f"{self.stream.name} is in format {header.format}, and this release reads format "
                f"{FORMAT}. Upgrade jaxmcmc, unless the file is damaged."
            )
        return header

    def _checksum(self, table: Table) -> int:
        crc32 = 0
        for start in range(table.offset, table.end, _CACHED_BYTES):
            size = min(_CACHED_BYTES, table.end - start)
            self._require(len(part := self._read(start, size)) == size, "it is truncated")
            crc32 = zlib.crc32(part, crc32)
        return crc32

    def _require(self, holds: bool, fault: str) -> None:
        if not holds:
            raise ValueError(
                f"{self.stream.name} is damaged: {fault}. It has been left as it was. Restore a "
                "copy, or start again at another path."
            )

    def _read(self, offset: int, size: int) -> bytes:
        """Fewer bytes than asked for only at the end of the file."""
        length, parts = os.fstat(self.stream.fileno()).st_size, []
        size = min(size, length - self.stream.seek(min(offset, length)))
        while size and (part := self.stream.read(size)):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def _write(self, offset: int, content: Any) -> None:
        rest = np.frombuffer(content, np.uint8).data if len(content) else b""
        self.stream.seek(offset)
        while rest:
            rest = rest[self.stream.write(rest) :]


def _overlap(header: Header, start: int, size: int) -> bool:
    return start < header.offset + header.size and header.offset < start + size


def _encode(contents: Contents) -> bytes:
    row = jax.tree.map(lambda x: np.asarray(x)[None], contents.values)
    values = Table.of(row, 0, 0)
    [packed] = values.pack(row)
    tables = {name: table._asdict() for name, table in contents.tables.items()}
    document = contents.facts | {"tables": tables, "values": values.extended(packed)._asdict()}
    text = json.dumps(document, ensure_ascii=False).encode("utf-8", "surrogatepass")
    return _LENGTH.pack(len(text)) + text + packed.tobytes()


def _decode(index: bytes) -> Contents:
    end = _LENGTH.size + _LENGTH.unpack_from(index)[0]
    facts = json.loads(index[_LENGTH.size : end].decode("utf-8", "surrogatepass"))

    def table(entry: dict[str, Any]) -> Table:
        return Table(*(entry[field] for field in Table._fields))

    tables = {name: table(entry) for name, entry in facts.pop("tables").items()}
    return Contents(facts, take(table(facts.pop("values")).unpack(index[end:]), 0), tables)
