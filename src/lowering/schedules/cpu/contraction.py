"""The CPU schedule for contractions, that is, for convolutions and matrix products.

Both are a sum of `a * b`, where some loop axes (the rows) index only `a` and one (the columns)
only `b`. A tile of rows by vectors of columns stays in registers for the whole sum. Each step
loads one row of `b` and broadcasts a few values of `a`, and the epilogue runs on the registers.
That is the microkernel. A convolution indexes its image in place, so there is no im2col buffer.
`b` is cut into panels one tile wide, each contiguous in memory and reused by a block of rows.

Small integers take the same schedule. A step then covers as many neighbours along the sum as the
machine's dot instruction takes, and `b` is packed with those side by side in each lane.
Narrow weights are packed as they are, beside their scales. For few rows each step decodes one row
of them in registers, and for many a panel is decoded once, into scratch memory.
"""

from __future__ import annotations

import math
from dataclasses import replace

from nnopt.dialects import index, loop
from nnopt.dialects.dots import Dot
from nnopt.dialects.index import ceil_div
from nnopt.dialects.primitives import TRANSCENDENTALS
from nnopt.lowering.analysis.contractions import (
    OperandLoads,
    decoded_loads,
    decodes_slowly,
    integer_loads,
    operand_loads,
    reads_words,
    sole_contraction,
)
from nnopt.lowering.analysis.dataflow import Dataflow
from nnopt.lowering.schedules.cpu.blocking import block_rows
from nnopt.lowering.schedules.cpu.microkernel import (
    Contraction,
    RegisterTile,
    itemsize,
    register_tile,
)
from nnopt.lowering.schedules.cpu.stripes import (
    spare_single_row,
    split_steps,
    split_stripes,
    suits_stripes,
)
from nnopt.lowering.schedules.cpu.wide_padding import pays_to_trim, trim_window
from nnopt.lowering.schedules.dots import best_dot, multiply_singly
from nnopt.lowering.schedules.plan import CpuPlan, accesses, is_contiguous
from nnopt.lowering.schedules.primitives.decoding import decode, decode_if_full
from nnopt.lowering.schedules.primitives.partial_results import chunk, spill
from nnopt.lowering.schedules.primitives.versions import few_rows

DYNAMIC_VECTORS = 2
"""A short last panel takes as long as a full one, and every row of an image ends in one."""

DECODING_REGISTERS = 3
"""Decoding holds a mask, a zero point and the quantized values that wait for the next step."""

MANY_ROWS = 12
"""With this many rows, it pays to decode a panel of weights once, and read it for each tile."""

FEW_ROWS = 3
"""So few rows do not pay for transposing an operand while the model runs."""

COPIED_ROWS = 24
"""So many rows pay for copying a panel whose own rows lie far apart."""

LARGE_PANEL = 16 << 10
"""A panel of fewer bytes stays in L1 wherever its rows lie."""

LONG_EPILOGUE = 150
"""From this many instructions on, a tile's epilogue is a loop, which compiles much sooner."""

SCATTER_STEPS = 8
"""Scattering one lane takes as long as this many steps of the sum for a whole vector."""

LONG_SUM = 16
"""After this many steps, storing the sums and loading them again costs next to nothing."""

EXPANDED_LENGTH = 20
"""`expand-math` makes about this many instructions of one function."""


