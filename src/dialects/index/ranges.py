"""Interval arithmetic with symbolic ends: how far an index reaches as its loops run."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from nnopt.dialects import index
from nnopt.dialects.index import Atom, Extents, Index


@dataclass(frozen=True)
class Reach:
    """Inclusive bounds, which hold whenever no loop is empty. They are exact for affine indices."""

    low: Index
    high: Index

    def __add__(self, other: Reach | int) -> Reach:
        other = _as_reach(other)
        return Reach(self.low + other.low, self.high + other.high)

    def __mul__(self, other: Reach | int) -> Reach:
        other = _as_reach(other)
        for factor, span in ((self, other), (other, self)):
            if factor.low == factor.high and index.at_most(0, factor.low):
                return Reach(factor.low * span.low, factor.low * span.high)
            if factor.low == factor.high and index.at_most(factor.low, 0):
                return Reach(factor.low * span.high, factor.low * span.low)
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return Reach(reduce(index.minimum, corners), reduce(index.maximum, corners))

    __radd__, __rmul__ = __add__, __mul__

    def overshoot(self, size: Index) -> Index:
        """This is positive if the index can leave an axis of the given size."""
        return index.maximum(-self.low, self.high - size + 1)


def reach(position: Index, extents: Extents) -> Reach:
    def of_atom(atom: Atom) -> Reach:
        if atom.kind == "variable":
            return Reach(0, extents[atom.name] - 1)
        if atom.kind == "symbol":
            return _as_reach(index.symbol(atom.name))
        args = [reach(arg, extents) for arg in atom.args]
        if atom.kind in ("min", "max"):
            pick = index.minimum if atom.kind == "min" else index.maximum
            return Reach(reduce(pick, (x.low for x in args)), reduce(pick, (x.high for x in args)))
        whole, divisor = args
        if atom.kind == "mod":
            return (
                Reach(0, divisor.high - 1) if atom.variables else _as_reach(whole.low % divisor.low)
            )
        if divisor.low == divisor.high:
            return Reach(whole.low // divisor.low, whole.high // divisor.low)
        return Reach(index.minimum(whole.low, 0), index.maximum(whole.high, 0))

    return _as_reach(index.interpret(position, of_atom))


def is_inside(position: Index, size: Index, extents: Extents) -> bool:
    """Tell whether an index provably stays on its axis, as long as no symbol is 0."""
    span = reach(position, extents)
    ends = span.low, span.high, size - 1
    positive = {name: index.symbol(name) + 1 for name in index.symbols(*ends)}
    low, high, last = (index.bind_symbols(end, positive) for end in ends)
    return index.at_most(0, low) and index.at_most(high, last)


def strided(position: Index) -> tuple[Index, dict[str, int]] | None:
    """Split `start + 2 * i + j` into its start and its steps, if the steps are numbers."""
    steps = {name: index.stride_along(position, name) for name in sorted(index.variables(position))}
    numbers = {name: step for name, step in steps.items() if isinstance(step, int)}
    if len(numbers) < len(steps):
        return None
    return index.substitute(position, dict.fromkeys(steps, 0)), numbers


def _as_reach(value: Reach | Index) -> Reach:
    return value if isinstance(value, Reach) else Reach(value, value)
