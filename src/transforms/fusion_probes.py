"""What a group's formulas say about a producer that might join it.

To judge a producer, we run the formulas of the members that read it and look at the indices they
ask for and at how often they ask. Where joining changes the order of the elements, the cost model
compares one kernel with two. Tensors are known here only by their numbers within the group, so one
verdict serves every block of a model that has the same ops.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeGuard

from xdsl.ir import SSAValue

from nnopt.costs.formulas import DEFAULT_LANES, Access, kernel_cycles, trip_cycles
from nnopt.dialects import formula, index, nn
from nnopt.dialects.dots import DOT_TYPES, I16
from nnopt.dialects.dtypes import F32, HALVES
from nnopt.dialects.formula import Axes, Binder, Checked, Padding, Read, Scalar
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.narrow_weights import are_fixed, is_decoder

MOVES_VECTORS = "its vectors run along an axis that the ops after it move"

_RESULT = -1
"""This is the number under which a kernel keeps its stores."""

Numbers = Mapping[SSAValue, int]
_Formulas = Sequence[tuple[Scalar, Axes]]
"""Each formula comes with the loops around it."""


@dataclass(frozen=True, eq=False)
class ProbedKernel:
    loops: Sequence[Axes]
    """These are the loops of each of the last op's writes."""
    demands: Mapping[int, Mapping[Shape | None, Axes]]
    """For each tensor, where it is read and in which loops. None is a padded or checked place."""
    accesses: Mapping[int, Sequence[Access]]
    """For each tensor in memory, its loads or stores."""
    lanes: int
    has_reduction: bool = False
    keeps_rows: bool = False

    @staticmethod
    def of(last: nn.TensorOp, numbers: Numbers, lanes: int) -> ProbedKernel:
        writes = last.writes([*map(_Probing, last.operands)], last.axis_names())
        formulas = [(root, write.axes) for write in writes for root in write.roots]
        stores = [Access(write.at, last.type.shape, write.axes, is_store=True) for write in writes]
        empty = ProbedKernel([write.axes for write in writes], {}, {_RESULT: stores}, lanes)
        return empty._with(last, formulas, numbers)

    @cached_property
    def cycles(self) -> float:
        accesses = [access for of_tensor in self.accesses.values() for access in of_tensor]
        return kernel_cycles(self.loops[0], accesses, self.lanes)

    def joined(self, op: nn.TensorOp, numbers: Numbers) -> ProbedKernel | str:
        """Return the kernel with a producer computed in place, or why that would not pay."""
        wanted = self.demands.get(numbers[op.result], {})
        places = [(at, loops) for at, loops in wanted.items() if at is not None]
        if not places or len(places) < len(wanted):
            return "it is read with padding, or at positions that depend on data"
        operands = [*map(_Probing, op.operands)]
        formulas = [(op.element(at, operands), loops) for at, loops in places]
        if obstacle := self._obstacle(op, places[0][0], formulas):
            return obstacle
        joined = self._with(op, formulas, numbers)
        reduces = joined.has_reduction and not self.has_reduction
        if not self._may_spoil_vectors(op, places[0][0], formulas, reduces):
            return joined
        # Neighbouring threads of a GPU want neighbouring elements, as the lanes of a vector do.
        lanes = self.lanes if self.lanes > 1 else DEFAULT_LANES
        alone = ProbedKernel.of(op, numbers, lanes).cycles
        trip = 0 if reduces else trip_cycles(index.size_hint(op.type.size), lanes)
        if joined._cycles(lanes) <= self._cycles(lanes) + alone + trip:
            return joined
        return MOVES_VECTORS if reduces else "its operand is read sooner once it is rearranged"

    def _cycles(self, lanes: int) -> float:
        return (self if lanes == self.lanes else replace(self, lanes=lanes)).cycles

    def _may_spoil_vectors(
        self, op: nn.TensorOp, at: Shape, formulas: _Formulas, reduces: bool
    ) -> bool:
        """Tell whether joining changes the order of the elements, in a kernel that may care."""
        if len(self.loops) > 1 or not at:
            return False
        seen, first = index.linearize(at, op.type.shape), formulas[0][0]
        if reduces:
            return self.lanes > 1 and index.stride_along(seen, self._column or "") != 1
        if not _is_view(first) or not index.variables(seen - _offset(first.read)):
            return False
        if self.keeps_rows:
            return True
        rows = [size for name, size in self.loops[0].items() if name not in index.variables(seen)]
        # A lane of `pmaddwd` takes a pair.
        strides = (1, 2) if op.type.dtype == I16 else (1,)
        if rows and index.stride_along(seen, self._column or "") in strides:
            # With dynamic rows there may be just one, as in decoding, and the schedule decides.
            return not index.symbols(*rows)
        # Without vectors, only a dot instruction minds how a sum's terms lie.
        return self.has_reduction and (self.lanes > 1 or op.type.dtype in DOT_TYPES)

    def _with(self, op: nn.TensorOp, formulas: _Formulas, numbers: Numbers) -> ProbedKernel:
        demands, accesses = dict(self.demands), dict(self.accesses)
        accesses.pop(numbers[op.result], None)
        for read, loops in _reads(formulas):
            number = numbers[read.tensor]
            demands[number] = {**demands.get(number, {}), read.plain_indices: loops}
            load = Access(
                read.at, read.shape, loops, is_constant=are_fixed(read.tensor), dtype=read.dtype
            )
            accesses[number] = [*accesses.get(number, ()), load]
        roots = [root for root, _ in formulas]
        return replace(
            self,
            demands=demands,
            accesses=accesses,
            has_reduction=self.has_reduction or any(map(_reduces, roots)),
            keeps_rows=self.keeps_rows or any(_has(root, formula.Row) for root in roots),
        )

    def _obstacle(self, op: nn.TensorOp, at: Shape, formulas: _Formulas) -> str | None:
        first = formulas[0][0]
        if _reduces(first) and not self._shares_rows(op, at, formulas):
            if self.has_reduction:
                return "the kernel has a reduction already"
            if len(formulas) > 1 or not self._is_visited_once(at, op.type.shape):
                return "the ops after it do not use each of its elements once"
            if _has(first, formula.Choice) and str(at[-1]) != self._column:
                return MOVES_VECTORS
            return None
        reads = [read for read, _ in _reads(formulas)]
        if not all(map(self._steps_evenly, reads)):
            return "its operands would be read at uneven steps"
        work = sum(index.size_hint(index.product(loops.values())) for _, loops in formulas)
        if (
            not _is_view(first)
            and work > index.size_hint(op.type.size)
            and not self._widens(op, at)
        ):
            return "its elements would be computed more than once"
        return None

    def _widens(self, op: nn.TensorOp, at: Shape) -> bool:
        """Tell whether an op only widens narrow weights, or a product's columns of 16-bit floats.

        Doing that again in registers costs less than a wide copy, as of a whole KV cache.
        """
        is_half = isinstance(op, nn.CastOp) and nn.type_of(op.input).dtype in HALVES
        in_columns = self.has_reduction and self._column in index.variables(*at)
        return is_decoder(op) or (is_half and op.type.dtype == F32 and in_columns)

    def _shares_rows(self, op: nn.TensorOp, at: Shape, formulas: _Formulas) -> bool:
        """Tell whether a normalization can run on each row just before the kernel keeps it."""
        (root, loops), *others = formulas
        if others or self.lanes == 1 or not self.keeps_rows or not _has(root, formula.Row):
            return False
        rows = {*self.loops[0]} - {self._column}
        binders = (node for node in formula.nodes(root) if isinstance(node, Binder))
        is_once = {*loops} == index.variables(*at) and index.product(loops.values()) == op.type.size
        return is_once and {*loops} > rows and all(node.variables <= rows for node in binders)

    def _steps_evenly(self, read: Read) -> bool:
        """A sum of i16 may also go through pairs that lie side by side, as `pmaddwd` reads them."""
        offset, pair = _offset(read), index.variable("#")
        if read.dtype == I16 and len(summed := self._summed(offset)) == 1:
            in_pairs = {name: 2 * index.variable(name) + pair for name in summed}
            offset = index.substitute(offset, in_pairs, {str(pair): 2})
        return index.is_affine(offset)

    def _summed(self, offset: Index) -> frozenset[str]:
        return index.variables(offset).difference(*self.loops)

    @property
    def _column(self) -> str | None:
        return next(reversed(self.loops[0]), None)

    def _is_visited_once(self, at: Shape, shape: Shape) -> bool:
        """Tell whether the group's loops are those of `shape`, in some order."""
        visited = [(position, size) for position, size in zip(at, shape, strict=True) if size != 1]
        loops = [(index.variable(name), size) for name, size in self.loops[0].items()]
        return len(self.loops) == 1 and len(visited) == len(loops) and {*visited} == {*loops}


