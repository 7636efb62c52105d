"""Cutting the rows of a contraction into register tiles, and those into cache blocks and tasks."""

from __future__ import annotations

import math

from nnopt.dialects import index, loop
from nnopt.lowering.analysis.contractions import decodes_slowly
from nnopt.lowering.schedules.cpu.contiguity import runs_on
from nnopt.lowering.schedules.cpu.microkernel import (
    Contraction,
    RegisterTile,
    itemsize,
)
from nnopt.lowering.schedules.cpu.wide_padding import tile_lines
from nnopt.lowering.schedules.plan import CpuPlan, accesses, is_contiguous
from nnopt.lowering.schedules.primitives.core import can_repeat, clamp

TASKS_PER_THREAD = 4
"""With this many tasks each, other threads can take over from one that falls behind."""

MIN_TILES_PER_BLOCK = 4
"""With fewer tiles, a panel would come from memory almost as often as it is used."""

MAX_TILES_PER_BLOCK = 64
"""More would save little, and a block may keep its partial results in scratch."""

COPYING_TILES = 32
"""Copying a panel takes about as long as three tiles, so it should serve this many."""

SHORT_WINDOW = 160
"""After more steps than this, the divisions that find a tile's pixels no longer show."""

LONG_SUM = 48
"""After this many steps, it does not show that each row of a tile works out its own addresses."""

DECODED_ROWS = 3
"""Fewer rows do better to decode quantized weights in registers, each for itself."""


def block_rows(
    plan: CpuPlan,
    match: Contraction,
    rows: list[str],
    tile: RegisterTile,
    batch: list[str],
    panel: str,
    lane: str,
    copies: bool = False,
    trims: bool = False,
) -> tuple[list[str], list[str], list[str]]:
    """Cut the rows into cache blocks, the tiles of a block, and the rows of a tile.

    `copies` says that each block will copy a panel, whose rows lie far apart or need decoding.
    `trims` says that each tile must stay within a line, to skip the padding.
    """
    if not rows:
        return [], [], []
    if not trims and _keeps_lines_apart(plan, match, rows, tile):
        lines = plan.merge(rows[:-1], "lines")
        tiles, row = plan.tile(rows[-1], tile.rows, "tiles", "row")
        return [lines], [tiles], [row]
    if trims:
        tiles, row = tile_lines(plan, rows, tile.rows)
    else:
        tiles, row = _tile_rows(plan, match, rows, tile, lane)
    machine = plan.machine
    tile_count, panels, batches = plan.size(tiles), plan.size(panel), plan.size(*batch)
    a_bytes = index.size_hint(loop.buffer_type(match.a.buffer).bytes) // batches
    a_bytes = min(a_bytes, plan.size(tiles, row, *match.summed) * itemsize(match.a))
    b_bytes = plan.size(*match.summed, panel, lane) * itemsize(match.b)

    # A block of `a` is read once for each panel, so it should stay in L2 beside two panels.
    room = machine.l2_bytes // 2
    if b_bytes <= machine.l2_bytes // 4 and plan.can_pack(match.b) and not copies:
        # All of `b` stays in L2, so small blocks cost nothing and keep `a` in L1.
        room = machine.l1_bytes // 3
    elif copies:  # To read `a` from further out costs less than to copy the panels for few rows.
        room = max(room, a_bytes * COPYING_TILES // tile_count)
    blocks = min(math.ceil(a_bytes / room), math.ceil(tile_count / MIN_TILES_PER_BLOCK))
    blocks = math.ceil(blocks * plan.preferences.block_scale)
    tasks = TASKS_PER_THREAD * machine.threads if machine.threads > 1 else 1
    if not plan.can_pack(match.b) and not is_contiguous(match.b, lane):
        # Each block transposes the panels anew, so there are no more blocks than the threads need.
        tasks = 1 if index.symbols(plan.extent(panel)) else machine.threads
    elif copies:
        tasks = machine.threads
    parts = math.ceil(tasks / (batches * panels))
    if index.symbols(plan.extent(tiles)):
        # The rows may be far more or fewer than is typical, so only the cache limits a block.
        fitting = room * tile_count / max(a_bytes, 1) / plan.preferences.block_scale
        most = min(max(int(fitting), MIN_TILES_PER_BLOCK), MAX_TILES_PER_BLOCK)
        block, within = plan.unused("block"), plan.unused("tile")
        plan.step("divide", tiles, parts, most, block, within)
    else:
        block, within = plan.split(
            tiles, math.ceil(tile_count / max(blocks, parts)), "block", "tile"
        )
    return [block], [within], [row]


def _tile_rows(
    plan: CpuPlan, match: Contraction, rows: list[str], tile: RegisterTile, lane: str
) -> tuple[str, str]:
    """Merges the rows and cuts them into tiles.

    A short tile of dynamic length runs row by row, and reads the panel again for each. So where
    a batch may well be only a few rows, those fill a whole tile by repeating the last.
    """
    merged = plan.merge(rows, "rows")
    least = DECODED_ROWS if decodes_slowly(match.reduction, plan.machine) else 2
    is_batch = len(rows) <= 2 and not match.a.is_padded
    if not (is_batch and least < tile.rows and _may_repeat_rows(plan, match, merged, lane)):
        return plan.tile(merged, tile.rows, "tiles", "row")
    names = plan.unused("tiles"), plan.unused("row")
    plan.step(clamp.__name__, merged, tile.rows, least, *names)
    return names


def _may_repeat_rows(plan: CpuPlan, match: Contraction, rows: str, lane: str) -> bool:
    """Whether it pays that each row of a tile has an address of its own."""
    nest, extent = plan.state.loop_of(rows), plan.extent(rows)
    if isinstance(extent, int) or index.variables(extent) or not can_repeat(nest):
        return False
    if not (plan.can_pack(match.b) or is_contiguous(match.b, lane)):
        return False  # Few rows then get a version that does not transpose the panel.
    # Rows that are neighbours in memory are loaded or stored together.
    strided = (x for x in accesses(nest) if x is not match.b and not is_contiguous(x, lane))
    side_by_side = any(index.stride_along(x.offset, rows) == 1 for x in strided)
    return plan.size(*match.summed) >= LONG_SUM and not side_by_side


def _keeps_lines_apart(
    plan: CpuPlan, match: Contraction, rows: list[str], tile: RegisterTile
) -> bool:
    """Whether to tile each image line or sequence alone, and not divide by its dynamic length."""
    if len(rows) < 2 or isinstance(plan.extent(rows[-1]), int):
        return False
    is_image = len(rows) > 2 and len(match.summed) > 1
    if not is_image and (len(match.summed) > 1 or runs_on(plan, match.a, *rows[-2:])):
        return False
    return plan.size(*match.summed) <= SHORT_WINDOW and plan.size(rows[-1]) >= 4 * tile.rows
