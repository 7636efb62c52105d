"""The syntax tree of an upstream MLIR file. Custom syntax is parsed into the generic form."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nnopt.dialects import index
from nnopt.dialects.dtypes import Array, DType
from nnopt.dialects.index import Shape
from nnopt.dialects.nn import MAX_RANK
from nnopt.errors import ModelError

DYNAMIC = -(1 << 63)
"""In a list of sizes or offsets, this stands for the next operand."""


@dataclass(frozen=True)
class Type:
    """A scalar, or with a shape a tensor. `index` is i64, and a signless integer is signed."""

    dtype: DType
    shape: tuple[int | None, ...] | None = None


@dataclass(frozen=True)
class Constant:
    """A typed number, or the elements of a tensor."""

    type: Type
    data: Array | str
    """A splat has one element, and a `dense_resource` only its name."""


@dataclass(frozen=True)
class AffineMap:
    """The results are written in the variables `d0`, `d1` and so on, with the symbols last."""

    inputs: int
    results: Shape

    @staticmethod
    def picking(inputs: int, axes: Iterable[int]) -> AffineMap:
        return AffineMap(inputs, tuple(index.variable(f"d{axis}") for axis in axes))


@dataclass
class Region:
    args: list[tuple[str, Type | None]] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    name: str
    line: int
    results: list[str] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)
    types: list[Type] = field(default_factory=list)
    """The types of the results, where the syntax states them."""
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)
    location: str = ""
    """The text of its `loc(...)`."""

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise ModelError(f"the attribute '{name}' is missing")
        return self.attributes[name]

    def integers(self, name: str, default: list[int] | None = None) -> list[int]:
        """Give an attribute that holds one or more integers, however it is spelled."""
        return _integers(self[name] if default is None else self.attributes.get(name, default))

    def groups(self, name: str) -> list[list[int]]:
        return [*map(_integers, self[name])]

    def walk(self) -> Iterator[Op]:
        yield self
        for region in self.regions:
            for op in region.ops:
                yield from op.walk()


@dataclass(frozen=True)
class SourceFile:
    name: str
    functions: Mapping[str, Op]
    resources: Mapping[str, Array]
    """The bytes of each `dense_resource`."""
    locations: Mapping[str, str]
    """The text of each location alias."""


def _integers(value: object) -> list[int]:
    if isinstance(value, list):
        return [number for item in value for number in _integers(item)]
    if isinstance(value, int):
        return [value]
    if not isinstance(value, Constant) or isinstance(value.data, str):
        raise ModelError("an attribute that should hold integers does not")
    count = math.prod(size or 0 for size in value.type.shape or ())
    numbers = [int(x) for x in value.data.ravel()]
    return numbers * min(count, MAX_RANK) if value.data.ndim == 0 else numbers
