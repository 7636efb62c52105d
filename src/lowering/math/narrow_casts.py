"""Conversions to and from the narrow types, as integer and float32 arithmetic on their bits."""

from __future__ import annotations

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from nnopt.dialects import loop
from nnopt.dialects.dtypes import BY_NAME, F32, F64, I32, WIDER, DType, unsigned_like
from nnopt.dialects.formula import Scalar, apply

_POWER_OF_TWO = BY_NAME["f8E8M0FNU"]


def converts_half(op: loop.ComputeOp) -> bool:
    """Whether an op casts between f16 and f32, for which most processors have an instruction."""
    ends = {loop.dtype_of(op.args[0]), loop.dtype_of(op.result)}
    return op.function.data == "cast" and ends == {BY_NAME["f16"], F32}


def narrow_cast(x: Scalar, target: DType) -> Scalar:
    if x.dtype in WIDER:
        x = _decode_float(x) if WIDER[x.dtype] == F32 else _decode_integer(x)
    if target not in WIDER:
        return x.cast(target)
    if WIDER[target] == F32:
        bits = _encode_float(x if x.dtype.kind == "f" else x.cast(F64), target)
    else:
        bits = apply("and", x.cast(I32), 2 ** ml_dtypes.iinfo(target).bits - 1)
    return _bitcast(bits.cast(unsigned_like(target)), target)


@dataclass(frozen=True)
class _FloatFormat:
    """Describes a float's fields. The bit patterns are of magnitudes, with the sign bit clear."""

    mantissa_bits: int
    bias: int
    sign: int
    largest: int
    overflow: int
    """A value past the largest becomes this: infinity, NaN, or the largest itself."""
    nan: int
    has_infinity: bool

    @staticmethod
    def of(dtype: DType) -> _FloatFormat:
        def code(value: float) -> int:
            return int(np.array(value).astype(dtype).view(unsigned_like(dtype)))

        info = ml_dtypes.finfo(dtype)
        with np.errstate(all="ignore"):
            infinite = math.isinf(np.array(math.inf).astype(dtype).astype(F32))
            codes = code(float(info.max)), code(math.inf), code(math.nan)
        return _FloatFormat(info.nmant, 1 - info.minexp, 1 << (info.bits - 1), *codes, infinite)

    @property
    def nan_is_negative_zero(self) -> bool:
        return self.overflow == self.sign


def _bitcast(x: Scalar, dtype: DType) -> Scalar:
    return apply("bitcast", x, dtype=dtype)


def _decode_integer(x: Scalar) -> Scalar:
    spare = 8 - ml_dtypes.iinfo(x.dtype).bits
    return apply("shr", apply("shl", _bitcast(x, WIDER[x.dtype]), spare), spare)


def _decode_float(x: Scalar) -> Scalar:
    bits = _bitcast(x, unsigned_like(x.dtype)).cast(I32)
    if x.dtype == BY_NAME["bf16"]:
        return _bitcast(apply("shl", bits, 16), F32)
    if x.dtype == _POWER_OF_TWO:
        power = _bitcast(apply("max", apply("shl", bits, 23), 1 << 22), F32)
        return apply("select", apply("eq", bits, 255), math.nan, power)
    form = _FloatFormat.of(x.dtype)
    code = apply("and", bits, form.sign - 1)
    rebiased = apply("shl", code, 23 - form.mantissa_bits) + ((127 - form.bias) << 23)
    subnormal = code.cast(F32) * 2.0 ** (1 - form.bias - form.mantissa_bits)
    size = apply("select", code < 1 << form.mantissa_bits, subnormal, _bitcast(rebiased, F32))
    is_nan = apply("eq", bits, form.sign) if form.nan_is_negative_zero else code > form.largest
    size = apply("select", is_nan, math.nan, size)
    if form.has_infinity:
        size = apply("select", apply("eq", code, form.overflow), math.inf, size)
    return apply("select", apply("and", bits, form.sign) > 0, -size, size)


def _encode_float(x: Scalar, target: DType) -> Scalar:
    """Round to nearest, with ties to even, straight from float32 or float64."""
    wide, word = np.finfo(x.dtype), unsigned_like(x.dtype)
    if target == _POWER_OF_TWO:
        exponent = apply("shr", _bitcast(x.cast(F32), I32) + (1 << 22), 23)
        exponent = apply("select", x > 2.0**-127, exponent, 0)  # The least is a subnormal float32.
        return apply("select", x > 0, exponent, 255)
    form, size = _FloatFormat.of(target), abs(x)
    bits, dropped = _bitcast(size, word), wide.nmant - form.mantissa_bits
    rounded = bits + ((1 << (dropped - 1)) - 1) + apply("and", apply("shr", bits, dropped), 1)
    normal = apply("shr", rounded, dropped) - ((1 - wide.minexp - form.bias) << form.mantissa_bits)
    # Next to this number floats are one subnormal step apart, so the addition does the rounding.
    anchor = x.dtype.type(2.0 ** (1 - form.bias + dropped))
    subnormal = _bitcast(size + float(anchor), word) - int(anchor.view(word))
    code = apply("select", size < 2.0 ** (1 - form.bias), subnormal, normal)
    code = apply("select", code > form.largest, form.overflow, code)
    code = apply("select", apply("eq", x, x), code, form.nan)
    signed = apply("or", code, apply("shr", _bitcast(x, word), wide.bits - 1) * form.sign)
    return (
        apply("select", apply("eq", code, 0), code, signed) if form.nan_is_negative_zero else signed
    )
