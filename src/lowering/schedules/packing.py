"""Rearranging a constant into the order in which a kernel reads it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnopt.dialects import index
from nnopt.dialects.blob import Blob
from nnopt.dialects.dtypes import unsigned_like
from nnopt.dialects.index import Index
from nnopt.dialects.nn.evaluation import index_array


@dataclass(frozen=True)
class Packing:
    """`packed[axes] = original[offset]`. What lies past the end of a short tile is never used."""

    offset: Index
    axes: tuple[str, ...]
    shape: tuple[int, ...]

    def apply(self, blob: Blob) -> Blob:
        flat = blob.array.ravel().view(unsigned_like(blob.dtype))
        extents = dict(zip(self.axes, self.shape, strict=True))
        span = index.bounds(self.offset, extents)
        if 0 in self.shape:
            packed = np.empty(self.shape, flat.dtype)
        elif index.is_affine(self.offset) and span.low >= 0:
            if span.high >= flat.size:
                flat = np.pad(flat, (0, int(span.high) + 1 - flat.size))
            steps = (index.stride_along(self.offset, name) or 0 for name in self.axes)
            strides = [index.nominal(step) * flat.itemsize for step in steps]
            start = flat[index.nominal(self.offset) :]
            # Only a view: the one copy is made when the weights are placed or stored.
            packed = np.lib.stride_tricks.as_strided(start, self.shape, strides)
        else:
            offsets = np.broadcast_to(index_array(self.offset, extents, {}), self.shape)
            packed = flat.take(offsets, mode="clip")
        return Blob.of(packed.view(blob.dtype), f"{blob.name}.packed")
