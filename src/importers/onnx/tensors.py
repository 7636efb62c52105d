"""ONNX's element types and stored tensors, including those in external files."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import SparseTensorProto, TensorProto, TypeProto, numpy_helper

from nnopt.dialects import dtypes
from nnopt.dialects.dtypes import Array, DType
from nnopt.errors import ModelError, UnsupportedError
from nnopt.sources.companions import companions_of, may_be_external_data
from nnopt.support.files import Watch, unwatched
from nnopt.support.onnx_release import require_narrow_types
from nnopt.support.slabs import Slabs

MAX_SPARSE_ELEMENTS = 1 << 28
"""Limits the total size of a model's sparse tensors, because they are made dense."""

Span = tuple[str, int, int]
"""A location, and an offset and a length in its file."""


def element_type(code: int) -> DType:
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not an ONNX element type")
    dtype, name = (
        onnx.helper.tensor_dtype_to_np_dtype(code),
        TensorProto.DataType.Name(code).lower(),
    )
    if code >= TensorProto.BFLOAT16:
        require_narrow_types(name)
    if dtype not in dtypes.NAMES:
        raise UnsupportedError(f"the element type {name} is not supported")
    return dtype


def tensor_type_of(kind: TypeProto | None) -> tuple[DType, list[int | None]] | None:
    """Return the element type and the static sizes, if this is a tensor of numbers with a rank."""
    if kind is not None and kind.tensor_type.HasField("shape"):
        dims = kind.tensor_type.shape.dim
        with suppress(ModelError):
            return element_type(kind.tensor_type.elem_type), [
                max(x.dim_value, 0) or None for x in dims
            ]
    return None


def bit_width(dtype: DType) -> int:
    """Count the bits of an element in a file, where the types of under a byte are packed."""
    if dtype not in dtypes.WIDER:
        return 8 * dtype.itemsize
    return int(
        (ml_dtypes.finfo if dtypes.WIDER[dtype].kind == "f" else ml_dtypes.iinfo)(dtype).bits
    )


def span_of(tensor: TensorProto) -> Span:
    """Tell where an external tensor is, or raise `ValueError`."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    length = -(-math.prod(tensor.dims) * bit_width(element_type(tensor.data_type)) // 8)
    if min(offset, length) < 0 or int(entries.get("length", length)) != length:
        raise ValueError(f"its place in {location} does not match its shape")
    return location, offset, length


@dataclass(frozen=True)
class ExternalData:
    """The files with a model's weights, which must lie within its own folder.

    They are read and not mapped, so that the tensors stay as they are when a file changes.
    """

    model: Path | None
    watch: Watch = unwatched
    held: Mapping[str, Array] = field(default_factory=dict)
    """What has been read already, by its location."""
    slabs: Slabs = field(default_factory=Slabs)
    ahead: dict[Span, Array] = field(default_factory=dict)
    """Tensors that have been read ahead. Each is handed over once, so that it can be freed."""

    def read_all(self) -> dict[str, Array]:
        held = {}
        for location in companions_of(self.model) if self.model else ():
            with suppress(ModelError):  # It is an error only for a specialization that needs it.
                held[location] = self.read(location, 0, sys.maxsize)
        return held

    def read(self, location: str, offset: int, length: int) -> Array:
        """Read `length` bytes, or fewer if the file ends sooner."""
        if location in self.held:
            return self.held[location][offset : offset + length]
        if (data := self.ahead.pop((location, offset, length), None)) is not None:
            return data
        if self.model is None:
            raise ModelError(f"the weights are in '{location}'; give the model's path instead")
        if not may_be_external_data(location, self.model):
            raise ModelError(f"the weights file '{location}' lies outside the model's folder")
        folder = self.model.parent.resolve()
        path = folder / location
        self.watch(location)
        try:
            length = min(length, path.stat().st_size - offset)
            if length <= 0:  # Opening a pipe would wait.
                return np.empty(0, np.uint8)
            with path.open("rb") as file:
                return self.slabs.read(file, [(offset, length)])[0]
        except FileNotFoundError:
            raise ModelError(
                f"the model keeps its weights in '{location}', which is missing from {folder}"
            ) from None
        except OSError as error:
            raise ModelError(f"cannot read the weights file {path}: {error.strerror}") from error


class OnnxTensorReader:
    def __init__(self, external: ExternalData) -> None:
        self._external = external
        self._sparse_elements = 0

    def read(self, tensor: TensorProto | SparseTensorProto) -> Array:
        if isinstance(tensor, SparseTensorProto):
            return self._read_sparse(tensor)
        is_text = tensor.data_type == TensorProto.STRING and not tensor.external_data
        dtype = np.dtype(object) if is_text else element_type(tensor.data_type)
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("its shape has a negative size")
            if tensor.data_location != TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            return self._read_external(tensor, dtype)
        except (ValueError, TypeError) as error:
            raise ModelError(f"the tensor '{tensor.name}' is damaged: {error}") from error

    def _read_sparse(self, sparse: SparseTensorProto) -> Array:
        values, positions = self.read(sparse.values), self.read(sparse.indices)
        self._sparse_elements += math.prod(sparse.dims)
        if self._sparse_elements > MAX_SPARSE_ELEMENTS:
            raise UnsupportedError(
                f"a model's sparse tensors may have up to {MAX_SPARSE_ELEMENTS:,} elements"
            )
        try:
            dense = np.zeros(tuple(sparse.dims), values.dtype)
            if positions.ndim == 1:
                dense.reshape(-1)[positions] = values
            else:
                dense[tuple(positions.T)] = values
        except (ValueError, IndexError) as error:
            raise ModelError(f"the tensor '{sparse.values.name}' is damaged: {error}") from error
        return dense

    def _read_external(self, tensor: TensorProto, dtype: DType) -> Array:
        location, offset, length = span_of(tensor)
        data = self._external.read(location, offset, length)
        if len(data) < length:
            raise ModelError(f"{location} is truncated: it ends inside the tensor '{tensor.name}'")
        if bit_width(dtype) < 8:
            packed = TensorProto(
                dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes()
            )
            return numpy_helper.to_array(packed)
        return data.view(dtype).reshape(tuple(tensor.dims))
