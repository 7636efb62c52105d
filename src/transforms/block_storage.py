"""How `nn.block_matmul` stores weights and their scales. A product of one row waits for memory.

Importers widen what `nn.packed_matmul` cannot state. The values still show how narrow they were:
weights of 5 or 6 bits, scales that fit float16, or scales that are bytes times one shared step, as
in GGUF's K-quants. Each form can also give its values back, for lookups in tied embeddings.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from nnopt.dialects.dots import I8, WORD
from nnopt.dialects.dtypes import F32, U8, Array, DType
from nnopt.dialects.nn.builder import Tensor, constant
from nnopt.dialects.nn.decompositions.integer_products import SIGN_BIT
from nnopt.dialects.nn.decompositions.quantization import dequantize
from nnopt.dialects.nn.narrow_weights import MANY_WEIGHTS
from nnopt.transforms.shrink_weights import exactly_f16

BAND_BYTES = 1 << 17
"""This many bytes are converted at a time, so that the steps stay in cache."""

SUPERBLOCK = 256
"""The scales of this many weights may share a step."""

OFFSET_BITS = 17
"""A float16 times a number of 6 bits has this many significant bits."""

_LEAST_F16 = 2.0**-24

Lookup: TypeAlias = Callable[[Tensor], Tensor]
"""Takes some rows of a constant."""


@dataclass(frozen=True)
class Fields:
    """Weights in the order of `nn.block_matmul`."""

    codes: Tensor
    bits: int
    high_bits: Tensor | None = None

    @staticmethod
    def of(codes: Array, bits: int, dtype: DType, name: str) -> Fields:
        """`codes` are those of `packed_matmul`. Bytes of a signed `dtype` move down by 128."""
        if bits == 8:
            return Fields(
                constant(codes if dtype == U8 else (codes ^ SIGN_BIT).view(I8), name=name), 8
            )
        # A field is too small for its sign to matter.
        return Fields(constant(_across_words(codes, bits).view(dtype), name=name), bits)

    @staticmethod
    def in_two_parts(codes: Array, dtype: DType, name: str) -> Fields:
        """Splits bytes that `fit_two_parts` into their low four bits and the rest."""
        columns, blocks, length = codes.shape
        low, high = np.empty((columns, blocks, length // 2), U8), np.zeros((columns, blocks), "<u4")
        for band in _bands(codes):
            words = np.ascontiguousarray(codes[band]).view("<u4")
            nibbles, rest = words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F
            low[band] = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(U8)
            for word in range(length // WORD):
                high[band] |= rest[..., word] << word * _high_width(length)
        parts = (low, name), (high[..., None].view(U8), f"{name}.high")
        low_part, high_part = (constant(x.view(dtype), name=label) for x, label in parts)
        return Fields(low_part, 4, high_part)

    def plain_rows(self, look_up: Lookup) -> Tensor:
        """Turns rows back into those of `packed_matmul`, as the model runs."""
        codes = look_up(self.codes)
        if self.bits == 8:
            return codes if codes.dtype == U8 else codes.bitcast(U8) ^ SIGN_BIT
        weights = _unpacked(codes, self.bits)
        if self.high_bits is not None:
            high = _unpacked(look_up(self.high_bits), _high_width(weights.shape[-1]))
            return weights | (high << 4)
        by_byte = weights.reshape([*codes.shape, 8 // self.bits]) << _shifts(self.bits)
        return by_byte.reduce("sum", [-1]).reshape(codes.shape)


def fit_two_parts(codes: Array) -> bool:
    """Whether bytes are so small that all but four bits of each fill one word for a block."""
    if (length := codes.shape[2]) not in (16, 32):
        return False
    return all(codes[band].max() < 16 << _high_width(length) for band in _bands(codes))


def _high_width(length: object) -> int:
    assert isinstance(length, int)
    return 8 * WORD // length


def _shifts(bits: int) -> Tensor:
    return constant(np.arange(0, 8, bits), U8)


def _unpacked(codes: Tensor, bits: int) -> Tensor:
    *lead, length = codes.shape
    words = codes.bitcast(U8).reshape([*lead, length // WORD, 1, WORD])
    fields: Tensor = (words >> _shifts(bits).along(0, 2)) & (2**bits - 1)
    return fields.reshape([*lead, length * 8 // bits])


def _across_words(codes: Array, bits: int) -> Array:
    """Reorders the weights of each word, so that neighbours lie in one field of its four bytes."""
    words = np.ascontiguousarray(codes).view("<u4")
    moved = np.zeros_like(words)
    for band in _bands(codes):
        source, target = words[band], moved[band]
        for weight in range(WORD * 8 // bits):
            field, byte = divmod(weight, WORD)
            target |= (source >> weight * bits & 2**bits - 1) << 8 * byte + field * bits
    return moved.view(U8)


@dataclass(frozen=True)
class BlockValues:
    """A float32 for each column and block. With `steps`, the blocks come in superblocks."""

    stored: Tensor
    steps: Tensor | None = None

    @staticmethod
    def narrowed(values: Array, block_length: int, name: str) -> BlockValues | None:
        """Returns an exact form that is smaller than float32, if there is one."""
        if values.shape[1] == 1 or values.size < MANY_WEIGHTS:
            return None
        if (halves := exactly_f16(values)) is not None:
            return BlockValues(constant(halves, name=name))
        count = SUPERBLOCK // block_length
        if count < 8 or values.shape[1] % count or not (parts := _in_steps(values, count)):
            return None
        return BlockValues(constant(parts[0], name=name), constant(parts[1], name=f"{name}.steps"))

    def operand(self) -> Tensor:
        """Fusion puts the conversion into the product's kernel."""
        return self._widened(lambda x: x)

    def plain_rows(self, look_up: Lookup) -> Tensor:
        rows = self._widened(look_up)
        if self.steps is None:
            return rows
        return rows.reshape([*rows.shape[:-2], rows.shape[-2] * rows.shape[-1]])

    def _widened(self, look_up: Lookup) -> Tensor:
        if self.steps is None:
            return look_up(self.stored).cast(F32)
        return dequantize(look_up(self.stored), look_up(self.steps), None)