def schedule_contraction(plan: CpuPlan, nest: loop.LoopOp) -> bool:
    reduction = sole_contraction(nest) if isinstance(nest, loop.ForOp) else None
    if reduction is None or 0 in (plan.size(*nest.names), plan.size(*reduction.names)):
        return False
    decoded = decoded_loads(reduction)
    loads = decoded if decoded and plan.can_pack(decoded[1]) else operand_loads(reduction)
    if loads is None:
        return False
    plan.separate_groups(loads, nest.names)
    match = _choose_columns(plan, nest, reduction, loads)
    if match is None:
        return False
    match = _merge_columns(plan, nest, match)
    lanes = plan.machine.lanes(loop.dtype_of(match.reduction.result))
    in_b = index.variables(*match.b.indices)
    batch = [name for name in nest.names if name in in_b and name != match.column]
    rows = [name for name in nest.names if name not in in_b]
    if len(rows) > 1 and index.variables(*map(plan.extent, rows)):
        return False  # Rows of a short last tile cannot be merged.
    along_sum = _suits_dot_products(plan, match, lanes)
    if along_sum and not index.symbols(*map(plan.extent, rows)) and plan.size(*rows) <= FEW_ROWS:
        return False
    plan.reorder([*batch, *rows, match.column])

    vectors = index.size_hint(ceil_div(plan.size(match.column), lanes))
    if match.b.is_padded and index.symbols(plan.extent(match.column)):
        vectors = min(vectors, DYNAMIC_VECTORS)
    in_words = _lies_in_words(match, best_dot(plan, (match.a, match.b)))
    dot = _split_for_dot(plan, match, has_rows=bool(rows))
    word = match.reduction.names[-1:] if dot else []
    is_quantized = decodes_slowly(reduction, plan.machine)
    decodes = is_quantized and plan.size(*rows) >= MANY_ROWS
    spare = dot.spare_registers if dot else DECODING_REGISTERS * is_quantized
    registers = min(plan.machine.vector_registers - spare, plan.preferences.registers)
    tile = register_tile(registers, plan.size(*rows), vectors, plan.preferences.tile_rank)
    panel, lane = plan.split(match.column, tile.vectors * lanes, "panel", "lane")
    is_far = not plan.can_pack(match.b) and _is_far_apart(plan, match, lane)
    height, stripe = plan.size(*rows), None
    trims = pays_to_trim(plan, match, rows, tile.rows)
    blocks, tiles, tile_rows = block_rows(
        plan, match, rows, tile, batch, panel, lane, is_far or decodes, trims
    )
    plan.reorder([*batch, *blocks, panel, *tiles, *tile_rows, lane])
    position, packs = plan.argument_of(match.b), plan.can_pack(match.b)
    is_one_or_many = height == 1 or height >= COPIED_ROWS
    if is_far and is_one_or_many and suits_stripes(plan, match, panel, tile_rows, lane):
        stripe, panel = split_stripes(plan, panel, height == 1)
    plan.run_in_parallel(nest, [*batch, *blocks, stripe or panel])
    lies_badly = not in_words and (bool(dot) or not is_contiguous(match.b, lane))
    lies_badly |= is_far and height >= COPIED_ROWS
    copies = position is not None and tiles and not packs and lies_badly
    # A panel that L2 cannot hold is copied a chunk at a time, once the sum has been cut.
    copies_chunks = copies and is_far and not dot and _outgrows_l2(plan, match, lane)
    if copies:
        within = panel
        if along_sum and index.symbols(plan.extent(tile_rows[0])):
            within = _spare_few_rows(plan, match, panel, tile_rows[0], lanes)
        elif stripe:
            spare_single_row(plan, match, stripe, [panel, *tiles, *tile_rows, lane])
        if not copies_chunks:
            _copy_panels(plan, match, within, lane, word, lanes)
    chunks = split_steps(plan, match.summed[0]) if stripe and not copies else None
    if not dot:
        multiply_singly(plan, match.reduction)
    _unroll_sum(plan, match.reduction, tile, word)
    element_bytes = loop.dtype_of(match.reduction.result).itemsize if decodes else itemsize(match.b)
    if copies_chunks or not (copies or stripe):
        chunks = _cut_long_sum(plan, match, tiles, lane, element_bytes)
    for scales in match.scales:
        if plan.can_pack(scales) and lane in index.variables(scales.offset):
            plan.pack(scales, lane)
    if packs:
        pack_panels(plan, match.b, [lane, *word])
    if word:
        plan.step("dot", *word)
    if tile_rows:
        plan.step("unroll", *tile_rows)
    in_pairs = dot and tile.vectors % 2 == 0 and plan.extent(lane) == tile.vectors * lanes
    plan.step("vectorize", lane, 2 * lanes if in_pairs and 1 < lanes <= 8 else lanes)
    summed = [name for name in match.reduction.names if name != chunks]
    if chunks is not None:
        plan.step(chunk.__name__, chunks, panel if copies else stripe or panel)
        if copies_chunks:
            _copy_chunks(plan, position, chunks, lane, lanes)
    if decodes:
        assert position is not None
        _decode_panels(plan, position, chunks or panel, tile_rows[0], [*summed, lane], lanes)
    elif not chunks and tile.rows > 1 and lanes > 1 and has_long_epilogue(plan, match, tile, lane):
        plan.step(spill.__name__, summed[-1], *tiles)
    # With fewer passes over a panel, there is too little arithmetic to hide the fetch behind.
    streams = (chunks or plan.size(*batch, panel) > 1) and plan.size(*tiles) > 2 and not decodes
    if packs and streams and plan.preferences.prefetches and lanes > 1:
        assert position is not None
        plan.step("prefetch", position, chunks or panel, *tiles)
    if trims:
        trim_window(plan, *tile_rows)
    return True


