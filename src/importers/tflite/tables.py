"""Reading the tables of a FlatBuffer by the names of their fields, with every access checked."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from flatbuffers import encode, packer, table

from nnopt.dialects.dtypes import Array

DAMAGE = (struct.error, TypeError, ValueError, LookupError, OverflowError)
"""The exceptions that a read raises if an offset or a length leads out of the file."""

_OFFSET_BYTES = 4


class Table:
    """One table. Element types are given as the format characters of `struct` and NumPy."""

    def __init__(self, data: bytes, fields: Sequence[str | None], reference: int = 0) -> None:
        """Open the table that the offset at `reference` points to. `fields` are in schema order."""
        self._data, self._fields = data, fields
        self._table = table.Table(data, reference + encode.Get(packer.uoffset, data, reference))

    def _offset(self, name: str) -> int:
        """Return a field's distance from the start of the table, or 0 if it is absent."""
        return int(self._table.Offset(4 + 2 * self._fields.index(name)))

    def scalar(self, name: str, code: str, default: Any = 0) -> Any:
        if not (offset := self._offset(name)):
            return default
        return struct.unpack_from(f"<{code}", self._data, self._table.Pos + offset)[0]

    def vector(self, name: str, code: str) -> Array:
        """Return a view of the file."""
        if not (offset := self._offset(name)):
            return np.zeros(0, code)
        start, count = self._table.Vector(offset), self._table.VectorLen(offset)
        return np.frombuffer(self._data, f"<{code}", count, start)

    def ints(self, name: str) -> tuple[int, ...]:
        return tuple(self.vector(name, "i").tolist())

    def text(self, name: str) -> str:
        return self.vector(name, "B").tobytes().decode(errors="replace")

    def child(self, name: str, fields: Sequence[str | None]) -> Table | None:
        offset = self._offset(name)
        return Table(self._data, fields, self._table.Pos + offset) if offset else None

    def children(self, name: str, fields: Sequence[str]) -> list[Table]:
        count = self.vector(name, "I").size
        start = self._table.Vector(self._offset(name)) if count else 0
        return [Table(self._data, fields, start + _OFFSET_BYTES * n) for n in range(count)]
