"""ONNX's element types and stored tensors, including those in external files."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import SparseTensorProto, TensorProto, numpy_helper

from nnopt.dialects import dtypes
from nnopt.dialects.dtypes import Array, DType
from nnopt.errors import ModelError, UnsupportedError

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

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._files: dict[str, Array] = {}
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
        data = self._files[location][offset : offset + length]
        if len(data) < length:
            raise ModelError(f"{location} is truncated: it ends inside the tensor '{tensor.name}'")
        if bits < 8:
            packed = TensorProto(
                dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes()
            )
            return numpy_helper.to_array(packed)
        return data.view(dtype).reshape(tuple(tensor.dims))

    def _map(self, location: str) -> Array:
        if self._model is None:
            raise ModelError(f"the weights are in '{location}'; give the model's path instead")
        folder = self._model.parent.resolve()
        path = Path(os.path.realpath(folder / location))  # `resolve` may raise on a loop of links.
        # A download cache may hold the model and its weights as links into one other folder.
        homes = (folder, self._model.resolve().parent)
        climbs = Path(location).is_absolute() or ".." in Path(location).parts
        if climbs or not any(path.is_relative_to(home) for home in homes):
            raise ModelError(f"the weights file '{location}' lies outside the model's folder")
        try:
            return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else _EMPTY
        except FileNotFoundError:
            raise ModelError(
                f"the model keeps its weights in '{location}', which is missing from {folder}"
            ) from None
        except OSError as error:
            raise ModelError(f"cannot read the weights file {path}: {error.strerror}") from error


_EMPTY = np.empty(0, np.uint8)
_PACKED_BITS = {"f6E2M3FN": 6, "f6E3M2FN": 6, "i4": 4, "ui4": 4, "f4E2M1FN": 4, "i2": 2, "ui2": 2}
