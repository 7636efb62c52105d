"""Element types. They are NumPy dtypes throughout, spelled in the IR as MLIR spells them."""

from __future__ import annotations

from typing import Any, TypeAlias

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

BY_NAME: dict[str, DType] = {
    "i1": BOOL,
    "f32": F32,
    "f64": F64,
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
NAMES: dict[DType, str] = {dtype: name for name, dtype in BY_NAME.items()}


def lowest(dtype: DType) -> Number:
    """The value that no element is below."""
    if dtype.kind == "b":
        return False
    return -np.inf if dtype.kind == "f" else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> Number:
    """The value that no element is above."""
    if dtype.kind == "b":
        return True
    return np.inf if dtype.kind == "f" else int(np.iinfo(dtype).max)
