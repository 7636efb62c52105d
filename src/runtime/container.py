"""The file that holds a compiled model: named sections, with a checksum for each chunk of each.

    magic (8 bytes), version, the table's length, the table's CRC-32 (4 bytes each, little-endian)
    the table, in JSON: {"code": {"size": 1234, "checksums": [...]}, ...}
    the sections in the table's order, each at a multiple of `ALIGNMENT`

A reader asks for the sections that it knows, so a new one needs no new version.
"""

from __future__ import annotations

import copy
import json
import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nnopt.abi import ALIGNMENT
from nnopt.errors import ModelError
from nnopt.runtime.memory import Bytes, aligned_bytes, round_up
from nnopt.sources import ARTIFACT_MAGIC
from nnopt.support.chunks import CHUNK_BYTES, map_chunks
from nnopt.support.system import advise_huge_pages

MAGIC = ARTIFACT_MAGIC
VERSION = 2
"""Format 2 adds state, and object code in several sections."""

_HEADER = struct.Struct("<8sIII")


@dataclass(frozen=True)
class FileContents:
    """A section that is copied from a file chunk by chunk, and so is never whole in memory."""

    path: Path

    def __len__(self) -> int:
        return self.path.stat().st_size

    def __getitem__(self, span: slice) -> bytes:
        with self.path.open("rb") as file:
            return os.pread(file.fileno(), span.stop - span.start, span.start)


@dataclass(frozen=True)
class Chunk:
    """A section of one chunk at most, whose checksum is known already."""

    data: memoryview
    checksum: int

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, span: slice) -> memoryview:
        return self.data[span]


Contents = bytes | memoryview | FileContents | Chunk
Sections = Mapping[str, Contents]


def write_container(file: BinaryIO, sections: Sections, threads: int = 1) -> None:
    rows = {
        name: {"size": len(data), "checksums": _checksums(data, threads)}
        for name, data in sections.items()
    }
    table = json.dumps(rows).encode()
    # The bytes are counted here, since a pipe cannot tell its position.
    end = file.write(_HEADER.pack(MAGIC, VERSION, len(table), zlib.crc32(table)) + table)
    for data in sections.values():
        end += file.write(bytes(-end % ALIGNMENT))
        for start in range(0, len(data), CHUNK_BYTES):
            end += file.write(data[start : start + CHUNK_BYTES])


def _checksums(data: Contents, threads: int) -> list[int]:
    if isinstance(data, Chunk):
        return [data.checksum]
    return map_chunks(lambda start, end: zlib.crc32(data[start:end]), len(data), threads)


@dataclass(frozen=True)
class _Section:
    offset: int
    size: int
    checksums: list[int]


class Container:
    """Reads from a file that the caller keeps open. Damage raises `ModelError`."""

    def __init__(self, file: BinaryIO, threads: int = 1) -> None:
        self._descriptor, self._threads = file.fileno(), threads
        self._read_table(os.fstat(self._descriptor).st_size)

    def has(self, name: str) -> bool:
        return name in self._sections

    def read(self, name: str) -> bytes:
        data = self.read_unchecked(name)
        if _checksums(memoryview(data), self._threads) != self._section(name).checksums:
            raise _damaged(name)
        return data

    def read_aligned(self, name: str) -> Bytes:
        """Read straight into the memory where weights stay. A mapped file would lack huge pages."""
        block = aligned_bytes(self._section(name).size)
        self.read_into(name, block)
        return block

    def read_into(self, name: str, block: Bytes) -> None:
        if (section := self._section(name)).size != block.size:
            raise _damaged(name)

        def read_chunk(start: int, end: int) -> None:
            chunk = block.data[start:end]
            count = os.preadv(self._descriptor, [chunk], section.offset + start)
            if count < len(chunk) or zlib.crc32(chunk) != section.checksums[start // CHUNK_BYTES]:
                raise _damaged(name)

        map_chunks(read_chunk, section.size, self._threads)

    def read_unchecked(self, name: str) -> bytes:
        """Read a section that the caller will compare with what it should be."""
        section = self._section(name)
        return self._bytes_at(section.offset, section.size)

    def listing(self) -> dict[str, tuple[int, ...]]:
        """Give each section's size, followed by the checksums of its chunks."""
        return {name: (x.size, *x.checksums) for name, x in self._sections.items()}

    def kept_open(self) -> Container:
        """Check every section now, and give a container that outlasts the caller's file."""
        for name, section in self._sections.items():
            if self._stored_checksums(section) != section.checksums:
                raise _damaged(name)
        kept = copy.copy(self)
        kept._descriptor = os.dup(self._descriptor)
        weakref.finalize(kept, os.close, kept._descriptor)
        return kept

    def _stored_checksums(self, section: _Section) -> list[int]:
        def checksum(start: int, end: int) -> int:
            return zlib.crc32(self._bytes_at(section.offset + start, end - start))

        return map_chunks(checksum, section.size, self._threads)

    def _bytes_at(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def _read_table(self, file_size: int) -> None:
        header = self._bytes_at(0, _HEADER.size)
        if not header.startswith(MAGIC):
            raise ModelError("the file is damaged, or is not a compiled model")
        if len(header) < _HEADER.size:
            raise ModelError("the file is damaged: it ends within its header")
        _, version, length, checksum = _HEADER.unpack(header)
        if not 1 <= version <= VERSION:
            raise ModelError(
                f"the file is in format {version}, and this nnopt reads up to {VERSION}; "
                "it is damaged, or needs a newer nnopt"
            )
        table = self._bytes_at(_HEADER.size, min(length, file_size))
        if not table or zlib.crc32(table) != checksum:
            raise ModelError("the file's table of sections is damaged")
        self._sections: dict[str, _Section] = {}
        end = _HEADER.size + length
        for name, row in json.loads(table).items():
            section = self._sections[name] = _Section(round_up(end), row["size"], row["checksums"])
            if any(self._bytes_at(end, section.offset - end)):
                raise _damaged(name)
            end = section.offset + section.size
        if end != file_size:
            raise ModelError(f"the file is damaged: it has {file_size:,} bytes, and not {end:,}")

    def _section(self, name: str) -> _Section:
        if name not in self._sections:
            raise ModelError(f"the file has no section '{name}'")
        return self._sections[name]


class HeldContainer(Container):
    """Reads from a mapped file, where the weights then stay, or from the bytes of a file."""

    def __init__(self, data: memoryview, threads: int = 1) -> None:
        self._data, self._threads = data, threads
        self._read_table(len(data))

    def read_aligned(self, name: str) -> Bytes:
        section = self._section(name)
        block = np.frombuffer(self._data, np.uint8, section.size, section.offset)
        if _checksums(block.data, self._threads) != section.checksums:
            raise _damaged(name)
        if block.ctypes.data % ALIGNMENT:
            unaligned, block = block, aligned_bytes(section.size)
            block[:] = unaligned
        return block

    def _bytes_at(self, offset: int, size: int) -> bytes:
        return bytes(self._data[offset : offset + size])


def map_file(file: BinaryIO) -> memoryview:
    try:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot map the file: {error}") from error
    advise_huge_pages(memory)
    return memoryview(memory)


def _damaged(name: str) -> ModelError:
    return ModelError(f"the file's section '{name}' is damaged")
