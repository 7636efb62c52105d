"""The compiler as verification uses it: a few passes at a time, on clones, and past the cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from nnopt.compilation.codegen import make_program
from nnopt.dialects.nn.rounding import Leeway
from nnopt.dialects.stages import Stage, StagePass
from nnopt.passes.manager import Pipeline, with_required
from nnopt.runtime.callable import Model
from nnopt.support.garbage_collection import collector_paused
from nnopt.verification.cases import Arrays, Case
from nnopt.verification.expectation import Difference, check
from nnopt.verification.isolation import run_isolated
from nnopt.verification.loop_evaluation import evaluate_program


@dataclass(frozen=True)
class Compiler:
    pipeline: Pipeline

    @property
    def graph_steps(self) -> list[StagePass]:
        return self.pipeline.steps(Stage.NN, Stage.NN)

    @property
    def later_steps(self) -> list[StagePass]:
        """Returns the passes from the conversion to loops onwards."""
        return self.pipeline.steps(Stage.NN, self.pipeline.last_stage)[len(self.graph_steps) :]

    def after(self, module: ModuleOp, steps: Sequence[StagePass]) -> ModuleOp:
        with collector_paused():
            self.pipeline.apply(steps, result := module.clone())
        return result

    def build(self, module: ModuleOp, steps: Sequence[StagePass]) -> Model:
        """`steps` must include the conversions."""
        return make_program(self.after(module, with_required(steps)), self.pipeline.target).load()

    def evaluated(self, case: Case, module: ModuleOp) -> Arrays:
        """Evaluates in NumPy what the passes have made of a case's module."""
        if Stage.of(module) == Stage.NN:
            return case.on(module).evaluate()
        return evaluate_program(module, *case.bound())

    def check_graph_steps(self, case: Case, steps: Sequence[StagePass]) -> list[Difference]:
        result = self.after(case.module, steps)
        return check(case, Leeway.of(result, steps), case.on(result).evaluate)

    def check_compiled(self, case: Case, steps: Sequence[StagePass]) -> list[Difference]:
        """`steps` start with the conversion to loops."""
        model = self.build(case.module, steps)
        return check(case, Leeway(), lambda: run_isolated(model, case.inputs))
