"""Decoding the elements of a constant, from MLIR's decimal text or from its raw bytes."""

from __future__ import annotations

import math

import numpy as np

from nnopt.dialects.dtypes import BOOL, F64, NAMES, U64, Array, DType, unsigned_like, widened
from nnopt.errors import ModelError


def from_text(numbers: list[str], dtype: DType) -> Array:
    """A hexadecimal float gives its bits, and an integer may be spelled with or without a sign."""
    try:
        if widened(dtype).kind != "f":
            wrapped = np.array([_integer(x) % (1 << 64) for x in numbers], U64)
            return wrapped.astype(dtype)
        with np.errstate(over="ignore"):
            values = np.array([0 if "x" in x else float(x) for x in numbers], F64).astype(dtype)
        bits = values.view(unsigned_like(dtype))
        for position, number in enumerate(numbers):
            if "x" in number:
                bits[position] = int(number, 16)
    except (ValueError, OverflowError):
        raise ModelError(f"a constant holds something that is not {NAMES[dtype]}") from None
    return values


def from_bytes(data: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
    """The bytes of a single element are a splat. Booleans take a bit or a byte each."""
    count = math.prod(shape)
    if dtype == BOOL and data.size == -(-count // 8):
        return np.unpackbits(data, count=count, bitorder="little").view(BOOL).reshape(shape)
    if data.size not in (count * dtype.itemsize, dtype.itemsize):
        needed = count * dtype.itemsize
        raise ModelError(f"a constant has {data.size:,} bytes, but its type needs {needed:,}")
    if dtype == BOOL or (dtype != widened(dtype) and widened(dtype).kind != "f"):
        values = data.astype(dtype)
    else:
        values = np.require(data.view(dtype), requirements="A")
    return values.reshape(shape if values.size == count else ())


def _integer(text: str) -> int:
    if text in ("true", "false"):
        return int(text == "true")
    return int(text, 16 if "x" in text else 10)