def _outgrows_l2(plan: CpuPlan, match: Contraction, lane: str) -> bool:
    is_large = plan.size(*match.summed, lane) * itemsize(match.b) > plan.machine.l2_bytes // 2
    return is_large and is_contiguous(match.b, lane)


def _copy_chunks(plan: CpuPlan, position: int | None, chunks: str, lane: str, lanes: int) -> None:
    (reduction,) = (op for op in plan.state.loop_of(chunks).walk() if isinstance(op, loop.ReduceOp))
    assert position is not None
    (load,) = (op for op in plan.state.loads_of(position) if reduction.is_ancestor(op))
    used = [name for name in reduction.names if name in index.variables(load.offset)]
    plan.step("cache", position, chunks, *used, lane)
    plan.step("vectorize", f"{lane}_copy{position}", lanes)


def _is_far_apart(plan: CpuPlan, match: Contraction, lane: str) -> bool:
    """Whether a panel's rows lie far apart, where they share cache sets and are not prefetched."""
    stride = index.stride_along(match.b.offset, match.reduction.names[-1])
    if stride is None or plan.kernel.is_tiled or plan.machine.vector_bytes <= 4:
        return False
    is_float = loop.dtype_of(match.reduction.result).kind == "f"
    is_wide = index.symbols(stride) or index.size_hint(stride) > 4 * plan.size(lane)
    panel_bytes = plan.size(*match.summed, lane) * itemsize(match.b)
    return is_float and bool(is_wide) and panel_bytes >= LARGE_PANEL


def _suits_dot_products(plan: CpuPlan, match: Contraction, lanes: int) -> bool:
    """Whether both operands lie along the sum, as queries and keys do, and `b` cannot be packed."""
    last = match.reduction.names[-1]
    if plan.can_pack(match.b) or is_contiguous(match.b, match.column) or plan.size(last) < lanes:
        return False
    is_float = loop.dtype_of(match.reduction.result).kind == "f"
    return is_float and lanes > 1 and all(is_contiguous(x, last) for x in (match.a, match.b))


def _spare_few_rows(plan: CpuPlan, match: Contraction, panel: str, row: str, lanes: int) -> str:
    """Run the vectors along the sum if the rows turn out to be few, as when decoding one token.

    Returns the axis under which the usual tiles lie.
    """
    plan.step(few_rows.__name__, panel, row)
    _, along = plan.split(f"{match.reduction.names[-1]}_few", 2 * lanes, "strip", "lane")
    plan.step("vectorize", along, lanes)
    return f"{panel}_full"


