"""The operators of the domain com.microsoft that onnxruntime's quantizers write.

Most are a float operator between dequantize and quantize, and are imported as just that. The pass
`integer-layers` then makes integer arithmetic of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, I32
from nnopt.dialects.nn.builder import Tensor, build, concat, constant, where
from nnopt.dialects.nn.decompositions import quantization
from nnopt.dialects.nn.decompositions.patches import merge_last
from nnopt.errors import ModelError
from nnopt.importers.elementwise import leaky_relu
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.ops import quantized
from nnopt.importers.onnx.ops.convolutions import ConvAttributes
from nnopt.importers.onnx.ops.onnxruntime.fused import embedding_rows, normalized_embedding
from nnopt.importers.onnx.ops.pools import PoolAttributes, average_pool
from nnopt.importers.onnx.ops.quantized import dequantize_linear, quantize_linear
from nnopt.importers.onnx.ops.recurrent import RecurrentAttributes, RecurrentLayer, run_lstm
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.registry import Converter

converts("com.microsoft.QuantizeLinear", takes=Takes.NARROW)(quantize_linear)
converts("com.microsoft.DequantizeLinear", takes=Takes.NARROW)(dequantize_linear)


def _encoded(y: Tensor, scale: Tensor, zero_point: Tensor | None, like: Tensor) -> Tensor:
    return quantize_linear(y, scale, zero_point or constant(0, like.dtype))


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def binary(
    node: OnnxNode,
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
) -> Tensor:
    terms = dequantize_linear(a, a_scale, a_zero_point), dequantize_linear(b, b_scale, b_zero_point)
    y = build(nn.AddOp if node.op_type == "QLinearAdd" else nn.MulOp, *terms)
    return _encoded(y, y_scale, y_zero_point, a)


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    axis = x.axis(axis)
    rows = x if opset >= 13 else merge_last(x, x.rank - axis)
    return build(nn.SoftmaxOp, rows, axis=axis).reshape(x.shape)


def _global_average_pool(x: Tensor, *, channels_last: int = 0) -> Tensor:
    return x.reduce("mean", range(1, x.rank - 1) if channels_last else range(2, x.rank))


_FLOAT_FORMS: dict[str, Callable[..., Tensor]] = {
    "QLinearSigmoid": lambda x: build(nn.SigmoidOp, x),
    "QLinearLeakyRelu": leaky_relu,
    "QLinearSoftmax": _softmax,
    "QLinearGlobalAveragePool": _global_average_pool,
}


@converts(*(f"com.microsoft.{op_type}" for op_type in _FLOAT_FORMS))
def unary(
    node: OnnxNode,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    **attributes: object,
) -> Tensor:
    in_floats = Converter[Tensor](_FLOAT_FORMS[node.op_type], Takes.WIDE, ignores=())
    (y,) = in_floats(node, [dequantize_linear(x, x_scale, x_zero_point)], attributes)
    return _encoded(y, y_scale, y_zero_point, x)


@converts("com.microsoft.QLinearAveragePool")
def pool(
    node: OnnxNode,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    attrs: PoolAttributes,
    channels_last: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    channels = -1 if channels_last else 1
    image = dequantize_linear(x.move_axis(channels, 1), x_scale, x_zero_point)
    y = average_pool(node, image, attrs=attrs, count_include_pad=count_include_pad)
    return _encoded(y, y_scale, y_zero_point, x).move_axis(1, channels)


@converts("com.microsoft.QLinearConcat")
def concatenate(y_scale: Tensor, y_zero_point: Tensor, *triples: Tensor, axis: int) -> Tensor:
    if not triples or len(triples) % 3:
        raise ModelError("each tensor to join needs its scale and its zero point")
    parts = [dequantize_linear(*triples[at : at + 3]) for at in range(0, len(triples), 3)]
    return quantize_linear(concat(parts, axis), y_scale, y_zero_point)


@converts("com.microsoft.QLinearWhere")
def select(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    options = (
        dequantize_linear(a, a_scale, a_zero_point),
        dequantize_linear(b, b_scale, b_zero_point),
    )
    return where(condition, *(quantize_linear(x, y_scale, y_zero_point) for x in options))


@converts("com.microsoft.QGemm")
def gemm(
    node: OnnxNode,
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if a.rank != 2 or b.rank != 2 or (bias is not None and bias.dtype != I32):
        raise ModelError("it takes two matrices, and a bias of i32")
    if transB:  # At once, so that the sums of its columns can be taken at once too.
        known = node.peek(b) if isinstance(b.value.owner, nn.ConstantOp) else None
        b = b.transpose([1, 0]) if known is None else constant(known.T.copy(), name=node.name)
    sums = quantized.matmul_integer(
        a.transpose([1, 0]) if transA else a, b, a_zero_point, b_zero_point
    )
    if bias is not None:
        nn.Requirements().broadcasts_to(bias.shape, sums.shape)
        sums += bias
    unit = a_scale.reshape(()) * alpha * _per_column(b_scale, sums)
    if y_scale is None:
        return quantization.dequantize(sums, unit, None)
    return quantized.requantize(node, sums, unit, y_scale, y_zero_point or constant(0, a.dtype))


def _per_column(scale: Tensor, sums: Tensor) -> Tensor:
    nn.Requirements().broadcasts_to(scale.shape if scale.size != 1 else (), sums.shape)
    return scale if scale.size != 1 else scale.reshape(())


@converts("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = quantized.matmul_integer(a, b, a_zero_point, b_zero_point)
    unit = _per_column(a_scale, sums).cast(F32) * _per_column(b_scale, sums).cast(F32)
    y = quantization.dequantize(sums, unit, None)
    return (y if bias is None else y + bias.cast(F32)).declared_as(a_scale.dtype)


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    values, scale, zero_point = quantized.dynamic_quantize_linear(a)
    return matmul_to_float(values, b, scale, b_scale, zero_point, b_zero_point, bias)


@converts("com.microsoft.MatMulInteger16")
def matmul_of_16_bits(a: Tensor, b: Tensor) -> Tensor:
    return quantized.matmul_integer(a, b)


@converts("com.microsoft.QLinearConv")
def quantized_conv(
    node: OnnxNode, x: Tensor, *rest: Tensor, attrs: ConvAttributes, channels_last: int = 0
) -> Tensor:
    if len(rest) not in (7, 8):
        raise ModelError(f"it takes 8 or 9 inputs, not {len(rest) + 1}")
    channels = -1 if channels_last else 1
    y = quantized.quantized_conv(node, x.move_axis(channels, 1), *rest, attrs=attrs)
    return y.move_axis(1, channels)


@converts("com.microsoft.QEmbedLayerNormalization")
def embedding(
    node: OnnxNode,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    *parameters: Tensor | None,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    """The parameters are the scales of the five quantized inputs, and then their zero points."""
    if len(parameters) != 10:
        raise ModelError(f"it takes 18 inputs, not {8 + len(parameters)}")

    def decode(number: int, values: Tensor) -> Tensor:
        scale, zero_point = parameters[number::5]
        if scale is None:
            raise ModelError("each quantized input needs its scale")
        return dequantize_linear(values, scale, zero_point)

    rows = embedding_rows(ids, segment_ids, None, words, positions, segments)
    terms = [decode(number, values) for number, values in enumerate(rows)]
    return normalized_embedding(node, terms, decode(3, gamma), decode(4, beta), mask, epsilon)[:2]


@dataclass(frozen=True)
class _QuantizedLayer(RecurrentLayer):
    """A layer that quantizes the whole input at once, and the hidden state at each step."""

    parameters: Sequence[Tensor] = ()
    """The scales and zero points of `w`, and then of `r`, with a row for each direction."""

    def times_input(self, direction: int) -> Tensor:
        return self._product(direction, self.w, *self.parameters[:2])(self.x)

    def times_hidden(self, direction: int) -> Callable[[Tensor], Tensor]:
        return self._product(direction, self.r, *self.parameters[2:])

    def _product(self, direction: int, *stacked: Tensor) -> Callable[[Tensor], Tensor]:
        weights, scale, zero_point = (x[direction] for x in stacked)
        weights = weights.transpose([1, 0])
        return lambda x: dynamic_matmul(x, weights, scale, zero_point)


@converts("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    p: Tensor | None,
    w_scale: Tensor,
    w_zero_point: Tensor,
    r_scale: Tensor,
    r_zero_point: Tensor,
    *,
    attrs: RecurrentAttributes,
    input_forget: int = 0,
) -> list[Tensor]:
    """Unlike LSTM's, its weights have the gates along their last axis."""
    layer = _QuantizedLayer.of(x, w.move_axis(-1, -2), r.move_axis(-1, -2), b, 4, attrs)
    layer = replace(layer, parameters=(w_scale, w_zero_point, r_scale, r_zero_point))
    return run_lstm(layer, sequence_lens, initial_h, initial_c, p, attrs, bool(input_forget))
