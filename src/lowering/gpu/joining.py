"""Horizontal fusion: one launch for a run of small ones that do not depend on each other.

A launch takes longer than a small copy does, and a split or a concat makes one for each piece. In
the joined kernel the pieces' blocks lie end to end, and a block finds its piece by bisection.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from xdsl.dialects import gpu
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import Rewriter

from nnopt.abi.gpu import FIRST_BLOCK, MAX_BLOCKS
from nnopt.dialects import gpux, index, loop
from nnopt.dialects.index import Index
from nnopt.dialects.parameters import Int, Ints
from nnopt.lowering.gpu.functions import Functions
from nnopt.lowering.schedules.primitives import editing
from nnopt.lowering.schedules.primitives.core import map_indices

MAX_ARGUMENTS = 120
"""Every OpenCL device takes 1,024 bytes of arguments."""

MAX_THREADS = 1 << 16
"""A launch of more threads takes longer to run than to start."""

MAX_OPS = 64
"""Each piece is a copy of its kernel, and the piece with the most registers sets those of all."""

_TOO_HEAVY = (gpu.BarrierOp, gpux.ShuffleOp, loop.AllocOp, loop.CheckOp, loop.ReduceOp)


def join_launches(program: loop.ProgramOp, functions: Functions, concats: Container[int]) -> None:
    """The launches of each call in `concats` write different parts of its result."""
    made: dict[Hashable, gpux.KernelEntry] = {}
    blocks = [region.block for op in program.walk() for region in op.regions]
    for run in [run for block in blocks for run in _runs(block, functions, concats)]:
        buffers = list(dict.fromkeys(x for launch in run for x in launch.args))
        key = tuple((x.callee.data, x.blocks.data, *map(buffers.index, x.args)) for x in run)
        if key not in made:
            made[key] = _joined_kernel(run, buffers, functions)
        first, *others = dict.fromkeys(launch.call.data for launch in run)
        joined = made[key].launch(buffers, index.total(x.blocks.data for x in run), first)
        joined.also = Ints(tuple(others))
        Rewriter.replace_op(run[-1], joined)
        for launch in run[:-1]:
            Rewriter.erase_op(launch)
    functions.keep({op.callee.data for op in program.walk() if isinstance(op, gpux.LaunchOp)})


def _memory(buffer: SSAValue) -> Hashable:
    """Buffers that share a slot of the arena or of the heap are one piece of memory."""
    alloc = (whole := loop.underlying(buffer)).owner
    return (alloc.offset, alloc.slot) if isinstance(alloc, loop.AllocOp) else whole


@dataclass
class _Run:
    launches: list[gpux.LaunchOp] = field(default_factory=list)
    arguments: set[object] = field(default_factory=set)
    read: set[Hashable] = field(default_factory=set)
    writers: dict[Hashable, int] = field(default_factory=dict)

    def take(self, launch: gpux.LaunchOp, entry: gpux.KernelEntry, is_concat: bool) -> bool:
        """Add a launch, unless it must wait for another or would bring too many arguments."""
        loaded = {op.buffer for op in editing.loads_in(entry.function)}
        pairs = list(zip(launch.args, entry.buffers, strict=True))
        read = {_memory(given) for given, own in pairs if own in loaded}
        written = {_memory(given) for given, own in pairs if own in entry.written}
        rivals = {self.writers[x] for x in written & self.writers.keys()}
        arguments = self.arguments.union(launch.args, launch.symbol_names)
        if (
            read & self.writers.keys()
            or written & self.read
            or rivals - ({launch.call.data} if is_concat else set())
            or max(len(arguments), len(self.launches) + 1) > MAX_ARGUMENTS
        ):
            return False
        self.launches.append(launch)
        self.arguments, self.read = arguments, self.read | read
        self.writers.update(dict.fromkeys(written, launch.call.data))
        return True


def _runs(
    block: Block, functions: Functions, concats: Container[int]
) -> Iterator[list[gpux.LaunchOp]]:
    runs = [_Run()]
    for op in block.ops:
        if isinstance(op, gpux.LaunchOp) and _is_small(op, entry := functions[op.callee.data]):
            if not runs[-1].take(op, entry, op.call.data in concats):
                runs.append(_Run())
                runs[-1].take(op, entry, False)
        elif not _may_wait_for(op):
            runs.append(_Run())
    return (run.launches for run in runs if len(run.launches) > 1)


def _is_small(launch: gpux.LaunchOp, entry: gpux.KernelEntry) -> bool:
    ops = list(entry.ids.walk())
    threads = index.size_hint(launch.blocks.data) * entry.threads
    is_light = len(ops) <= MAX_OPS and not any(isinstance(op, _TOO_HEAVY) for op in ops)
    return is_light and 0 < threads <= MAX_THREADS


def _may_wait_for(op: Operation) -> bool:
    """Whether a launch can be put off until after an op. A slot of the heap might move."""
    if isinstance(op, loop.AllocOp):
        return op.slot is None
    return type(op) in (loop.ViewOp, loop.ConstantOp, loop.RequireOp)


def _joined_kernel(
    run: Sequence[gpux.LaunchOp], buffers: Sequence[SSAValue], functions: Functions
) -> gpux.KernelEntry:
    body = Block(arg_types=[buffer.type for buffer in buffers])
    arguments = dict(zip(buffers, body.args, strict=True))
    entries = [functions[launch.callee.data] for launch in run]
    starts: list[Index] = [0, *accumulate(x.blocks.data for x in run)]
    at_once = index.minimum(starts[-1], MAX_BLOCKS)
    axes = loop.Axis("block", at_once), loop.Axis("thread", max(x.threads for x in entries))
    block, thread = editing.variables_of(axes)
    block += 0 if at_once == starts[-1] else index.symbol(FIRST_BLOCK)

    def pieces(low: int, high: int) -> list[Operation]:
        if high - low > 1:
            start = starts[middle := (low + high) // 2]
            before = gpux.GuardOp.of(block, start, pieces(low, middle))
            return [before, gpux.GuardOp.of(start - 1, block, pieces(middle, high))]
        given = [arguments[x] for x in run[low].args]
        at = block - starts[low], thread
        piece = _piece(entries[low], given, run[low].blocks.data, at, str(low))
        is_full = entries[low].threads == axes[1].extent
        return [piece if is_full else gpux.GuardOp.of(thread, entries[low].threads, [piece])]

    body.add_ops(pieces(0, len(run)))
    entry = functions.add(f"{run[0].callee.data}_joined", body, axes)
    entry.ids.bits = Int(max(x.ids.bits.data for x in entries))
    return entry


def _piece(
    entry: gpux.KernelEntry,
    buffers: Sequence[SSAValue],
    blocks: Index,
    at: Sequence[Index],
    suffix: str,
) -> gpux.LetOp:
    """Copies a kernel's code, to run as the block and the thread that `at` gives."""
    ids = entry.ids.clone(dict(zip(entry.buffers, buffers, strict=True)))
    editing.rename_axes(ids, suffix)
    block, thread = ids.axes.data
    if FIRST_BLOCK in entry.symbol_names:  # The piece is then a grid of one block, that far on.
        first = {FIRST_BLOCK: index.variable(block.name)}
        map_indices(ids, lambda x: index.bind_symbols(index.substitute(x, {block.name: 0}), first))
    axes = loop.Axis(block.name, blocks), thread
    return gpux.LetOp.of(axes, at, Region(ids.body.detach_block(0)))
