"""Checking positions that come from data, and recording a bad one for the runtime to report."""

from __future__ import annotations

from nnopt.abi import Context
from nnopt.dialects import loop
from nnopt.lowering.analysis.value_ranges import always_passes
from nnopt.lowering.llvm.code import Value, lanes_of
from nnopt.lowering.llvm.function import IrBuilder, State
from nnopt.lowering.llvm.memory import Lanes, MemoryEmitter
from nnopt.lowering.llvm.types import i64


def checked_position(
    op: loop.CheckOp, given: Value, memory: MemoryEmitter, lanes: Lanes | None
) -> Value:
    """A negative position counts from the end. One that lies outside the axis becomes 0."""
    function, context = memory.function, memory.indices.context
    zero = function.constant(0, i64)
    if always_passes(op):
        return given
    extent = function.as_word(memory.indices.value(op.extent.data))
    in_use = memory.any_active if lanes_of(given) is None else memory.mask
    if mask := in_use(lanes):
        given = function.select(mask, given, zero)

    def any_lane(flags: Value) -> Value:
        if lanes_of(flags) is None:
            return flags
        return function.intrinsic("vector.reduce.or", [flags], flags.type.element, flags.type)

    def record(outside: Value) -> State:
        bad = given
        if lanes_of(bad) is not None:
            bad = function.select(outside, bad, function.constant(-(2**63), i64))
            bad = function.intrinsic("vector.reduce.smax", [bad], i64, bad.type)
        function.store_word(bad, context, Context.FAULT_INDEX)
        function.store_word(extent, context, Context.FAULT_EXTENT)
        function.store_word(function.constant(1, i64), context, Context.FAULT)
        return []

    def mend() -> State:
        position, outside = from_start(function, given, extent)
        function.branch(any_lane(outside), lambda: record(outside), list)
        return [function.select(outside, zero, position)]

    # Nearly all positions are fine as they are, and their accesses then wait for no arithmetic.
    is_unusual = any_lane(function.compare("uge", given, extent))
    return function.branch(is_unusual, mend, lambda: [given])[0]


def from_start(function: IrBuilder, given: Value, extent: Value) -> tuple[Value, Value]:
    """Returns a position as counted from the start of its axis, and whether it lies outside."""
    wrapped, zero = function.binary("add", given, extent), function.constant(0, i64)
    position = function.select(function.compare("slt", given, zero), wrapped, given)
    return position, function.compare("uge", position, extent)
