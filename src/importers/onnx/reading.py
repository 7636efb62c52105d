"""Reading an ONNX file so that each large weight is copied once.

Protobuf would copy a weight when it parses the file, and again when it hands the weight over. So
large tensors are cut out of the encoding first, and stand in the model as external data.
"""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from nnopt.dialects.dtypes import Array
from nnopt.errors import Error, ModelError
from nnopt.importers.onnx.tensors import bit_width, element_type
from nnopt.sources.protobuf import ONNX_FIELDS, Field, bytes_at, delimited_fields
from nnopt.support.slabs import Slabs

LARGE_BYTES = 1 << 14
"""A smaller tensor is quicker to copy than to cut out."""

_RAW_DATA, _FLOAT_DATA = TensorProto.RAW_DATA_FIELD_NUMBER, TensorProto.FLOAT_DATA_FIELD_NUMBER
_PLAIN_FIELDS = ("dims", "data_type", "name", "doc_string", "metadata_props", "data_location")


@dataclass(frozen=True)
class OnnxFile:
    model: ModelProto
    held: Mapping[str, Array] = field(default_factory=dict)
    """The bytes of the tensors that were cut out, by locations that no file can have."""


def read_onnx(source: Path | bytes, threads: int = 1, with_weights: bool = True) -> OnnxFile:
    name = "the model" if isinstance(source, bytes) else str(source)
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            encoded, cut = _skim(file)
            model = parse_model(encoded, name)
            if not with_weights:
                return OnnxFile(model)
            arrays = Slabs(threads).read(file, [(x.start, x.size) for x in cut.values()])
            return OnnxFile(model, dict(zip(cut, arrays, strict=True)))
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror}") from error


def read_model(path: Path) -> ModelProto:
    """Read a model with its weights inside, as other runtimes need it."""
    return parse_model(path.read_bytes(), str(path))


def parse_model(data: bytes, name: str = "the model") -> ModelProto:
    try:
        model: ModelProto = ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(f"{name} is truncated or damaged, or is not an ONNX model") from error
    if not model.HasField("graph"):
        raise ModelError(f"{name} is incomplete, or is not an ONNX model: it holds no graph")
    return model


def _skim(file: BinaryIO) -> tuple[bytes, Mapping[str, Field]]:
    if file.seekable():
        # Protobuf itself says what is wrong with a file that cannot be skimmed.
        with suppress(ValueError, RecursionError, DecodeError):
            skimmer = _Skimmer(file)
            return skimmer.message("model", 0, file.seek(0, io.SEEK_END)), skimmer.cut
        file.seek(0)
    return file.read(), {}


class _Skimmer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.cut: dict[str, Field] = {}

    def message(self, kind: str, start: int, end: int) -> bytes:
        """Give the message's encoding, less the contents of its large tensors."""
        large = [x for x in delimited_fields(self._file, start, end) if x.size >= LARGE_BYTES]
        if kind == "tensor" and len(large) == 1 and (rest := self._tensor(start, large[0], end)):
            return rest
        parts = []
        for part in large:
            if inner := ONNX_FIELDS[kind].get(part.number):
                contents = self.message(inner, part.start, part.end)
                parts += [bytes_at(self._file, start, part.head), part.holding(contents)]
                start = part.end
        return b"".join([*parts, bytes_at(self._file, start, end)])

    def _tensor(self, start: int, data: Field, end: int) -> bytes | None:
        rest = bytes_at(self._file, start, data.head) + bytes_at(self._file, data.end, end)
        tensor = TensorProto.FromString(rest)
        if not _holds_elements(data, tensor):
            return None
        location = f"\0{data.start}"
        self.cut[location] = data
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)
        encoded: bytes = tensor.SerializeToString()
        return encoded


def _holds_elements(data: Field, tensor: TensorProto) -> bool:
    """Tell whether a field is all of a tensor's elements, just as an external file holds them."""
    is_floats = data.number == _FLOAT_DATA and tensor.data_type == TensorProto.FLOAT
    is_plain = all(x.name in _PLAIN_FIELDS for x, _ in tensor.ListFields())
    if not (is_floats or data.number == _RAW_DATA) or not is_plain or tensor.data_location:
        return False
    try:
        bits = math.prod(tensor.dims) * bit_width(element_type(tensor.data_type))
    except Error:  # The importer reports that, if it needs the tensor.
        return False
    return data.size == -(-bits // 8)
