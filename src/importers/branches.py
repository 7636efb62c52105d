"""Branches: picked while importing where that is possible or needed, and otherwise `nn.if`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from nnopt.dialects.index import Index
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.control_builder import Body, ShapeChangeError, as_size, choose
from nnopt.errors import ModelError, UndeterminedError, UnsupportedError
from nnopt.importers.diagnostics import LimitError
from nnopt.importers.nodes import Node

Results = TypeVar("Results")


def decide(
    node: Node,
    selector: Tensor,
    pick: Callable[[int], Results],
    at_run_time: Callable[[], Results],
) -> Results:
    """Convert one branch with `pick` if `selector` is known, or else all with `at_run_time`."""
    if (known := node.peek(selector)) is None:
        try:
            return at_run_time()
        except (UndeterminedError, LimitError):
            raise
        except ModelError as obstacle:
            # A branch may make no sense for the inputs with which it is never taken.
            try:
                known = node.value(selector, "condition")
            except UndeterminedError:
                raise
            except UnsupportedError:
                raise obstacle from None
    return pick(int(known))


def run_time_branch(condition: Tensor, *arms: Body) -> list[Tensor]:
    traced: list[list[Tensor]] = []

    def through(finish: Callable[[list[Tensor]], list[Tensor]]) -> list[Tensor]:
        def run(arm: Body) -> list[Tensor]:
            traced.append(list(arm()))
            return finish(traced[-1])

        return choose(condition, lambda: run(arms[0]), lambda: run(arms[1]))

    try:
        return through(list)
    except ShapeChangeError:
        if len(traced) < 2 or len({tuple((x.dtype, x.rank) for x in arm) for arm in traced}) > 1:
            raise
    # The branches return different shapes: emit one `nn.if` for the sizes, and one for the values.
    pairs = list(zip(*traced, strict=True))
    found = through(lambda results: [builder.size_value(n) for x in results for n in x.shape])
    sizes = iter(found)

    def common(a: Index, b: Index) -> Index:
        size = next(sizes)
        return a if a == b else as_size(size, "size")

    shapes = [tuple(map(common, a.shape, b.shape)) for a, b in pairs]
    return through(lambda results: list(map(Tensor.reshape, results, shapes)))
