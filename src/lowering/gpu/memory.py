"""A thread's loads and stores as LLVM instructions. Those that may fall outside are predicated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from nnopt.dialects import index
from nnopt.dialects.dtypes import BOOL, DType, Number
from nnopt.dialects.index import Index
from nnopt.lowering.llvm.code import Value
from nnopt.lowering.llvm.function import State
from nnopt.lowering.llvm.indices import Indices
from nnopt.lowering.llvm.memory import stored_type
from nnopt.lowering.llvm.types import Type, i8, vector_type


class DeviceAccess(NamedTuple):
    """One element, or an aligned vector of them."""

    base: Value
    dtype: DType
    offset: Index
    lookups: tuple[tuple[Value, Index], ...]
    """Positions that are data, each with its stride."""
    guards: tuple[tuple[Index, Index], ...]
    width: int

    @property
    def element(self) -> Type:
        return stored_type(self.dtype)

    @property
    def lanes(self) -> int | None:
        return None if self.width == 1 else self.width


@dataclass(frozen=True)
class DeviceMemory:
    indices: Indices

    def load(self, place: DeviceAccess, fill: Number) -> Value:
        function, kind = self.indices.function, vector_type(place.element, place.lanes)

        def outside() -> State:
            return [function.splat(function.constant(fill, place.element), place.lanes)]

        def inside() -> State:
            return [function.load(pointer, kind, place.width * place.dtype.itemsize)]

        if any(self.indices.is_outside(*guard) for guard in place.guards):
            (value,) = outside()
        else:
            pointer, allowed = self._pointer(place), self._condition(place)
            (value,) = inside() if allowed is None else function.branch(allowed, inside, outside)
        if place.dtype == BOOL:
            return function.compare("ne", value, function.constant(0, i8))
        return value

    def store(self, place: DeviceAccess, values: Sequence[Value]) -> None:
        function, value = self.indices.function, values[0]
        if place.dtype == BOOL:
            value = function.convert("zext", value, i8)
        if place.lanes is not None:
            value = self.vector_of(values)

        def write() -> State:
            function.store(value, pointer, place.width * place.dtype.itemsize)
            return []

        pointer, allowed = self._pointer(place), self._condition(place)
        if allowed is None:
            write()
        else:
            function.branch(allowed, write, list)

    def vector_of(self, elements: Sequence[Value]) -> Value:
        function = self.indices.function
        vector = function.undefined(vector_type(elements[0].type, len(elements)))
        for lane, element in enumerate(elements):
            vector = function.insert(vector, element, lane)
        return vector

    def _condition(self, place: DeviceAccess) -> Value | None:
        indices = self.indices
        tests = (indices.is_below(*x) for x in place.guards if not indices.is_inside(*x))
        return reduce(indices.function.both, tests, None)

    def _pointer(self, place: DeviceAccess) -> Value:
        """The constant is added last, where it folds into the instruction."""
        indices, function = self.indices, self.indices.function
        constant = place.offset.constant if isinstance(place.offset, index.Expr) else place.offset
        pointer = place.base
        if (rest := place.offset - constant) != 0:
            pointer = function.once(
                (pointer, rest),
                lambda: function.advance(place.base, indices.value(rest), place.element),
            )
        for position, stride in place.lookups:
            step = function.binary("mul", function.as_index(position), indices.value(stride))
            pointer = function.advance(pointer, step, place.element)
        return function.advance(pointer, constant, place.element)
