"""Reading an ONNX file so that each large weight is copied once.

Protobuf would copy a weight when it parses the file, and again when it hands the weight over. So
large tensors are cut out of the encoding first, and stand in the model as external data.
"""

from __future__ import annotations

import io
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from nnopt.dialects.dtypes import Array
from nnopt.errors import Error, ModelError
from nnopt.importers.onnx.tensors import Span, bit_width, element_type, span_of
from nnopt.sources.companions import may_be_external_data
from nnopt.sources.protobuf import ONNX_FIELDS, Field, bytes_at, delimited_fields
from nnopt.support.files import Watch
from nnopt.support.slabs import Slabs

LARGE_BYTES = 1 << 14
"""A smaller tensor is quicker to copy than to cut out."""

_MAX_FILES_AHEAD = 4
"""Each is held open, and has threads of its own."""

_RAW_DATA, _FLOAT_DATA = TensorProto.RAW_DATA_FIELD_NUMBER, TensorProto.FLOAT_DATA_FIELD_NUMBER
_PLAIN_FIELDS = ("dims", "data_type", "name", "doc_string", "metadata_props", "data_location")


@dataclass(frozen=True)
class OnnxFile:
    model: ModelProto
    held: Mapping[str, Array] = field(default_factory=dict)
    """The bytes of the tensors that were cut out, by locations that no file can have."""
    ahead: dict[Span, Array] = field(default_factory=dict)
    """The bytes of the external tensors that have been read already."""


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


@contextmanager
def reading_onnx(path: Path, threads: int, watch: Watch) -> Iterator[OnnxFile]:
    """Read a model and its external data, mostly while the block runs. Use it after the block."""
    slabs = Slabs(threads)
    with ExitStack() as reading:

        def start(file: BinaryIO, spans: Sequence[tuple[int, int]]) -> list[Array]:
            return reading.enter_context(slabs.reading(file, spans))

        encoded, cut = _skim(file := reading.enter_context(path.open("rb")))
        model = parse_model(encoded, str(path))
        held = dict(zip(cut, start(file, [(x.start, x.size) for x in cut.values()]), strict=True))
        ahead: dict[Span, Array] = {}
        for location, spans in _external_spans(model, path).items():
            watch(location)
            file = reading.enter_context((path.parent / location).open("rb"))
            ahead.update(zip(spans, start(file, [span[1:] for span in spans]), strict=True))
        yield OnnxFile(model, held, ahead)


def _external_spans(model: ModelProto, path: Path) -> dict[str, list[Span]]:
    """List the sound places of initializers, by file. The importer reports any others."""
    found: dict[str, list[Span]] = defaultdict(list)
    for tensor in model.graph.initializer:
        if tensor.data_location == TensorProto.EXTERNAL:
            with suppress(Error, ValueError):
                span = span_of(tensor)
                found[span[0]].append(span)

    def holds(location: object, spans: Sequence[Span]) -> bool:
        if not (isinstance(location, str) and may_be_external_data(location, path)):
            return False
        needed = max(sum(x[2] for x in spans), *(x[1] + x[2] for x in spans))
        return (file := path.parent / location).is_file() and needed <= file.stat().st_size

    sound = (item for item in found.items() if holds(*item))
    return dict(itertools.islice(sound, _MAX_FILES_AHEAD))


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
