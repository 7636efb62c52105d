"""The schedule for int8 convolutions and matrix products on a core with no vectors.

The inputs of a few rows are copied to scratch once, and serve all the filters, so the inner loop
tests no padding. With `smlad` the copy widens them, and that loop is a `Microkernel`, whose weights
stay bytes in flash. The epilogue is then a loop of its own, which has all the registers, and loads
each filter's constants once for the rows.
"""

from __future__ import annotations

import itertools
import math

from nnopt.dialects import dots, loop
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import I32, DType
from nnopt.dialects.microkernels import REGISTERS, STEP, Form, Microkernel
from nnopt.lowering.schedules.cpu.contraction import pack_panels
from nnopt.lowering.schedules.cpu.integer_products import (
    IntegerProduct,
    integer_product,
    whole_tiles,
)
from nnopt.lowering.schedules.cpu.microkernel import MAX_ROWS, RegisterTile, itemsize
from nnopt.lowering.schedules.plan import CpuPlan
from nnopt.lowering.schedules.primitives.core import can_repeat
from nnopt.lowering.schedules.primitives.microkernel import (
    lies_in_steps,
    microkernel,
    scaled_microkernel,
)
from nnopt.lowering.schedules.primitives.scaled_sums import ScaledSums
from nnopt.lowering.schedules.primitives.winograd import POINTS, TILE, WINDOW, slides_with, winograd

PATCH_BYTES = 4096
"""More than two rows may take this much scratch memory."""

SUMS = 96
"""One call of the microkernel leaves up to this many sums in scratch."""

COPY_COST = 5
"""This prices the widening of one input, in the units of `Microkernel.cost`."""

FLASH_COST = 8
"""This prices a byte of the weights that only fill up the last panel."""

WINOGRAD_TILE = 2, 2
"""These rows and columns take the fewest instructions, when no weight needs widening."""

WINOGRAD_CHANNELS = 8
"""With fewer channels or filters, the transforms take what the products save."""

WINOGRAD_OVERLAP = 1.25
"""The tiles may cover this many times the image."""

UNROLLED_PRODUCTS = 32
UNROLLED_COPIES = 8
UNROLLED_BYTES = 64
"""A window whose cells are not whole words is copied by straight code, up to this size."""


