"""TensorFlow's element types, shapes and stored tensors."""

from __future__ import annotations

import math

import numpy as np

from nnopt.abi import MAX_ELEMENTS
from nnopt.dialects import dtypes, nn
from nnopt.dialects.dtypes import Array, DType
from nnopt.dialects.nn.builder import Tensor, constant
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.tensorflow.complex_numbers import PART_TYPES, Complex
from nnopt.importers.tensorflow.library import tensorflow
from nnopt.importers.tensorflow.protos import TensorProto, TensorShapeProto

PartialShape = tuple[int | None, ...] | None
"""None stands for a size that is not known, or for a shape whose rank is not."""

MAX_PADDING = 1 << 28
"""The elements that all of a model's constants together may leave out, by ending early."""

RESOURCE = 20
"""The code of the type of a handle to a variable."""

_REFERENCE = 100
"""A reference to a variable has this added to the code of the variable's type."""

_TYPES = {
    1: ("f32", "float_val"),
    2: ("f64", "double_val"),
    3: ("i32", "int_val"),
    4: ("ui8", "int_val"),
    5: ("i16", "int_val"),
    6: ("i8", "int_val"),
    9: ("i64", "int64_val"),
    10: ("i1", "bool_val"),
    14: ("bf16", "half_val"),
    17: ("ui16", "int_val"),
    19: ("f16", "half_val"),
    22: ("ui32", "uint32_val"),
    23: ("ui64", "uint64_val"),
    24: ("f8E5M2", "float8_val"),
    25: ("f8E4M3FN", "float8_val"),
}
"""Maps a `DataType` to its name here, and to the field that lists a tensor's elements."""

_COMPLEX_TYPES = {8: ("complex64", "scomplex_val"), 18: ("complex128", "dcomplex_val")}


def part_type(code: int) -> DType | None:
    """Return the type of the parts of a complex type, and None for any other type."""
    return PART_TYPES[_COMPLEX_TYPES[code][0]] if code in _COMPLEX_TYPES else None


def numeric_type(code: int) -> DType | None:
    """Return None for strings, handles and the other types that nnopt's tensors cannot have."""
    known = _TYPES.get(code - _REFERENCE if code > _REFERENCE else code)
    return None if known is None else dtypes.BY_NAME[known[0]]


def element_type(code: int) -> DType:
    if (dtype := numeric_type(code)) is not None:
        return dtype
    try:
        name = tensorflow().as_dtype(code).name
    except (TypeError, KeyError):
        raise ModelError(f"{code} is not a TensorFlow element type") from None
    raise UnsupportedError(f"the element type {name} is not supported")


def partial_shape(shape: TensorShapeProto) -> PartialShape:
    if shape.unknown_rank:
        return None
    if len(shape.dim) > nn.MAX_RANK:
        raise UnsupportedError(f"a tensor may have up to {nn.MAX_RANK} axes")
    return tuple(None if dim.size < 0 else dim.size for dim in shape.dim)


class TensorReader:
    """A stored tensor may list fewer elements than it has. The last of them then repeats."""

    def __init__(self) -> None:
        self._padding = 0

    def build(self, tensor: TensorProto, name: str) -> Tensor | Complex:
        shape, listed = _shape_of(tensor), _listed_elements(tensor)

        def whole(elements: Array) -> Tensor:
            if elements.size == 1 and math.prod(shape) > 1:
                return constant(elements.reshape(()), name=name).broadcast(shape)
            return constant(self._padded(elements, shape), name=name)

        return Complex.stored(listed, whole) if listed.dtype.kind == "c" else whole(listed)

    def read(self, tensor: TensorProto) -> Array:
        return self._padded(_listed_elements(tensor), _shape_of(tensor))

    def _padded(self, listed: Array, shape: tuple[int, ...]) -> Array:
        if (missing := math.prod(shape) - listed.size) > 0:
            self._padding += missing
            if self._padding > MAX_PADDING:
                raise UnsupportedError(
                    f"a model's constants may leave out up to {MAX_PADDING:,} elements"
                )
            listed = np.concatenate([listed, np.broadcast_to(listed[-1], missing)])
        return listed.reshape(shape)


def _shape_of(tensor: TensorProto) -> tuple[int, ...]:
    shape = partial_shape(tensor.tensor_shape)
    if shape is None or None in shape:
        raise ModelError("the tensor is damaged: its shape is incomplete")
    sizes = tuple(size or 0 for size in shape)
    if math.prod(size or 1 for size in sizes) > MAX_ELEMENTS:
        raise UnsupportedError(f"a tensor may have up to {MAX_ELEMENTS:,} elements")
    return sizes


def _listed_elements(tensor: TensorProto) -> Array:
    size, stored = math.prod(_shape_of(tensor)), _COMPLEX_TYPES.get(tensor.dtype)
    dtype = np.dtype(stored[0]) if stored else element_type(tensor.dtype)
    if content := tensor.tensor_content:
        if len(content) != size * dtype.itemsize:
            raise ModelError(
                f"the tensor is damaged: it has {len(content):,} bytes, "
                f"but its shape needs {size * dtype.itemsize:,}"
            )
        if dtype == dtypes.BOOL:
            return np.frombuffer(content, np.uint8).astype(dtype)
        return np.frombuffer(content, dtype)
    listed = list(getattr(tensor, (stored or _TYPES[tensor.dtype])[1]))
    listed = list(map(complex, listed[::2], listed[1::2]) if stored else listed)[:size]
    if not listed:
        return np.zeros(min(size, 1), dtype)
    if dtype in dtypes.WIDER:  # These are listed by their bits.
        return np.array(listed).astype(dtypes.unsigned_like(dtype)).view(dtype)
    return np.array(listed, dtype if dtype.itemsize >= 4 else None).astype(dtype, copy=False)
