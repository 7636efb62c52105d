"""Random legal schedules: steps are proposed blindly, and kept if the compiler accepts them."""

import itertools
import math
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from xdsl.utils.exceptions import VerifyException

from nnopt.dialects import index, loop
from nnopt.errors import ModelError
from nnopt.lowering.schedules.primitives.core import ScheduleState
from nnopt.lowering.tile_and_fuse import merging, tiled_attention, tiling

PROPOSALS = 10
LARGEST_TILE = 24
"""In registers. Far larger tiles are legal, but they only make LLVM slow."""


def schedule_randomly(module, choose):
    """Give each kernel of a module in the loop stage a schedule."""
    calls = loop.ProgramOp.within(module).calls
    for kernel in [op for op in module.ops if isinstance(op, loop.KernelOp)]:
        arguments = [call.args for call in calls if call.callee.data == kernel.sym_name.data]
        constants = frozenset(
            position
            for position, buffers in enumerate(zip(*arguments, strict=True))
            if all(isinstance(buffer.owner, loop.ConstantOp) for buffer in buffers)
        )
        kernel.schedule = loop.ScheduleAttr(_schedule(ScheduleState(kernel, constants), choose))


def _schedule(state, choose):
    names = (f"s{number}" for number in itertools.count())
    schedule = ()
    for _ in range(PROPOSALS):
        if not (loops := [nest for nest in state.kernel.loops() if nest.names]):
            break
        proposal = choose.one_of(_PROPOSALS)(choose, state, choose.one_of(loops), names)
        steps = tuple(loop.Step(primitive, tuple(args)) for primitive, *args in proposal)
        if (changed := _attempt(state, steps)) is not None:
            state, schedule = changed, schedule + steps
    return schedule


def _attempt(state, steps):
    trial = replace(state, kernel=state.kernel.clone(), packings=dict(state.packings))
    try:
        for step in steps:
            trial.apply(step)
        trial.kernel.verify()
        tiled = [axis for axis in trial.kernel.axes.values() if axis.in_registers]
        sizes = (index.size_hint(trial.largest_extent(axis.name)) / axis.lanes for axis in tiled)
        return trial if math.prod(max(math.ceil(n), 1) for n in sizes) <= LARGEST_TILE else None
    except (ModelError, VerifyException):
        return None


def _cut(choose, nest, names, factors):
    primitive = "overlap" if choose.one_in(4) else "split"
    return primitive, choose.one_of(nest.names), choose.one_of(factors), next(names), next(names)


def _split(choose, state, nest, names):
    return [_cut(choose, nest, names, (2, 1, 3, 4, 5, 8, 16))]


def _unroll(choose, state, nest, names):
    if choose.one_in(3):
        return [("unroll", choose.one_of(nest.names))]
    cut = _cut(choose, nest, names, (2, 3, 4))
    return [cut, ("unroll", cut[-1])]


def _vectorize(choose, state, nest, names):
    lanes = choose.one_of((4, 8, 16, 2, 1))
    if choose.one_in(3):
        return [("vectorize", choose.one_of(nest.names), lanes)]
    cut = _cut(choose, nest, names, (lanes, lanes, 2 * lanes, lanes + 1))
    return [cut, ("vectorize", cut[-1], lanes)]


def _merge(choose, state, nest, names):
    pairs = list(itertools.pairwise(nest.names))
    return [("merge", *choose.one_of(pairs), next(names))] if pairs else []


def _reorder(choose, state, nest, names):
    return [("reorder", *choose.some_of(nest.names, least=min(len(nest.names), 2)))]


def _parallel(choose, state, nest, names):
    return [("parallel", *nest.names[: choose.integer(1, 2)])]


def _argument_read(choose, state, nest):
    """The position of an argument that the loop reads, and the axes that the load depends on."""
    arguments = state.kernel.args
    loads = [op for op in nest.walk() if isinstance(op, loop.LoadOp) and op.buffer in arguments]
    if not loads:
        return 0, []
    load = choose.one_of(loads)
    used = index.variables(*load.indices)
    return load.buffer.index, [name for name in state.kernel.axes if name in used]


def _pack(choose, state, nest, names):
    argument, axes = _argument_read(choose, state, nest)
    if axes and choose.one_in(3):
        return [("pack", argument, *axes), ("prefetch", argument, axes[0])]
    return [("pack", argument, *choose.shuffled(axes))]


def _cache(choose, state, nest, names):
    argument, axes = _argument_read(choose, state, nest)
    order = list(state.kernel.axes)
    within = choose.one_of(nest.names)
    inside = [name for name in axes if order.index(name) > order.index(within)]
    return [("cache", argument, within, *choose.shuffled(inside))]


def _chunk(choose, state, nest, names):
    around = nest.parent_op()
    if not isinstance(around, loop.LoopOp) or not around.names:
        return []
    chunks = next(names)
    cut = ("split", nest.names[0], choose.one_of((2, 3, 8)), chunks, next(names))
    return [cut, ("chunk", chunks, choose.one_of(around.names))]


_PROPOSALS = (
    *(_split, _unroll, _vectorize, _vectorize, _merge, _reorder),
    *(_parallel, _pack, _cache, _chunk),
)


@contextmanager
def chaining_randomly(rng):
    """In this context `chain` takes any legal tiling, however small the tensors and the gain."""

    def any_tiling(chain, machine):
        roomy = replace(machine, l2_bytes=1 << 30, threads=1)
        cuts = [
            counts for sequence in tiling._candidates(chain.stages[-1], 1) for counts in sequence
        ]
        legal = (tiling._estimate(chain, counts, roomy) for counts in rng.sample(cuts, len(cuts)))
        return next((replace(found, cycles=0) for found in legal if found), None)

    with (
        mock.patch.multiple(merging, best_tiling=any_tiling, _bytes=lambda buffer: 1 << 30),
        mock.patch.object(tiled_attention, "_pays", lambda *_: rng.random() < 0.8),
    ):
        yield
