"""Loops with a trip count, a condition or both, as `nn.for` and `nn.while`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from nnopt.dialects import index
from nnopt.dialects.dtypes import I64
from nnopt.dialects.nn.builder import Tensor, constant, maximum
from nnopt.dialects.nn.control_builder import Body, ShapeChangeError
from nnopt.errors import ModelError, UndeterminedError, UnsupportedError
from nnopt.importers.carrying import Carrier
from nnopt.importers.context import ImportContext, VariesInLoopError
from nnopt.importers.diagnostics import LimitError
from nnopt.importers.growing import repeat_growing, repeat_while_growing
from nnopt.importers.nodes import Node

Value = TypeVar("Value")
Results = TypeVar("Results")

MAX_UNROLLED = 4096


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


def rolled_or_unrolled(
    context: ImportContext, rolled: Callable[[], Results], unrolled: Callable[[], Results]
) -> Results:
    """Convert a loop that changes a shape or a list. It is unrolled only if it has to be."""
    if not context.unrolls:
        try:
            return rolled()
        except (ShapeChangeError, VariesInLoopError):
            return unrolled()
        except (UnsupportedError, LimitError):
            raise
        except ModelError:  # A branch may make no sense in the iterations that do not take it.
            with suppress(UnsupportedError):
                return unrolled()
            raise
    try:
        return unrolled()
    except LimitError:
        raise
    except UnsupportedError as obstacle:
        try:
            return rolled()
        except (ShapeChangeError, VariesInLoopError, UndeterminedError):
            raise obstacle from None


def run_time_loop(
    header: Header,
    initial: Sequence[Value | Tensor],
    step: Callable[..., tuple[Tensor, Sequence[Value | Tensor], Sequence[Tensor]]],
    grows: bool,
) -> list[Value | Tensor]:
    """`step(number, *carried)` gives a condition, the next carried values and rows to stack.

    Unless the loop `grows`, the values must be tensors that keep their shapes.
    """
    context = header.node.context
    carrier, changes = Carrier[Value](context), False

    def build() -> list[Tensor]:
        first = carrier.flatten(initial)
        known = index.symbols(*(size for x in first for size in x.shape))

        def flat_step(number: Tensor, *tensors: Tensor) -> list[Tensor]:
            nonlocal changes
            for x in tensors:
                context.data_dependent_sizes |= dict.fromkeys(
                    index.symbols(*x.shape) - known, x.value
                )
            again, values, rows = step(number, *(before := carrier.unflatten(tensors)))
            following = carrier.flatten(values, before)
            changes |= [x.value.type for x in following] != [x.value.type for x in tensors]
            if changes and not grows:
                raise ShapeChangeError("the shapes differ from one iteration to another")
            return [again, *following, *rows]

        results = _flat_loop(header, first, flat_step)
        if changes or has_lists:
            context.note_rolled(results)
        return results

    has_lists = not all(isinstance(x, Tensor) for x in initial)
    if has_lists and not grows:
        raise ShapeChangeError("the loop carries a list")
    return carrier.settle(build)


def _flat_loop(header: Header, initial: Sequence[Tensor], step: Body) -> list[Tensor]:
    trips, condition = header.trips, header.condition

    def counted_step(number: Tensor, *carried: Tensor) -> list[Tensor]:
        again, *results = step(number, *carried)
        if condition is not None and not header.always_true(again):
            raise _MayStopEarlyError
        return results

    if trips is not None and (condition is None or header.always_true(condition)):
        try:
            (count,) = header.node.sizes(maximum(trips, 0), "trip count")
            return repeat_growing(count, initial, counted_step)
        except _MayStopEarlyError:
            pass

    def while_step(_: Tensor, number: Tensor, *carried: Tensor) -> list[Tensor]:
        again, *results = step(number, *carried)
        return [header.goes_on(again, number + 1), number + 1, *results]

    assert condition is not None
    zero = constant(0, I64)
    return repeat_while_growing([header.goes_on(condition, zero), zero, *initial], while_step)[2:]
