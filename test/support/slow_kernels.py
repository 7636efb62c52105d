"""Finds the hot kernels of a model that are scalar, gather their lanes, or run on one thread.

It counts operations in the scheduled loops and watches the emitter. It neither runs the kernels
nor asks the cost model, whose choices it is meant to check.
"""

import math
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from nnopt.dialects import index, loop
from nnopt.dialects.stages import Stage
from nnopt.lowering.llvm.function import IrBuilder
from nnopt.lowering.llvm.kernel import BodyEmitter
from nnopt.passes.manager import Pipeline

HOT = 200_000
"""This many slow operations take about a tenth of a millisecond."""

SLOW_SHARE = 1 / 32
"""If this share of a kernel's operations is scalar or gathered, they take half of its time."""

FEWEST_LANES = 4


class _Work(NamedTuple):
    """One op of a kernel, how many times it runs, and how many lanes and tasks share those."""

    op: tuple[str, int]
    times: int
    lanes: int
    tasks: int


def slow_kernels(module, cpu, sizes, level=3):
    """Lower the module, and list its faults at these dynamic sizes, such as "exp is scalar"."""
    pipeline = Pipeline.of(level, cpu)
    pipeline.run(module, Stage.LOOP)
    kernels = (op for op in module.walk() if isinstance(op, loop.KernelOp))
    work = {kernel.sym_name.data: list(_work_in(kernel, sizes)) for kernel in kernels}
    with _noting_gathers() as gathers:
        pipeline.run(module, Stage.LLVM)

    faults, largest = [], 0
    for name, ops in work.items():
        total, slow = sum(x.times for x in ops), Counter()
        for x in ops:
            slow["scalar"] += x.times * (x.lanes < FEWEST_LANES)
            slow["gathered"] += x.times * (x.op in gathers)
            slow["on one thread"] += x.times * (x.tasks < 2)
        limit, largest = max(HOT, SLOW_SHARE * total), max(largest, total)
        faults += [f"{name} is {fault}" for fault, count in slow.items() if count >= limit]
    assert largest >= HOT, "the model is too small to show anything"
    return faults


def _work_in(kernel, sizes):
    def trips(axis):
        """Every tile counts as the first."""
        return index.at_origin(index.bind_symbols(axis.extent, sizes))

    for number, op in enumerate(kernel.walk()):
        if isinstance(op, loop.AccessOp | loop.ComputeOp):
            loops = (x for x in loop.ancestors(op) if isinstance(x, loop.LoopOp))
            axes = [axis for x in loops for axis in x.axes.data]
            vectors = (axis for axis in axes if axis.kind == loop.AxisKind.VECTOR)
            yield _Work(
                (kernel.sym_name.data, number),
                times=math.prod(map(trips, axes)),
                lanes=math.prod(min(axis.lanes, trips(axis)) for axis in vectors),
                tasks=math.prod(trips(x) for x in axes if x.kind == loop.AxisKind.PARALLEL),
            )


def _place_of(op):
    """Names an op by its place in its kernel, since the emitter may work on a copy."""
    kernel = next(x for x in loop.ancestors(op) if isinstance(x, loop.KernelOp))
    return kernel.sym_name.data, [*kernel.walk()].index(op)


@contextmanager
def _noting_gathers():
    """Collect the loads and stores for which the emitter writes a gather or a scatter."""
    gathers, emitting, intrinsic = set(), [], IrBuilder.intrinsic

    def watched(method):
        def emit(emitter, op, *rest):
            emitting.append(op)
            result = method(emitter, op, *rest)
            emitting.pop()
            return result

        return mock.patch.object(BodyEmitter, method.__name__, emit)

    def note(function, name, *rest, **named):
        if name in ("masked.gather", "masked.scatter"):
            gathers.add(_place_of(emitting[-1]))
        return intrinsic(function, name, *rest, **named)

    with (
        watched(BodyEmitter._load),
        watched(BodyEmitter._store),
        mock.patch.object(IrBuilder, "intrinsic", note),
    ):
        yield gathers
