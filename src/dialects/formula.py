"""Formulas: how one element of a result follows from elements of the operands.

Running an op's definition on symbolic indices yields a small graph of the nodes below. The
reference evaluator interprets that graph, fusion studies its reads, and lowering writes it out
as `loop` ops. Only `nn.generic` stores a formula in the IR.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from xdsl.ir import SSAValue

from nnopt.dialects import index
from nnopt.dialects.dtypes import I64, DType, Number
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.primitives import PRIMITIVES, REDUCTIONS

Operand: TypeAlias = "Scalar | Number"
Axes: TypeAlias = "dict[str, Index]"
"""Loop variables and their extents, outermost first."""

_serial_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Scalar:
    """One element. Nodes are compared by identity, so sharing a node shares the work."""

    dtype: DType

    @property
    def children(self) -> tuple[Scalar, ...]:
        return ()

    @cached_property
    def variables(self) -> frozenset[str]:
        """The loop variables that the value depends on."""
        return frozenset[str]().union(*(child.variables for child in self.children))

    def __add__(self, other: Operand) -> Scalar:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Scalar:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Scalar:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Scalar:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Scalar:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Scalar:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return apply("div", other, self)

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __abs__(self) -> Scalar:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Scalar:
        return apply("lt", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return apply("lt", other, self)

    def __le__(self, other: Operand) -> Scalar:
        return apply("le", self, other)

    def __ge__(self, other: Operand) -> Scalar:
        return apply("le", other, self)

    def __pow__(self, other: Operand) -> Scalar:
        return self * self if other == 2 else apply("pow", self, other)

    def cast(self, dtype: DType) -> Scalar:
        return self if dtype == self.dtype else apply("cast", self, dtype=dtype)


@dataclass(frozen=True, eq=False)
class Literal(Scalar):
    value: Number


@dataclass(frozen=True, eq=False)
class Known(Scalar):
    """A scalar that the IR already holds: a value of xDSL's, or of the LLVM code being built."""

    value: Any


@dataclass(frozen=True, eq=False)
class IndexValue(Scalar):
    value: Index

    @cached_property
    def variables(self) -> frozenset[str]:
        return index.variables(self.value)


@dataclass(frozen=True, eq=False)
class Apply(Scalar):
    function: str
    args: tuple[Scalar, ...]

    @property
    def children(self) -> tuple[Scalar, ...]:
        return self.args

    def __bool__(self) -> bool:
        """Python's `if` and `max` would pick one side for every element, and say nothing."""
        if PRIMITIVES[self.function].compares:
            raise TypeError(
                "a formula cannot branch on an element; "
                "write apply('select', condition, a, b) or apply('max', a, b)"
            )
        return True


@dataclass(frozen=True, eq=False)
class Choice(Scalar):
    """The option that an index picks. With that index unrolled, the options share their work."""

    position: Index
    options: tuple[Scalar, ...]

    @property
    def children(self) -> tuple[Scalar, ...]:
        return self.options

    @cached_property
    def variables(self) -> frozenset[str]:
        return index.variables(self.position).union(*(x.variables for x in self.options))


@dataclass(frozen=True, eq=False)
class Checked(Scalar):
    """Data used as a position on an axis: negative counts from the end, outside is a fault."""

    position: Scalar
    extent: Index

    @property
    def children(self) -> tuple[Scalar, ...]:
        return (self.position,)


@dataclass(frozen=True)
class Padding:
    """The axes on which a read may fall outside its tensor, and what it gives there."""

    axes: tuple[int, ...]
    fill: Number