def schedule_scalar_product(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    is_scalar = plan.machine.lanes(I32) == 1 and not plan.kernel.is_tiled
    if not is_scalar or (layer := integer_product(plan, nest)) is None:
        return False
    if not plan.can_pack(layer.w) or loop.dtype_of(layer.w.result) != I8:
        return False
    plan.reorder([*layer.batch, *layer.rows, layer.column])
    if dots.SMLAD not in dots.dots_of(plan.machine.dot):
        return _use_register_tile(plan, layer)
    if _suits_winograd(plan, layer):
        _use_winograd(plan, layer)
    else:
        _use_microkernel(plan, layer)
    return True


def _use_microkernel(plan: CpuPlan, layer: IntegerProduct) -> None:
    reduction, x, rows, column = layer.reduction, layer.x, layer.rows, layer.column
    height, filters, depth = plan.size(*rows), plan.size(column), plan.size(*reduction.names)
    single = loop.dtype_of(x.result) if lies_in_steps(x, reduction) else I16
    scales = ScaledSums.of(plan.state, reduction, x, layer.w, column) is not None
    kernel = _cheapest(height, filters, depth, single, Form.SCALED if scales else Form.PLAIN)
    if not rows:
        *rows, column = plan.split(column, filters, "rows", "columns")
    tiles, row = whole_tiles(plan, plan.merge(rows, "rows"), kernel.rows, "tile", "row")
    plan.reorder([column, row])
    copied = [f"{name}_copy" for name in reduction.names]
    primitive = scaled_microkernel if scales else microkernel
    panels = _panels_per_call(kernel, filters)
    plan.step_or_decline(primitive.__name__, column, row, kernel.columns, panels)
    plan.run_in_parallel(layer.nest, [*layer.batch, tiles])
    plan.step("unroll", row)
    if kernel.is_widened:
        _unroll_copy(plan, copied)


def _suits_winograd(plan: CpuPlan, layer: IntegerProduct) -> bool:
    """It pays if its scratch memory is smaller than the images, which then also repay its setup."""
    summed, x = layer.reduction.names, layer.x
    if len(summed) != 3 or len(layer.rows) < 2 or layer.batch or plan.machine.threads > 1:
        return False
    (h, w), (kh, kw, k) = layer.rows[-2:], summed
    is_3x3 = plan.size(kh) == plan.size(kw) == WINDOW and itemsize(x) == 1
    if not (is_3x3 and slides_with(x, h, kh) and slides_with(x, w, kw)):
        return False
    channels, filters, pixels = plan.size(k), plan.size(layer.column), plan.size(h, w)
    kernel = Microkernel(*WINOGRAD_TILE, channels // STEP, I16, Form.BATCHED)
    if channels % STEP or filters % kernel.columns or not kernel.fits:
        return False
    sides = (plan.size(h), TILE), (plan.size(w), TILE * kernel.rows)
    covered = math.prod(-(-size // tile) * tile for size, tile in sides)
    if covered > pixels and not (covered <= WINOGRAD_OVERLAP * pixels and can_repeat(layer.nest)):
        return False
    scratch = POINTS**2 * channels * (filters + 2 * kernel.rows) * I16.itemsize
    is_deep = min(channels, filters) >= WINOGRAD_CHANNELS
    is_outermost = layer.nest.parent_op() is plan.kernel
    return is_deep and is_outermost and scratch <= pixels * min(channels, filters)


def _use_winograd(plan: CpuPlan, layer: IntegerProduct) -> None:
    (h, w), (rows, columns) = layer.rows[-2:], WINOGRAD_TILE
    band, dy = whole_tiles(plan, h, TILE, "band", "dy")
    strip, wide = whole_tiles(plan, w, TILE * rows, "strip", "wide")
    tile, dx = plan.split(wide, TILE, "tile", "dx")
    panel, lane = plan.split(layer.column, columns, "panel", "lane")
    plan.reorder([band, strip, panel, lane, tile, dy, dx])
    plan.step_or_decline(winograd.__name__, panel)
    plan.step("unroll", tile, dy, dx)


def _use_register_tile(plan: CpuPlan, layer: IntegerProduct) -> bool:
    """The rows are interleaved in scratch, so that a tile needs only one pointer for them."""
    summed, position = layer.reduction.names, plan.argument_of(layer.x)
    height, filters = plan.size(*layer.rows), plan.size(layer.column)
    tile = _fewest_loads(plan.machine.vector_registers, height, filters)
    is_small = tile.rows * plan.size(*summed) * itemsize(layer.x) <= PATCH_BYTES
    if position is None or tile.rows == 1 or filters <= tile.vectors or not is_small:
        return False
    tiles, row = whole_tiles(plan, plan.merge(layer.rows, "rows"), tile.rows, "tile", "row")
    panel, lane = plan.split(layer.column, tile.vectors, "panel", "lane")
    plan.reorder([panel, row, lane])
    long = [name for name in summed if plan.size(name) > 1]
    plan.step_or_decline("cache", position, tiles, *long, row)
    plan.run_in_parallel(layer.nest, [*layer.batch, tiles])
    copies = [f"{name}_copy{position}" for name in (row, *long)]
    plan.reorder(copies)
    _unroll_evenly(plan, copies[-1], UNROLLED_COPIES)
    depth = plan.merge(summed, "depth")
    _unroll_evenly(plan, depth, UNROLLED_PRODUCTS // (tile.rows * tile.vectors))
    pack_panels(plan, layer.w, [lane])
    plan.step("unroll", row, lane)
    return True


def _fewest_loads(registers: int, rows: int, filters: int) -> RegisterTile:
    """Counts a load as one instruction and a product as two, also in tiles that are not full."""

    def cost(tile: RegisterTile) -> int:
        count = -(-rows // tile.rows) * -(-filters // tile.vectors)
        return count * (tile.rows + tile.vectors + 2 * tile.rows * tile.vectors)

    sizes = itertools.product(*(range(1, min(n, MAX_ROWS) + 1) for n in (rows, filters)))
    tiles = [*itertools.starmap(RegisterTile, sizes)]
    return min([x for x in tiles if x.registers <= registers] or tiles[:1], key=cost)


def _unroll_evenly(plan: CpuPlan, axis: str, most: int) -> None:
    count = max(n for n in range(1, max(most, 1) + 1) if plan.size(axis) % n == 0)
    plan.step("unroll", plan.split(axis, count, "strip", "unrolled")[1])


def _cheapest(rows: int, filters: int, depth: int, single: DType, form: Form) -> Microkernel:
    """`single` is the type in which one row is read."""
    steps = -(-depth // STEP)
    most = min(rows, max(PATCH_BYTES // (steps * STEP * I16.itemsize), 2))
    options = (
        Microkernel(height, width, steps, I16 if height > 1 else single, form)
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
    last = next((name for name in reversed(axes) if plan.size(name) > 1), axes[-1])
    length = plan.size(last)
    if length % STEP == 0:
        words, word = plan.split(last, STEP, "words", "word")
        _unroll_evenly(plan, words, UNROLLED_COPIES)
        half, parity = plan.split(word, 2, "half", "parity")
        plan.reorder([parity, half])
        plan.step("unroll", parity, half)
        return
    count = 1
    for name in reversed(axes):
        if (count := count * plan.size(name)) <= UNROLLED_BYTES:
            plan.step("unroll", name)
