"""One file: a header, tables that only grow, and an index that the header points to.

A save writes to unused space and then rewrites the 32-byte header, so it happens whole or not at
all. Every byte that matters is under a checksum.
"""

import json
import mmap
import os
import struct
import zlib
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


class Index(NamedTuple):
    facts: dict[str, Any]
    """Plain JSON."""
    values: PyTree
    """Small arrays, which every save writes anew."""
    tables: dict[str, Table]


class File:
    """Reads and writes the format through an unbuffered stream."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream
        self.tables: dict[str, Table] = {}

    def read(self) -> Index | None:
        """The last save, checked from end to end; None if there has been none."""
        if index := self.read_index():
            for table in index.tables.values():
                self._require(self.checksum(table) == table.crc32, "its draws fail their checksum")
            self.tables = dict(index.tables)
        return index

    def read_index(self) -> Index | None:
        if not os.fstat(self.stream.fileno()).st_size:
            return None
        header = self._header()
        encoded = self._read(header.offset, header.size)
        if header != self._header():  # a live run has just saved again
            return self.read_index()
        if header == Header():
            return None
        self._require(len(encoded) == header.size, "it is truncated")
        self._require(zlib.crc32(encoded) == header.crc32, "its index fails its checksum")
        try:
            return _decode(encoded)
        except (KeyError, IndexError, TypeError, struct.error) as error:
            raise self._damage(f"its index makes no sense ({error!r})") from None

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

    def commit(self, index: Index, room: int = 0) -> None:
        """Save, leaving `room` bytes for rows to come; with none, the file ends up compact."""
        encoded, place = _encode(index), self._end + room
        if self._point_to(encoded, place) != place and not room:
            self._point_to(encoded, place)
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

    def checksum(self, table: Table) -> int:
        crc32 = 0
        for start in range(table.offset, table.end, _CACHED_BYTES):
            size = min(_CACHED_BYTES, table.end - start)
            self._require(len(part := self._read(start, size)) == size, "it is truncated")
            crc32 = zlib.crc32(part, crc32)
        return crc32

    def _require(self, holds: bool, fault: str) -> None:
        if not holds:
            raise self._damage(fault)

    def _damage(self, fault: str) -> ValueError:
        return ValueError(
            f"{self.stream.name} is damaged: {fault}. It has been left as it was. Restore a copy, "
            "or start again at another path."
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


def _encode(index: Index) -> bytes:
    row = jax.tree.map(lambda x: np.asarray(x)[None], index.values)
    values = Table.of(row, 0, 0)
    [packed] = values.pack(row)
    tables = {name: table._asdict() for name, table in index.tables.items()}
    document = index.facts | {"tables": tables, "values": values.extended(packed)._asdict()}
    text = json.dumps(document, ensure_ascii=False).encode("utf-8", "surrogatepass")
    return _LENGTH.pack(len(text)) + text + packed.tobytes()


def _decode(index: bytes) -> Index:
    end = _LENGTH.size + _LENGTH.unpack_from(index)[0]
    facts = json.loads(index[_LENGTH.size : end].decode("utf-8", "surrogatepass"))

    def table(entry: dict[str, Any]) -> Table:
        return Table(*(entry[field] for field in Table._fields))

    tables = {name: table(entry) for name, entry in facts.pop("tables").items()}
    return Index(facts, take(table(facts.pop("values")).unpack(index[end:]), 0), tables)