@dataclass(frozen=True, eq=False)
class Read(Scalar):
    tensor: SSAValue
    shape: Shape
    at: tuple[Index | Checked, ...]
    padding: Padding | None = None

    @property
    def children(self) -> tuple[Scalar, ...]:
        return tuple(position for position in self.at if isinstance(position, Checked))

    @cached_property
    def variables(self) -> frozenset[str]:
        direct = index.variables(*(i for i in self.at if not isinstance(i, Checked)))
        return direct.union(*(child.variables for child in self.children))

    @cached_property
    def plain_indices(self) -> Shape | None:
        """The indices, if they are always inside the tensor and do not depend on data."""
        indices = tuple(i for i in self.at if not isinstance(i, Checked))
        return indices if self.padding is None and len(indices) == len(self.at) else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Earlier(Read):
    """An element of the op's own result, as the iterations of the `ordered` axes have left it."""

    ordered: frozenset[str]

    @cached_property
    def variables(self) -> frozenset[str]:
        return self.ordered | Read(self.dtype, self.tensor, self.shape, self.at).variables


@dataclass(frozen=True, eq=False)
class Binder(Scalar):
    """A node that evaluates its body for every point of its own axes."""

    axes: Axes
    body: Scalar

    @property
    def children(self) -> tuple[Scalar, ...]:
        return (self.body,)

    @cached_property
    def variables(self) -> frozenset[str]:
        return self.body.variables.difference(self.axes)


@dataclass(frozen=True, eq=False)
class Reduce(Binder):
    function: str


@dataclass(frozen=True, eq=False)
class Row(Binder):
    """Values along one axis that are computed once and kept, because they are read again."""

    def __getitem__(self, position: Index) -> Scalar:
        return RowRead(self.dtype, self, position)


@dataclass(frozen=True, eq=False)
class RowRead(Scalar):
    row: Row
    position: Index
    is_padded: bool = False
    """Whether the position may lie past the row's end, which gives zero."""

    @property
    def children(self) -> tuple[Scalar, ...]:
        return (self.row,)

    @cached_property
    def variables(self) -> frozenset[str]:
        return self.row.variables | index.variables(self.position)


@dataclass(frozen=True, eq=False)
class Carried(Scalar):
    """The value that the steps of an `Iterate` have reached so far."""

    varies_with: frozenset[str]

    @cached_property
    def variables(self) -> frozenset[str]:
        return self.varies_with


@dataclass(frozen=True, eq=False)
class Iterate(Binder):
    """The body, applied to its own result once for each point of its one axis."""

    initial: Scalar
    carried: Carried
    moving: Scalar
    """Where this is false, the body gives back the value that it was given."""

    @property
    def children(self) -> tuple[Scalar, ...]:
        return self.initial, self.body, self.moving

    @cached_property
    def variables(self) -> frozenset[str]:
        return self.carried.variables.difference(self.axes)


@dataclass(frozen=True)
class Write:
    """`result[at] = value` for every point of `axes`."""

    axes: Axes
    at: tuple[Index | Checked, ...]
    value: Scalar
    ordered: frozenset[str] = frozenset()
    """The axes whose iterations must run in order, because they may touch one element."""

    @property
    def roots(self) -> list[Scalar]:
        return [self.value, *(position for position in self.at if isinstance(position, Checked))]


class Source(ABC):
    """An operand as a formula sees it."""

    dtype: DType
    shape: Shape

    @abstractmethod
    def read(self, at: Sequence[Index | Checked], padding: Padding | None = None) -> Scalar: ...

    def __getitem__(self, at: Sequence[Index | Checked]) -> Scalar:
        return self.read(at)

    def broadcast(self, at: Shape, shape: Shape) -> Scalar:
        """The element that lands at `at` when the operand is broadcast to `shape`."""
        skipped = len(shape) - len(self.shape)
        return self[broadcast_indices(at[skipped:], self.shape, shape[skipped:])]


def broadcast_indices(at: Shape, narrow: Shape, wide: Shape) -> Shape:
    # A symbolic size may turn out to be either 1 or the full size; the minimum serves both.
    return tuple(
        position if size == full else index.minimum(position, size - 1)
        for position, size, full in zip(at, narrow, wide, strict=True)
    )