def has_long_epilogue(plan: CpuPlan, match: Contraction, tile: RegisterTile, lane: str) -> bool:
    """Tells whether the epilogue, unrolled over the tile, would be most of the kernel's code."""
    assert match.reduction.parent is not None
    epilogue = [op for op in match.reduction.parent.ops if op is not match.reduction]
    used = {operand.owner for op in match.reduction.walk() for operand in op.operands}
    if plan.kernel.is_tiled or plan.size(*match.summed) < LONG_SUM or not used.isdisjoint(epilogue):
        return False
    if not all(is_contiguous(op, lane) for op in epilogue if isinstance(op, loop.AccessOp)):
        return False
    axes_of = Dataflow(plan.kernel).axes_of
    in_vectors = (op for op in epilogue if isinstance(op, loop.ComputeOp) and lane in axes_of(op))
    functions = (op.function.data for op in in_vectors)
    length = sum(EXPANDED_LENGTH if name in TRANSCENDENTALS else 1 for name in functions)
    return length * tile.rows * tile.vectors >= LONG_EPILOGUE


def _split_for_dot(plan: CpuPlan, match: Contraction, has_rows: bool) -> Dot | None:
    """Chooses a dot instruction, and splits its depth off as the sum's last axis."""
    dot, last = best_dot(plan, (match.a, match.b)), match.reduction.names[-1]
    if dot is None or not integer_loads(match.reduction):
        return None
    arranged = plan.can_pack(match.b) or (has_rows and plan.argument_of(match.b) is not None)
    used = last in index.variables(match.b.offset)
    if plan.extent(last) % dot.depth != 0 or not used:
        return None
    if not (arranged or _lies_in_words(match, dot)) or not _sums_words(match.a, last, dot):
        return None
    plan.split(last, dot.depth, "words", "word")
    return dot


def _sums_words(load: loop.LoadOp, axis: str, dot: Dot) -> bool:
    draft, steps = load.clone(), dot.depth * index.variable(axis) + index.variable("#")
    draft.map_indices(lambda i: index.substitute(i, {axis: steps}, {"#": dot.depth}))
    fits = reads_words(draft, "#", dot.depth)
    draft.erase()
    return fits


def _lies_in_words(match: Contraction, dot: Dot | None) -> bool:
    """Whether `b` has the neighbours along the sum side by side in each lane already."""
    if dot is None or not index.stride_along(match.b.offset, match.column) == dot.depth > 1:
        return False
    return _sums_words(match.b, match.reduction.names[-1], dot)


def _decode_panels(
    plan: CpuPlan, position: int, panel: str, row: str, axes: list[str], lanes: int
) -> None:
    *_, last, lane = axes
    unrolled = plan.kernel.axes[last].in_registers
    if index.symbols(plan.extent(row)):
        # A language model reads a prompt of many rows, and then writes one token at a time.
        plan.step(decode_if_full.__name__, position, panel, row, *axes)
    else:
        plan.step(decode.__name__, position, panel, *axes)
    if unrolled:
        plan.step("unroll", f"{last}_copy{position}")
    plan.step("vectorize", f"{lane}_copy{position}", lanes)


def pack_panels(plan: CpuPlan, b: loop.LoadOp, innermost: list[str]) -> None:
    used = index.variables(b.offset).difference(innermost)
    position = plan.argument_of(b)
    assert position is not None
    plan.step("pack", position, *(name for name in plan.kernel.axes if name in used), *innermost)


