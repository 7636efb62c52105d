"""The file that holds a compiled model: named sections, with a checksum for each piece of each.

    magic (8 bytes), version, the table's length, the table's CRC-32 (4 bytes each, little-endian)
    the table, in JSON: {"code": {"size": 1234, "checksums": [...]}, ...}
    the sections in the table's order, each at a multiple of `ALIGNMENT`

A reader asks for the sections that it knows, so a new one needs no new version.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import BinaryIO

from nnopt.abi import ALIGNMENT
from nnopt.errors import ModelError
from nnopt.pieces import PIECE_BYTES, map_pieces
from nnopt.runtime.memory import Bytes, aligned_bytes, round_up

MAGIC = b"\x89nnopt\r\n"
VERSION = 1

_HEADER = struct.Struct("<8sIII")

Sections = Mapping[str, bytes | memoryview]


def write_container(file: BinaryIO, sections: Sections, threads: int = 1) -> None:
    rows = {
        name: {"size": len(data), "checksums": _checksums(memoryview(data), threads)}
        for name, data in sections.items()
    }
    table = json.dumps(rows).encode()
    file.write(_HEADER.pack(MAGIC, VERSION, len(table), zlib.crc32(table)) + table)
    for data in sections.values():
        file.write(bytes(-file.tell() % ALIGNMENT))
        file.write(data)


def _checksums(data: memoryview, threads: int) -> list[int]:
    return map_pieces(lambda start, end: zlib.crc32(data[start:end]), len(data), threads)


@dataclass(frozen=True)
class _Section:
    offset: int
    size: int
    checksums: list[int]


class Container:
    """Reads from a file that the caller keeps open. Damage raises `ModelError`."""

    def __init__(self, file: BinaryIO, threads: int = 1) -> None:
        self._descriptor, self._threads = file.fileno(), threads
        file_size = os.fstat(self._descriptor).st_size
        header = os.pread(self._descriptor, _HEADER.size, 0)
        if len(header) < _HEADER.size or not header.startswith(MAGIC):
            raise ModelError("the file is not a compiled model")
        _, version, length, checksum = _HEADER.unpack(header)
        if version != VERSION:
            raise ModelError(f"the file is in format {version}, and this nnopt reads {VERSION}")
        table = os.pread(self._descriptor, min(length, file_size), _HEADER.size)
        if not table or zlib.crc32(table) != checksum:
            raise ModelError("the file's table of sections is damaged")
        self._sections: dict[str, _Section] = {}
        end = _HEADER.size + length
        for name, row in json.loads(table).items():
            section = self._sections[name] = _Section(round_up(end), row["size"], row["checksums"])
            end = section.offset + section.size
        if end != file_size:
            raise ModelError(f"the file has {file_size:,} bytes, and should have {end:,}")

    def read(self, name: str) -> bytes:
        data = bytearray(self._section(name).size)
        self._fill(memoryview(data), name)
        return bytes(data)

    def read_aligned(self, name: str) -> Bytes:
        """Straight into the memory where weights stay. A mapped file would lack huge pages."""
        block = aligned_bytes(self._section(name).size)
        self._fill(block.data, name)
        return block

    def _section(self, name: str) -> _Section:
        if name not in self._sections:
            raise ModelError(f"the file has no section '{name}'")
        return self._sections[name]

    def _fill(self, memory: memoryview, name: str) -> None:
        section = self._section(name)

        def read_piece(start: int, end: int) -> None:
            piece = memory[start:end]
            count = os.preadv(self._descriptor, [piece], section.offset + start)
            if count < len(piece) or zlib.crc32(piece) != section.checksums[start // PIECE_BYTES]:
                raise ModelError(f"the file's section '{name}' is damaged")

        map_pieces(read_piece, section.size, self._threads)
