"""Reading a GGUF file's metadata and the list of its tensors, with the `gguf` package.

Import this module only where a GGUF file is read: the package is optional, and slow to load.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from nnopt.errors import ModelError, UnsupportedError, UsageError
from nnopt.sources.sniff import GGUF_MAGIC

try:
    import gguf
except ImportError as error:
    raise UsageError("a GGUF file needs the gguf package: pip install 'nnopt[llm]'") from error

_LENGTH = struct.Struct("<Q")
_ARRAY_HEAD = struct.Struct("<IQ")
"""An array begins with the type of its elements and their number."""

_MAX_RANK = 4
_SMALLEST_ENTRY = 13
"""A key's length, the type of its value, and a value of one byte take this many bytes."""


@dataclass(frozen=True)
class StoredTensor:
    name: str
    format: str
    """This is ggml's name for the element type, such as F16 or Q4_K."""
    shape: tuple[int, ...]
    """The innermost axis is last, as in NumPy."""
    offset: int
    size: int
    """The offset in the file and the size count bytes."""


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: Mapping[str, Any]
    """A value is a number, a bool, a string, an array of numbers or a list of strings.

    Bytes that are not UTF-8 are escaped as by `errors="surrogateescape"`.
    """
    tensors: Mapping[str, StoredTensor]


def read_gguf(path: Path) -> GgufFile:
    """Read everything but the weights, and check that the file holds all of those."""
    try:
        with path.open("rb") as file:
            if file.read(len(GGUF_MAGIC)) != GGUF_MAGIC:
                raise ModelError(f"{path} is not a GGUF file: it does not begin with 'GGUF'")
        reader = _Reader(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is a damaged GGUF file: a name is not UTF-8") from error
    except (ValueError, KeyError) as error:
        raise ModelError(f"{path} is a damaged GGUF file: {error.args[0]}") from error
    if not isinstance(parts := reader.metadata.get("split.count", 1), int) or parts > 1:
        raise UnsupportedError(
            f"{path} is one of {parts} parts of a model; "
            "join them with 'llama-gguf-split --merge FIRST_PART model.gguf'"
        )
    return GgufFile(path, reader.metadata, reader.stored)


class _Reader(gguf.GGUFReader):
    """Adds checks to the package's reader, and reads arrays in bulk.

    The package makes NumPy arrays for each element, which takes seconds for a vocabulary.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stored: dict[str, StoredTensor] = {}
        self._arrays: dict[int, Any] = {}
        super().__init__(path)
        fields = (x for x in self.fields.values() if not x.name.startswith("GGUF."))
        self.metadata = {x.name: self._value(x) for x in fields}

    def _value(self, field: gguf.ReaderField) -> Any:
        if field.types == [gguf.GGUFValueType.ARRAY]:
            return self._arrays[field.offset + sum(x.nbytes for x in field.parts[:-1])]
        if field.types == [gguf.GGUFValueType.STRING]:
            return field.parts[-1].tobytes().decode("utf-8", "surrogateescape")
        return field.contents()

    def _require(self, end: int, what: str = "its header") -> None:
        if end > len(self.data):
            raise ModelError(
                f"{self.path} is truncated or damaged: it has {len(self.data):,} bytes, but {what} "
                f"needs at least {end:,}; download it again"
            )

    def _get(
        self, offset: int, dtype: npt.DTypeLike, count: int = 1, override_order: Any = None
    ) -> npt.NDArray[Any]:
        if self.byte_order != "I":
            raise UnsupportedError(f"{self.path} is big-endian; use a little-endian file")
        self._require(int(offset) + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _build_fields(self, offs: int, count: int) -> int:
        self._require(offs + _SMALLEST_ENTRY * int(count))
        return super()._build_fields(offs, count)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[npt.NDArray[Any]], list[int], list[gguf.GGUFValueType]]:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = _ARRAY_HEAD.unpack(self._get(orig_offs, np.uint8, _ARRAY_HEAD.size).data)
        start = orig_offs + _ARRAY_HEAD.size
        if kind == gguf.GGUFValueType.STRING:
            self._arrays[orig_offs], end = self._strings(start, count)
        elif dtype := self.gguf_scalar_to_np.get(kind):
            numbers = self._arrays[orig_offs] = self._get(start, dtype, count).copy()
            end = start + numbers.nbytes
        else:
            raise ValueError(f"an array has elements of type {kind}, not numbers or strings")
        whole = self._get(orig_offs, np.uint8, end - orig_offs)
        return len(whole), [whole], [0], [gguf.GGUFValueType.ARRAY]

    def _strings(self, position: int, count: int) -> tuple[list[str], int]:
        self._require(position + _LENGTH.size * count)
        data, strings = self.data.data, []
        last = len(data) - _LENGTH.size
        for _ in range(count):
            if position > last:
                self._require(position + _LENGTH.size)
            start = position + _LENGTH.size
            position = start + _LENGTH.unpack_from(data, position)[0]
            strings.append(str(data[start:position], "utf-8", "surrogateescape"))
        self._require(position)
        return strings, position

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        self._require(offs + _SMALLEST_ENTRY * int(count))
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            if field.name in self.stored:
                raise ValueError(f"two tensors are named '{field.name}'")
            self.stored[field.name] = self._describe(field, int(start_offs))
        ordered = sorted(self.stored.values(), key=lambda x: x.offset)
        for before, after in pairwise(ordered):
            if before.offset + before.size > after.offset:
                raise ValueError(f"the tensors '{before.name}' and '{after.name}' overlap")
        for last in ordered[-1:]:
            self._require(last.offset + last.size, f"the tensor '{last.name}'")

    def _describe(self, field: gguf.ReaderField, start: int) -> StoredTensor:
        name, (*_, sizes, (kind,), (offset,)) = field.name, (x.tolist() for x in field.parts)
        if kind not in gguf.GGML_QUANT_SIZES:
            raise UnsupportedError(f"{self.path}: the tensor '{name}' has the unknown type {kind}")
        format, (elements, size) = gguf.GGMLQuantizationType(kind), gguf.GGML_QUANT_SIZES[kind]
        if not 1 <= len(sizes) <= _MAX_RANK:
            raise ValueError(f"the tensor '{name}' has {len(sizes)} axes")
        if sizes[0] % elements:
            raise ValueError(f"the rows of '{name}' are not whole blocks of {format.name}")
        if offset % int(self.alignment):
            raise ValueError(f"the tensor '{name}' is not aligned to {self.alignment} bytes")
        size *= math.prod(sizes) // elements
        return StoredTensor(name, format.name, tuple(reversed(sizes)), start + offset, size)
