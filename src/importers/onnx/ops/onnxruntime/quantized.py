"""The operators of the domain com.microsoft that onnxruntime's quantizers write.

Most are a float operator between dequantize and quantize, and are imported as just that. The pass
`integer-layers` then makes integer arithmetic of them.
"""

from __future__ import annotations

from collections.abc import Callable

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, I32, NAMES, U8, widened
from nnopt.dialects.nn.builder import Tensor, build, concat, constant, iota, stack, where
from nnopt.dialects.nn.decompositions import quantization
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.packed_products import packed_matmul
from nnopt.dialects.nn.decompositions.patches import merge_last
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.elementwise import leaky_relu
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.ops import quantized
from nnopt.importers.onnx.ops.pools import PoolAttributes, average_pool
from nnopt.importers.onnx.ops.quantized import dequantize_linear, quantize_linear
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


@converts("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` permits rounding the activations, which we do not."""
    if block_size < 8 or block_size % 8 or min(K, N) < 1:
        raise ModelError(f"{K} by {N} weights cannot come in blocks of {block_size}")
    if widened(a.dtype).kind != "f" or not a.rank:
        raise ModelError(f"the input must be a tensor of floats, not of {NAMES[a.dtype]}")
    blocks = -(-K // block_size)
    x = with_shape(a.cast(F32), [*a.shape[:-1], K], "input")
    values = _bytes(b, bits).reshape([N, blocks, block_size * bits // 8])
    scales = scales.cast(F32).reshape([N, blocks])
    zeros: Tensor | int = 1 << bits - 1
    if zero_points is not None and zero_points.dtype == U8:
        zeros = _unpacked(zero_points.reshape([N, -(-blocks * bits // 8)]), bits).narrow(
            1, 0, blocks
        )
    elif zero_points is not None:
        zeros = zero_points.cast(F32).reshape([N, blocks])
    bias = bias and bias.cast(F32)
    if groups is None:
        return packed_matmul(x, values, scales, zeros, bits, bias).declared_as(a.dtype)
    owners = groups.reshape([groups.size]).narrow(0, 0, K)
    steps = _unpacked(values.reshape([N, blocks * block_size * bits // 8]), bits).narrow(1, 0, K)
    offsets = zeros if isinstance(zeros, int) else zeros.cast(F32).take(owners, 1)
    y = x @ ((steps.cast(F32) - offsets) * scales.take(owners, 1)).transpose([1, 0])
    return (y if bias is None else y + bias).declared_as(a.dtype)


@converts("com.microsoft.GatherBlockQuantized")
def gather_blocks(
    data: Tensor,
    positions: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only the rows that are picked are decoded."""
    picked, blocked = data.axis(gather_axis), data.axis(quantize_axis)
    is_packed = data.dtype == U8
    if picked == blocked or block_size < 1 or (is_packed and blocked != data.rank - 1):
        raise UnsupportedError("its blocks must run along the rows that it gathers")
    axis = blocked + (positions.rank - 1) * (blocked > picked)
    values, steps = data.take(positions, picked), scales.take(positions, picked).cast(F32)
    zeros = zero_points and zero_points.take(positions, picked)
    if is_packed:
        values = _unpacked(values, bits)
        zeros = zeros and _unpacked(zeros, bits).narrow(axis, 0, steps.shape[axis])
    owners = iota(values.shape[axis]) / block_size
    middle = constant(1 << bits - 1 if is_packed else 0, values.dtype)
    offsets = middle if zeros is None else zeros.take(owners, axis)
    rows = quantization.dequantize(values, steps.take(owners, axis), offsets)
    return rows.declared_as(scales.dtype)


def _bytes(packed: Tensor, bits: int) -> Tensor:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"weights of {bits} bits are not supported; use 2, 4 or 8")
    if packed.dtype != U8:
        raise ModelError(f"packed weights must be ui8, not {NAMES[packed.dtype]}")
    return packed


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The fields of each byte, lowest first, along the last axis."""
    packed = _bytes(packed, bits)
    fields = [(packed >> at) & (1 << bits) - 1 for at in range(0, 8, bits)]
    return stack(fields, -1).reshape([*packed.shape[:-1], packed.shape[-1] * len(fields)])
