"""Writing a new float32 kernel, statement by statement, around values of other kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from xdsl.ir import Block, Operation, SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import BOOL, F32, I64
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.lowering.schedules.primitives import editing


def root_of(value: SSAValue) -> Operation:
    root = value.owner.get_toplevel_object()
    assert isinstance(root, Operation)
    return root


def part_length(extent: Index, size: int, part: Index) -> Index:
    """Gives the length of one part of an axis that is cut into parts of `size`."""
    if isinstance(extent, int) and extent <= size:
        return extent
    return size if extent % size == 0 else index.minimum(size, extent - size * part)


class KernelWriter:
    def __init__(self, buffers: Sequence[SSAValue], taken: Iterable[str]) -> None:
        self.block = self.top = Block(arg_types=[buffer.type for buffer in buffers])
        self.known: dict[SSAValue, SSAValue] = dict(zip(buffers, self.block.args, strict=True))
        """Maps the values of the original kernels to those of the new one."""
        for old, new in self.known.items():
            new.name_hint = old.name_hint
        self._taken = set(taken)

    def axis(self, stem: str, extent: Index, kind: AxisKind = AxisKind.PLAIN) -> Axis:
        self._taken.add(name := loop.unused_name(stem, self._taken))
        return Axis(name, extent, kind)

    @contextmanager
    def _inside(self) -> Iterator[Block]:
        outer, self.block = self.block, Block()
        yield self.block
        self.block = outer

    @contextmanager
    def loops(self, *axes: Axis) -> Iterator[list[Index]]:
        with self._inside() as body:
            yield editing.variables_of(axes)
        self.block.add_op(loop.ForOp.of(axes, body))

    @contextmanager
    def reduction(self, function: str, *axes: Axis) -> Iterator[list[Index]]:
        """Its term is the last value written inside, and `last` is then its result."""
        with self._inside() as body:
            yield editing.variables_of(axes)
            term = self.last
        self.add(loop.ReduceOp.of(function, axes, body, term))

    @contextmanager
    def let(self, stem: str, value: SSAValue, most: Index) -> Iterator[Index]:
        """Makes an index of a number or a condition, on which extents may then depend."""
        axis, whole = self.axis(stem, most + 1), self.add(loop.ComputeOp.of("cast", [value], I64))
        with self._inside() as body:
            yield index.variable(axis.name)
        self.block.add_op(loop.LetOp.of(axis, whole, body))

    @property
    def last(self) -> SSAValue:
        assert self.block.last_op is not None
        return self.block.last_op.results[0]

    def add(self, op: Operation) -> SSAValue:
        self.block.add_op(op)
        return op.results[0]

    def alloc(self, name: str, *shape: Index) -> SSAValue:
        buffer = self.add(loop.AllocOp.of(loop.BufferType.of(F32, shape)))
        buffer.name_hint = name
        return buffer

    def number(self, value: float) -> SSAValue:
        return self.add(loop.LiteralOp.of(value, F32))

    def compute(self, function: str, *args: SSAValue) -> SSAValue:
        return self.add(loop.ComputeOp.of(function, args, F32))

    def test(self, function: str, *args: SSAValue) -> SSAValue:
        return self.add(loop.ComputeOp.of(function, args, BOOL))

    def as_number(self, value: Index) -> SSAValue:
        return self.compute("cast", self.add(loop.IndexOp.of(value)))

    def if_equal(self, a: SSAValue, b: SSAValue, then: SSAValue, otherwise: SSAValue) -> SSAValue:
        return self.compute("select", self.test("eq", a, b), then, otherwise)

    def load(self, buffer: SSAValue, *at: Index) -> SSAValue:
        return self.add(loop.LoadOp.of(buffer, at))

    def store(self, value: SSAValue, buffer: SSAValue, *at: Index) -> None:
        self.block.add_op(loop.StoreOp.of(value, buffer, at))

    def inside_or(self, value: SSAValue, position: Index, extent: Index, fill: float) -> SSAValue:
        past = index.maximum(position - extent + 1, 0)
        return self.add(loop.ChooseOp.of(past, [value, self.number(fill)]))

    def copy(
        self,
        value: SSAValue,
        at: Mapping[str, Index],
        given: Mapping[SSAValue, SSAValue] | None = None,
    ) -> SSAValue:
        """Computes a value of the original kernels at other positions, from any `given` values."""
        copies = {**self.known, **(given or {})}

        def copied(original: SSAValue) -> SSAValue:
            if original not in copies:
                op = original.owner
                assert isinstance(op, Operation)
                for operand in editing.captures(op):
                    copied(operand)
                self.block.add_op(twin := op.clone(copies))
                editing.substitute(twin, at, {})
            return copies[original]

        return copied(value)
