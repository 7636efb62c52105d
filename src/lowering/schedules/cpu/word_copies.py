"""Copies of bytes and halfwords on a core without vectors, which moves a whole word at a time."""

from __future__ import annotations

from nnopt.dialects import loop
from nnopt.dialects.dots import WORD
from nnopt.lowering.schedules.cpu.contiguity import contiguous_run
from nnopt.lowering.schedules.cpu.vectorization import share_out
from nnopt.lowering.schedules.plan import CpuPlan, is_contiguous

_SHORTEST = 2 * WORD
"""A run of fewer bytes is not worth a loop with a remainder."""


def schedule_word_copy(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    """A word serves as a vector. Cores with Arm's DSP extension can load one from any address."""
    match list(nest.body.block.ops):
        case [loop.LoadOp() as load, loop.StoreOp() as store] if store.value is load.result:
            itemsize = loop.dtype_of(load.result).itemsize
        case _:
            return False
    if plan.machine.dot != "dsp" or itemsize >= WORD or load.is_padded:
        return False
    if any(x.lookups or not is_contiguous(x, nest.names[-1]) for x in (load, store)):
        return False
    run, lanes = contiguous_run(plan, nest, nest.names), WORD // itemsize
    is_static = all(isinstance(plan.extent(name), int) for name in run)
    if not is_static or plan.size(*run) * itemsize < _SHORTEST:
        return False
    outer = nest.names[: -len(run)]
    strip, lane = plan.split(
        plan.merge(run, "flat"), plan.preferences.vectors * lanes, "strip", "lane"
    )
    share_out(plan, nest, [*outer, strip])
    plan.step("vectorize", lane, lanes)
    return True
