"""The schedule rules for CPUs and boards, and the order in which they are tried."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from xdsl.ir import Block

from nnopt.dialects import loop
from nnopt.lowering.schedules.ample_hints import ample_hints
from nnopt.lowering.schedules.cpu.attention import is_attention, schedule_attention
from nnopt.lowering.schedules.cpu.block_products import schedule_block_product
from nnopt.lowering.schedules.cpu.contraction import schedule_contraction
from nnopt.lowering.schedules.cpu.crossed_products import schedule_crossed_product
from nnopt.lowering.schedules.cpu.helium import schedule_helium_lanes, schedule_helium_product
from nnopt.lowering.schedules.cpu.narrow_products import schedule_narrow_product
from nnopt.lowering.schedules.cpu.pieces import join_pieces
from nnopt.lowering.schedules.cpu.scalar_products import schedule_scalar_product
from nnopt.lowering.schedules.cpu.sliding import schedule_sliding
from nnopt.lowering.schedules.cpu.streaming import (
    schedule_choices,
    schedule_ordered,
    schedule_transpose,
)
from nnopt.lowering.schedules.cpu.vectorization import vectorize_cheapest
from nnopt.lowering.schedules.cpu.walks import schedule_walks
from nnopt.lowering.schedules.cpu.word_copies import schedule_word_copy
from nnopt.lowering.schedules.plan import CpuPlan
from nnopt.lowering.schedules.preferences import Preferences
from nnopt.lowering.schedules.primitives.core import ScheduleState

Rule = Callable[[CpuPlan, loop.LoopOp], bool]

CPU_RULES: tuple[Rule, ...] = (
    schedule_attention,
    schedule_walks,
    schedule_ordered,
    schedule_helium_product,
    schedule_helium_lanes,
    schedule_sliding,
    schedule_crossed_product,
    schedule_narrow_product,
    schedule_scalar_product,
    schedule_contraction,
    schedule_block_product,
    schedule_choices,
    schedule_transpose,
    schedule_word_copy,
    vectorize_cheapest,
)
"""Tried in order on each outermost loop. A loop that no rule can take runs as written."""


def plan_kernel(
    state: ScheduleState,
    machine: loop.Machine,
    preferences: Preferences,
    rules: Sequence[Rule] | None = None,
) -> CpuPlan:
    if state.kernel.is_tiled:  # L1 is full, so no schedule may take scratch memory.
        preferences = replace(preferences, chunk_scale=0)
    plan = CpuPlan(state, machine, preferences)
    nests = [op for op in state.kernel.body.block.ops if isinstance(op, loop.ForOp) and op.names]
    with ample_hints(state.kernel, machine):
        if len(nests) > 1:
            plan = plan.attempt([join_pieces], nests[0].names[0])
        plan = _schedule_nests(plan, plan.kernel.body.block, rules or CPU_RULES)
    plan.keep_small_serial()
    return plan


def _schedule_nests(plan: CpuPlan, block: Block, rules: Sequence[Rule]) -> CpuPlan:
    for nest in block.ops:
        if not isinstance(nest, loop.LoopOp) or not nest.names:
            continue
        if any(isinstance(op, loop.TransferOp) for op in nest.walk()):
            plan = _schedule_nests(plan, nest.body.block, rules)
        elif is_attention(nest):
            plan = plan.attempt(rules, nest.names[0])
        elif loop.has_let(nest):
            continue  # No other rule knows that its axis cannot be cut.
        elif _is_chain(nest):
            shared = plan.attempt([_share_tiles], nest.names[0])
            alone = replace(shared, machine=replace(plan.machine, threads=1))
            plan = replace(_schedule_nests(alone, nest.body.block, rules), machine=plan.machine)
        else:
            plan = plan.attempt(rules, nest.names[0])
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
