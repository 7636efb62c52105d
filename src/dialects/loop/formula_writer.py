"""Writing formulas out as `loop` ops.

Each node goes into the outermost loop that binds its variables. That alone gives layer norm its
shape: the mean and variance of a row land between the loop over rows and the loop over columns.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation, SSAValue

from nnopt.dialects import formula, index, loop
from nnopt.dialects.formula import Axes, Scalar
from nnopt.dialects.index import Index


@dataclass
class _LoopLevel:
    axes: Axes
    block: Block = field(default_factory=Block)


class FormulaWriter:
    def __init__(self, block: Block, buffers: Mapping[SSAValue, SSAValue]) -> None:
        """Write into `block`. `buffers` gives the buffer that holds each tensor."""
        self._levels = [_LoopLevel({}, block)]
        self._buffers = buffers
        self._values: dict[Scalar, SSAValue] = {}
        self._literals: dict[str, SSAValue] = {}
        self._names: dict[str, Index] = {}
        self._extents: dict[str, Index] = {}

    def write(self, write: formula.Write, result: SSAValue) -> None:
        nests = _nests(write)
        self._levels += map(_LoopLevel, nests)
        for axes in nests:
            self._declare(axes)
        store = loop.StoreOp.of(self.value(write.value), result, self._positions(write.at))
        self._levels[-1].block.add_op(store)
        for _ in nests:
            level = self._levels.pop()
            self._levels[-1].block.add_op(
                loop.ForOp.of(self._axes(level.axes, write.ordered), level.block)
            )

    def element(self, axes: Axes, names: Mapping[str, str], root: Scalar) -> SSAValue:
        """Write a formula over `axes`, which the op around the block defines under `names`."""
        for variable, name in names.items():
            self._names[variable], self._extents[name] = index.variable(name), axes[variable]
        for node in formula.nodes(root):  # In this order, a long chain needs no deep recursion.
            if node.variables.issubset(axes):
                self.value(node)
        return self.value(root)

    def value(self, node: Scalar) -> SSAValue:
        if node not in self._values:
            with self._outermost_level(node):
                self._values[node] = self._emit(node)
        return self._values[node]

    @contextmanager
    def _outermost_level(self, node: Scalar) -> Iterator[None]:
        levels = self._levels
        depths = (d for d, level in enumerate(levels) if not node.variables.isdisjoint(level.axes))
        self._levels = levels[: max(depths, default=0) + 1]
        yield
        self._levels = levels

    def _emit(self, node: Scalar) -> SSAValue:
        match node:
            case formula.Known():
                assert isinstance(node.value, SSAValue)
                return node.value
            case formula.Literal():
                key = f"{node.value!r} {node.dtype}"
                if key not in self._literals:
                    self._literals[key] = self._add(loop.LiteralOp.of(node.value, node.dtype))
                return self._literals[key]
            case formula.IndexValue():
                return self._add(loop.IndexOp.of(self._index(node.value)))
            case formula.Apply():
                args = [self.value(arg) for arg in node.args]
                return self._add(loop.ComputeOp.of(node.function, args, node.dtype))
            case formula.Choice():
                options = [self.value(option) for option in node.options]
                return self._add(loop.ChooseOp.of(self._index(node.position), options))
            case formula.Checked():
                return self._add(loop.CheckOp.of(self.value(node.position), node.extent))
            case formula.Read():
                return self._read(node)
            case formula.Reduce():
                body, term = self._body(node)
                return self._add(loop.ReduceOp.of(node.function, self._axes(node.axes), body, term))
            case formula.Row():
                body, element = self._body(node)
                row = self._add(loop.AllocOp.of(loop.BufferType.of(node.dtype, node.axes.values())))
                body.add_op(loop.StoreOp.of(element, row, [self._names[n] for n in node.axes]))
                self._levels[-1].block.add_op(loop.ForOp.of(self._axes(node.axes), body))
                return row
            case formula.RowRead():
                at = [loop.Position(self._index(node.position), node.is_padded)]
                fill = 0 if node.is_padded else None
                return self._add(loop.LoadOp.of(self.value(node.row), at, fill))
            case formula.Iterate():
                return self._iterate(node)
        raise AssertionError(f"cannot write {type(node).__name__}")

    def _iterate(self, node: formula.Iterate) -> SSAValue:
        initial, (count,) = self.value(node.initial), node.axes.values()
        body = Block(arg_types=[initial.type])
        self._values[node.carried] = body.args[0]
        self._levels.append(_LoopLevel(node.axes, body))
        body.add_op(loop.AdvanceOp.create(operands=[*map(self.value, (node.body, node.moving))]))
        self._levels.pop()
        return self._add(loop.IterateOp.of(index.static_size(count), initial, body))

    def _read(self, read: formula.Read) -> SSAValue:
        padded, fill = (read.padding.axes, read.padding.fill) if read.padding else ((), None)
        at = self._positions(read.at, padded)
        return self._add(loop.LoadOp.of(self._buffers[read.tensor], at, fill))

    def _positions(
        self, at: Sequence[Index | formula.Checked], padded: Sequence[int] = ()
    ) -> list[loop.Position | SSAValue]:
        return [
            self.value(position)
            if isinstance(position, formula.Checked)
            else loop.Position(self._index(position), axis in padded)
            for axis, position in enumerate(at)
        ]

    def _body(self, binder: formula.Binder) -> tuple[Block, SSAValue]:
        self._declare(binder.axes)
        self._levels.append(_LoopLevel(binder.axes))
        value = self.value(binder.body)
        return self._levels.pop().block, value

    def _add(self, op: Operation) -> SSAValue:
        self._levels[-1].block.add_op(op)
        return op.results[0]

    def _declare(self, axes: Axes) -> None:
        for variable, extent in axes.items():
            name = loop.unused_name(formula.given_name(variable), self._extents)
            self._names[variable], self._extents[name] = index.variable(name), extent

    def _axes(self, axes: Axes, ordered: frozenset[str] = frozenset()) -> list[loop.Axis]:
        kinds = dict.fromkeys(ordered, loop.AxisKind.ORDERED)
        return [
            loop.Axis(str(self._names[variable]), extent, kinds.get(variable, loop.AxisKind.PLAIN))
            for variable, extent in axes.items()
        ]

    def _index(self, value: Index) -> Index:
        return index.substitute(value, self._names, self._extents)


def _nests(write: formula.Write) -> list[Axes]:
    """Order and cut the axes so that each reduction stands outside the ones that it ignores."""
    needs = [n.variables for n in formula.nodes(write.value) if isinstance(n, formula.Binder)]
    nests: dict[int, Axes] = {}
    for name, extent in write.axes.items():
        nests.setdefault(sum(name in needed for needed in needs), {})[name] = extent
    return [nests[users] for users in sorted(nests, reverse=True)]
