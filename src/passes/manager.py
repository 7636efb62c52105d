"""A list of passes for a target, and running it with the conversions that it implies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from nnopt.dialects import loop
from nnopt.dialects.stages import Stage, StagePass, new_context
from nnopt.errors import UsageError
from nnopt.lowering.machine_pass import MACHINE_ATTRIBUTE, MachinePass
from nnopt.lowering.schedules.overrides import SetSchedulePass
from nnopt.lowering.schedules.passes import SchedulePass
from nnopt.lowering.scratchpad.tile_memory import TileMemoryPass
from nnopt.machine import Memory
from nnopt.passes.registry import as_step, find_pass, fits_any_stage, level_passes
from nnopt.support.forks import let_forks_pass
from nnopt.support.progress import Progress
from nnopt.targets.backend import FOR_CACHES
from nnopt.targets.target import Target
from nnopt.transforms.dot_operands import FamilyPass

Observer = Callable[[StagePass, ModuleOp], AbstractContextManager[object]]
"""Its context is entered before each pass runs on the module, and left after."""


def announcing(progress: Progress) -> Observer:
    @contextmanager
    def announce(step: StagePass, module: ModuleOp) -> Iterator[None]:
        progress(step.name)
        yield

    return announce


def parse_passes(text: str) -> tuple[StagePass, ...]:
    try:
        specs = list(parse_pipeline(",".join(filter(None, map(str.strip, text.split(","))))))
    except ArgSpecParseError as error:
        raise UsageError(
            f"cannot read the pass list '{text}'; separate names with commas"
        ) from error
    passes = []
    for spec in specs:
        try:
            passes.append(as_step(find_pass(spec.name).from_spec(spec)))
        except ValueError as error:
            raise UsageError(f"wrong options for the pass '{spec.name}': {error}") from error
    return tuple(passes)


@dataclass(frozen=True)
class Pipeline:
    passes: tuple[StagePass, ...]
    target: Target
    timed: bool = False
    observers: tuple[Observer, ...] = ()

    @staticmethod
    def of(
        passes: int | str | Sequence[object],
        target: Target,
        timed: bool = False,
        memory: Memory | None = None,
    ) -> Pipeline:
        """From a level, from names with commas between, or from a list of names and passes."""
        if isinstance(passes, int):
            names = level_passes(target.backend().levels, passes)
            passes = [name for name in names if memory is None or name not in FOR_CACHES]
        steps: list[StagePass] = []
        for item in [passes] if isinstance(passes, str) else passes:
            steps += parse_passes(item) if isinstance(item, str) else [as_step(item)]
        fitted = (
            step.for_family(target.machine.dot) if isinstance(step, FamilyPass) else step
            for step in steps
        )
        placed = Pipeline(tuple(fitted), target)._placed(Stage.NN)
        if memory is None:
            return Pipeline(placed, target, timed)
        others = tuple(step for step in placed if not isinstance(step, TileMemoryPass))
        return Pipeline(others, target, timed)._before_scheduling(
            [TileMemoryPass(**asdict(memory))]
        )

    def with_schedules(self, schedules: Mapping[str, str]) -> Pipeline:
        """Each kernel, given by its name or by a source node's, gets the user's schedule."""
        return self._before_scheduling([SetSchedulePass(*item) for item in schedules.items()])

    def _before_scheduling(self, steps: Sequence[StagePass]) -> Pipeline:
        is_late = (
            step.name in ("schedule", "apply-schedules") or self.stage_after(step) > Stage.LOOP
            for step in self.passes
        )
        at = [*is_late, True].index(True)
        return replace(self, passes=(*self.passes[:at], *steps, *self.passes[at:]))

    def named_stage(self, module: ModuleOp) -> Stage:
        """The stage that the conversions named in the list lead to."""
        return max([Stage.of(module), *map(self.stage_after, filter(_converts, self.passes))])

    def stage_after(self, step: StagePass) -> Stage:
        if not step.converts:
            return step.stage
        if step.name not in (conversion.name for conversion in self._conversions):
            raise UsageError(f"'{step.name}' is not for {self.target.name}; give its --target")
        return self._stages[self._stages.index(step.stage) + 1]

    def __str__(self) -> str:
        return ",".join(str(step.spec()) for step in self.passes)

    def cut_at_lowering(self) -> tuple[Pipeline, Pipeline]:
        """The graph passes at the head of the list, and the rest."""
        lowers = (step.converts or step.stage > Stage.NN for step in self.passes)
        return self._cut([*lowers, True].index(True))

    def cut_at_scheduling(self, module: ModuleOp) -> tuple[Pipeline, Pipeline]:
        """The passes before `schedule`, and the rest."""
        if SchedulePass() not in self.passes or Stage.of(module) > Stage.LOOP:
            raise UsageError("there are no schedules to tune; use -O2, -O3 or the pass 'schedule'")
        return self._cut(self.passes.index(SchedulePass()))

    def steps(self, start: Stage, goal: Stage) -> list[StagePass]:
        """The passes that take a module to `goal`, with the conversions that they imply.

        Passes for stages before `start` or past `goal` are left out.
        """
        if goal < start:
            raise UsageError(f"the module is at the {start} stage and cannot go back to {goal}")
        steps: list[StagePass] = []
        stage = start
        for step in self._placed(start):
            if step.stage < start or self.stage_after(step) > goal:
                continue
            if step.stage < stage:
                raise UsageError(
                    f"'{step.name}' works on {step.stage}, so it must come earlier in the list"
                )
            steps += [*self._way(stage, step.stage), step]
            stage = self.stage_after(step)
        return steps + self._way(stage, goal)

    def run(self, module: ModuleOp, goal: Stage, observers: Sequence[Observer] = ()) -> None:
        self.apply(self.steps(Stage.of(module), goal), module, observers)

    def apply(
        self, steps: Sequence[StagePass], module: ModuleOp, observers: Sequence[Observer] = ()
    ) -> None:
        """Run just these steps."""
        context = new_context()
        for step in steps:
            let_forks_pass()
            if isinstance(step, MachinePass):
                machine = loop.MachineAttr(self.target.machine)
                module.attributes.setdefault(MACHINE_ATTRIBUTE, machine)
            with ExitStack() as watching:
                for observer in (*observers, *self.observers):
                    watching.enter_context(observer(step, module))
                step.apply(context, module)

    def _placed(self, start: Stage) -> tuple[StagePass, ...]:
        """The passes, with each that names no stage given the one at its place in the list."""
        first = min([start, *(x.stage for x in self.passes if not fits_any_stage(x))])
        placed: list[StagePass] = []
        for step in self.passes:
            if fits_any_stage(step):
                step = step.at(self.stage_after(placed[-1]) if placed else first)
            placed.append(step)
        return tuple(placed)

    def _cut(self, at: int) -> tuple[Pipeline, Pipeline]:
        return replace(self, passes=self.passes[:at]), replace(self, passes=self.passes[at:])

    @property
    def _conversions(self) -> Sequence[StagePass]:
        return self.target.backend().conversions(self.timed)

    @property
    def _stages(self) -> list[Stage]:
        return [*(step.stage for step in self._conversions), self.target.backend().last_stage]

    def _way(self, start: Stage, goal: Stage) -> list[StagePass]:
        for stage in (start, goal):
            if stage not in self._stages:
                raise UsageError(f"the target {self.target.name} has no {stage} stage")
        return [step for step in self._conversions if start <= step.stage < goal]


def _converts(step: StagePass) -> bool:
    return step.converts
