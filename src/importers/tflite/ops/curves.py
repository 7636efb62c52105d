"""Lookup tables for the elementwise functions that LiteRT computes in fixed point.

True values would now and then be a step away from those, and later layers magnify that.
"""

from __future__ import annotations

import math

import numpy as np

from nnopt.abi.quantization import QuantParams
from nnopt.dialects.dtypes import I32, I64, Array
from nnopt.dialects.nn.builder import Tensor, where
from nnopt.dialects.nn.decompositions.requantization import (
    QuantizedTensor,
    every_byte,
    fixed_point,
    lookup,
)
from nnopt.importers.tflite.fixed_point import requantized, single
from nnopt.importers.tflite.registry import TFLiteNode, in_integers

_ONE = 1 << 15
_FINER = 128
"""The input gets this many steps for each of its own."""

_ROOT_BITS = 20
_NEWTON_STEPS = 5


@in_integers("HARD_SWISH")
def hard_swish(node: TFLiteNode, x: QuantizedTensor) -> Tensor | None:
    """`x` times a gate, which goes from 0 at -3 to 1 at 3."""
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
def reciprocal_root(node: TFLiteNode, x: QuantizedTensor) -> Tensor:
    steps = np.maximum(every_byte(x.qparams.dtype).astype(I64) - x.qparams.zero_point, 1)
    roots = lookup(x.tensor, _reciprocal_roots(steps), QuantParams(2.0**-_ROOT_BITS, 0, I32))
    multiplier = 1 / single(single(math.sqrt(x.qparams.scale)) * node.qparams.scale)
    values = requantized(node, roots, multiplier * 2.0**-_ROOT_BITS)
    return where(x.tensor > x.qparams.zero_point, values, node.qparams.limits[1])


def _reciprocal_roots(numbers: Array) -> Array:
    """Use Newton's method on a fraction of 28 bits, of which each product loses three."""
    pairs = (31 - np.frexp(numbers)[1].astype(I64)) // 2 - 1
    half, root = np.left_shift(numbers, 2 * pairs) // 4, np.full_like(numbers, 1 << 28)
    for _ in range(_NEWTON_STEPS):
        cube = _times(_times(root, root, 31), root, 31) << 6
        root = _times(root, 3 << 27, 31) - _times(half, cube, 31) << 3
    root = _times(root, round(2**30.5), 31)
    return np.where(numbers == 1, 1 << _ROOT_BITS, _times(root << pairs, 1, 42 - _ROOT_BITS))


def _factor(real: float) -> tuple[int, int]:
    """Split a multiplier into a 15-bit fraction and an exponent of two."""
    integer, shift = map(int, fixed_point(single(real)))
    return min(integer + _ONE >> 16, _ONE - 1), 31 - shift


def _times(values: Array, fraction: Array | int, bits: int = 15) -> Array:
    return np.asarray((values * fraction + (1 << bits - 1)) // (1 << bits))


def _saturated(values: Array) -> Array:
    return np.asarray(np.clip(values, -_ONE, _ONE - 1))


def _shifted_down(values: Array, bits: int) -> Array:
    """Shift right, rounding halves away from zero."""
    return np.asarray(np.sign(values) * (np.abs(values) + (1 << bits) // 2 >> bits))
