"""Loading and storing nearby lanes as whole vectors and shuffles, in place of a gather."""

from __future__ import annotations

from functools import partial, reduce

from nnopt.costs.lanes import LanePattern
from nnopt.lowering.llvm.code import Value
from nnopt.lowering.llvm.function import IrBuilder
from nnopt.lowering.llvm.types import POINTER, i1, vector_type


def load_shuffled(
    function: IrBuilder,
    pointer: Value,
    pattern: LanePattern,
    mask: Value | None,
    fill: Value,
    alignment: int,
) -> Value:
    """The lanes that `mask` turns off touch no memory, and get the scalar `fill`."""
    width, result = len(pattern.offsets), None
    for run in pattern.runs:
        start, kind = (
            function.advance(pointer, run.start, fill.type),
            vector_type(fill.type, len(run)),
        )
        if mask is None:
            part = function.load(start, kind, alignment)
        else:
            args = [start, _mask_of(function, run, pattern, mask), function.splat(fill, len(run))]
            part = function.intrinsic("masked.load", args, kind, kind, POINTER)
        if result is None:
            result = function.shuffle(
                part, [run.index(x) if x in run else 0 for x in pattern.offsets]
            )
        else:
            places = enumerate(pattern.offsets)
            picks = [width + run.index(x) if x in run else lane for lane, x in places]
            result = function.shuffle(result, picks, part)
    assert result is not None
    if mask is not None and pattern.sharing > 1:  # A lane that is off may share what one loaded.
        return function.select(mask, result, fill)
    return result


def store_shuffled(
    function: IrBuilder, pointer: Value, pattern: LanePattern, mask: Value, value: Value
) -> None:
    for run in pattern.runs:
        part = function.shuffle(value, _lanes_in(run, pattern, 0))
        start = function.advance(pointer, run.start, value.type.element)
        on = _mask_of(function, run, pattern, mask)
        if on.opcode == "constant" and isinstance(on.detail, tuple) and sum(on.detail) == 1:
            place = function.advance(start, lane := on.detail.index(True), value.type.element)
            store_lane(function, place, part, lane, 1)
        else:
            function.intrinsic("masked.store", [part, start, on], None, part.type, POINTER)


def store_lane(function: IrBuilder, place: Value, vector: Value, lane: int, alignment: int) -> None:
    """A masked store will not do: with AVX-512, LLVM 22 would drop a truncation before it."""
    function.store(function.extract(vector, lane), place, alignment)


def _mask_of(function: IrBuilder, run: range, pattern: LanePattern, mask: Value) -> Value:
    """An element is on if it belongs to a lane that is on."""
    if mask.opcode == "constant" and isinstance(mask.detail, tuple):
        # On AVX2, LLVM 22 can turn idle lanes on when it shuffles a constant mask itself.
        active = {at for at, is_on in zip(pattern.offsets, mask.detail, strict=True) if is_on}
        return function.vector([at in active for at in run], i1)
    width = len(pattern.offsets)
    off = function.splat(function.constant(False, i1), width)
    picks = (_lanes_in(run, pattern, width, nth) for nth in range(pattern.sharing))
    return reduce(partial(function.binary, "or"), (function.shuffle(mask, x, off) for x in picks))


def _lanes_in(run: range, pattern: LanePattern, gap: int, nth: int = 0) -> list[int]:
    """For each element of a run, the `nth` lane that lies there, or else `gap`."""
    owners = ([lane for lane, at in enumerate(pattern.offsets) if at == x] for x in run)
    return [lanes[nth] if nth < len(lanes) else gap for lanes in owners]
