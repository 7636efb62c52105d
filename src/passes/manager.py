"""The pass manager: it runs a list of passes, with the lowering passes that the list implies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import takewhile

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from nnopt.dialects import functions, index, loop
from nnopt.dialects.nn.typical_sizes import complete_typical_sizes, typical_sizes
from nnopt.dialects.stages import Stage, StagePass, new_context
from nnopt.errors import UsageError
from nnopt.lowering.kernel_stream import StreamingPass, kernels_of
from nnopt.lowering.machine_pass import MACHINE_ATTRIBUTE, MachinePass
from nnopt.lowering.schedules.choose import SchedulePass
from nnopt.lowering.schedules.outside_rules import ScheduleRule
from nnopt.lowering.schedules.overrides import SetSchedulePass
from nnopt.machine import Memory
from nnopt.options import Options
from nnopt.passes.instrumentation import IrPrinter, Observer
from nnopt.passes.pipelines import FOR_CACHES, last_stage, lowering_passes, shortened
from nnopt.passes.registry import as_step, find_pass, fits_any_stage, is_instance, level_passes
from nnopt.support.forks import let_forks_pass
from nnopt.targets.target import Target


def run_passes(
    steps: Iterable[StagePass], module: ModuleOp, observers: Sequence[Observer] = ()
) -> None:
    context = new_context()
    for step in steps:
        let_forks_pass()
        with ExitStack() as watching:
            for observer in observers:
                watching.enter_context(observer(step, module))
            if step.converts and step.stage == Stage.NN:
                functions.separate(module)
            if fits_any_stage(step):  # A plain xDSL pass sees the whole module, as it would there.
                step.apply(context, module)
            else:
                functions.for_each(module, partial(_apply_with_hints, step, context))


def _apply_with_hints(step: StagePass, context: Context, module: ModuleOp) -> None:
    is_graph = step.stage == Stage.NN
    with index.using_hints((complete_typical_sizes if is_graph else typical_sizes)(module)):
        step.apply(context, module)


def _with_hints(
    kernels: Iterator[loop.KernelOp], hints: Mapping[str, int]
) -> Iterator[loop.KernelOp]:
    """The hints are in force for the passes, and not for whoever takes the kernels."""
    while True:
        let_forks_pass()
        with index.using_hints(hints):
            kernel = next(kernels, None)
        if kernel is None:
            return
        yield kernel


def with_required(steps: Iterable[StagePass]) -> list[StagePass]:
    """Put before each pass the ones that it requires, unless they are there already."""
    complete: list[StagePass] = []
    for step in steps:
        complete += [*_still_to_run(step.requires(), complete), step]
    return complete


def _still_to_run(wanted: Sequence[StagePass], done: list[StagePass]) -> Sequence[StagePass]:
    """Drop the passes at the head of `wanted` that have just run."""
    overlaps = (n for n in range(1, len(wanted) + 1) if list(wanted[:n]) == done[-n:])
    return wanted[max(overlaps, default=0) :]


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
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(f"wrong options for the pass '{spec.name}': {error}") from error
    return tuple(passes)


@dataclass(frozen=True)
class Pipeline:
    passes: tuple[StagePass, ...]
    target: Target
    timed: bool = False
    observers: tuple[Observer, ...] = ()
    overrides: tuple[StagePass, ...] = ()
    """The passes that came from the option `schedules`, which an artifact stores apart."""
    takes_shortcuts: bool = False

    @staticmethod
    def of(
        passes: int | str | Sequence[object], target: Target, memory: Memory | None = None
    ) -> Pipeline:
        """Build it from a level, from comma-separated names, or from a list of names and passes."""
        if isinstance(passes, int):
            names = level_passes(target, passes)
            passes = [name for name in names if memory is None or name not in FOR_CACHES]
        steps: list[StagePass] = []
        for item in [passes] if isinstance(passes, str) else passes:
            steps += parse_passes(item) if isinstance(item, str) else [as_step(item)]
        fitted = tuple(step.for_machine(target.machine) for step in steps)
        placed = Pipeline(fitted, target)._placed(Stage.NN)
        if memory is None:
            return Pipeline(placed, target)
        from nnopt.lowering.scratchpad.tile_memory import TileMemoryPass

        others = tuple(step for step in placed if not isinstance(step, TileMemoryPass))
        return Pipeline(others, target)._before_scheduling([TileMemoryPass(**asdict(memory))])

    @staticmethod
    def for_options(options: Options) -> Pipeline:
        named = Pipeline.of(options.passes, options.target, options.memory)
        overrides = tuple(SetSchedulePass(*item) for item in options.schedules.items())
        passes = named._before_scheduling(overrides).passes
        return Pipeline(passes, options.target, options.timed, options.observers, overrides)

    @property
    def last_stage(self) -> Stage:
        return last_stage(self.target)

    def for_code(self) -> Pipeline:
        """Say that only machine code is wanted, so that IR which nobody prints need not be made."""
        prints = any(isinstance(observer, IrPrinter) for observer in self.observers)
        return replace(self, takes_shortcuts=not prints)

    def _before_scheduling(self, steps: Sequence[StagePass]) -> Pipeline:
        is_late = (
            step.name in ("schedule", "apply-schedules")
            or is_instance(step, ScheduleRule)
            or self.stage_after(step) > Stage.LOOP
            for step in self.passes
        )
        at = [*is_late, True].index(True)
        return replace(self, passes=(*self.passes[:at], *steps, *self.passes[at:]))

    def named_stage(self, module: ModuleOp) -> Stage:
        """Give the stage that the conversions named in the list lead to."""
        return max([Stage.of(module), *(self.stage_after(x) for x in self.passes if x.converts)])

    def reached_stage(self, module: ModuleOp) -> Stage:
        """Give the earliest stage at which every pass in the list has run."""
        return max([self.named_stage(module), *(step.stage for step in self.passes)])

    def stage_after(self, step: StagePass) -> Stage:
        if not step.converts:
            return step.stage
        if step.name not in (conversion.name for conversion in self._lowering):
            raise UsageError(f"'{step.name}' is not for {self.target.name}; give its --target")
        return self._stages[self._stages.index(step.stage) + 1]

    def __str__(self) -> str:
        named = (x for x in self.passes if not any(x is given for given in self.overrides))
        return ",".join(str(step.spec()) for step in named)

    def cut_at_lowering(self) -> tuple[Pipeline, Pipeline]:
        """Split the list after the graph passes at its head."""
        lowers = (step.converts or step.stage > Stage.NN for step in self.passes)
        return self._cut([*lowers, True].index(True))

    def cut_at_scheduling(self, module: ModuleOp) -> tuple[Pipeline, Pipeline]:
        """Split the list just before `schedule`."""
        if SchedulePass() not in self.passes or Stage.of(module) > Stage.LOOP:
            raise UsageError("there are no schedules to tune; use -O2, -O3 or the pass 'schedule'")
        return self._cut(self.passes.index(SchedulePass()))

    def steps(self, start: Stage, goal: Stage) -> list[StagePass]:
        """List the passes that take a module to `goal`, with the lowering passes among them.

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
            steps += [*_still_to_run(self._way(stage, step.stage), steps), step]
            stage = self.stage_after(step)
        return with_required([*steps, *_still_to_run(self._way(stage, goal), steps)])

    def run(self, module: ModuleOp, goal: Stage, observers: Sequence[Observer] = ()) -> None:
        self.apply(self._steps_to_run(module, goal), module, observers)

    def start(
        self, module: ModuleOp, goal: Stage, observers: Sequence[Observer] = ()
    ) -> Iterator[loop.KernelOp]:
        """Like `run`, but the streaming passes at the end work only as kernels are asked for.

        The module is complete once the iterator ends. That is empty if all has been done already,
        as when the user's observers must see each pass whole.
        """
        steps = self._steps_to_run(module, goal)
        tail = [*takewhile(lambda step: isinstance(step, StreamingPass), reversed(steps))][::-1]
        if self.observers or not functions.is_one_model(module):
            tail = []
        self.apply(steps[: len(steps) - len(tail)], module, observers)
        kernels: Iterable[loop.KernelOp] = kernels_of(module) if tail else ()
        for step in tail:
            assert isinstance(step, StreamingPass)
            self._give_machine(step, module)
            kernels = step.for_machine(self.target.machine).stream(module, kernels)
        return _with_hints(iter(kernels), typical_sizes(module))

    def apply(
        self, steps: Sequence[StagePass], module: ModuleOp, observers: Sequence[Observer] = ()
    ) -> None:
        """Run just these steps."""
        for step in steps:
            self._give_machine(step, module)
            fitted = step.for_machine(self.target.machine)  # It may not have been in the list.
            run_passes([fitted], module, (*observers, *self.observers))

    def _steps_to_run(self, module: ModuleOp, goal: Stage) -> list[StagePass]:
        steps = self.steps(Stage.of(module), goal)
        return shortened(steps, self.timed) if self.takes_shortcuts else steps

    def _give_machine(self, step: StagePass, module: ModuleOp) -> None:
        if is_instance(step, MachinePass):
            machine = loop.MachineAttr(self.target.machine)
            for part in functions.modules_in(module):
                part.attributes.setdefault(MACHINE_ATTRIBUTE, machine)

    def _placed(self, start: Stage) -> tuple[StagePass, ...]:
        """Give each pass that names no stage the stage at its place in the list."""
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
    def _lowering(self) -> list[StagePass]:
        return list(lowering_passes(self.target, self.timed))

    @property
    def _stages(self) -> list[Stage]:
        return [*(step.stage for step in self._lowering if step.converts), self.last_stage]

    def _way(self, start: Stage, goal: Stage) -> list[StagePass]:
        for stage in (start, goal):
            if stage not in self._stages:
                raise UsageError(f"the target {self.target.name} has no {stage} stage")
        return [step for step in self._lowering if start <= step.stage < goal]
