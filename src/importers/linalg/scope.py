"""Walks the ops of a function or a region, and holds the values that they have given.

A tensor becomes `nn` ops at once. A scalar stays a formula, which later ops take in as a size or
as part of their own formulas.
"""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeAlias, TypeVar

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64, NAMES
from nnopt.dialects.formula import Scalar
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.control_builder import as_size, require_zero
from nnopt.dialects.nn.tracing import stored
from nnopt.dialects.syntax import listed
from nnopt.errors import Error, ModelError
from nnopt.importers.causes import ReportedError
from nnopt.importers.linalg.formulas import generic
from nnopt.importers.linalg.scanner import Scanner
from nnopt.importers.linalg.sizes import as_index
from nnopt.importers.linalg.tree import DYNAMIC, Op, Region, SourceFile, Type
from nnopt.importers.scope import Scope

Value: TypeAlias = Tensor | Scalar
Convert: TypeAlias = Callable[["LinalgScope", Op], Value | Sequence[Value] | None]

T = TypeVar("T")
F = TypeVar("F", bound=Convert)

CONVERTERS: dict[str, Convert] = {}

TERMINATORS = ("func.return", "linalg.yield", "tensor.yield", "scf.yield", "scf.condition")

_NAMED_LOCATION = re.compile(r'"((?:[^"\\]|\\.)+)"(\(.*)?', re.DOTALL)


