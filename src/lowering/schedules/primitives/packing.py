"""Rearranging a constant into the order in which a kernel reads it."""

from __future__ import annotations

import math
import operator
import weakref
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from nnopt.dialects import index
from nnopt.dialects.blob import Blob
from nnopt.dialects.dtypes import Array, unsigned_like
from nnopt.dialects.index import Index
from nnopt.dialects.index.evaluation import on_grid


class Repacking(Protocol):
    """Turns a constant into what a scheduled kernel expects in its place."""

    def apply(self, blob: Blob) -> Blob: ...


@dataclass(frozen=True)
class Digit:
    """A packed axis. The original's element `at` lies at `at[axis] // step % extent` along it."""

    axis: int
    step: int
    extent: int


@dataclass(frozen=True)
class Packing:
    """`packed[axes] = original[offset]`. What lies past the end of a short tile is never used."""

    offset: Index
    axes: tuple[str, ...]
    shape: tuple[int, ...]

    def apply(self, blob: Blob) -> Blob:
        packed = self._view(blob.array)
        packed = self._from_flat(blob).view(blob.dtype) if packed is None else packed
        plain = Blob.of(packed, f"{blob.name}.packed")
        return PackedBlob(**vars(plain), original=weakref.ref(blob), packing=self)

    def _view(self, array: Array) -> Array | None:
        """Split and reorder the axes with no copy, even those of a transposed view."""
        is_whole = array.ndim > 0 and math.prod(self.shape) == array.size
        if not is_whole or (digits := self.digits(array.shape)) is None:
            return None
        strides = [x.step * array.strides[x.axis] for x in digits]
        bits = array.view(unsigned_like(array.dtype))
        return np.lib.stride_tricks.as_strided(bits, self.shape, strides).view(array.dtype)

    def _from_flat(self, blob: Blob) -> Array:
        flat = blob.array.ravel().view(unsigned_like(blob.dtype))
        extents = dict(zip(self.axes, self.shape, strict=True))
        span = index.bounds(self.offset, extents)
        if 0 in self.shape:
            packed = np.empty(self.shape, flat.dtype)
        elif index.is_affine(self.offset) and span.low >= 0:
            if span.high >= flat.size:
                flat = np.pad(flat, (0, int(span.high) + 1 - flat.size))
            # Whoever keeps the original now shares any copy, so the weights are there once.
            same = flat[: blob.array.size].view(blob.dtype).reshape(blob.shape)
            blob.contents = Blob.of(same).array
            steps = (index.stride_along(self.offset, name) or 0 for name in self.axes)
            strides = [index.static_size(step) * flat.itemsize for step in steps]
            start = flat[index.at_origin(self.offset) :]
            # Only a view: the one copy is made when the weights are placed or stored.
            packed = np.lib.stride_tricks.as_strided(start, self.shape, strides)
        else:
            packed = flat.take(self._offsets(), mode="clip")
        return packed

    def covers(self, size: int) -> bool:
        """Whether every one of the original's `size` elements is in the packed array."""
        if 0 in self.shape:
            return False
        if not index.is_affine(self.offset):
            offsets, seen = self._offsets(), np.zeros(size, bool)
            seen[offsets[(offsets >= 0) & (offsets < size)]] = True
            return bool(seen.all())
        strides = (index.static_size(index.stride_along(self.offset, x) or 0) for x in self.axes)
        reach = 1
        for stride, extent in sorted(zip(strides, self.shape, strict=True)):
            if 0 <= stride <= reach:
                reach += stride * (extent - 1)
        return index.at_origin(self.offset) == 0 and reach >= size

    def digits(self, shape: tuple[int, ...]) -> list[Digit] | None:
        """Says where each element went, if the packing only splits and reorders the axes."""
        if not index.is_affine(self.offset) or index.at_origin(self.offset) != 0 or 0 in shape:
            return None
        rows = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        digits = []
        for name, extent in zip(self.axes, self.shape, strict=True):
            stride = index.static_size(index.stride_along(self.offset, name) or 0)
            axis = next((n for n, row in enumerate(rows) if stride % row == 0), 0)
            digits.append(Digit(axis, stride // rows[axis], extent))
        reach = [1] * len(shape)
        for digit in sorted((x for x in digits if x.extent > 1), key=lambda x: x.step):
            if digit.step != reach[digit.axis]:
                return None
            reach[digit.axis] *= digit.extent
        return digits if all(map(operator.ge, reach, shape)) else None

    def undo(self, packed: Array, shape: tuple[int, ...]) -> Array:
        """Recovers the original array from a packing that `covers` it."""
        original, offsets = np.empty(shape, packed.dtype), self._offsets()
        inside = (offsets >= 0) & (offsets < original.size)
        original.reshape(-1)[offsets[inside]] = packed[inside]
        return original

    def _offsets(self) -> Array:
        extents = dict(zip(self.axes, self.shape, strict=True))
        return np.broadcast_to(on_grid(self.offset, extents, {}), self.shape)


@dataclass(eq=False, kw_only=True)
class PackedBlob(Blob):
    """A packed constant remembers its original, so that an artifact need not hold both."""

    original: weakref.ref[Blob]
    """Weak, or the unpacked weights would stay in memory while the packed ones are placed."""
    packing: Packing