def window_cycles(op: nn.WindowOp, order: Sequence[int], lanes: int) -> float:
    """Estimates a convolution or pool whose input and result have their axes in another order."""
    numbers = {x: number for number, x in enumerate((*op.results, *op.operands))}
    kernel, images = ProbedKernel.of(op, numbers, lanes), (_RESULT, numbers[op.input])
    turned = {n: [access.transposed(order) for access in kernel.accesses[n]] for n in images}
    return replace(kernel, accesses={**kernel.accesses, **turned}).cycles


@dataclass(frozen=True, eq=False)
class _Probe(Scalar):
    """Stands for an operand's element, whether it will be read or computed in place."""

    read: Read

    @property
    def children(self) -> tuple[Scalar, ...]:
        return self.read.children

    @cached_property
    def variables(self) -> frozenset[str]:
        return self.read.variables


class _Probing(formula.Source):
    def __init__(self, value: SSAValue) -> None:
        self.value, self.dtype, self.shape = value, nn.type_of(value).dtype, nn.type_of(value).shape

    def read(self, at: Sequence[Index | Checked], padding: Padding | None = None) -> Scalar:
        return _Probe(self.dtype, Read(self.dtype, self.value, self.shape, tuple(at), padding))


def _reads(formulas: _Formulas) -> Iterator[tuple[Read, Axes]]:
    """Yield each read of an operand, with the loops around it."""
    for root in formulas:
        seen: set[Scalar] = set()
        pending = [root]
        while pending:
            node, around = pending.pop()
            if node in seen:
                continue
            seen.add(node)
            if isinstance(node, _Probe):
                yield node.read, around
            if isinstance(node, Binder):
                around = {x: n for x, n in around.items() if x in node.variables} | node.axes
            pending += [(child, around) for child in node.children]


def _is_view(root: Scalar) -> TypeGuard[_Probe]:
    return isinstance(root, _Probe) and root.read.plain_indices is not None


def _reduces(root: Scalar) -> bool:
    """Tell whether an op reduces. A choice counts: it too is fast only in loops of its own."""
    return _has(root, Binder, formula.Choice)


def _has(root: Scalar, *kinds: type[Scalar]) -> bool:
    return any(isinstance(node, kinds) for node in formula.nodes(root))


def _offset(read: Read) -> Index:
    return Access(read.at, read.shape, {}).offset
