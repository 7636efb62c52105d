"""Conversions between element types."""

from __future__ import annotations

from onnx import TensorProto

from nnopt.dialects.dtypes import BOOL, BY_NAME, F64, I64, NAMES, U8, DType
from nnopt.dialects.nn.builder import Tensor, equal, maximum, minimum, where
from nnopt.dialects.nn.decompositions.quantization import saturating_cast
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.labels import Strings
from nnopt.importers.onnx.registry import converts
from nnopt.importers.onnx.tensors import bit_width, element_type

_POWER_OF_TWO = BY_NAME["f8E8M0FNU"]
_MANTISSA_BITS = 52
_CARRIES = {"down": 0, "nearest": 1 << (_MANTISSA_BITS - 1), "up": (1 << _MANTISSA_BITS) - 1}
"""Adding this to the bits of a float64 rounds its exponent in the given mode."""


def convert(x: Tensor, target: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if round_mode not in _CARRIES:
        raise ModelError(f"round_mode must be 'up', 'down' or 'nearest', not '{round_mode}'")
    if target == _POWER_OF_TWO:
        return _to_power_of_two(x, saturate, round_mode)
    return saturating_cast(x, target) if saturate else x.cast(target)


def _to_power_of_two(x: Tensor, saturate: int, round_mode: str) -> Tensor:
    """The type has no sign and no zero: the byte n stands for 2^(n - 127), and 255 for NaN."""
    size = abs(x.cast(F64))
    bounded = minimum(maximum(size, 2.0**-127), 2.0**127)
    code = ((bounded.bitcast(I64) + _CARRIES[round_mode]) >> _MANTISSA_BITS) - (1023 - 127)
    valid = equal(size, size if saturate else bounded)
    return where(valid, code, 255).cast(U8).bitcast(_POWER_OF_TWO)


@converts("Cast", takes=Takes.NARROW)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if isinstance(x, Strings):
        if to != TensorProto.STRING:
            raise UnsupportedError("strings can be labels and categories, but cannot be parsed")
        return x
    return convert(x, element_type(to), saturate, round_mode)


@converts("CastLike", takes=Takes.NARROW)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, like.dtype, saturate, round_mode)


@converts("BitCast", takes=Takes.NARROW)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    target = element_type(to)
    if bit_width(x.dtype) != bit_width(target):
        raise ModelError(f"{NAMES[x.dtype]} and {NAMES[target]} differ in width")
    if x.dtype == target:
        return x
    # A boolean is a byte in ONNX, and a single bit in registers.
    if x.dtype == BOOL:
        return x.cast(U8).bitcast(target)
    return x.bitcast(U8).cast(BOOL) if target == BOOL else x.bitcast(target)
