"""The pass that carries out each kernel's schedule, and repacks the weights to match."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)
from xdsl.rewriter import InsertPoint
from xdsl.utils.exceptions import VerifyException

from nnopt.dialects import loop
from nnopt.dialects.blob import Blob
from nnopt.dialects.stages import Stage, StagePass
from nnopt.errors import ModelError
from nnopt.lowering.schedules.primitives.core import ScheduleState
from nnopt.lowering.schedules.primitives.packing import Packing

Calls = dict[str, list[loop.CallOp]]


@dataclass(frozen=True)
class ApplySchedulesPass(StagePass):
    """Rewrite each kernel's loops, and pack its weights, as its schedule says."""

    name = "apply-schedules"
    stage: ClassVar[Stage] = Stage.LOOP

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        pattern = ApplySchedule(calls_by_kernel(op))
        PatternRewriteWalker(pattern, apply_recursively=False).rewrite_module(op)


@dataclass
class ApplySchedule(RewritePattern):
    calls: Calls

    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: loop.KernelOp, rewriter: PatternRewriter, /) -> None:
        if kernel.schedule is None:
            return
        calls = self.calls[kernel.sym_name.data]
        state = ScheduleState(kernel.clone(), constant_arguments(calls))
        for step in kernel.schedule.data:
            state.apply(step)
        scheduled = state.kernel
        try:
            scheduled.verify()
        except VerifyException as error:
            reason = str(error).splitlines()[0]
            raise ModelError(
                f"@{kernel.sym_name.data}: the schedule is illegal: {reason}"
            ) from None
        earlier = kernel.scheduled.data if kernel.scheduled else ()
        scheduled.scheduled = loop.ScheduleAttr(earlier + kernel.schedule.data)
        scheduled.schedule = None
        rewriter.replace(kernel, scheduled)
        repack(calls, state.packings, rewriter)


def repack(
    calls: list[loop.CallOp], packings: Mapping[int, Packing], rewriter: PatternRewriter
) -> None:
    """Give the calls of one kernel their constants in the order that it now reads them."""
    callers = set(calls)
    for position, packing in packings.items():
        for original in dict.fromkeys(call.args[position].owner for call in calls):
            assert isinstance(original, loop.ConstantOp)
            packed = loop.ConstantOp.of(packing.apply(original.value.data))
            rewriter.insert(packed, InsertPoint.before(original))
            for use in list(original.result.uses):
                if use.index == position and use.operation in callers:
                    use.operation.operands[position] = packed.result
            if original.result.first_use is None:
                rewriter.erase(original)


def calls_by_kernel(module: ModuleOp) -> Calls:
    calls: Calls = defaultdict(list)
    for op in module.walk():
        if isinstance(op, loop.CallOp):
            calls[op.callee.data].append(op)
    return calls


def constant_arguments(calls: list[loop.CallOp]) -> dict[int, list[Blob]]:
    columns = enumerate(zip(*(call.args for call in calls), strict=True))
    values = {
        position: [x.owner.value.data for x in buffers if isinstance(x.owner, loop.ConstantOp)]
        for position, buffers in columns
    }
    return {position: blobs for position, blobs in values.items() if len(blobs) == len(calls)}
