"""The dot-product step: choosing the instruction, and the primitive that asks for it."""

from __future__ import annotations

from dataclasses import replace

from nnopt.dialects import dots, loop
from nnopt.dialects.dots import I8, I16, Dot
from nnopt.dialects.dtypes import U8, Array
from nnopt.errors import ModelError
from nnopt.lowering.analysis.contractions import OperandLoads, dot_loads, field_loads, integer_loads
from nnopt.lowering.schedules.plan import CpuPlan
from nnopt.lowering.schedules.primitives.core import ScheduleState, primitive


@primitive
def dot(state: ScheduleState, axis: str) -> None:
    """Sum the products along the last axis of a reduction in one instruction.

    The axis becomes `dot16` where one operand is small enough for that: a field of a few bits, or
    signed constants.
    """
    reduction = state.loop_of(axis)
    is_last = reduction.names[-1] == axis
    operands = dot_loads(reduction) if is_last and isinstance(reduction, loop.ReduceOp) else None
    if operands is None:
        raise ModelError(
            f"{axis} must end an i32 sum of products of small integers, "
            "and go through 1, 2 or 4 neighbouring elements of each"
        )
    assert isinstance(reduction, loop.ReduceOp)
    small = field_loads(reduction) or dots.are_small(_signed_values(state, operands))
    kind = loop.AxisKind.DOT16 if small and state.axis(axis).extent == 4 else loop.AxisKind.DOT
    state.replace_axes([axis], [replace(state.axis(axis), kind=kind)])


def best_dot(plan: CpuPlan, operands: OperandLoads) -> Dot | None:
    """The machine's fastest instruction that is exact for these operands."""
    dtypes, weights = (
        [loop.dtype_of(x.result) for x in operands],
        _signed_values(plan.state, operands),
    )
    options = (x for x in dots.vector_dots_of(plan.machine.dot) if x.takes(*dtypes))
    return next((option for option in options if option.is_exact_for(weights)), None)


def multiply_singly(plan: CpuPlan, reduction: loop.ReduceOp) -> None:
    """Where no neighbours can be summed at once, a dot of one product still beats an i32 multiply.

    This splits the last axis, so it must come before that axis is given a kind.
    """
    of_pairs = dots.fastest(plan.machine, I16, I16)
    if integer_loads(reduction) and of_pairs and of_pairs.depth == 2:
        if plan.extent(last := reduction.names[-1]) == 0:
            return
        plan.step("dot", plan.split(last, 1, f"{last}_all", "one")[1])


def _signed_values(state: ScheduleState, operands: OperandLoads) -> list[Array]:
    """Returns the signed operand's values in a product of unsigned and constant signed bytes."""
    by_type = {loop.dtype_of(load.result): load.buffer for load in operands}
    if by_type.keys() != {U8, I8} or by_type[I8] not in state.kernel.args:
        return []
    return [blob.array for blob in state.constants.get(state.kernel.args.index(by_type[I8]), ())]
