"""A tensor as the file describes it: its type, shape, quantization and contents."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnopt.abi import MAX_ELEMENTS
from nnopt.abi.quantization import QuantParams
from nnopt.dialects.dtypes import BOOL, BY_NAME, Array, DType, highest, lowest
from nnopt.dialects.nn.decompositions.quantization import is_quantized_type
from nnopt.dialects.nn.decompositions.requantization import PerAxisQuantParams
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.tensorflow.complex_numbers import PART_TYPES
from nnopt.importers.tflite import schema
from nnopt.importers.tflite.sparsity import Sparsity
from nnopt.importers.tflite.tables import Table


@dataclass(frozen=True, eq=False)
class TensorInfo:
    name: str
    type_name: str
    shape: tuple[int, ...]
    dynamic_axes: frozenset[int]
    """The axes whose size in `shape` is only an example."""
    stored: Array
    """The bytes of a constant. Other tensors have none."""
    is_state: bool
    stated_quantization: PerAxisQuantParams | None
    sparsity: Sparsity | None
    obstacle: str | None
    """Says why the tensor cannot be read. That is an error only if the tensor is needed."""

    @property
    def refusal(self) -> str | None:
        """Why no tensor of ours can stand for it."""
        if self.obstacle is not None:
            return f"the tensor '{self.name}' {self.obstacle}"
        if self.type_name not in BY_NAME and self.type_name not in schema.PACKED_TYPES:
            return f"the tensor '{self.name}' has the type {self.type_name}, which is not supported"
        return None

    @property
    def dtype(self) -> DType:
        if refusal := self.refusal:
            raise UnsupportedError(refusal)
        if self.type_name in schema.PACKED_TYPES:
            return schema.PACKED_TYPES[self.type_name][1]
        return BY_NAME[self.type_name]

    @property
    def is_complex(self) -> bool:
        return self.type_name in PART_TYPES

    @property
    def is_resource(self) -> bool:
        return self.type_name == "resource"

    @cached_property
    def quantization(self) -> PerAxisQuantParams | None:
        """The checked parameters. Stray scales on floats, and scales of 0, count as none."""
        found = self.stated_quantization
        if found is None or self.is_resource or self.is_complex or self.dtype.kind not in "iu":
            return None
        scale, zero_point = found.scale, found.zero_point
        if not scale.any():
            return None
        if not (np.isfinite(scale) & (scale >= 0)).all():
            raise ModelError(f"the tensor '{self.name}' has a scale that is negative or not finite")
        if not ((lowest(self.dtype) <= zero_point) & (zero_point <= highest(self.dtype))).all():
            raise ModelError(f"the zero point of '{self.name}' is no value of its type")
        # Old converters gave a bias the axis of its weights.
        axis = 0 if len(self.shape) == 1 else found.axis
        fits = scale.size == 1 or self.shape[axis : axis + 1] == (scale.size,)
        if not fits or zero_point.size not in (0, 1, scale.size):
            raise ModelError(f"the scales or zero points of '{self.name}' do not suit its shape")
        zero_point = np.broadcast_to(zero_point if zero_point.size else 0, scale.shape)
        return PerAxisQuantParams(scale.copy(), zero_point.astype(self.dtype), axis)

    @property
    def is_quantized(self) -> bool:
        """Whether it holds quantized values. Wider integers with a scale, as a bias, do not."""
        return self.quantization is not None and is_quantized_type(self.dtype)

    @property
    def qparams(self) -> QuantParams | None:
        """The quantization parameters, if the tensor is quantized with a single scale."""
        found = self.quantization
        if found is None or found.scale.size > 1 or not self.is_quantized:
            return None
        return QuantParams(found.scale.item(), found.zero_point.item(), self.dtype)

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        if min(self.shape, default=0) < 0 or math.prod(self.shape) > MAX_ELEMENTS:
            raise ModelError(f"the tensor '{self.name}' cannot have the shape {listed(self.shape)}")
        return self.shape

    def contents(self) -> Array:
        """Return a constant's values, or those that a state holds before the first run."""
        count = math.prod(self.fixed_shape)
        if self.is_state or count == 0:
            return np.full(self.shape, self.qparams.zero_point if self.qparams else 0, self.dtype)
        elements = self._elements()
        if self.sparsity is not None:
            return self.sparsity.dense(elements, self.shape)
        if not elements.size:
            raise ModelError(f"the tensor '{self.name}' is read, but nothing gives it a value")
        if elements.size < count:
            raise ModelError(
                f"the tensor '{self.name}' of shape {listed(self.shape)} has the data of only "
                f"{elements.size} elements"
            )
        return elements[:count].reshape(self.shape)

    def _elements(self) -> Array:
        dtype, stored = np.dtype(self.type_name) if self.is_complex else self.dtype, self.stored
        if self.type_name in schema.PACKED_TYPES:  # The lowest bits come first.
            bits = schema.PACKED_TYPES[self.type_name][0]
            at_the_top = stored[:, None] << np.arange(8 - bits, -1, -bits).astype(np.uint8)
            return np.asarray(at_the_top.view(dtype).ravel() >> (8 - bits))
        if dtype == BOOL:
            return np.asarray(stored != 0)
        whole = stored[: stored.size - stored.size % dtype.itemsize]
        return np.require(whole.view(dtype), requirements="A")


def read_tensor(table: Table, name: str, buffers: Sequence[Array]) -> TensorInfo:
    code, number = table.scalar("type", "B"), table.scalar("buffer", "I")
    parameters = table.child("quantization", schema.FIELDS["QuantizationParameters"])
    sparsity = table.child("sparsity", schema.FIELDS["SparsityParameters"])
    shape, signature = table.ints("shape"), table.ints("shape_signature")
    quantization = obstacle = None
    if parameters is not None:
        scale, zero_point = parameters.vector("scale", "f"), parameters.vector("zero_point", "q")
        quantization = PerAxisQuantParams(
            scale, zero_point, parameters.scalar("quantized_dimension", "I")
        )
        if parameters.scalar("details_type", "B"):
            obstacle = "is quantized in blocks or in a custom way, which is not supported"
    if table.scalar("external_buffer", "I"):
        obstacle = "is stored in another file, which is not supported"
    return TensorInfo(
        name,
        schema.TYPE_NAMES.get(code, f"number {code}"),
        shape,
        frozenset(axis for axis, size in enumerate(signature or shape) if size < 0),
        buffers[number] if number else np.zeros(0, np.uint8),
        table.scalar("is_variable", "?", False),
        quantization,
        Sparsity.read(sparsity) if sparsity else None,
        obstacle,
    )