def _in_steps(values: Array, count: int) -> tuple[Array, Array] | None:
    """Writes each `count` values as bytes times their greatest common divisor."""
    grouped = values.reshape(len(values), -1, count)
    multiples, steps = np.empty(grouped.shape, I8), np.empty((*grouped.shape[:2], 1), F32)
    for band in _bands(values):
        with np.errstate(all="ignore"):
            whole = (units := grouped[band] / F32.type(_LEAST_F16)).astype(np.int64)
        if not np.array_equal(whole, units):
            return None
        divisors = np.maximum(np.gcd.reduce(whole, -1, keepdims=True), 1).astype(F32)
        quotients = units / divisors
        signs = np.where(quotients.max(-1, keepdims=True) > 127, F32.type(-1), F32.type(1))
        quotients *= signs
        if quotients.min() < -128 or quotients.max() > 127:
            return None
        multiples[band], steps[band] = quotients, signs * divisors * _LEAST_F16
    return multiples, steps


def short_products(zero_points: Array, scales: Array) -> Array | None:
    """Multiplies out zero points that are offsets of `OFFSET_BITS` divided by their scales.

    The division has rounded, so a product may be one float32 step away from such a number.
    """
    with np.errstate(all="ignore"):
        products = np.ascontiguousarray(zero_points * scales, F32)
    bits, dropped = products.view(np.int32), 24 - OFFSET_BITS
    rounded = (bits + (1 << dropped - 1)) & -(1 << dropped)
    is_near = np.isfinite(products).all() and np.abs(rounded - bits).max() <= 1
    return rounded.view(F32) if is_near else None


def _bands(array: Array) -> Iterator[slice]:
    rows = max(BAND_BYTES // array[0].nbytes, 1)
    return (slice(start, start + rows) for start in range(0, len(array), rows))
