"""The two passes of scheduling: one chooses a list of primitives, the other carries it out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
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
from nnopt.lowering.machine_pass import MachinePass
from nnopt.lowering.schedules.cpu.contraction import schedule_contraction
from nnopt.lowering.schedules.cpu.streaming import (
    schedule_choices,
    schedule_ordered,
    schedule_transpose,
    vectorize_inner,
    vectorize_outer,
)
from nnopt.lowering.schedules.gpu.fallback import plan_launches
from nnopt.lowering.schedules.gpu.plan import GpuPlan
from nnopt.lowering.schedules.gpu.rules import GPU_RULES
from nnopt.lowering.schedules.plan import CpuPlan
from nnopt.lowering.schedules.preferences import Preferences
from nnopt.lowering.schedules.primitives.core import ScheduleState
from nnopt.lowering.schedules.primitives.packing import Packing

CPU_RULES = (
    schedule_ordered,
    schedule_contraction,
    schedule_choices,
    schedule_transpose,
    vectorize_outer,
    vectorize_inner,
)
"""Tried in order on each outermost loop. A loop that no rule can take runs as written."""

Calls = dict[str, list[loop.CallOp]]


@dataclass(frozen=True)
class SchedulePass(MachinePass):
    """Choose register tiles, cache blocks, packed weights and threads for each kernel."""

    name = "schedule"

    def transform(self, module: ModuleOp, machine: loop.Machine) -> None:
        choose_schedules(module, machine, {})

    def transform_for_gpu(self, module: ModuleOp, machine: loop.GpuMachine) -> None:
        choose_schedules(module, machine, {})


def choose_schedules(
    module: ModuleOp,
    machine: loop.Machine | loop.GpuMachine,
    preferences: Mapping[str, Preferences],
) -> None:
    pattern = ChooseSchedule(machine, calls_by_kernel(module), preferences)
    PatternRewriteWalker(pattern, apply_recursively=False).rewrite_module(module)


@dataclass(frozen=True)
class ApplySchedulesPass(StagePass):
    """Rewrite each kernel's loops, and pack its weights, as its schedule says."""

    name = "apply-schedules"
    stage: ClassVar[Stage] = Stage.LOOP

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        pattern = ApplySchedule(calls_by_kernel(op))
        PatternRewriteWalker(pattern, apply_recursively=False).rewrite_module(op)


@dataclass
class ChooseSchedule(RewritePattern):
    """A kernel that has a schedule, or loops that were marked by hand, is left as it is."""

    machine: loop.Machine | loop.GpuMachine
    calls: Calls
    preferences: Mapping[str, Preferences]

    @op_type_rewrite_pattern
    def match_and_rewrite(self, kernel: loop.KernelOp, rewriter: PatternRewriter, /) -> None:
        unmarked = (loop.AxisKind.PLAIN, loop.AxisKind.ORDERED)
        marked = any(axis.kind not in unmarked for axis in kernel.axes.values())
        if marked or kernel.schedule is not None or kernel.scheduled is not None:
            return
        constants = constant_arguments(self.calls[kernel.sym_name.data])
        if isinstance(self.machine, loop.GpuMachine):
            draft = GpuPlan(ScheduleState(kernel.clone(), constants), self.machine)
            steps = plan_launches(draft, GPU_RULES).steps
        else:
            preferences = self.preferences.get(kernel.sym_name.data, Preferences())
            plan = CpuPlan(ScheduleState(kernel, constants), self.machine, preferences)
            if kernel.is_tiled:  # L1 is full, so no schedule may take scratch memory.
                plan.machine = replace(self.machine, threads=1)
                plan.preferences = replace(preferences, chunk_scale=0)
            steps = _schedule_nests(plan, kernel.body.block).steps
        kernel.schedule = loop.ScheduleAttr(tuple(steps))
        rewriter.notify_op_modified(kernel)


def _schedule_nests(plan: CpuPlan, block: Block) -> CpuPlan:
    for nest in block.ops:
        if not isinstance(nest, loop.LoopOp) or not nest.names:
            continue
        if any(isinstance(op, loop.TransferOp) for op in nest.walk()):
            plan = _schedule_nests(plan, nest.body.block)
        elif _is_chain(nest):
            shared = plan.attempt([_share_tiles], nest.names[0])
            alone = replace(shared, machine=replace(plan.machine, threads=1))
            plan = replace(_schedule_nests(alone, nest.body.block), machine=plan.machine)
        else:
            plan = plan.attempt(CPU_RULES, nest.names[0])
    return plan


def _is_chain(nest: loop.LoopOp) -> bool:
    """A loop over tiles, as the `chain` pass makes: its stages meet only in memory."""
    ops = list(nest.body.block.ops)
    stages = [op for op in ops if op.regions]
    independent = all(axis.kind == loop.AxisKind.PLAIN for axis in nest.axes.data)
    apart = all(isinstance(op, loop.ForOp) for op in stages) and stages[-1:] == ops[-1:]
    return len(stages) > 1 and independent and apart


def _share_tiles(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    plan.run_in_parallel(nest, nest.names)
    return True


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
