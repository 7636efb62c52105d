"""Carrying tensors whose sizes change through a loop, whose carried values have fixed types.

Such a tensor travels as a flat buffer with room to spare, followed by each size that changes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, constant, size_value
from nnopt.dialects.nn.control_builder import Body, ShapeChangeError, as_size, trace_block

Outline = tuple[Index | None, ...]
"""A shape with None for each size that changes."""


@dataclass(frozen=True)
class GrowingBuffers:
    outlines: tuple[Outline, ...]

    @staticmethod
    def of(initial: Sequence[Tensor], step: Body) -> GrowingBuffers:
        """Trace `step(number, *carried)`, making sizes dynamic until no other size changes."""
        outlines: tuple[Outline, ...] = tuple(x.shape for x in initial)
        while True:
            given = [
                nn.TensorType.of(x.dtype, _with_symbols(outline))
                for x, outline in zip(initial, outlines, strict=True)
            ]
            block = trace_block([nn.COUNTER, *given], step)
            found = [nn.type_of(value) for value in nn.yielded(block)]
            block.erase(safe_erase=False)
            if [(x.dtype, len(x.shape)) for x in found] != [(x.dtype, x.rank) for x in initial]:
                raise ShapeChangeError("a rank or a type differs from one iteration to another")
            widened = tuple(
                tuple(a if a == b else None for a, b in zip(outline, x.shape, strict=True))
                for outline, x in zip(outlines, found, strict=True)
            )
            if widened == outlines:
                return GrowingBuffers(outlines)
            outlines = widened

    @property
    def length(self) -> int:
        """How many tensors the packed form has."""
        return sum(1 + outline.count(None) for outline in self.outlines)

    def room_for(self, values: Sequence[Tensor]) -> Tensor:
        pairs = zip(values, self.outlines, strict=True)
        sizes = (size_value(x.size) for x, outline in pairs if None in outline)
        return functools.reduce(builder.maximum, sizes, constant(0, I64))

    def pack(self, values: Sequence[Tensor], capacity: Index) -> list[Tensor]:
        """Flatten each growing tensor into `capacity` elements, dropping any that do not fit."""
        packed = []
        for x, outline in zip(values, self.outlines, strict=True):
            packed.append(_fitted(x, capacity) if None in outline else x)
            packed += [size_value(x.shape[axis]) for axis, n in enumerate(outline) if n is None]
        return packed

    def unpack(self, packed: Sequence[Tensor]) -> list[Tensor]:
        parts = iter(packed)
        return [_unpacked(parts, outline) for outline in self.outlines]


def _with_symbols(outline: Outline) -> tuple[Index, ...]:
    return tuple(index.symbol(builder.fresh_symbol("size")) if n is None else n for n in outline)


def _fitted(x: Tensor, capacity: Index) -> Tensor:
    kept = index.minimum(x.size, capacity)
    spare = builder.full([capacity - kept], 0, x.dtype)
    return builder.concat([x.reshape([x.size]).narrow(0, 0, kept), spare], 0)


def _unpacked(parts: Iterator[Tensor], outline: Outline) -> Tensor:
    data = next(parts)
    if None not in outline:
        return data
    shape = [as_size(next(parts), "size") if size is None else size for size in outline]
    return data.narrow(0, 0, index.product(shape)).reshape(shape)
