"""The pass that carries out each kernel's schedule, and repacks the weights to match."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import VerifyException

from nnopt.dialects import loop
from nnopt.dialects.blob import Blob
from nnopt.errors import ModelError
from nnopt.lowering.kernel_stream import StreamingPass
from nnopt.lowering.schedules.primitives.core import ScheduleState
from nnopt.lowering.schedules.primitives.packing import Repacking


@dataclass(frozen=True)
class ApplySchedulesPass(StreamingPass):
    """Rewrite each kernel's loops, and pack its weights, as its schedule says."""

    name = "apply-schedules"

    def stream(self, module: ModuleOp, kernels: Iterable[loop.KernelOp]) -> Iterator[loop.KernelOp]:
        calls = calls_by_kernel(module)
        for kernel in kernels:
            if kernel.schedule is None:
                yield kernel
            else:
                yield _apply_schedule(kernel, kernel.schedule.data, calls[kernel.sym_name.data])


def _apply_schedule(
    kernel: loop.KernelOp, steps: Sequence[loop.Step], calls: list[loop.CallOp]
) -> loop.KernelOp:
    state = ScheduleState(kernel.clone(), constant_arguments(calls))
    for step in steps:
        state.apply(step)
    try:
        state.kernel.verify()
    except VerifyException as error:
        reason = str(error).splitlines()[0]
        raise ModelError(f"@{kernel.sym_name.data}: the schedule is illegal: {reason}") from None
    return adopt(kernel, state, steps, calls)


def adopt(
    kernel: loop.KernelOp,
    state: ScheduleState,
    steps: Sequence[loop.Step],
    calls: list[loop.CallOp],
) -> loop.KernelOp:
    """Put in a kernel's place what the steps have made of it."""
    state.kernel.schedule = None
    record_steps(state.kernel, steps)
    if state.kernel is not kernel:
        Rewriter.replace_op(kernel, state.kernel)
    repack(calls, state.packings)
    return state.kernel


def record_steps(kernel: loop.KernelOp, steps: Sequence[loop.Step]) -> None:
    """Add to the list of steps that a kernel has been through."""
    earlier = kernel.scheduled.data if kernel.scheduled else ()
    kernel.scheduled = loop.ScheduleAttr((*earlier, *steps))


def repack(calls: list[loop.CallOp], packings: Mapping[int, Repacking]) -> None:
    """Give the calls of one kernel their constants in the order that it now reads them."""
    callers = set(calls)
    for position, packing in packings.items():
        for original in dict.fromkeys(call.args[position].owner for call in calls):
            assert isinstance(original, loop.ConstantOp)
            packed = loop.ConstantOp.of(packing.apply(original.value.data))
            Rewriter.insert_op(packed, InsertPoint.before(original))
            for use in list(original.result.uses):
                if use.index == position and use.operation in callers:
                    use.operation.operands[position] = packed.result
            if original.result.first_use is None:
                Rewriter.erase_op(original)


def calls_by_kernel(module: ModuleOp) -> dict[str, list[loop.CallOp]]:
    calls = defaultdict(list)
    for caller in module.ops:
        for op in () if isinstance(caller, loop.KernelOp) else caller.walk():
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
