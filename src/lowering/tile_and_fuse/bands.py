"""Running a chain of kernels band by band, to bound the memory between them.

Winograd's transformed tiles are several times as large as the image. Where they are too large to
keep, or their size is dynamic, the program loops over bands of the batch and of the rows, and
calls each kernel on one band at a time. Unlike a merged kernel, each call still shares its work
among all the threads, so a small image that makes a single band loses nothing.

A band's sizes may be dynamic, where `analysis/regions.py` would bound it by the whole axis. So
nothing is inferred here: `_tiles` checks that each stage reads just the rows of its own band.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from xdsl.ir import Block, Operation, SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import I64
from nnopt.dialects.index import Index
from nnopt.lowering.analysis.regions import Region, Span
from nnopt.lowering.tile_and_fuse.calls import CallGraph, links_of
from nnopt.lowering.tile_and_fuse.stages import ChainStage, StageTile

CACHES_PER_BAND = 4
"""A band may be this many times the size of the threads' L2 caches, and so lies in L3."""

MAX_BAND_BYTES = 32 << 20

TRANSFORM_STAGES = 3
"""The input transform, the product and the output transform."""


@dataclass(frozen=True)
class _Bands:
    """The bands along one axis, in tiles of `period` pixels. The last moves back to be full."""

    axis: int
    period: int
    count: Index
    start: Index
    size: Index


@dataclass(frozen=True)
class BandedChain:
    calls: Sequence[loop.CallOp]
    cuts: Sequence[_Bands]
    tiles: Sequence[StageTile]

    def apply(self, program: CallGraph) -> None:
        """Replaces the calls by loops over the bands, which call kernels for one band each."""
        links = links_of(self.calls)
        steps: list[Operation] = []
        band: SSAValue | None = None
        for number, (call, tile) in enumerate(zip(self.calls, self.tiles, strict=True)):
            args, regions = list(call.args), {}
            if band is not None:
                link = links[number - 1]
                args[link], regions[link] = band, self.tiles[number - 1].result
            if call is not self.calls[-1]:
                steps.append(alloc := loop.AllocOp.of(tile.buffer))
                args[-1] = band = alloc.result
                regions[len(args) - 1] = tile.result
            build = partial(_band_kernel, tile, args, regions)
            key = call.callee.data, tile.result, *regions.items()
            name = program.derived_kernel(key, [call], build)
            steps.append(loop.CallOp.of(name, args, call.ops.value))
        for cut in reversed(self.cuts):
            counter = loop.AllocOp.of(loop.BufferType.of(I64, ()))
            bind = loop.BindOp.of(counter.result, loop.BAND_SYMBOLS[cut.axis], "too many bands")
            steps = [counter, loop.RepeatOp.of(counter.result, cut.count, Block([bind, *steps]))]
        program.replace(self.calls, steps)


def banded_chains(
    run: Sequence[loop.CallOp], program: CallGraph, machine: loop.Machine
) -> Iterator[BandedChain]:
    """Finds the chains in a run that end in an output transform, and may outgrow one band."""
    stages = [stage for call in run if (stage := program.stage(call))]
    start = 0
    for end in range(TRANSFORM_STAGES, len(stages) + 1):
        if end - TRANSFORM_STAGES < start:
            continue
        first = end - TRANSFORM_STAGES
        if not (cuts := _cuts(stages[first:end], links_of(run[first:end]), machine)):
            continue
        # A last transposition joins in, or it would need a whole image of its own.
        ends_run = end + 1 == len(run) and len(list(stages[end].kernel.loops())) == 1
        for last in (end + 1, end) if ends_run else (end,):
            calls = run[first:last]
            tiles = _tiles(stages[first:last], links_of(calls), cuts)
            if tiles is not None and program.may_run_together(calls):
                yield BandedChain(calls, cuts, tiles)
                start = last
                break


def _cuts(
    stages: Sequence[ChainStage], links: Sequence[int], machine: loop.Machine
) -> list[_Bands]:
    """A band is several whole images or, if one is too large, some rows of one."""
    product, last = stages[-2:]
    shape, periods = last.buffer(-1).shape, last.periods
    if len(shape) < 3 or periods[0] != 1 or periods[1] == 1:
        return []
    steps = [shape[0], index.ceil_div(shape[1], periods[1])]
    if any(list(stage.buffer(-1).shape[:2]) != steps for stage in stages[:-1]):
        return []
    between = [stage.buffer(-1) for stage in stages[:-1]]
    row = index.total(index.product(x.shape[2:]) * x.dtype.itemsize for x in between)
    # Each band reads all the weights again, so it must not be much smaller than they are.
    weights = (product.buffer(n).bytes for n in range(len(product.reads)) if n != links[0])
    budget = index.maximum(
        min(CACHES_PER_BAND * machine.threads * machine.l2_bytes, MAX_BAND_BYTES),
        index.total(weights) // 2,
    )
    cuts = []
    for axis, step_bytes in enumerate([row * steps[1], row]):
        most = index.maximum(budget // index.maximum(step_bytes, 1), 1)
        if index.at_most(steps[axis], most):
            continue
        count = index.ceil_div(steps[axis], most)
        each = index.ceil_div(steps[axis], index.maximum(count, 1))
        start = index.minimum(each * index.symbol(loop.BAND_SYMBOLS[axis]), steps[axis] - each)
        cuts.append(_Bands(axis, periods[axis], count, start, each))
    return cuts


def _tiles(
    stages: Sequence[ChainStage], links: Sequence[int], cuts: Sequence[_Bands]
) -> list[StageTile] | None:
    """Returns what each stage computes for one band, unless some stage reads outside its band."""
    tiles: list[StageTile] = []
    for number, stage in enumerate(stages):
        counts_pixels = number >= TRANSFORM_STAGES - 1
        region = [Span(0, size) for size in stage.buffer(-1).shape]
        ends: dict[str, Index] = {}
        for cut in cuts:
            name = stage.result_axes[cut.axis]
            if number:
                position, *others = stage.reads[links[number - 1]][cut.axis]
                name = str(position.index) if number == TRANSFORM_STAGES else name
                step = cut.period if number == TRANSFORM_STAGES - 1 else 1
                if others or position != loop.Position(index.variable(name or "") // step):
                    return None
            if name is None or name not in stage.result_axes:
                return None
            scale = cut.period if counts_pixels else 1
            span = region[stage.result_axes.index(name)] = Span(scale * cut.start, scale * cut.size)
            if stage.extents[name] % scale != 0:  # The last tiles overhang the image.
                ends[name] = index.minimum(span.size, stage.extents[name] - span.start)
        tile = stage.restricted(tuple(region))
        tiles.append(replace(tile, extents={**tile.extents, **ends}))
    return tiles


def _band_kernel(
    tile: StageTile, args: Sequence[SSAValue], bands: Mapping[int, Region], name: str
) -> loop.KernelOp:
    """Builds a stage's kernel for one band. `bands` are the arguments that hold only that."""
    originals = tile.stage.kernel.args
    body = Block(arg_types=[arg.type for arg in args])
    for original, arg in zip(originals, body.args, strict=True):
        arg.name_hint = original.name_hint
    parts: dict[SSAValue, Region] = {body.args[n]: region for n, region in bands.items()}
    tile.copy_loops(body, dict(zip(originals, body.args, strict=True)), parts, {})
    return loop.KernelOp.of(name, body)
