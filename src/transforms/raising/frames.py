"""A frame lays loops out as the axes of a tensor, so that a read becomes a view."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nnopt.dialects import formula, index
from nnopt.dialects.formula import Axes, Read, Scalar
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.index.ranges import strided
from nnopt.dialects.nn.builder import Tensor


@dataclass(frozen=True)
class Frame:
    """A value in a frame has one axis for each position, of size 1 if it does not vary there."""

    positions: Shape
    """Each is a loop variable, or for a sliding window a sum of two. A 0 is an unused axis."""
    sizes: Shape
    extents: Axes
    """All the loops that are in scope."""

    @staticmethod
    def over(names: Iterable[str | None], extents: Axes) -> Frame:
        names = list(names)
        positions = tuple(0 if name is None else index.variable(name) for name in names)
        return Frame(
            positions, tuple(1 if name is None else extents[name] for name in names), extents
        )

    def axis_of(self, name: str | None) -> int | None:
        position = None if name is None else index.variable(name)
        return self.positions.index(position) if position in self.positions else None

    def locate(self, position: Index) -> tuple[int | None, Index, int] | None:
        """Give the axis along which an index moves, its start and its step."""
        for axis, own in enumerate(self.positions):
            if own != 0 and not index.variables(position - own):
                return axis, position - own, 1
        idle = {name: 0 for name in index.variables(position) if self.extents[name] == 1}
        match strided(index.substitute(position, idle)):
            case (start, steps) if not steps:
                return None, start, 1
            case (start, steps) if len(steps) == 1:
                ((name, step),) = steps.items()
                found = self.axis_of(name)
                return None if found is None else (found, start, step)
        return None

    def arrange(self, x: Tensor, axes: Sequence[int | None]) -> Tensor:
        """Move each axis of `x` to the given one of the frame. Those of size 1 need none."""
        moving = {to: own for own, to in enumerate(axes) if to is not None and x.shape[own] != 1}
        shape = [x.shape[moving[to]] if to in moving else 1 for to in range(len(self.positions))]
        if list(moving) == sorted(moving):
            return x.reshape(shape)
        idle = [own for own in range(x.rank) if own not in moving.values()]
        if x.rank == len(shape):  # Then it is one transpose, which can cancel with another.
            return x.transpose(moving[to] if to in moving else idle.pop(0) for to in range(x.rank))
        return x.transpose([*idle, *map(moving.__getitem__, sorted(moving))]).reshape(shape)


def leading_read(root: Scalar, extents: Axes) -> Read | None:
    """Find a read that varies with every loop that the formula does.

    If there is one, no intermediate tensor of the formula is larger than an operand.
    """
    needed = {name for name in root.variables if extents[name] != 1}
    reads = [x for x in formula.nodes(root) if isinstance(x, Read) and needed <= x.variables]
    return max(reads, key=lambda read: len(read.at), default=None)


def in_memory_order(read: Read, names: Iterable[str]) -> list[str]:
    """Sort loops by the axis of a read that they move along."""

    def axis(name: str) -> int:
        moved = (x.variables if isinstance(x, Scalar) else index.variables(x) for x in read.at)
        return next((n for n, variables in enumerate(moved) if name in variables), -1)

    return sorted(sorted(names), key=axis)
