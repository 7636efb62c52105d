"""Loop. It takes the first of three forms that fits:

1. `nn.for` or `nn.while`, if the carried values are tensors that keep their shapes.
2. Unrolled, if the number of iterations is a constant.
3. `nn.while` on buffers with room to spare, if the carried tensors keep at least their ranks.

Failing all three, it is unrolled for each value of the inputs that decide its length.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from nnopt.dialects.dtypes import BOOL, I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, constant, maximum, where
from nnopt.dialects.nn.control_builder import Body, ShapeChangeError, as_size, repeat, repeat_while
from nnopt.errors import ModelError, UndeterminedError, UnsupportedError
from nnopt.importers.knowledge import VariesInLoopError
from nnopt.importers.onnx.growing import Packing
from nnopt.importers.onnx.registry import Node, Takes, converts
from nnopt.importers.onnx.scope import Subgraph
from nnopt.importers.onnx.values import Value, only_tensors
from nnopt.importers.refusals import LimitError

MAX_UNROLLED = 4096

_FIRST_CAPACITY = 1024


@converts("Loop", takes=Takes.ANYTHING)
def loop(
    node: Node,
    trips: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Value,
    body: Subgraph,
) -> Sequence[Value]:
    if trips is None and condition is None:
        raise ModelError("with no trip count and no condition, the loop would never end")
    if len(body.graph.output) < 1 + max(len(initial), len(node.outputs)):
        raise ModelError("its graph must give a condition and each of the loop's outputs")
    header = _Header(node, _scalar(trips, "trip count", "iu"), _scalar(condition, "condition", "b"))
    stacks = len(node.outputs) > len(initial)

    def step(number: Tensor, *carried: Tensor) -> list[Tensor]:
        return only_tensors(body(number, constant(True), *carried, iteration=number))

    try:
        return _run_time_loop(header, only_tensors(initial), step, stacks)
    except (ShapeChangeError, VariesInLoopError):
        pass
    try:
        return _unrolled_loop(header, initial, body, stacks)
    except LimitError:
        raise
    except UnsupportedError as obstacle:
        try:
            return _growing_loop(header, only_tensors(initial), step, stacks)
        except (ShapeChangeError, VariesInLoopError, UndeterminedError):
            raise obstacle from None


def _scalar(value: Value | None, role: str, kinds: str) -> Tensor | None:
    if value is None:
        return None
    if not isinstance(value, Tensor) or value.dtype.kind not in kinds:
        raise ModelError(f"the {role} has the wrong type")
    return value.reshape(()).cast(BOOL if kinds == "b" else I64)


@dataclass(frozen=True)
class _Header:
    node: Node
    trips: Tensor | None
    condition: Tensor | None
    """Without one, the condition that the body gives is ignored too."""

    def always_true(self, flag: Tensor) -> bool:
        return (known := self.node.peek(flag)) is not None and bool(known.all())

    def goes_on(self, flag: Tensor, number: Tensor) -> Tensor:
        return flag.reshape(()) if self.trips is None else flag.reshape(()) & (number < self.trips)


class _MayStopEarlyError(Exception):
    pass


def _run_time_loop(
    header: _Header, initial: Sequence[Tensor], step: Body, stacks: bool
) -> list[Tensor]:
    """`step(number, *carried)` gives a condition, the next carried values and rows to stack."""
    trips, condition = header.trips, header.condition

    def counted_step(number: Tensor, *carried: Tensor) -> list[Tensor]:
        again, *results = step(number, *carried)
        if condition is not None and not header.always_true(again):
            raise _MayStopEarlyError
        return results if stacks else results[: len(initial)]

    if trips is not None and (condition is None or header.always_true(condition)):
        try:
            (count,) = header.node.sizes(maximum(trips, 0), "trip count")
            return repeat(count, initial, counted_step)
        except _MayStopEarlyError:
            pass

    def while_step(_: Tensor, number: Tensor, *carried: Tensor) -> list[Tensor]:
        again, *results = step(number, *carried)
        return [header.goes_on(again, number + 1), number + 1, *results[: len(initial)]]

    assert condition is not None
    zero = constant(0, I64)
    _, taken, *final = repeat_while([header.goes_on(condition, zero), zero, *initial], while_step)
    if not stacks:
        return final
    # Stacked results need their length first, so the loop runs again now that it is known.
    again = repeat(as_size(taken, "trips"), initial, lambda *args: step(*args)[1:])
    return final + again[len(initial) :]


def _unrolled_loop(
    header: _Header, initial: Sequence[Value], body: Subgraph, stacks: bool
) -> list[Value]:
    role = "number of iterations of a loop that changes a shape or a sequence"
    node, condition = header.node, header.condition
    limit = MAX_UNROLLED + 1 if header.trips is None else int(node.value(header.trips, role))
    carried, rows = list(initial), list[list[Tensor]]()

    def step() -> tuple[Value, list[Value], list[Tensor]]:
        number = constant(len(rows), I64)
        again, *results = body(number, constant(True), *carried, iteration=number)
        return again, results[: len(initial)], only_tensors(results[len(initial) :])

    while len(rows) < limit and (condition is None or node.value(condition, role).all()):
        if len(rows) == MAX_UNROLLED:
            raise UnsupportedError(f"the {role} may be at most {MAX_UNROLLED}")
        again, carried, row = step()
        condition = None if condition is None else only_tensors([again])[0]
        rows.append(row)
    if stacks and not rows:  # The body is needed only for the types of its rows.
        return [*carried, *(builder.full([0, *x.shape], 0, x.dtype) for x in step()[2])]
    return [*carried, *(builder.stack(column) for column in zip(*rows, strict=True))]


def _growing_loop(
    header: _Header, initial: Sequence[Tensor], step: Body, stacks: bool
) -> list[Tensor]:
    """Trial runs, each of which stops when a value outgrows its buffer, find the room needed."""
    packing = Packing.of(initial, lambda *args: step(*args)[1 : 1 + len(initial)])
    stoppable = replace(header, condition=header.condition or constant(True))

    def packed_step(capacity: Index, number: Tensor, _: Tensor, *packed: Tensor) -> list[Tensor]:
        again, *results = step(number, *packing.unpack(packed))
        carried, rows = results[: len(initial)], results[len(initial) :]
        needed = packing.room_for(carried)
        fits = needed <= builder.size_value(capacity)
        again = fits if header.condition is None else fits & again.reshape(())
        return [again, needed, *packing.pack(carried, capacity), *rows]

    def run(capacity: Tensor, stacks: bool) -> list[Tensor]:
        room = as_size(capacity, "capacity")
        start = [constant(0, I64), *packing.pack(initial, room)]
        return _run_time_loop(stoppable, start, partial(packed_step, room), stacks)

    def trial(_: Tensor, capacity: Tensor) -> list[Tensor]:
        needed = run(capacity, stacks=False)[0]
        return [needed > capacity, where(needed > capacity, 2 * needed, capacity)]

    _, enough = repeat_while([constant(True), packing.room_for(initial) + _FIRST_CAPACITY], trial)
    _, *results = run(enough, stacks)
    return [*packing.unpack(results[: packing.length]), *results[packing.length :]]
