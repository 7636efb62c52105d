"""ONNX's element types and stored tensors, including those in external files."""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from pathlib import Path

import numpy as np
import onnx
from onnx import SparseTensorProto, TensorProto, numpy_helper

from nnopt.dialects import dtypes
from nnopt.dialects.dtypes import Array, DType
from nnopt.errors import ModelError, UnsupportedError
from nnopt.files import Watch, lies_beside, unwatched

MAX_SPARSE_ELEMENTS = 1 << 28
"""In all of a model's sparse tensors together, which are made dense."""


def element_type(code: int) -> DType:
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not an ONNX element type")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    if dtype not in dtypes.NAMES:
        name = TensorProto.DataType.Name(code).lower()
        raise UnsupportedError(f"the element type {name} is not supported")
    return dtype


class TensorReader:
    """External data is memory-mapped, and only from within the model's own folder."""

    def __init__(self, model: Path | None, watch: Watch = unwatched) -> None:
        self._model, self._watch = model, watch
        self._files: dict[str, mmap.mmap | bytes] = {}
        self._sparse_elements = 0

    def read(self, tensor: TensorProto | SparseTensorProto) -> Array:
        if isinstance(tensor, SparseTensorProto):
            return self._read_sparse(tensor)
        dtype = element_type(tensor.data_type)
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
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        bits = _PACKED_BITS.get(dtypes.NAMES[dtype], 8 * dtype.itemsize)
        length = -(-math.prod(tensor.dims) * bits // 8)
        if offset < 0 or int(entries.get("length", length)) != length:
            raise ValueError(f"its place in {location} does not match its shape")
        if location not in self._files:
            self._files[location] = self._map(location)
        data = _window(self._files[location], offset, length)
        if len(data) < length:
            raise ModelError(f"{location} is truncated: it ends inside the tensor '{tensor.name}'")
        if bits < 8:
            packed = TensorProto(
                dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes()
            )
            return numpy_helper.to_array(packed)
        return data.view(dtype).reshape(tuple(tensor.dims))

    def _map(self, location: str) -> mmap.mmap | bytes:
        if self._model is None:
            raise ModelError(f"the weights are in '{location}'; give the model's path instead")
        folder = self._model.parent.resolve()
        path = folder / location
        climbs = Path(location).is_absolute() or ".." in Path(location).parts
        if climbs or not lies_beside(path, self._model):
            raise ModelError(f"the weights file '{location}' lies outside the model's folder")
        self._watch(location)
        try:
            if not path.stat().st_size:
                return b""
            with path.open("rb") as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except FileNotFoundError:
            raise ModelError(
                f"the model keeps its weights in '{location}', which is missing from {folder}"
            ) from None
        except OSError as error:
            raise ModelError(f"cannot read the weights file {path}: {error.strerror}") from error


def _window(file: mmap.mmap | bytes, offset: int, length: int) -> Array:
    """Part of a mapped file. Its pages leave memory once the last view of it has gone."""
    data = np.frombuffer(memoryview(file)[offset : offset + length], np.uint8)
    if isinstance(file, mmap.mmap) and data.size >= mmap.PAGESIZE:
        start = offset - offset % mmap.PAGESIZE
        weakref.finalize(data, _unmap_pages, file, start, offset + data.size - start)
    return data


def _unmap_pages(file: mmap.mmap, start: int, length: int) -> None:
    with contextlib.suppress(OSError):  # A process that locks its memory keeps them.
        file.madvise(mmap.MADV_DONTNEED, start, length)


_PACKED_BITS = {"f6E2M3FN": 6, "f6E3M2FN": 6, "i4": 4, "ui4": 4, "f4E2M1FN": 4, "i2": 2, "ui2": 2}
