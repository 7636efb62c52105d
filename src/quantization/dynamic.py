"""Dynamic quantization: layers that find their input's scales at run time, and need no samples.

Each takes and gives floats. A scale never spans two rows of a product, or two images of a
convolution, so a result does not depend on the others in its batch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from xdsl.ir import SSAValue

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import nn
from nnopt.dialects.blob import Blob
from nnopt.dialects.dots import I8
from nnopt.dialects.dtypes import F32, Array
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, build, constant, maximum, rebuild
from nnopt.dialects.nn.decompositions.packed_products import packed_matmul
from nnopt.dialects.nn.decompositions.padding import pad_axis
from nnopt.dialects.nn.decompositions.quantization import nan_if_infinite, quantize
from nnopt.dialects.nn.decompositions.requantization import dequantize
from nnopt.dialects.nn.known_values import constant_name, constant_value
from nnopt.quantization.blocks import SHORTEST_BLOCK, STRIDE, BlockFormat
from nnopt.quantization.settings import Settings
from nnopt.quantization.weights import (
    LARGEST_WEIGHT,
    quantize_filters,
    quantize_rows,
    stored_weights,
)
from nnopt.transforms.integer.matching import Clamp, Layer, is_move

LARGEST_STORABLE = 2.0**120
"""A weight up to this size survives the sums of a rotation."""


@dataclass(frozen=True)
class DynamicLayer(ABC):
    """This holds a layer's quantized weights, and builds the ops that take the layer's place."""

    codes: Blob
    scales: Blob

    @abstractmethod
    def build(self, op: nn.TensorOp, operands: Sequence[Tensor]) -> Tensor: ...

    def constants(self) -> list[Tensor]:
        return [_held(self.codes), _held(self.scales)]


@dataclass(frozen=True)
class BlockProduct(DynamicLayer):
    """A dense layer, whose input and weights both have a scale for each block along the sum."""

    format: BlockFormat

    def build(self, op: nn.TensorOp, operands: Sequence[Tensor]) -> Tensor:
        x, bias = self._rotated(operands[0]), next(iter(operands[2:]), None)
        zero_point, bits = self.format.zero_point, self.format.bits
        codes, scales = self.constants()
        return packed_matmul(x, codes, scales, zero_point, bits, bias, rounds_input=True)

    def _rotated(self, x: Tensor) -> Tensor:
        if (rotation := _input_rotation(self.format)) is None:
            return x
        blocks, order = self.codes.shape[1], rotation.shape[0]
        x = pad_axis(x, x.rank - 1, 0, blocks * self.format.length - x.shape[-1])
        vectors = x.reshape([*x.shape[:-1], blocks, order, STRIDE])
        return (_held(rotation) @ vectors).reshape(x.shape)


@cache
def _input_rotation(format: BlockFormat) -> Blob | None:
    """All layers hold the same blob, so that those with one input can share its rotation.

    The input takes the division by the matrix's order, and so its sums cannot overflow.
    """
    hadamard = format.hadamard
    return None if hadamard is None else Blob.of(hadamard / len(hadamard), "hadamard")


def _held(blob: Blob) -> Tensor:
    return builder.add(nn.ConstantOp.holding(blob))[0]


@dataclass(frozen=True)
class ScaledConvolution(DynamicLayer):
    """A convolution whose input has one scale for each image, since its windows overlap.

    The padding holds the zero point, which must therefore be a constant. An input that cannot be
    negative gets all 255 steps for its positive values.
    """

    is_unsigned: bool

    def build(self, op: nn.TensorOp, operands: Sequence[Tensor]) -> Tensor:
        assert isinstance(op, nn.ConvOp)
        x, _, *bias = operands
        steps, zero_point = (255, -128) if self.is_unsigned else (LARGEST_WEIGHT, 0)
        peaks = (x if self.is_unsigned else abs(x)).reduce("max", range(1, x.rank))
        # The peak of an empty image is minus infinity.
        scale = nan_if_infinite(maximum(peaks, 0)) / steps
        quantized = quantize(x, scale, constant(zero_point, I8), I8)
        counts = dequantize(quantized, QuantParams(1.0, zero_point, I8))
        y = rebuild(op, counts, build(nn.DequantizeOp, *self.constants())) * scale
        return y + bias[0].along(op.channel_axis, y.rank) if bias else y


@dataclass(frozen=True)
class RowTable(DynamicLayer):
    """An embedding table with a scale for each row. Only the rows that are picked are decoded."""

    def build(self, op: nn.TensorOp, operands: Sequence[Tensor]) -> Tensor:
        rows, scales = (rebuild(op, x, operands[1]) for x in self.constants())
        return rows.cast(F32) * scales


def dynamic_layer(op: nn.TensorOp, settings: Settings) -> DynamicLayer:
    """Quantize the weights of a product that has no `dynamic_obstacle`, or of an embedding."""
    exact, name = constant_value(stored_weights(op)), constant_name(stored_weights(op))
    assert exact is not None

    def named(codes: Array, scales: Array) -> tuple[Blob, Blob]:
        return Blob.of(codes, name), Blob.of(scales, f"{name}.scales")

    if isinstance(op, nn.GatherOp):
        return RowTable(*named(*quantize_rows(exact)))
    if isinstance(op, nn.ConvOp):
        stored = named(*quantize_filters(exact, settings))
        return ScaledConvolution(*stored, _is_never_negative(op.input))
    format = BlockFormat.for_rows(len(exact), settings.weight_bits)
    return BlockProduct(*named(*format.quantize(exact)), format)


def dynamic_obstacle(layer: Layer) -> str | None:
    """Say why a product has no dynamic form, or none that is worth its error."""
    weights = constant_value(layer.weights)
    if weights is None:
        return "its second factor is not a constant"
    if not weights.size or not max(-weights.min(), weights.max()) <= LARGEST_STORABLE:
        return "its weights are empty, or not all finite and moderate"
    if isinstance(layer, nn.MatmulOp) and weights.ndim != 2:
        return "its weights are a stack of matrices"
    if isinstance(layer, nn.ConvOp) and weights.shape[1] == 1 < layer.groups.data:
        return "it is depthwise, so finding a scale would cost more than integers save"
    terms = weights[0].size if isinstance(layer, nn.ConvOp) else len(weights)
    return f"its sums of {terms} terms are too short to gain" if terms < SHORTEST_BLOCK else None


def _is_never_negative(value: SSAValue) -> bool:
    pending, seen = [value], {value}
    while pending:
        op = pending.pop().owner
        if not isinstance(op, nn.TensorOp):
            return False
        clamp = Clamp.of(op.result)
        if clamp is not None and not np.all(clamp.bound >= 0):
            return False
        if clamp is not None:
            sources = [] if clamp.is_floor else [clamp.input]
        elif isinstance(op, nn.ConcatOp | nn.AddOp):
            sources = list(op.operands)
        elif is_move(op) or isinstance(op, nn.AveragePoolOp):
            sources = [op.operands[0]]
        elif isinstance(op, nn.PadOp) and op.fill.data >= 0:
            sources = [op.input]
        else:
            return False
        pending += [x for x in sources if x not in seen]
        seen.update(sources)
    return True