def apply(function: str, *operands: Operand, dtype: DType | None = None) -> Scalar:
    """Apply a primitive. Plain numbers take the type of the other operands."""
    if function not in PRIMITIVES:
        raise ValueError(f"'{function}' is no primitive; they are {', '.join(PRIMITIVES)}")
    common = next(x.dtype for x in reversed(operands) if isinstance(x, Scalar))
    args = tuple(x if isinstance(x, Scalar) else Literal(common, x) for x in operands)
    result = PRIMITIVES[function].result_dtype([arg.dtype for arg in args], dtype)
    return Apply(result, function, args)


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Evaluates a polynomial by Horner's rule. The constant term comes first."""
    value: Scalar = Literal(x.dtype, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = apply("fma", value, x, coefficient)
    return value


def index_value(value: Index, dtype: DType = I64) -> Scalar:
    return Literal(dtype, value) if isinstance(value, int) else IndexValue(I64, value).cast(dtype)


def choose(position: Index, options: Sequence[Scalar]) -> Scalar:
    if isinstance(position, int):
        return options[position]
    return Choice(options[0].dtype, position, tuple(options))


def fresh_axes(names: Sequence[str], shape: Shape) -> tuple[Axes, Shape]:
    """New loop variables over `shape`, and the index on each axis. Unit axes get no variable."""
    axes: Axes = {}
    at: list[Index] = []
    for name, extent in zip(names, shape, strict=True):
        unique = f"{name}#{next(_serial_numbers)}"
        if extent != 1:
            axes[unique] = extent
        at.append(0 if extent == 1 else index.variable(unique))
    return axes, tuple(at)


def given_name(variable: str) -> str:
    """The name that `fresh_axes` was asked for."""
    return variable.partition("#")[0]


def reduce(
    function: str, names: Sequence[str], shape: Shape, element: Callable[[Shape], Scalar]
) -> Scalar:
    if function not in REDUCTIONS:
        raise ValueError(f"a reduction combines with {', '.join(REDUCTIONS)}, not '{function}'")
    axes, at = fresh_axes(names, shape)
    body = element(at)
    return Reduce(body.dtype, axes, body, function) if axes else body


def keep_row(extent: Index, element: Callable[[Index], Scalar]) -> Callable[[Index], Scalar]:
    """`element`, but computed only once for each position however often it is asked for."""
    axes, (position,) = fresh_axes(["j"], (extent,))
    body = element(position)
    if not axes:
        return lambda _: body
    if isinstance(body, Read) and body.plain_indices is not None:
        return element  # It is in memory already.
    return Row(body.dtype, axes, body).__getitem__


def padded_row(
    extent: Index, element: Callable[[Index], Scalar]
) -> tuple[Callable[[Index], Scalar], Callable[[Index], Scalar]]:
    """Keeps a row, and gives two ways to read it. The second finds zeros after the row's end."""
    name = f"j#{next(_serial_numbers)}"
    body = element(0 if extent == 1 else index.variable(name))
    row = Row(body.dtype, {name: extent}, body)
    return row.__getitem__, lambda position: RowRead(row.dtype, row, position, is_padded=True)


def iterate(count: int, initial: Scalar, step: Callable[[Scalar], tuple[Scalar, Scalar]]) -> Scalar:
    """Take `count` steps from `initial`. Each gives the next value, and whether it may differ."""
    level = f"level#{next(_serial_numbers)}"
    trial = step(Carried(initial.dtype, frozenset([level])))
    carried = Carried(
        initial.dtype, initial.variables.union([level], *(x.variables for x in trial))
    )
    following, moving = step(carried)
    return Iterate(initial.dtype, {level: count}, following, initial, carried, moving)


def nodes(*roots: Scalar) -> Iterator[Scalar]:
    """Every node once, children before their parents."""
    seen: set[Scalar] = set()
    stack = [(root, False) for root in roots]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(node.children))
