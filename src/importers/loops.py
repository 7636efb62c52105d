"""Loops with a trip count, a condition or both, as `nn.for` and `nn.while`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from nnopt.dialects.dtypes import I64
from nnopt.dialects.index import Index
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, constant, maximum, where
from nnopt.dialects.nn.control_builder import Body, as_size, repeat, repeat_while
from nnopt.importers.growing import GrowingBuffers
from nnopt.importers.nodes import Node

MAX_UNROLLED = 4096

_FIRST_CAPACITY = 1024


@dataclass(frozen=True)
class Header:
    node: Node
    trips: Tensor | None
    condition: Tensor | None
    """If this is None, the condition that the body returns is ignored too."""

    def always_true(self, flag: Tensor) -> bool:
        return (known := self.node.peek(flag)) is not None and bool(known.all())

    def goes_on(self, flag: Tensor, number: Tensor) -> Tensor:
        return flag.reshape(()) if self.trips is None else flag.reshape(()) & (number < self.trips)


class _MayStopEarlyError(Exception):
    pass


def run_time_loop(
    header: Header, initial: Sequence[Tensor], step: Body, stacks: bool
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


def growing_loop(
    header: Header, initial: Sequence[Tensor], step: Body, stacks: bool
) -> list[Tensor]:
    """Carry tensors that change size in buffers, whose capacity is found by trial runs."""
    buffers = GrowingBuffers.of(initial, lambda *args: step(*args)[1 : 1 + len(initial)])
    stoppable = replace(header, condition=header.condition or constant(True))

    def packed_step(capacity: Index, number: Tensor, _: Tensor, *packed: Tensor) -> list[Tensor]:
        again, *results = step(number, *buffers.unpack(packed))
        carried, rows = results[: len(initial)], results[len(initial) :]
        needed = buffers.room_for(carried)
        fits = needed <= builder.size_value(capacity)
        again = fits if header.condition is None else fits & again.reshape(())
        return [again, needed, *buffers.pack(carried, capacity), *rows]

    def run(capacity: Tensor, stacks: bool) -> list[Tensor]:
        room = as_size(capacity, "capacity")
        start = [constant(0, I64), *buffers.pack(initial, room)]
        return run_time_loop(stoppable, start, partial(packed_step, room), stacks)

    def trial(_: Tensor, capacity: Tensor) -> list[Tensor]:
        needed = run(capacity, stacks=False)[0]
        return [needed > capacity, where(needed > capacity, 2 * needed, capacity)]

    _, enough = repeat_while([constant(True), buffers.room_for(initial) + _FIRST_CAPACITY], trial)
    _, *results = run(enough, stacks)
    return [*buffers.unpack(results[: buffers.length]), *results[buffers.length :]]
