"""The elementwise functions that TFLite computes in fixed point. For bytes, each is a table.

True values would now and then be a step away from those, and later layers magnify that.
"""

from __future__ import annotations

import math

import numpy as np

from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import F32, F64, I64, Array
from nnopt.dialects.nn.builder import Tensor, constant, where
from nnopt.dialects.nn.decompositions.requantization import (
    QuantizedTensor,
    every_byte,
    fixed_point,
    lookup,
)
from nnopt.importers.tflite import interpolation
from nnopt.importers.tflite.fixed_point import (
    ONE,
    fixed_function,
    has_scale,
    multiplied,
    nearest,
    reciprocal_root,
    requantized,
    saturated,
    scaled,
    tabulated,
)
from nnopt.importers.tflite.registry import TFLiteNode, in_integers

_ONE = ONE + 1
_FINER = 128
"""The input gets this many steps for each of its own."""

_ROOT_BITS = 20

_ARGUMENT_BITS = 4
"""The whole bits of the argument of an int8 sigmoid or tanh."""

_LOG2_TOLERANCE = 1e-3
"""TFLite takes a scale for a power of two if its logarithm is this near a whole number."""


@in_integers("HARD_SWISH")
def hard_swish(node: TFLiteNode, x: QuantizedTensor) -> Tensor | None:
    """`x` times a gate, which goes from 0 at -3 to 1 at 3."""
    if x.tensor.dtype.itemsize > 1:
        return None
    fine = (every_byte(x.qparams.dtype).astype(I64) - x.qparams.zero_point) * _FINER
    unit, qparams = x.qparams.scale / _FINER, node.qparams
    to_gate, gate_exponent = _factor(unit / (3 / _ONE))
    to_result, result_exponent = _factor(unit / qparams.scale)
    if result_exponent > 0:
        return None
    if gate_exponent > 0:
        gate = _saturated(2 * _times(_saturated(fine << gate_exponent - 1), to_gate))
    else:
        gate = _shifted_down(_times(fine, to_gate), -gate_exponent)
    product = (gate + _ONE >> 1) * _times(fine, to_result)
    steps = _shifted_down(np.sign(product) * (np.abs(product) // _ONE), -result_exponent)
    return lookup(x.tensor, np.clip(steps + qparams.zero_point, *qparams.limits), qparams)


@in_integers("RSQRT")
def inverse_root(node: TFLiteNode, x: QuantizedTensor) -> Tensor | None:
    """LiteRT interpolates it for int16, which is far less exact than floats are."""
    if x.tensor.dtype == I16 and not node.is_micro:
        return None
    scale = 1 / (math.sqrt(x.qparams.scale) * node.qparams.scale)

    def root(x: QuantizedTensor) -> Tensor:
        multiplier, shift = reciprocal_root(x.centred())
        roots = multiplied(constant(1, multiplier.dtype), multiplier, shift - _ROOT_BITS)
        values = requantized(node, roots, scale * 2.0**-_ROOT_BITS)
        return where(x.tensor > x.qparams.zero_point, values, node.qparams.limits[1])

    return root(x) if x.tensor.dtype == I16 else tabulated(x, root, node.qparams)


@in_integers("ELU")
def elu(node: TFLiteNode, x: QuantizedTensor) -> Tensor | None:
    if not node.is_micro or x.tensor.dtype != I8:
        return None
    reals, qparams = x.qparams.decode(every_byte(I8)), node.qparams
    results = np.where(reals < 0, np.exp(np.minimum(reals, 0).astype(F64)).astype(F32) - 1, reals)
    with np.errstate(all="ignore"):
        steps = nearest(np.nan_to_num(results * (1 / np.float32(qparams.scale))))
    return lookup(x.tensor, np.clip(steps + qparams.zero_point, *qparams.limits), qparams)


@in_integers("LOGISTIC", "TANH")
def squash(node: TFLiteNode, x: QuantizedTensor) -> Tensor | None:
    """LiteRT has true values in its tables of bytes. Other scales than these are no kernel's."""
    is_tanh, qparams = node.op_type == "TANH", node.qparams
    if x.tensor.dtype == qparams.dtype == I16 and has_scale(qparams, 1 / _ONE, 0):
        return _interpolated(x, is_tanh)
    is_usual = has_scale(qparams, *((2.0**-7, 0) if is_tanh else (2.0**-8, -128)))
    if not (node.is_micro and x.tensor.dtype == qparams.dtype == I8 and is_usual):
        return None
    multiplier = x.qparams.scale * 2.0 ** (31 - _ARGUMENT_BITS)
    reach = math.floor(math.ldexp(2**_ARGUMENT_BITS - 1, -math.frexp(x.qparams.scale)[1]))
    reach, (low, high) = min(reach, ONE), qparams.limits

    def squashed(x: QuantizedTensor) -> Tensor:
        steps = x.centred()
        arguments = scaled(steps, multiplier)
        shares = fixed_function("tanh" if is_tanh else "sigmoid", arguments, _ARGUMENT_BITS)
        # Halves go away from zero.
        rounded = (((shares + (shares >> 31)) >> 22 + is_tanh) + 1) >> 1
        values = saturated(rounded + qparams.zero_point, I8)
        return where(steps <= -reach, low, where(steps >= reach, high, values)).cast(I8)

    return tabulated(x, squashed, qparams)


def _interpolated(x: QuantizedTensor, is_tanh: bool) -> Tensor | None:
    """The multiplier that brings `x` to the table's steps has 15 bits, and is truncated."""
    power = math.log2(x.qparams.scale)
    is_power = abs(power - round(power)) < _LOG2_TOLERANCE and round(power) in (-12, -12 + is_tanh)
    real = interpolation.SIGMOID_STEPS * (2.0 ** round(power) if is_power else x.qparams.scale)
    if real > ONE:
        return None
    shift = next((n for n in range(31) if math.ldexp(real, n) > ONE / 2), 31)
    arguments = (x.centred(int(math.ldexp(real, shift))) + (1 << shift >> 1)) >> shift
    return (interpolation.tanh if is_tanh else interpolation.sigmoid)(arguments).cast(I16)


def _factor(real: float) -> tuple[int, int]:
    """Split a multiplier into a 15-bit fraction and an exponent of two."""
    integer, shift = map(int, fixed_point(real))
    return min(integer + _ONE >> 16, _ONE - 1), 31 - shift


def _times(values: Array, fraction: int) -> Array:
    return np.asarray((values * fraction + _ONE // 2) // _ONE)


def _saturated(values: Array) -> Array:
    return np.asarray(np.clip(values, -_ONE, _ONE - 1))


def _shifted_down(values: Array, bits: int) -> Array:
    """Shift right, rounding halves away from zero."""
    return np.asarray(np.sign(values) * (np.abs(values) + (1 << bits) // 2 >> bits))
