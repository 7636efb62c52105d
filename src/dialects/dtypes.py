"""Element types. They are NumPy dtypes throughout, spelled in the IR as MLIR spells them."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = npt.NDArray[Any]
Number: TypeAlias = bool | int | float

BOOL: DType = np.dtype(np.bool_)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)

U8: DType = np.dtype(np.uint8)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)

_NARROW_FLOATS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "f8E8M0FNU": ml_dtypes.float8_e8m0fnu,
    "f6E2M3FN": ml_dtypes.float6_e2m3fn,
    "f6E3M2FN": ml_dtypes.float6_e3m2fn,
    "f4E2M1FN": ml_dtypes.float4_e2m1fn,
}
_NARROW_INTEGERS = {
    "i4": ml_dtypes.int4,
    "i2": ml_dtypes.int2,
    "ui4": ml_dtypes.uint4,
    "ui2": ml_dtypes.uint2,
}

BY_NAME: dict[str, DType] = {
    "i1": BOOL,
    "f32": F32,
    "f64": F64,
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{name: np.dtype(narrow) for name, narrow in (_NARROW_FLOATS | _NARROW_INTEGERS).items()},
}
NAMES: dict[DType, str] = {dtype: name for name, dtype in BY_NAME.items()}

WIDER: dict[DType, DType] = {
    **{BY_NAME[name]: F32 for name in _NARROW_FLOATS},
    **{BY_NAME[name]: BY_NAME[f"{name[:-1]}8"] for name in _NARROW_INTEGERS},
}
"""The narrow types, each with the type that its arithmetic is done in.

A narrow value can only be stored, moved and converted. It takes at least a byte.
"""

HALVES = (BY_NAME["f16"], BY_NAME["bf16"])
"""The narrow types that models do arithmetic on."""


def widened(dtype: DType) -> DType:
    return WIDER.get(dtype, dtype)


def kind_of(dtype: DType) -> str:
    """NumPy's letter for the kind, or `n` for a narrow type."""
    return "n" if dtype in WIDER else dtype.kind


def unsigned_like(dtype: DType) -> DType:
    """The unsigned integer type of the same size."""
    return np.dtype(f"u{dtype.itemsize}")


def lowest(dtype: DType) -> Number:
    """The value that no element is below."""
    if dtype.kind == "b":
        return False
    return -np.inf if widened(dtype).kind == "f" else int(ml_dtypes.iinfo(dtype).min)


def highest(dtype: DType) -> Number:
    """The value that no element is above."""
    if dtype.kind == "b":
        return True
    return np.inf if widened(dtype).kind == "f" else int(ml_dtypes.iinfo(dtype).max)
