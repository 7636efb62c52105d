"""A schedule rule works on a plan: a draft of the kernel, and the steps taken on it so far."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from xdsl.ir import BlockArgument, Operation
from xdsl.utils.exceptions import VerifyException

from nnopt.costs.loops import BOARD_PARALLEL_TICKS, PARALLEL_TICKS, scheduled_ticks
from nnopt.dialects import index, loop
from nnopt.dialects.index import Index
from nnopt.dialects.loop.nesting import verify_nesting
from nnopt.errors import ModelError
from nnopt.lowering.analysis.dataflow import Dataflow
from nnopt.lowering.schedules.preferences import Preferences
from nnopt.lowering.schedules.primitives.core import ScheduleState, can_repeat

OVERLAP_WASTE = 0.0125
"""The share of results worth computing twice. A short tile would run below full speed anyway."""


class _DeclinedError(Exception):
    """The rule that is being tried does not apply to the kernel."""


@dataclass
class Draft:
    """Each step is applied to the kernel at once, so a rule always sees its effect."""

    state: ScheduleState
    steps: list[loop.Step] = field(default_factory=list, kw_only=True)

    @property
    def kernel(self) -> loop.KernelOp:
        return self.state.kernel

    def attempt(self, rules: Sequence[Callable[[Self, loop.LoopOp], bool]], axis: str) -> Self:
        """The plan after the first rule that can legally schedule the loop that has this axis.

        A rule declines by returning False, or through `step_or_decline`. Any other illegal step is
        a bug. The rule works on a copy, so that costs only speed, and gives a warning that the
        tests turn into an error.
        """
        draft = self._copy()
        for rule in rules:
            try:
                if rule(draft, draft.state.loop_of(axis)) and has_fixed_tiles(draft.kernel):
                    verify_nesting(draft.kernel.body.block)
                    return draft
            except _DeclinedError:
                pass
            except (ModelError, VerifyException) as error:
                reason = str(error).partition("\n")[0]
                warnings.warn(
                    f"internal error in nnopt's {rule.__name__}, which may slow down kernel "
                    f"{self.kernel.sym_name.data} but does not change its results: {reason}",
                    RuntimeWarning,
                    stacklevel=1,
                )
            if len(draft.steps) > len(self.steps):
                draft = self._copy()
        return self

    def _copy(self) -> Self:
        packings = {**self.state.packings}
        state = replace(self.state, kernel=self.kernel.clone(), packings=packings)
        return replace(self, state=state, steps=[*self.steps])

    def step(self, primitive: str, *args: str | int) -> None:
        self.steps.append(loop.Step(primitive, args))
        self.state.apply(self.steps[-1])

    def step_or_decline(self, primitive: str, *args: str | int) -> None:
        """Take a step that is illegal for some kernels, which then go to the next rule."""
        try:
            self.step(primitive, *args)
        except ModelError as error:
            raise _DeclinedError from error

    def extent(self, name: str) -> Index:
        owner = self.state.loop_of(name)
        return owner.axes.data[owner.names.index(name)].extent

    def size(self, *names: str) -> int:
        """The typical number of iterations of the axes together."""
        return index.size_hint(index.product(map(self.extent, names)))

    def split(self, name: str, factor: int, outer: str, inner: str) -> tuple[str, str]:
        names = self.unused(outer), self.unused(inner)
        self.step("split", name, factor, *names)
        return names

    def separate_groups(self, loads: Iterable[loop.LoadOp], axes: Container[str]) -> None:
        """Splits `c` where a grouped convolution reads `c floordiv n`, so groups are a batch."""
        for atom in (atom for load in loads for atom in index.atoms(load.offset)):
            if atom.kind == "floordiv" and isinstance(size := atom.args[1], int) and size >= 4:
                name = str(atom.args[0])
                if name in axes and self.extent(name) % size == 0:
                    self.split(name, size, "group", "member")
                    return

    def merge(self, names: Sequence[str], merged: str) -> str:
        current = names[0]
        for name in names[1:]:
            self.step("merge", current, name, current := self.unused(merged))
        return current

    def reorder(self, names: Sequence[str]) -> None:
        if names and [n for n in self.state.loop_of(names[0]).names if n in names] != [*names]:
            self.step("reorder", *names)

    def argument_of(self, load: loop.LoadOp) -> int | None:
        return load.buffer.index if isinstance(load.buffer, BlockArgument) else None

    def can_pack(self, load: loop.LoadOp) -> bool:
        if self.argument_of(load) not in self.state.constants or not load.buffer.has_one_use():
            return False
        extents = [self.extent(name) for name in index.variables(load.offset)]
        return not (load.lookups or load.is_padded or index.symbols(load.offset, *extents))

    def pack(self, load: loop.LoadOp, innermost: str) -> None:
        """Pack a constant in the order of the loops, with the vector axis last."""
        used = index.variables(load.offset)
        order = [name for name in self.kernel.axes if name in used and name != innermost]
        position = self.argument_of(load)
        assert position is not None
        self.step("pack", position, *order, innermost)

    def unused(self, stem: str) -> str:
        return loop.unused_name(stem, self.kernel.axes)


@dataclass
class CpuPlan(Draft):
    """A draft for a CPU."""

    machine: loop.Machine
    preferences: Preferences
    shared: list[loop.Step] = field(default_factory=list, kw_only=True)
    """`run_in_parallel` took these steps, some of them in drafts that were given up."""

    def tile(self, name: str, factor: int, outer: str, inner: str) -> tuple[str, str]:
        """Split an axis of results, letting the last tile overlap if that wastes little."""
        extent, names = self.extent(name), (self.unused(outer), self.unused(inner))
        is_dynamic = not isinstance(extent, int) and not index.variables(extent)
        cheap = isinstance(extent, int) and 0 < -extent % factor <= OVERLAP_WASTE * extent
        if cheap:
            self.step_or_decline("overlap", name, factor, *names)
        elif factor > 1 and is_dynamic and can_repeat(self.state.loop_of(name)):
            # A short tile of dynamic length runs row by row, which takes longer than a full one.
            self.step("overlap", name, factor, *names)
        else:
            self.step("split", name, factor, *names)
        return names

    def transpose_in_squares(self, row: str, column: str, lanes: int) -> list[str]:
        """Tile a loop that loads along `row` and stores along `column`. Gives its outer axes."""
        nest = self.state.loop_of(row)
        # A short band of dynamic height would gather its rows one by one.
        cut = self.split if isinstance(self.extent(row), int) else self.tile
        inner = [
            cut(row, lanes, "band", "row")[1],
            self.split(column, lanes, "strip", "lane")[1],
        ]
        outer = [name for name in nest.names if name not in inner]
        self.reorder([*outer, *inner])
        self.step("unroll", inner[0])
        self.step("vectorize", inner[1], lanes)
        return outer

    def run_in_parallel(self, nest: loop.LoopOp, names: Sequence[str]) -> None:
        """Share leading axes among the threads. `keep_small_serial` may take that back."""
        may_be_several = self.size(*names) > 1 or index.symbols(*map(self.extent, names))
        if self.machine.threads > 1 and may_be_several and not self._holds_tile(nest):
            self.step("parallel", *names)
            self.shared.append(self.steps[-1])

    def _holds_tile(self, nest: loop.LoopOp) -> bool:
        """L1 has room for only one thread's copy of a buffer that a loop allocates."""
        return self.kernel.is_tiled and any(isinstance(op, loop.AllocOp) for op in nest.walk())

    def keep_small_serial(self) -> None:
        """Undo `run_in_parallel` for the scheduled loops that turn out too quick to share.

        Where the sizes are dynamic, each run decides.
        """
        least = PARALLEL_TICKS if self.machine.lanes("int32") > 1 else BOARD_PARALLEL_TICKS
        for step in (step for step in self.shared if any(step is x for x in self.steps)):
            nest = self.state.loop_of(str(step.args[0]))
            if index.symbols(*(axis.extent for axis in nest.axes.data)):
                continue
            ticks = scheduled_ticks(nest, Dataflow(self.kernel).axes_of)
            if isinstance(ticks, int) and ticks < least:
                self.steps = [x for x in self.steps if x is not step]
                axes = nest.axes.data
                nest.set_axes(
                    [loop.Axis(x.name, x.extent) if x.name in step.args else x for x in axes]
                )


def accesses(op: Operation) -> list[loop.AccessOp]:
    return [inner for inner in op.walk() if isinstance(inner, loop.AccessOp)]


def is_contiguous(access: loop.AccessOp, name: str) -> bool:
    """Whether one vector instruction serves neighbouring values of an axis."""
    return index.stride_along(access.offset, name) in (0, 1)


def has_fixed_tiles(kernel: loop.KernelOp) -> bool:
    """In a triangular loop, a rule may have unrolled an axis on which another's extent depends."""
    axes = kernel.axes
    bounding = index.variables(*(axis.extent for axis in axes.values()))
    return not any(axes[name].in_registers for name in bounding & axes.keys())
