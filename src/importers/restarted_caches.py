"""A branch in which one arm appends to a KV cache, and the other starts that cache.

Merged decoders have this form. The second arm runs only while the cache is empty, so it may as well
append too. Both arms then give one shape, and the cache can grow in place.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from nnopt.dialects import index, nn
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, concat, equal, size_value
from nnopt.dialects.nn.control_builder import Body
from nnopt.importers.context import ImportContext


@dataclass(frozen=True)
class Append:
    """Says that a result is a state of the model with more rows."""

    cache: Tensor
    axis: int
    added: Shape

    @staticmethod
    def behind(result: Tensor, context: ImportContext) -> Append | None:
        op = result.producer
        if not isinstance(op, nn.ConcatOp) or len(op.inputs) != 2:
            return None
        cache, rows = map(Tensor, op.inputs)
        is_cache = context.is_state(cache) and index.symbols(cache.shape[op.axis.data])
        return Append(cache, op.axis.data, rows.shape) if is_cache else None


def appending_alike(
    context: ImportContext,
    condition: Tensor,
    arms: Sequence[Body],
    shapes: Sequence[Sequence[Shape]],
    appends: Sequence[Sequence[Append | None]],
) -> Iterator[Body]:
    """Make each of two arms append wherever the other does. The sequences describe the results."""
    for is_second, arm in enumerate(arms):
        others = enumerate(appends[not is_second])
        missing = {n: x for n, x in others if x is not None and x.added == shapes[is_second][n]}
        if missing:
            rows = index.total({x.cache.shape[x.axis]: None for x in missing.values()})
            is_safe = (condition if is_second else ~condition) | equal(size_value(rows), 0)
            claim = "a cache is empty when the branch that starts it is taken"
            if context.assumptions.hope(is_safe, claim):
                arm = partial(_appending, arm, missing)
        yield arm


def _appending(arm: Body, appends: Mapping[int, Append]) -> list[Tensor]:
    results = list(arm())
    for n, x in appends.items():
        results[n] = concat([x.cache, results[n]], x.axis)
    return results
