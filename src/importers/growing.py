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

CarriedShape = tuple[Index | None, ...]
"""The shape of a loop-carried tensor, with None for each size that changes."""


@dataclass(frozen=True)
class GrowingBuffers:
    shapes: tuple[CarriedShape, ...]

    @staticmethod
    def of(initial: Sequence[Tensor], step: Body) -> GrowingBuffers:
        """Trace `step(number, *carried)`, making sizes dynamic until no other size changes."""
        shapes: tuple[CarriedShape, ...] = tuple(x.shape for x in initial)
        while True:
            given = [
                nn.TensorType.of(x.dtype, _with_symbols(shape))
                for x, shape in zip(initial, shapes, strict=True)
            ]
            block = trace_block([nn.COUNTER, *given], step)
            found = [nn.type_of(value) for value in nn.yielded(block)]
            block.erase(safe_erase=False)
            if [(x.dtype, len(x.shape)) for x in found] != [(x.dtype, x.rank) for x in initial]:
                raise ShapeChangeError("a rank or a type differs from one iteration to another")
            widened = tuple(
                tuple(a if a == b else None for a, b in zip(shape, x.shape, strict=True))
                for shape, x in zip(shapes, found, strict=True)
            )
            if widened == shapes:
                return GrowingBuffers(shapes)
            shapes = widened

    @property
    def length(self) -> int:
        """How many tensors the packed form has."""
        return sum(1 + shape.count(None) for shape in self.shapes)

    def room_for(self, values: Sequence[Tensor]) -> Tensor:
        pairs = zip(values, self.shapes, strict=True)
        sizes = (size_value(x.size) for x, shape in pairs if None in shape)
        return functools.reduce(builder.maximum, sizes, constant(0, I64))

    def pack(self, values: Sequence[Tensor], capacity: Index) -> list[Tensor]:
        """Flatten each growing tensor into `capacity` elements, dropping any that do not fit."""
        packed = []
        for x, shape in zip(values, self.shapes, strict=True):
            packed.append(_fitted(x, capacity) if None in shape else x)
            packed += [size_value(x.shape[axis]) for axis, n in enumerate(shape) if n is None]
        return packed

    def unpack(self, packed: Sequence[Tensor]) -> list[Tensor]:
        parts = iter(packed)
        return [_unpacked(parts, shape) for shape in self.shapes]


def _with_symbols(shape: CarriedShape) -> tuple[Index, ...]:
    return tuple(index.symbol(builder.fresh_symbol("size")) if n is None else n for n in shape)


def _fitted(x: Tensor, capacity: Index) -> Tensor:
    kept = index.minimum(x.size, capacity)
    spare = builder.full([capacity - kept], 0, x.dtype)
    return builder.concat([x.reshape([x.size]).narrow(0, 0, kept), spare], 0)


def _unpacked(parts: Iterator[Tensor], shape: CarriedShape) -> Tensor:
    data = next(parts)
    if None not in shape:
        return data
    sizes = [as_size(next(parts), "size") if size is None else size for size in shape]
    return data.narrow(0, 0, index.product(sizes)).reshape(sizes)
