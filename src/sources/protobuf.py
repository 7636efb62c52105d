"""Walking an ONNX file's protobuf encoding by seeking, so that its weights are never read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

ONNX_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
"""For each message of onnx.proto, these fields lead to tensors."""

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class Field(NamedTuple):
    """A field that holds a message, a string or packed numbers, by its place in the file."""

    number: int
    head: int
    """Its number and its length begin here."""
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    def holding(self, contents: bytes) -> bytes:
        """Encode the field with other contents."""
        return _varint(8 * self.number + _DELIMITED) + _varint(len(contents)) + contents


def delimited_fields(file: BinaryIO, start: int, end: int) -> Iterator[Field]:
    """Yield the whole fields of the message in this span. Damage raises `ValueError`."""
    while start < end:
        head = file.seek(start)
        number, kind = divmod(_read_varint(file), 8)
        if kind not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise ValueError("not a protobuf")
        size = _FIXED_BYTES.get(kind) or _read_varint(file)
        first = file.tell()
        start = first if kind == _VARINT else first + size
        if kind == _DELIMITED and start <= end:
            yield Field(number, head, first, start)


def bytes_at(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a protobuf")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
