"""Quantising and dequantising, and the products of quantised tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import nn
from nnopt.dialects.dtypes import BY_NAME, F32, F64, I32, NAMES, U8, DType, widened
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.decompositions import quantization, requantization
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.integer_products import integer_conv, integer_matmul
from nnopt.dialects.nn.decompositions.quantization import centred, encode, widen
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.ops.convolutions import ConvAttributes
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.onnx.tensors import element_type

_REALS = {F64, F32, BY_NAME["f16"], BY_NAME["bf16"]}
_BYTES = {BY_NAME["i8"], U8}


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int, role: str) -> Tensor:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if block_size < 0:
        raise ModelError(f"block_size cannot be {block_size}")
    if parameter.size == 1:
        return parameter.reshape(())
    axis = x.axis(axis)
    if block_size:
        return quantization.per_block(parameter, x.shape, axis, block_size, role)
    if parameter.rank != 1:
        raise ModelError(f"the {role} must be a scalar or a vector, not {listed(parameter.shape)}")
    return parameter.broadcast([x.shape[axis]]).along(axis, x.rank)


def _zero_point(given: Tensor | None, x: Tensor, axis: int, block_size: int = 0) -> Tensor | None:
    return None if given is None else _spread(given, x, axis, block_size, "zero point")


def _require_type(zero_point: Tensor | None, dtype: DType) -> None:
    if zero_point is not None and zero_point.dtype != dtype:
        raise ModelError(f"the zero point must be {NAMES[dtype]}, not {NAMES[zero_point.dtype]}")


@converts("QuantizeLinear", takes=Takes.NARROW)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    implied = U8 if zero_point is None else zero_point.dtype
    target = element_type(output_dtype) if output_dtype else implied
    _require_type(zero_point, target)
    dtype = element_type(precision) if precision else scale.dtype
    if dtype not in _REALS:  # Integers and bare exponents cannot hold a quotient.
        dtype = F32 if widened(dtype).kind == "f" else F64
    scale = _spread(scale, x, axis, block_size, "scale")
    zero_point = _zero_point(zero_point, x, axis, block_size)
    if dtype == F32 and quantization.is_quantized_type(target):
        return quantization.quantize(x.cast(F32), scale.cast(F32), zero_point, target)
    steps = widen((widen(x.cast(dtype)) / widen(scale.cast(dtype))).cast(dtype))
    return encode(steps, zero_point, target, bool(saturate))


@converts("DequantizeLinear", takes=Takes.NARROW)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    _require_type(zero_point, x.dtype)
    target = element_type(output_dtype) if output_dtype else scale.dtype
    if target not in _REALS:
        raise ModelError(f"the output cannot be {NAMES[target]}; set output_dtype to a float type")
    scale = _spread(scale, x, axis, block_size, "scale")
    zero_point = _zero_point(zero_point, x, axis, block_size)
    return quantization.dequantize(x, scale, zero_point).declared_as(target)


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> Sequence[Tensor]:
    if x.dtype != F32:
        raise ModelError(f"the input must be f32, not {NAMES[x.dtype]}")
    return quantization.quantize_by_range(x)


def _scalar(parameter: Tensor, role: str) -> Tensor:
    return with_shape(parameter.reshape([parameter.size]), [1], role).reshape(())


def _per_line(parameter: Tensor, matrix: Tensor, summed: int, role: str) -> Tensor:
    """A parameter for each row or column of a matrix. It cannot vary along the `summed` axis."""
    if parameter.size == 1 or matrix.rank < 2:
        return _scalar(parameter, role)
    parameter = parameter.unsqueeze([summed]) if parameter.rank == 1 else parameter
    lines = nn.replaced(matrix.shape, matrix.axis(summed), 1)
    message = f"a {role} of shape {listed(parameter.shape)} does not suit {listed(matrix.shape)}"
    nn.Requirements().broadcasts_to(parameter.shape, lines, message)
    return parameter.broadcast(lines)


@converts("MatMulInteger", takes=Takes.NARROW)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    def spread(zero_point: Tensor | None, matrix: Tensor, summed: int) -> Tensor | None:
        _require_type(zero_point, matrix.dtype)
        return zero_point and _per_line(zero_point, matrix, summed, "zero point")

    a_zero_point, b_zero_point = spread(a_zero_point, a, -1), spread(b_zero_point, b, -2)
    if {a.dtype, b.dtype} <= _BYTES:
        return integer_matmul(a, a_zero_point, b, b_zero_point)
    a, b = centred(a, a_zero_point), centred(b, b_zero_point)
    return a @ b if a.dtype == b.dtype else a.cast(F32) @ b.cast(F32)


@converts("QLinearMatMul", takes=Takes.NARROW)
def quantized_matmul(
    node: OnnxNode,
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    rows, columns = _per_line(a_scale, a, -1, "scale"), _per_line(b_scale, b, -2, "scale")
    scale = rows.cast(F32) * columns.cast(F32)
    if scale.rank and 1 in (a.rank, b.rank):  # The product has lost the vector's axis.
        scale = scale.reshape(sums.shape)
    return requantize(node, sums, scale, y_scale, y_zero_point)


def requantize(
    node: OnnxNode, sums: Tensor, unit: Tensor, y_scale: Tensor, y_zero_point: Tensor
) -> Tensor:
    """Quantize integer sums whose scale is `unit`."""
    y_scale = _scalar(y_scale, "output's scale").cast(F32)
    zero_point = _scalar(y_zero_point, "output's zero point")
    ratio = unit / y_scale
    multiplier, scale, zero = map(node.peek, (ratio, y_scale, zero_point))
    is_integer = sums.dtype == I32 and zero_point.dtype in _BYTES
    if (
        not is_integer
        or multiplier is None
        or scale is None
        or zero is None
        or not 0 < scale < math.inf
    ):
        return encode(sums.cast(F32) * ratio, zero_point, zero_point.dtype)
    return requantization.requantize(
        sums, multiplier, QuantParams(float(scale), int(zero), zero.dtype)
    )


def _conv_sums(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None,
    w_zero_point: Tensor | None,
    bias: Tensor | None,
    attrs: ConvAttributes,
) -> Tensor:
    parameters = attrs.parameters(x, w)
    if not {x.dtype, w.dtype} <= _BYTES:
        raise ModelError(f"it takes i8 or ui8, not {NAMES[x.dtype]} and {NAMES[w.dtype]}")
    _require_type(x_zero_point, x.dtype)
    _require_type(w_zero_point, w.dtype)
    x_zero_point = x_zero_point and _scalar(x_zero_point, "input's zero point")
    bias = bias and with_shape(bias, w.shape[:1], "bias")
    return integer_conv(x, x_zero_point, w, _zero_point(w_zero_point, w, 0), bias, **parameters)


@converts("ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    *,
    attrs: ConvAttributes,
) -> Tensor:
    return _conv_sums(x, w, x_zero_point, w_zero_point, None, attrs)


@converts("QLinearConv")
def quantized_conv(
    node: OnnxNode,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    attrs: ConvAttributes,
) -> Tensor:
    if bias is not None and bias.dtype != I32:
        raise ModelError(f"the bias must be i32, not {NAMES[bias.dtype]}")
    sums = _conv_sums(x, w, x_zero_point, w_zero_point, bias, attrs)
    unit = _scalar(x_scale, "input's scale") * _spread(w_scale, sums, 1, 0, "weights' scale")
    return requantize(node, sums, unit, y_scale, y_zero_point)
