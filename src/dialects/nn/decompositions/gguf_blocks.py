"""Decoding GGUF's block formats, which store a run of quantized values next to its scales.

A decoder takes a matrix of bytes with a row for each block, and gives a row of float32 for each.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nnopt.dialects import index
from nnopt.dialects.dtypes import BY_NAME, F32, I32, U8, DType, unsigned_like
from nnopt.dialects.nn.builder import Tensor, concat, constant, equal, where

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Blocks:
    data: Tensor

    def bytes(self, start: int, count: int) -> Tensor:
        return self.data.narrow(1, start, count)

    def signed(self, start: int, count: int) -> Tensor:
        return self.bytes(start, count).bitcast(BY_NAME["i8"])

    def real(self, start: int, dtype: DType = BY_NAME["f16"]) -> Tensor:
        """One little-endian float."""
        word = unsigned_like(dtype)
        shifts = constant(8 * np.arange(dtype.itemsize), word)
        bits = (self.bytes(start, dtype.itemsize).cast(word) << shifts).reduce("sum", [1])
        return bits.bitcast(dtype).cast(F32)

    def fields(self, start: int, count: int, bits: int, run: int) -> Tensor:
        """Unpack `count` bytes. Each `run` of bytes gives its lowest `bits`, then the next."""
        runs = self.bytes(start, count).reshape([self.data.shape[0], count // run, 1, run])
        shifts = constant(np.arange(0, 8, bits)[:, None], U8)
        return _rows((runs >> shifts) & (2**bits - 1)).cast(I32)

    def trits(self, start: int, count: int, digits: int) -> Tensor:
        """Each byte is a fraction of 256, and holds the leading digits of that in base 3."""
        powers = constant(3 ** np.arange(digits)[:, None], I32)
        fractions = (self.bytes(start, count).unsqueeze([1]).cast(I32) * powers) & 255
        return _rows((fractions * 3) >> 8)


def _rows(x: Tensor) -> Tensor:
    return x.reshape([x.shape[0], index.product(x.shape[1:])])


def _scaled(quantized: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each of a block's scales and offsets serves an equal share of its values."""
    blocks, shares = scales.shape
    values = quantized.reshape([blocks, shares, quantized.shape[1] // shares]).cast(F32)
    values = values * scales.unsqueeze([2])
    return _rows(values if offsets is None else values + offsets.unsqueeze([2]))


def _five_bit_fields(b: Blocks, start: int) -> Tensor:
    return b.fields(start + 4, 16, 4, 16) | (b.fields(start, 4, 1, 1) << 4)


def _q2_k(b: Blocks) -> Tensor:
    both = b.bytes(0, 16)
    scales, minima = b.real(80) * (both & 15).cast(F32), b.real(82) * (both >> 4).cast(F32)
    return _scaled(b.fields(16, 64, 2, 32), scales, -minima)


def _q3_k(b: Blocks) -> Tensor:
    quantized = b.fields(32, 64, 2, 32) | (b.fields(0, 32, 1, 32) << 2)
    scales = b.fields(96, 8, 4, 8) | (b.fields(104, 4, 2, 4) << 4)
    return _scaled(quantized - 4, b.real(108) * (scales - 32).cast(F32))


def _with_six_bit_scales(b: Blocks, quantized: Tensor) -> Tensor:
    """Four scales have a byte each, whose spare bits complete the nibbles of four more."""

    def eight(own: Tensor, nibbles: Tensor) -> Tensor:
        return concat([own & 63, nibbles | (own >> 6 << 4)], 1).cast(F32)

    shared = b.bytes(12, 4)
    scales, minima = eight(b.bytes(4, 4), shared & 15), eight(b.bytes(8, 4), shared >> 4)
    return _scaled(quantized, b.real(0) * scales, -(b.real(2) * minima))


def _q5_k(b: Blocks) -> Tensor:
    return _with_six_bit_scales(b, b.fields(48, 128, 4, 32) | (b.fields(16, 32, 1, 32) << 4))


def _q6_k(b: Blocks) -> Tensor:
    quantized = b.fields(0, 128, 4, 64) | (b.fields(128, 64, 2, 32) << 4)
    return _scaled(quantized - 32, b.real(208) * b.signed(192, 16).cast(F32))


def _iq4_nl(b: Blocks) -> Tensor:
    return _scaled(constant(_IQ4_LEVELS, F32).take(b.fields(2, 16, 4, 16)), b.real(0))


def _iq4_xs(b: Blocks) -> Tensor:
    levels = constant(_IQ4_LEVELS, F32).take(b.fields(8, 128, 4, 16))
    scales = b.fields(4, 4, 4, 1) | (b.fields(2, 2, 2, 1) << 4)
    return _scaled(levels, b.real(0) * (scales - 32).cast(F32))


def _tq1_0(b: Blocks) -> Tensor:
    digits = concat([b.trits(0, 32, 5), b.trits(32, 16, 5), b.trits(48, 4, 4)], 1)
    return _scaled(digits - 1, b.real(52))


def _four_bit_floats(quantized: Tensor) -> Tensor:
    return quantized.cast(U8).bitcast(BY_NAME["f4E2M1FN"])


def _mxfp4(b: Blocks) -> Tensor:
    # Exponent 255 is 2^128 here and not NaN, so the power is applied in two steps.
    halves = constant(2.0 ** (np.arange(256) - 128), F32).take(b.bytes(0, 1).cast(I32))
    return _scaled(_four_bit_floats(b.fields(1, 16, 4, 16)).cast(F32) * 2, halves)


def _nvfp4(b: Blocks) -> Tensor:
    # The scales are 8-bit floats without a sign, in which the pattern for NaN has another meaning.
    stored = b.bytes(0, 4)
    sizes = (stored & 127).bitcast(BY_NAME["f8E4M3FN"]).cast(F32)
    scales = where(equal(stored, 127), 0, where(equal(stored, 255), 480, sizes))
    return _scaled(_four_bit_floats(b.fields(4, 32, 4, 8)), scales)


@dataclass(frozen=True)
class BlockFormat:
    elements: int
    bytes: int
    decode: Callable[[Blocks], Tensor]


FORMATS = {
    "q1_0": BlockFormat(128, 18, lambda b: _scaled(b.fields(2, 16, 1, 1) * 2 - 1, b.real(0))),
    "q2_0": BlockFormat(64, 18, lambda b: _scaled(b.fields(2, 16, 2, 1) - 1, b.real(0))),
    "q4_0": BlockFormat(32, 18, lambda b: _scaled(b.fields(2, 16, 4, 16) - 8, b.real(0))),
    "q4_1": BlockFormat(32, 20, lambda b: _scaled(b.fields(4, 16, 4, 16), b.real(0), b.real(2))),
    "q5_0": BlockFormat(32, 22, lambda b: _scaled(_five_bit_fields(b, 2) - 16, b.real(0))),
    "q5_1": BlockFormat(32, 24, lambda b: _scaled(_five_bit_fields(b, 4), b.real(0), b.real(2))),
    "q8_0": BlockFormat(32, 34, lambda b: _scaled(b.signed(2, 32), b.real(0))),
    "q8_1": BlockFormat(32, 36, lambda b: _scaled(b.signed(4, 32), b.real(0))),
    "q2_k": BlockFormat(256, 84, _q2_k),
    "q3_k": BlockFormat(256, 110, _q3_k),
    "q4_k": BlockFormat(256, 144, lambda b: _with_six_bit_scales(b, b.fields(16, 128, 4, 32))),
    "q5_k": BlockFormat(256, 176, _q5_k),
    "q6_k": BlockFormat(256, 210, _q6_k),
    "q8_k": BlockFormat(256, 292, lambda b: _scaled(b.signed(4, 256), b.real(0, F32))),
    "iq4_nl": BlockFormat(32, 18, _iq4_nl),
    "iq4_xs": BlockFormat(256, 136, _iq4_xs),
    "tq1_0": BlockFormat(256, 54, _tq1_0),
    "tq2_0": BlockFormat(256, 66, lambda b: _scaled(b.fields(0, 64, 2, 32) - 1, b.real(64))),
    "mxfp4": BlockFormat(32, 17, _mxfp4),
    "nvfp4": BlockFormat(64, 36, _nvfp4),
}
"""All but the formats that look their values up in large trained tables."""
