"""GGUF's block formats, which store a run of quantized values next to its scales.

A layout takes a matrix of bytes with a row for each block. The affine layouts are written once for
two kinds of matrix: a `Tensor`, which a model decodes as it runs, and an array of known weights.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from nnopt.dialects import index
from nnopt.dialects.dtypes import BY_NAME, F32, I32, U8, Array, DType, unsigned_like
from nnopt.dialects.nn.builder import Tensor, concat, constant, equal, where

Matrix = TypeVar("Matrix", Tensor, Array)

_F16 = BY_NAME["f16"]
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Blocks(ABC, Generic[Matrix]):
    """Reads the parts of every block. Each result has a row for each block."""

    @abstractmethod
    def bytes(self, start: int, count: int) -> Matrix: ...

    @abstractmethod
    def real(self, start: int, dtype: DType = _F16) -> Matrix:
        """Read one little-endian float, as float32."""

    @abstractmethod
    def fields(self, start: int, count: int, bits: int, run: int) -> Matrix:
        """Unpack `count` bytes. Each `run` of bytes gives its lowest `bits`, then the next."""

    @abstractmethod
    def floats(self, x: Matrix) -> Matrix: ...

    @abstractmethod
    def join(self, *parts: Matrix) -> Matrix: ...

    def offset_bytes(self, start: int, count: int) -> Matrix:
        """Read signed bytes as unsigned ones that are greater by 128."""
        return self.bytes(start, count) ^ 128


@dataclass(frozen=True)
class TensorBlocks(Blocks[Tensor]):
    data: Tensor

    def bytes(self, start: int, count: int) -> Tensor:
        return self.data.narrow(1, start, count)

    def real(self, start: int, dtype: DType = _F16) -> Tensor:
        word = unsigned_like(dtype)
        shifts = constant(8 * np.arange(dtype.itemsize), word)
        bits = (self.bytes(start, dtype.itemsize).cast(word) << shifts).reduce("sum", [1])
        return bits.bitcast(dtype).cast(F32)

    def fields(self, start: int, count: int, bits: int, run: int) -> Tensor:
        runs = self.bytes(start, count).reshape([self.data.shape[0], count // run, 1, run])
        shifts = constant(np.arange(0, 8, bits)[:, None], U8)
        return _rows((runs >> shifts) & (2**bits - 1))

    def floats(self, x: Tensor) -> Tensor:
        return x.cast(F32)

    def join(self, *parts: Tensor) -> Tensor:
        return concat(parts, 1)

    def trits(self, start: int, count: int, digits: int) -> Tensor:
        """Each byte is a fraction of 256, and holds the leading digits of that in base 3."""
        powers = constant(3 ** np.arange(digits)[:, None], I32)
        fractions = (self.bytes(start, count).unsqueeze([1]).cast(I32) * powers) & 255
        return _rows((fractions * 3) >> 8)


@dataclass(frozen=True)
class ArrayBlocks(Blocks[Array]):
    data: Array

    def bytes(self, start: int, count: int) -> Array:
        return self.data[:, start : start + count]

    def real(self, start: int, dtype: DType = _F16) -> Array:
        return self.bytes(start, dtype.itemsize).view(dtype).astype(F32)

    def fields(self, start: int, count: int, bits: int, run: int) -> Array:
        # NumPy is slow along short axes, so it shifts whole arrays and moves each run as one item.
        stored = np.ascontiguousarray(self.bytes(start, count))
        parts = [(stored >> shift & 2**bits - 1).view(f"V{run}") for shift in range(0, 8, bits)]
        runs: Array = np.stack(parts, -1).view(U8)
        return runs.reshape(len(stored), count * 8 // bits)

    def floats(self, x: Array) -> Array:
        return x.astype(F32)

    def join(self, *parts: Array) -> Array:
        return np.concatenate(parts, 1)


@dataclass(frozen=True)
class Affine(Generic[Matrix]):
    """A value is `(quantized - zero_point) * scale + offset`.

    Each of a block's scales and offsets serves an equal share of its values.
    """

    quantized: Matrix
    """These are unsigned bytes, of which the lowest `bits` are used."""
    bits: int
    zero_point: int
    scales: Matrix
    offsets: Matrix | None = None


def _rows(x: Tensor) -> Tensor:
    return x.reshape([x.shape[0], index.product(x.shape[1:])])


def _scaled(quantized: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    blocks, shares = scales.shape
    values = quantized.reshape([blocks, shares, quantized.shape[1] // shares]).cast(F32)
    values = values * scales.unsqueeze([2])
    return _rows(values if offsets is None else values + offsets.unsqueeze([2]))


def _five_bit_fields(b: Blocks[Matrix], start: int) -> Matrix:
    values: Matrix = b.fields(start + 4, 16, 4, 16) | (b.fields(start, 4, 1, 1) << 4)
    return values


def _q2_k(b: Blocks[Matrix]) -> Affine[Matrix]:
    both = b.bytes(0, 16)
    scales, minima = b.real(80) * b.floats(both & 15), b.real(82) * b.floats(both >> 4)
    return Affine(b.fields(16, 64, 2, 32), 2, 0, scales, -minima)


def _q3_k(b: Blocks[Matrix]) -> Affine[Matrix]:
    quantized = b.fields(32, 64, 2, 32) | (b.fields(0, 32, 1, 32) << 2)
    scales = b.fields(96, 8, 4, 8) | (b.fields(104, 4, 2, 4) << 4)
    return Affine(quantized, 3, 4, b.real(108) * (b.floats(scales) - 32))


def _with_six_bit_scales(b: Blocks[Matrix], quantized: Matrix, bits: int) -> Affine[Matrix]:
    """Four scales have a byte each, whose spare bits complete the nibbles of four more."""

    def eight(own: Matrix, nibbles: Matrix) -> Matrix:
        return b.floats(b.join(own & 63, nibbles | (own >> 6 << 4)))

    shared = b.bytes(12, 4)
    scales, minima = eight(b.bytes(4, 4), shared & 15), eight(b.bytes(8, 4), shared >> 4)
    return Affine(quantized, bits, 0, b.real(0) * scales, -(b.real(2) * minima))


def _q5_k(b: Blocks[Matrix]) -> Affine[Matrix]:
    return _with_six_bit_scales(b, b.fields(48, 128, 4, 32) | (b.fields(16, 32, 1, 32) << 4), 5)


def _q6_k(b: Blocks[Matrix]) -> Affine[Matrix]:
    quantized = b.fields(0, 128, 4, 64) | (b.fields(128, 64, 2, 32) << 4)
    return Affine(quantized, 6, 32, b.real(208) * (b.floats(b.offset_bytes(192, 16)) - 128))


def _iq4_nl(b: TensorBlocks) -> Tensor:
    return _scaled(constant(_IQ4_LEVELS, F32).take(b.fields(2, 16, 4, 16).cast(I32)), b.real(0))


def _iq4_xs(b: TensorBlocks) -> Tensor:
    levels = constant(_IQ4_LEVELS, F32).take(b.fields(8, 128, 4, 16).cast(I32))
    scales = b.fields(4, 4, 4, 1) | (b.fields(2, 2, 2, 1) << 4)
    return _scaled(levels, b.real(0) * (scales.cast(F32) - 32))


def _tq1_0(b: TensorBlocks) -> Tensor:
    digits = concat([b.trits(0, 32, 5), b.trits(32, 16, 5), b.trits(48, 4, 4)], 1)
    return _scaled(digits - 1, b.real(52))


def _four_bit_floats(quantized: Tensor) -> Tensor:
    return quantized.bitcast(BY_NAME["f4E2M1FN"])


def _mxfp4(b: TensorBlocks) -> Tensor:
    # Exponent 255 is 2^128 here and not NaN, so the power is applied in two steps.
    halves = constant(2.0 ** (np.arange(256) - 128), F32).take(b.bytes(0, 1).cast(I32))
    return _scaled(_four_bit_floats(b.fields(1, 16, 4, 16)).cast(F32) * 2, halves)


def _nvfp4(b: TensorBlocks) -> Tensor:
    # The scales are 8-bit floats without a sign, in which the pattern for NaN has another meaning.
    stored = b.bytes(0, 4)
    sizes = (stored & 127).bitcast(BY_NAME["f8E4M3FN"]).cast(F32)
    scales = where(equal(stored, 127), 0, where(equal(stored, 255), 480, sizes))
    return _scaled(_four_bit_floats(b.fields(4, 32, 4, 8)), scales)


@dataclass(frozen=True)
class BlockFormat:
    elements: int
    bytes: int
    decode: Callable[[TensorBlocks], Tensor]
    """Gives a row of float32 for each block."""


@dataclass(frozen=True)
class AffineFormat:
    elements: int
    bytes: int
    unpack: Callable[[Blocks[Any]], Affine[Any]]

    def decode(self, blocks: TensorBlocks) -> Tensor:
        x: Affine[Tensor] = self.unpack(blocks)
        return _scaled(x.quantized.cast(I32) - x.zero_point, x.scales, x.offsets)


AFFINE_FORMATS = {
    "q4_0": AffineFormat(32, 18, lambda b: Affine(b.fields(2, 16, 4, 16), 4, 8, b.real(0))),
    "q4_1": AffineFormat(
        32, 20, lambda b: Affine(b.fields(4, 16, 4, 16), 4, 0, b.real(0), b.real(2))
    ),
    "q5_0": AffineFormat(32, 22, lambda b: Affine(_five_bit_fields(b, 2), 5, 16, b.real(0))),
    "q5_1": AffineFormat(
        32, 24, lambda b: Affine(_five_bit_fields(b, 4), 5, 0, b.real(0), b.real(2))
    ),
    "q8_0": AffineFormat(32, 34, lambda b: Affine(b.offset_bytes(2, 32), 8, 128, b.real(0))),
    "q8_1": AffineFormat(32, 36, lambda b: Affine(b.offset_bytes(4, 32), 8, 128, b.real(0))),
    "q2_k": AffineFormat(256, 84, _q2_k),
    "q3_k": AffineFormat(256, 110, _q3_k),
    "q4_k": AffineFormat(256, 144, lambda b: _with_six_bit_scales(b, b.fields(16, 128, 4, 32), 4)),
    "q5_k": AffineFormat(256, 176, _q5_k),
    "q6_k": AffineFormat(256, 210, _q6_k),
    "q8_k": AffineFormat(
        256, 292, lambda b: Affine(b.offset_bytes(4, 256), 8, 128, b.real(0, F32))
    ),
    "q2_0": AffineFormat(64, 18, lambda b: Affine(b.fields(2, 16, 2, 1), 2, 1, b.real(0))),
    "tq2_0": AffineFormat(256, 66, lambda b: Affine(b.fields(0, 64, 2, 32), 2, 1, b.real(64))),
    "q1_0": AffineFormat(128, 18, lambda b: Affine(b.fields(2, 16, 1, 1) << 1, 2, 1, b.real(0))),
}

FORMATS: dict[str, AffineFormat | BlockFormat] = {
    **AFFINE_FORMATS,
    "iq4_nl": BlockFormat(32, 18, _iq4_nl),
    "iq4_xs": BlockFormat(256, 136, _iq4_xs),
    "tq1_0": BlockFormat(256, 54, _tq1_0),
    "mxfp4": BlockFormat(32, 17, _mxfp4),
    "nvfp4": BlockFormat(64, 36, _nvfp4),
}
"""All but the formats that look their values up in large trained tables."""