def converts(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        CONVERTERS.update(dict.fromkeys(names, function))
        return function

    return register


@dataclass(frozen=True, kw_only=True)
class LinalgScope(Scope):
    file: SourceFile
    values: ChainMap[str, Value] = field(default_factory=ChainMap)
    bound: ChainMap[Scalar, Index] = field(default_factory=ChainMap)
    """The symbols of the scalars that have been used as sizes."""
    zeros: set[Index] = field(default_factory=set)
    """The sizes that have been required to be 0."""
    same_sizes: dict[str, Index] | None = None
    """Collects the inputs' symbols that must equal another size. It is None in a branch or loop."""

    def inside(self, region: Region) -> Self:
        """Give the scope for a region that runs conditionally or repeatedly."""
        inner = self.enter(id(region), None)
        return replace(inner, bound=self.bound.new_child(), zeros=set(self.zeros), same_sizes=None)

    def run(self, region: Region, args: Sequence[Value] = ()) -> list[Value]:
        """Convert a region's ops, and give the operands of its terminator."""
        scope = replace(self, values=self.values.new_child(named_arguments(region, args)))
        for op in region.ops:
            recover = partial(scope._recover, op)
            with (
                scope.surviving(scope._name_of(op), op.operands, op.results, recover),
                scope.at(op),
            ):
                if op.name in TERMINATORS:
                    return scope.operands(op)
                if op.name not in CONVERTERS:
                    raise ReportedError  # The scan has listed it, and this is a survey.
                self.context.count_node()
                made = CONVERTERS[op.name](scope, op)
                results = made if isinstance(made, Sequence) else [] if made is None else [made]
                if len(op.types) == len(results):
                    results = [*map(scope.conformed, results, op.types)]
                scope.values.update(named_results(op, results))
        return []

    def _recover(self, op: Op) -> bool:
        tensors = [(self.stand_in(op.name, x.dtype, x.shape or ()), x.shape) for x in op.types]
        results = [stored(x.value)[()] if shape is None else x for x, shape in tensors]
        self.values.update(named_results(op, results))
        return True

    def _name_of(self, op: Op) -> str:
        location = self.file.locations.get(op.location, op.location)
        if named := _NAMED_LOCATION.fullmatch(location):
            return Scanner(f'"{named[1]}"', self.file.name).string()
        return self.prefix + (op.results[0] if op.results else f"line {op.line}")

    @contextmanager
    def at(self, op: Op) -> Iterator[None]:
        """Attribute what is built inside to an op, and put its line in front of any error."""
        try:
            with self.converting(self._name_of(op), op.name, _blame_file):
                yield
        except Error as error:
            error.args = (f"{self.file.name}:{op.line}: {error}",)
            raise

    # Operands

    def operands(self, op: Op) -> list[Value]:
        return [*map(self.value, op.operands)]

    def value(self, name: str) -> Value:
        if name not in self.values:
            raise ModelError(f"{name} is not defined")
        return self.values[name]

    def tensor(self, name: str) -> Tensor:
        return _expected(name, self.value(name), Tensor)

    def scalar(self, name: str) -> Scalar:
        return _expected(name, self.value(name), Scalar)

    # Sizes

    def size(self, scalar: Scalar) -> Index:
        """Give a scalar as a size. One that depends on data gets a symbol, and must be >= 0."""
        if (known := as_index(scalar, self.bound)) is None:
            known = self.bound[scalar] = as_size(generic({}, scalar.cast(I64)), "size")
        return known

    def sizes(self, stated: Sequence[int | None], operands: Iterator[str]) -> tuple[Index, ...]:
        """Fill the dynamic entries of a list from the next operands."""
        found = []
        for size in stated:
            name = next(operands, "an operand") if size in (None, DYNAMIC) else None
            found.append(size or 0 if name is None else self.size(self.scalar(name)))
        return tuple(found)

    def equate(self, a: Index, b: Index, message: str) -> Index:
        """Require two sizes to be equal, and give the plainer of them."""
        require = nn.Requirements()
        require.equal(a, b, message)
        inputs = {size for x in self.context.input_names for size in nn.type_of(x).shape}
        first, second = sorted(
            (a, b), key=lambda x: (not isinstance(x, int), x not in inputs, str(x))
        )
        is_plain = second in inputs and (first in inputs or isinstance(first, int))
        if require.deferred and self.same_sizes is not None and is_plain:
            self.same_sizes.update(dict.fromkeys(index.symbols(second), first))
        if a - b not in self.zeros:
            self.zeros.update((a - b, b - a))
            require_zero(a - b, message)
        return first

    def conformed(self, value: Value, stated: Type) -> Value:
        """Check a value against its type, which may know sizes that the value does not."""
        shape = value.shape if isinstance(value, Tensor) else None
        actual = NAMES[value.dtype] + ("" if shape is None else listed(shape))
        sizes = (
            "" if stated.shape is None else listed("?" if n is None else n for n in stated.shape)
        )
        message = f"a value of {actual} cannot have the type {NAMES[stated.dtype]}{sizes}"
        ranks = [None if x is None else len(x) for x in (shape, stated.shape)]
        if value.dtype != stated.dtype or ranks[0] != ranks[1]:
            raise ModelError(message)
        if not isinstance(value, Tensor):
            return value
        pairs = zip(value.shape, stated.shape or (), strict=True)
        return value.reshape(
            [a if b in (None, a) else self.equate(a, b or 0, message) for a, b in pairs]
        )


def as_tensor(value: Value) -> Tensor:
    """A scalar becomes a tensor of rank 0."""
    return value if isinstance(value, Tensor) else generic({}, value)


def like(model: Value, tensor: Tensor) -> Value:
    """Undo `as_tensor`, for a value of the same kind as `model`."""
    return tensor if isinstance(model, Tensor) else stored(tensor.value)[()]


def named_arguments(region: Region, args: Sequence[T]) -> dict[str, T]:
    if len(region.args) != len(args):
        raise ModelError(f"its region takes {len(region.args)} arguments, not {len(args)}")
    return {name: arg for (name, _), arg in zip(region.args, args, strict=True)}


def named_results(op: Op, results: Sequence[T]) -> Mapping[str, T]:
    if op.results and len(op.results) != len(results):
        raise ModelError(f"it has {len(results)} results, not {len(op.results)}")
    return dict(zip(op.results, results, strict=False))


def _expected(name: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise ModelError(f"{name} must be a {kind.__name__.lower()}")
    return value


def _blame_file() -> None:
    """The parser checks no op against its definition, so a failure may well be the file's."""
    raise ModelError("its operands, attributes or types are wrong; check the file with mlir-opt")
