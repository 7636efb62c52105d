"""Quantizing a layer's weights to bytes, and its bias to the units of its sums."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from xdsl.ir import Operation, SSAValue

from nnopt.dialects import nn
from nnopt.dialects.dots import I8
from nnopt.dialects.dtypes import F32, F64, I32, Array
from nnopt.dialects.nn.known_values import constant_value
from nnopt.quantization.ranges import SMALLEST_SCALE
from nnopt.quantization.settings import Settings
from nnopt.transforms.integer.matching import Layer

LARGEST_WEIGHT = 127

LARGEST_BIAS = 1 << 22
"""A bias of up to this many units survives its way through float32 in a model with pairs."""

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class QuantWeights:
    """`scale` broadcasts against the weights. `bias` counts in `unit`, the scale of the sums."""

    quantized: Array
    scale: Array
    bias: Array | None
    unit: Array

    def among(self, op: Operation, operands: list[Array]) -> list[Array]:
        """Return the op's operands, with these in the place of its own weights and bias."""
        if isinstance(op, nn.GatherOp):
            return [self.quantized * self.scale, operands[1]]
        bias = [] if self.bias is None else [self.bias.astype(F32) * self.unit]
        return [operands[0], self.quantized * self.scale, *bias]


def stored_weights(op: Operation) -> SSAValue:
    """Return the weights of a contraction, or the table of an embedding."""
    return op.operands[0 if isinstance(op, nn.GatherOp) else 1]


def quantize_weights(
    layer: Layer, input_scale: float, input_means: Array | None, settings: Settings
) -> QuantWeights:
    """With the means of the input's channels, the bias makes up for the weights' rounding."""
    exact, bias = constant_value(layer.weights), constant_value(layer.bias)
    assert exact is not None
    axis = filter_axis(layer)
    others = tuple(n for n in range(exact.ndim) if n != axis)
    reach = np.abs(exact).max(others).astype(F64) / LARGEST_WEIGHT
    if bias is not None:  # A dead channel has nothing but its bias, which must still fit.
        reach = np.maximum(reach, np.abs(bias) / input_scale / (LARGEST_BIAS / 2))
    widest = reach.max() or 1 / LARGEST_WEIGHT
    reach = np.where(reach > 0, reach, widest) if settings.per_channel else np.asarray(widest)
    steps = np.maximum(reach, SMALLEST_SCALE).astype(F32)
    scale = np.expand_dims(steps, others) if steps.ndim else steps
    quantized = _to_bytes(exact / scale, settings.correct_bias and isinstance(layer, nn.ConvOp))
    if input_means is not None:
        drift = _mean_response(layer, exact - quantized * scale, input_means)
        bias = drift if bias is None else bias + drift
    unit = np.asarray(np.float32(input_scale) * steps)
    if bias is None:
        return QuantWeights(quantized, scale, None, unit)
    counted = np.clip(np.rint(bias.astype(F64) / unit), -LARGEST_BIAS, LARGEST_BIAS)
    return QuantWeights(quantized, scale, counted.astype(I32), unit)


def quantize_filters(exact: Array, settings: Settings) -> tuple[Array, Array]:
    """Return a convolution's weights as bytes and their scales, where the bias stays in float.

    No means are known that the bias could make up for, but after a ReLU they are all positive. So
    a pointwise filter is rounded as one window, and keeps its sum.
    """
    scale, is_pointwise = _row_scales(exact), exact[0, 0].size == 1
    steps = (exact / scale).reshape(len(exact), 1 if is_pointwise else exact.shape[1], -1)
    return _to_bytes(steps, settings.correct_bias).reshape(exact.shape), scale


def quantize_rows(table: Array) -> tuple[Array, Array]:
    """Return a table as bytes, and a column of scales. No float copy of the whole is made."""
    scale, quantized = _row_scales(table), np.empty(table.shape, I8)
    for start in range(0, len(table), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        quantized[rows] = _to_bytes(table[rows] / scale[rows], by_windows=False)
    return quantized, scale


def _row_scales(exact: Array) -> Array:
    others = tuple(range(1, exact.ndim))
    reach = np.maximum(-exact.min(others, keepdims=True), exact.max(others, keepdims=True))
    return np.asarray(np.maximum(reach / LARGEST_WEIGHT, SMALLEST_SCALE), F32)


def _to_bytes(steps: Array, by_windows: bool) -> Array:
    rounded = _round_windows(steps) if by_windows else np.rint(steps)
    return np.asarray(np.clip(rounded, -LARGEST_WEIGHT, LARGEST_WEIGHT).astype(I8))


def _round_windows(steps: Array) -> Array:
    """Round a convolution's weights so that each window keeps its sum, within half a step.

    Neighbouring pixels are alike, so the error of that sum counts most. The weights that are
    nearest to a tie go the other way, as in Guo et al., "SQuant". Exact ones never do.
    """
    windows = steps.reshape(*steps.shape[:2], -1)
    quantized = np.rint(windows)
    errors = windows - quantized
    missing = np.rint(errors.sum(-1, keepdims=True))
    direction = np.sign(missing)
    ranks = (-errors * direction).argsort(kind="stable").argsort()
    return np.asarray(quantized + direction * (ranks < np.abs(missing))).reshape(steps.shape)


def quantize_table(embedding: nn.GatherOp, settings: Settings) -> QuantWeights:
    """A scale for each column needs no lookup of its own. Integer layers take only one in all."""
    exact = constant_value(embedding.input)
    assert exact is not None
    per_column = settings.per_channel and not settings.integer_only
    reach = np.abs(exact).max(0 if per_column else None) / LARGEST_WEIGHT
    scale = np.asarray(np.maximum(reach, SMALLEST_SCALE), F32)
    return QuantWeights(np.rint(exact / scale).astype(I8), scale, None, scale)


def filter_axis(layer: Layer) -> int:
    """Return the axis of the weights along which the output's channels run."""
    return 0 if isinstance(layer, nn.ConvOp) else len(nn.type_of(layer.weights).shape) - 1


def input_channel_axis(layer: Layer) -> int | None:
    """Return the input's channel axis, if the channels' means determine the output's mean."""
    if isinstance(layer, nn.ConvOp):
        return layer.channel_axis
    return len(nn.type_of(layer.input).shape) - 1 if filter_axis(layer) == 1 else None


def _mean_response(layer: Layer, weights: Array, means: Array) -> Array:
    if not isinstance(layer, nn.ConvOp):
        return np.asarray(means @ weights)
    groups, depth = layer.groups.data, weights.shape[1]
    cells = weights.reshape(len(weights), depth, -1) @ _shares_inside(layer, weights.shape[2:])
    return np.asarray(cells.reshape(groups, -1, depth) @ means.reshape(groups, depth, 1)).ravel()


def _shares_inside(conv: nn.ConvOp, window: tuple[int, ...]) -> Array:
    """Return how often each cell of the window lies on the image and not on the padding."""
    shares = np.ones(())
    inputs, outputs = (conv.take_apart(nn.type_of(x).shape)[2] for x in (conv.input, conv.result))
    for axis, (cells, size, count) in enumerate(zip(window, inputs, outputs, strict=True)):
        pad, along = conv.pads.data[axis], np.ones(cells)
        if isinstance(size, int) and isinstance(count, int) and isinstance(pad, int):
            offsets = np.arange(cells)[:, None] * conv.dilations.data[axis] - pad
            reached = offsets + np.arange(count) * conv.strides.data[axis]
            along = ((reached >= 0) & (reached < size)).mean(1)
        shares = np.multiply.outer(shares, along)
    return shares.ravel()
