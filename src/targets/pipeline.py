"""The passes by name, the optimisation levels, and running a list of passes."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from nnopt.dialects import loop
from nnopt.dialects.stages import Stage, StagePass, new_context
from nnopt.errors import UsageError
from nnopt.lowering.chains.merging import ChainPass
from nnopt.lowering.expand_math import ExpandMathPass
from nnopt.lowering.llvm.convert import LoopToLlvmPass
from nnopt.lowering.machine_pass import MACHINE_ATTRIBUTE, MachinePass
from nnopt.lowering.memory_plan import PlanMemoryPass
from nnopt.lowering.nn_to_loop import NnToLoopPass
from nnopt.lowering.schedules.passes import ApplySchedulesPass, SchedulePass
from nnopt.transforms.canonicalize import CanonicalizePass
from nnopt.transforms.fold import FoldPass
from nnopt.transforms.fuse import FusePass
from nnopt.transforms.layout import LayoutPass
from nnopt.transforms.recognize import RecognizePass
from nnopt.transforms.strassen import StrassenPass
from nnopt.transforms.winograd import WinogradPass

PASSES: dict[str, type[StagePass]] = {
    kind.name: kind
    for kind in (
        *(FoldPass, CanonicalizePass, RecognizePass, LayoutPass, WinogradPass, StrassenPass),
        *(FusePass, NnToLoopPass, ChainPass, SchedulePass, ApplySchedulesPass),
        *(ExpandMathPass, PlanMemoryPass, LoopToLlvmPass),
    )
}

_SIMPLIFY = ("fold", "canonicalize", "recognize")
_SCHEDULE = ("chain", "schedule", "apply-schedules")
LEVELS: tuple[tuple[str, ...], ...] = (
    (),
    (*_SIMPLIFY, "fuse"),
    (*_SIMPLIFY, "layout", "fuse", *_SCHEDULE),
    (*_SIMPLIFY, "layout", "winograd", "fuse", *_SCHEDULE),
)
"""The conversions between stages are not listed: they run when a later stage is asked for."""

_CONVERSIONS = {kind.stage: kind for kind in PASSES.values() if kind.converts}

Progress = Callable[[str], object]
"""Told what the compiler is about to do."""


def summary(kind: type[StagePass]) -> str:
    return (inspect.getdoc(kind) or "").partition("\n")[0]


def level_passes(level: int) -> tuple[str, ...]:
    if level < 0:
        raise UsageError(f"the optimisation level is 0 to {len(LEVELS) - 1}, not {level}")
    return LEVELS[min(level, len(LEVELS) - 1)]


@dataclass(frozen=True)
class Pipeline:
    passes: tuple[StagePass, ...]

    @staticmethod
    def parse(names: str | Sequence[str]) -> Pipeline:
        text = names if isinstance(names, str) else ",".join(names)
        try:
            specs = list(parse_pipeline(",".join(filter(None, map(str.strip, text.split(","))))))
        except ArgSpecParseError as error:
            raise UsageError(
                f"cannot read the pass list '{text}'; separate names with commas"
            ) from error
        passes = []
        for spec in specs:
            if spec.name not in PASSES:
                near = difflib.get_close_matches(spec.name, PASSES, 1)
                hint = (
                    f"did you mean '{near[0]}'?" if near else f"the passes are {', '.join(PASSES)}"
                )
                raise UsageError(f"unknown pass '{spec.name}'; {hint}")
            try:
                passes.append(PASSES[spec.name].from_spec(spec))
            except ValueError as error:
                raise UsageError(f"wrong options for the pass '{spec.name}': {error}") from error
        return Pipeline(tuple(passes))

    def named_stage(self, module: ModuleOp) -> Stage:
        """The stage that the conversions named in the list lead to."""
        reached = (Stage(step.stage + 1) for step in self.passes if step.converts)
        return max([Stage.of(module), *reached])

    def cut_at_scheduling(self, module: ModuleOp) -> tuple[Pipeline, Pipeline]:
        """The passes before `schedule`, and the rest."""
        if SchedulePass() not in self.passes or Stage.of(module) > Stage.LOOP:
            raise UsageError("there are no schedules to tune; use -O2, -O3 or the pass 'schedule'")
        cut = self.passes.index(SchedulePass())
        return Pipeline(self.passes[:cut]), Pipeline(self.passes[cut:])

    def steps(self, start: Stage, goal: Stage) -> list[StagePass]:
        """The passes that take a module to `goal`, with the conversions that they imply.

        Passes for stages before `start` or past `goal` are left out.
        """
        if goal < start:
            raise UsageError(f"the module is at the {start} stage and cannot go back to {goal}")
        steps: list[StagePass] = []
        stage = start
        for step in self.passes:
            if step.stage < start or step.stage + step.converts > goal:
                continue
            if step.stage < stage:
                raise UsageError(
                    f"'{step.name}' works on {step.stage}, so it must come earlier in the list"
                )
            steps += [*(_CONVERSIONS[Stage(s)]() for s in range(stage, step.stage)), step]
            stage = Stage(step.stage + step.converts)
        return steps + [_CONVERSIONS[Stage(s)]() for s in range(stage, goal)]

    def run(
        self, module: ModuleOp, goal: Stage, machine: loop.Machine, progress: Progress | None = None
    ) -> None:
        context = new_context()
        for step in self.steps(Stage.of(module), goal):
            if progress is not None:
                progress(step.name)
            if isinstance(step, MachinePass):
                module.attributes.setdefault(MACHINE_ATTRIBUTE, loop.MachineAttr(machine))
            step.apply(context, module)
