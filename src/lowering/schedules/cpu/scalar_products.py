"""The schedule for int8 convolutions and matrix products on a core with `smlad` and no vectors.

The inputs of a few rows are widened once, and serve all the filters. So the microkernel tests no
padding and widens only the weights, which stay bytes in flash. The epilogue is a loop of its own,
which has all the registers, and loads each filter's constants once for the rows.
"""

from __future__ import annotations

from nnopt.dialects import dots, index, loop
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import DType
from nnopt.dialects.microkernels import REGISTERS, STEP, Microkernel
from nnopt.lowering.analysis.contractions import integer_loads, sole_contraction
from nnopt.lowering.schedules.plan import CpuPlan
from nnopt.lowering.schedules.primitives.core import can_repeat
from nnopt.lowering.schedules.primitives.microkernel import (
    lies_in_steps,
    microkernel,
    scaled_microkernel,
)
from nnopt.lowering.schedules.primitives.scaled_sums import ScaledSums

PATCH_BYTES = 4096
"""More than two rows may take this much scratch memory."""

SUMS = 96
"""One call of the microkernel leaves up to this many sums in scratch."""

COPY_COST = 5
"""This prices the widening of one input, in the units of `Microkernel.cost`."""

FLASH_COST = 8
"""This prices a byte of the weights that only fill up the last panel."""

UNROLLED_WORDS = 8
UNROLLED_BYTES = 64
"""One trip of the copy's loop moves up to this many words, or else this many single bytes."""


def schedule_scalar_product(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    if dots.SMLAD not in dots.dots_of(plan.machine.dot) or plan.kernel.is_tiled:
        return False
    reduction = sole_contraction(nest) if isinstance(nest, loop.ForOp) else None
    if reduction is None or (loads := integer_loads(reduction)) is None:
        return False
    extents = [axis.extent for axis in (*nest.axes.data, *reduction.axes.data)]
    if not reduction.names or not all(isinstance(x, int) and x > 0 for x in extents):
        return False
    x, w = loads if plan.can_pack(loads[1]) else loads[::-1]
    if not plan.can_pack(w) or loop.dtype_of(w.result) != I8:
        return False
    plan.separate_groups(loads, nest.names)
    in_x, in_w = index.variables(*x.indices), index.variables(*w.indices)
    column = next((name for name in reversed(nest.names) if name in in_w - in_x), None)
    if column is None:
        return False
    batch = [name for name in nest.names if name in in_w and name != column]
    rows = [name for name in nest.names if name not in in_w]
    plan.reorder([*batch, *rows, column])
    height, filters = plan.size(*rows), plan.size(column)
    single = loop.dtype_of(x.result) if lies_in_steps(x, reduction) else I16
    scales = ScaledSums.of(plan.state, reduction, x, w, column) is not None
    kernel = _cheapest(height, filters, plan.size(*reduction.names), single, scales)

    if not rows:
        *rows, column = plan.split(column, filters, "rows", "columns")
    pixels = plan.merge(rows, "rows")
    # A short last tile would need an epilogue of its own.
    overlaps = height % kernel.rows != 0 and can_repeat(nest)
    tiles, row = plan.unused("tile"), plan.unused("row")
    plan.step("overlap" if overlaps else "split", pixels, kernel.rows, tiles, row)
    plan.reorder([column, row])
    copied = [f"{name}_copy" for name in (row, *reduction.names)]
    panels = _panels_per_call(kernel, filters)
    primitive = scaled_microkernel if scales else microkernel
    plan.step_or_decline(primitive.__name__, column, row, kernel.columns, panels)
    plan.run_in_parallel(nest, [*batch, tiles])
    plan.step("unroll", row)
    if kernel.is_widened:
        _unroll_copy(plan, copied)
    return True


def _cheapest(rows: int, filters: int, depth: int, single: DType, scales: bool) -> Microkernel:
    """`single` is the type in which one row is read."""
    steps = -(-depth // STEP)
    most = min(rows, max(PATCH_BYTES // (steps * STEP * I16.itemsize), 2))
    options = (
        Microkernel(height, width, steps, I16 if height > 1 else single, scales)
        for height in range(1, min(most, REGISTERS) + 1)
        for width in range(1, REGISTERS // height)
    )

    def cost(kernel: Microkernel) -> int:
        copy = COPY_COST * depth * kernel.rows * kernel.is_widened
        padding = FLASH_COST * depth * (-filters % kernel.columns)
        panels = -(-filters // kernel.columns)
        return -(-rows // kernel.rows) * (copy + panels * kernel.cost) + padding

    return min((kernel for kernel in options if kernel.fits), key=cost)


def _panels_per_call(kernel: Microkernel, filters: int) -> int:
    panels = -(-filters // kernel.columns)
    calls = -(-panels // (SUMS // (kernel.rows * kernel.columns)))
    return -(-panels // calls)


def _unroll_copy(plan: CpuPlan, axes: list[str]) -> None:
    """Widens whole words where it can, and else unrolls enough to fix the places in scratch."""
    last = next((name for name in reversed(axes[1:]) if plan.size(name) > 1), axes[-1])
    length = plan.size(last)
    if length % STEP == 0:
        words, word = plan.split(last, STEP, "words", "word")
        count = max(n for n in range(1, UNROLLED_WORDS + 1) if length // STEP % n == 0)
        plan.step("unroll", plan.split(words, count, "strip", "words")[1])
        half, parity = plan.split(word, 2, "half", "parity")
        plan.reorder([parity, half])
        plan.step("unroll", parity, half)
        return
    count = 1
    for name in reversed(axes[1:]):
        if (count := count * plan.size(name)) <= UNROLLED_BYTES:
            plan.step("unroll", name)
