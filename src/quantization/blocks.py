"""Quantizing a matrix of weights in blocks along its sum, each with a scale of its own.

A few activations of a transformer are far larger than the rest, and the largest of a block sets the
step for all of it. Short blocks confine that harm, but every block costs the product a conversion
and a multiplication. So a long block is first rotated by a Hadamard matrix, which spreads each
outlier over several elements, as in Ashkboos et al., "QuaRot". The weights get the inverse
rotation, so the product means the same. Blocks of 128 are then as exact as plain ones of 32.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from nnopt.dialects.dtypes import F32, U8, Array

BLOCK_LENGTHS = {8: (128, 64, 32, 16), 4: (32, 16)}
"""These are the lengths for weights of so many bits, best first. onnxruntime takes them all."""

SHORTEST_BLOCK = 16

STRIDE = 16
"""The rotation mixes elements this far apart, so it works on whole vectors and shuffles none."""

_LONGEST_PLAIN = 32
"""A block of up to this length is not rotated."""

_MOST_PADDING = 1 / 16

_CHUNK = 1 << 16
"""So many weights are rounded at a time, which keeps the temporaries in the cache."""

_INT4_REACHES = (8, 7.3, 8.7)
"""The search puts a block's largest weight so many steps from zero. Past 8 it is clipped."""


@dataclass(frozen=True)
class BlockFormat:
    bits: int
    length: int

    @staticmethod
    def for_rows(depth: int, bits: int) -> BlockFormat:
        """Choose the longest block that needs little padding in a row of `depth` elements."""
        fitting = (n for n in BLOCK_LENGTHS[bits] if -depth % n <= depth * _MOST_PADDING)
        return BlockFormat(bits, next(fitting, SHORTEST_BLOCK))

    @property
    def zero_point(self) -> int:
        return 1 << self.bits - 1

    @property
    def hadamard(self) -> Array | None:
        """This symmetric matrix of 1 and -1, divided by its order, is its own inverse."""
        if self.length <= _LONGEST_PLAIN:
            return None
        doublings = (self.length // STRIDE).bit_length() - 1
        return reduce(np.kron, [np.array([[1, 1], [1, -1]], F32)] * doublings)

    def quantize(self, weights: Array) -> tuple[Array, Array]:
        """Return the codes and the scales of a matrix, as `nn.packed_matmul` takes them."""
        depth, columns = weights.shape
        blocks = -(-depth // self.length)
        codes = np.empty((columns, blocks, self.length * self.bits // 8), U8)
        scales = np.empty((columns, blocks), F32)
        step = max(_CHUNK // depth, STRIDE)
        for at in range(0, columns, step):
            part = np.pad(weights[:, at : at + step], [(0, -depth % self.length), (0, 0)])
            steps, scale = self._rounded(self._rotated(part).reshape(blocks, self.length, -1))
            fields = (steps + self.zero_point).astype(U8)
            packed = fields if self.bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4
            codes[at : at + step], scales[at : at + step] = packed.transpose(2, 0, 1), scale[:, 0].T
        return codes, scales

    def _rotated(self, weights: Array) -> Array:
        if (hadamard := self.hadamard) is None:
            return weights
        return np.asarray(hadamard @ weights.reshape(-1, len(hadamard), STRIDE * weights.shape[1]))

    def _rounded(self, blocks: Array) -> tuple[Array, Array]:
        """Return whole numbers of steps, and the step of each block. A block runs along axis 1."""
        low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
        if self.bits == 8:
            scale = np.maximum(-low, high) / 127
            return _steps(blocks, scale, -127, 127), scale
        return _least_error(blocks, np.where(-low > high, low, high))


def _least_error(blocks: Array, extreme: Array) -> tuple[Array, Array]:
    """Round to 4 bits. Only negative steps reach 8, so the scale's sign opposes the extreme's."""
    shares = _quotient(blocks, -extreme)
    fits = []
    for reach in _INT4_REACHES:
        steps = _steps(shares, np.asarray(1 / reach, F32), -8, 7)
        overlap, energy = (np.einsum("bkn,bkn->bn", steps, x)[:, None] for x in (shares, steps))
        fit = _quotient(overlap, energy)  # This scale has the least squared error for those steps.
        fits.append((fit, fit * overlap))
    scales, gains = map(np.stack, zip(*fits, strict=True))
    best = np.take_along_axis(scales, gains.argmax(0)[None], 0)[0]
    return _steps(shares, best, -8, 7), best * -extreme


def _steps(values: Array, scale: Array, low: int, high: int) -> Array:
    return np.asarray(np.clip(np.rint(_quotient(values, scale)), low, high))


def _quotient(values: Array, divisor: Array) -> Array:
    """Where the divisor is zero, so are the values, and the quotient is too."""
    return np.asarray(values / np.where(divisor == 0, 1, divisor))
