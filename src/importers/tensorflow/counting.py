"""Telling from one traced iteration of a While how many times it will run."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I32, I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, maximum, minimum, size_value
from nnopt.importers.nodes import Node


@dataclass(frozen=True)
class InductionVariable:
    """A variable that goes up by the same amount in each iteration."""

    start: Tensor
    stride: int
    is_iteration_number: bool

    @staticmethod
    def of(node: Node, start: Tensor, before: Tensor, after: Tensor) -> InductionVariable | None:
        op = after.value.owner
        if not isinstance(op, nn.AddOp) or after.rank or after.dtype not in (I32, I64):
            return None
        others = [Tensor(x) for x in op.operands if x is not before.value]
        stride = node.peek(others[0]) if len(others) == 1 else None
        if stride is None or stride <= 0:
            return None
        return InductionVariable(start, int(stride), bool(stride == 1 and node.peek(start) == 0))

    def after(self, iterations: Tensor) -> Tensor:
        done = iterations.cast(self.start.dtype)
        return done if self.is_iteration_number else self.start + done * self.stride


@dataclass(frozen=True)
class Bound:
    """The loop goes on while the counter is below `limit + slack`."""

    counter: InductionVariable
    limit: Tensor | Index
    slack: int

    def trips(self) -> Tensor:
        limit = self.limit if isinstance(self.limit, Tensor) else size_value(self.limit)
        start, stride = self.counter.start.cast(I64), self.counter.stride
        distance = maximum(limit.cast(I64), start - self.slack) + self.slack - start
        return distance if stride == 1 else (distance + (stride - 1)) / stride


def trip_count(node: Node, bounds: Sequence[Bound]) -> Index:
    trips = functools.reduce(minimum, [bound.trips() for bound in bounds])
    return node.sizes(trips, "trip count")[0]


def bounds_in(
    node: Node, flag: Tensor, counters: Mapping[Tensor, InductionVariable]
) -> list[Bound]:
    """Return the bounds that make up the condition `flag`, or none if it has other terms."""
    bounds = []
    for term in _terms(flag):
        op = term.value.owner
        if (known := node.peek(term)) is not None and known:
            continue
        if not isinstance(op, nn.LessOp | nn.LessEqualOp):
            return []
        variable, limit = map(Tensor, op.operands)
        if variable not in counters or (fixed := _invariant(node, limit, variable)) is None:
            return []
        bounds.append(Bound(counters[variable], fixed, int(isinstance(op, nn.LessEqualOp))))
    return bounds


def _terms(flag: Tensor) -> Iterator[Tensor]:
    pending, seen = [flag.value], set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if isinstance(value.owner, nn.AndOp):
                pending += value.owner.operands
            else:
                yield Tensor(value)


def _invariant(node: Node, limit: Tensor, variable: Tensor) -> Tensor | Index | None:
    """`limit` in a form that has a meaning outside the loop that `variable` belongs to."""
    block, owner = variable.value.owner, limit.value.owner
    assert isinstance(block, Block)
    if (owner.parent if isinstance(owner, Operation) else owner) is not block:
        return limit
    if (known := node.context.values[limit.value]) is None:
        return None
    size: Index = known.item()
    bound_inside = nn.symbols_bound_in(block)
    return None if bound_inside & index.symbols(size) else size