def _cut_long_sum(
    plan: CpuPlan, match: Contraction, tiles: list[str], lane: str, element_bytes: int
) -> str | None:
    """If a panel would not stay in L2 between tiles, cut the sum into chunks that do."""
    first, *rest = match.reduction.names
    panel_bytes = plan.size(first, *rest, lane) * element_bytes
    count = math.ceil(plan.preferences.chunk_scale * panel_bytes / (plan.machine.l2_bytes // 3))
    if count < 2 or plan.size(*tiles) < 2 or plan.kernel.axes[first].in_registers:
        return None
    return plan.split(first, -(-plan.size(first) // count), "chunk", "part")[0]


def _choose_columns(
    plan: CpuPlan, nest: loop.LoopOp, reduction: loop.ReduceOp, loads: OperandLoads
) -> Contraction | None:
    candidates = [
        Contraction(reduction, a, b, name)
        for a, b in ([loads, loads[::-1]] if operand_loads(reduction) else [loads])
        for name in nest.names
        if name in index.variables(*b.indices) - index.variables(*a.indices)
        and (not b.is_padded or _takes_masks(plan, nest, a, b))
    ]
    others = [access for access in accesses(nest) if access.parent_op() is not reduction]
    steps = plan.size(*reduction.names)

    def merit(match: Contraction) -> float:
        """Scores the busy lanes per cycle, counting an epilogue that gathers and scatters."""
        lanes = plan.machine.lanes(loop.dtype_of(reduction.result))
        scattered = sum(not is_contiguous(access, match.column) for access in others)
        ready = plan.can_pack(match.b) or is_contiguous(match.b, match.column)
        ready = ready or _lies_in_words(match, best_dot(plan, loads))
        reuse = plan.size(*(n for n in nest.names if n not in index.variables(*match.b.indices)))
        cycles = steps * (1 if ready else 1 + 2 * lanes / reuse) + SCATTER_STEPS * lanes * scattered
        return min(plan.size(match.column), lanes) / cycles

    return max(candidates, key=merit, default=None)


def _takes_masks(plan: CpuPlan, nest: loop.LoopOp, a: loop.LoadOp, b: loop.LoadOp) -> bool:
    """Whether a padded image can be `b`, with masked loads along its rows that filters share."""
    filters = index.variables(a.offset).difference(index.variables(b.offset)) & {*nest.names}
    return bool(filters) and itemsize(b) >= 4 and plan.machine.vector_bytes >= 32


def _merge_columns(plan: CpuPlan, nest: loop.LoopOp, match: Contraction) -> Contraction:
    """Make one axis of the pixels of a channels-first image, if no window tells them apart."""
    while (place := nest.names.index(match.column)) and not match.b.is_padded:
        pair = outer, inner = nest.names[place - 1 : place + 1]
        if index.variables(*map(plan.extent, pair)) or outer in index.variables(match.a.offset):
            break
        steps = ([index.stride_along(x.offset, name) for name in pair] for x in accesses(nest))
        if not all(s is not None and step == s * plan.extent(inner) for step, s in steps):
            break
        match = replace(match, column=plan.merge(pair, "columns"))
    return match


def _unroll_sum(
    plan: CpuPlan, reduction: loop.ReduceOp, tile: RegisterTile, word: list[str]
) -> None:
    most = max(plan.preferences.unrolled_fmas // (tile.rows * tile.vectors), 1)
    looped = [axis for axis in reduction.axes.data if axis.name not in word and axis.extent != 1]
    if not looped:
        return
    last = looped[-1]
    if not isinstance(last.extent, int):
        return
    if last.extent <= max(most, 3):
        plan.step("unroll", last.name)
    elif factor := next((f for f in (4, 3, 2) if f <= most and last.extent % f == 0), None):
        plan.step("unroll", plan.split(last.name, factor, "steps", "step")[1])


def _copy_panels(
    plan: CpuPlan, match: Contraction, panel: str, lane: str, word: list[str], lanes: int
) -> None:
    """Make the rows of each panel contiguous at run time, in scratch memory."""
    position, offset = plan.argument_of(match.b), match.b.offset
    assert position is not None
    used = [name for name in match.reduction.names if name in index.variables(offset)]
    plan.step("cache", position, panel, *(x for x in used if x not in word), lane, *word)
    if word:
        _, within = plan.split(f"{lane}_copy{position}", lanes, "strip", "lane")
        plan.step("unroll", f"{word[0]}_copy{position}")
        plan.step("vectorize", within, lanes)
    elif used and index.stride_along(offset, used[-1]) == 1:
        copy = f"{used[-1]}_copy{position}", f"{lane}_copy{position}"
        # Each row of the operand is a stream, so a few are read to their ends before the next.
        plan.reorder(plan.transpose_in_squares(*copy, lanes)[:-3:-1])
    else:
        plan.step("vectorize", f"{lane}_copy{position}", lanes)
