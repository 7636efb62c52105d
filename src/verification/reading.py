"""Imports a source as the one module that is specialized for the given inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import FIRST_RUN, TensorSpec
from nnopt.abi.labels import Labels
from nnopt.compilation.readers import Reading, read
from nnopt.compilation.variants import specializing_model
from nnopt.dialects import nn
from nnopt.dialects.nn.interpreter.reference import evaluate_graph
from nnopt.dialects.nn.labels import declare_labels, labels_for
from nnopt.dialects.nn.signature import describe_tensor
from nnopt.dialects.nn.state import declare_states, states_of
from nnopt.dialects.stages import Stage
from nnopt.errors import UsageError
from nnopt.importers.assumptions import Guards
from nnopt.importers.frontend import Frontend
from nnopt.options import Fixed
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import STRING, bind_inputs, convert
from nnopt.runtime.labels import LabelledModel, with_labels
from nnopt.runtime.state import Feedback, StatefulModel
from nnopt.sources.resolved import ResolvedSource
from nnopt.targets.signatures import input_specs
from nnopt.verification.cases import Case, name_ops
from nnopt.verification.frames import Frames

ChooseInputs = Callable[[Sequence[TensorSpec]], Mapping[str, Any]]


@dataclass(frozen=True)
class Subject:
    source: ResolvedSource
    fixed: Fixed
    case: Case
    given: Mapping[str, Any]
    """The inputs as the source model takes them. The case has one for each item of a sequence."""
    outputs: Sequence[str]
    """The outputs as the source model names them."""
    frames: Frames
    """The first frame. The case and `given` hold its state as ordinary inputs."""
    as_numbers: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict
    """Turns the strings and the maps among a peer's outputs into the case's plain tensors."""


def read_subject(
    source: ResolvedSource, fixed: Fixed, choose: ChooseInputs, has_heap: bool = True
) -> Subject:
    frontend = read(source, fixed, reading=Reading(has_heap=has_heap))
    if isinstance(frontend, ModuleOp):
        if (stage := Stage.of(frontend)) != Stage.NN:
            raise UsageError(f"verifying starts from the nn stage, and this model is at {stage}")
        return _subject_of(source, fixed, frontend, choose)
    first = frontend.try_plain_import(has_heap)
    if (module := frontend.sole_module(first)) is not None and states_of(module):
        return _subject_of(source, fixed, module, choose)
    cases: list[Case] = []
    made: list[Model] = []

    def build(module: ModuleOp, key: object) -> Model:
        made.append(_stand_in(module, cases.append))
        return made[-1]

    model = specializing_model(frontend, build, 1, first)
    given, feedback = dict(choose(model.inputs)), None
    if isinstance(model, StatefulModel):
        given, feedback, model = model.feedback.step_inputs(given, {}), model.feedback, model.step
    outputs = list(model.run(given))
    for spec in (spec for spec in model.inputs if spec.name in given):
        if (value := given[spec.name]) is not None and spec.name not in _not_arrays(frontend):
            given[spec.name] = convert(spec, value)
    frames = _first_frame(cases[-1], feedback)
    return Subject(source, fixed, cases[-1], given, outputs, frames, _numbering(made[-1], given))


def _subject_of(
    source: ResolvedSource, fixed: Fixed, module: ModuleOp, choose: ChooseInputs
) -> Subject:
    cases: list[Case] = []
    stand_in = _stand_in(module, cases.append)
    feedback = Feedback(states_of(module), stand_in.inputs)
    declare_states(module, ())  # A case is one step, so that any part of it can be cut out.
    given = feedback.step_inputs(choose(feedback.inputs), {})
    outputs = list(stand_in.run(given))
    (case,) = cases
    frames = _first_frame(case, feedback)
    return Subject(source, fixed, case, case.inputs, outputs, frames, _numbering(stand_in, given))


def _stand_in(module: ModuleOp, note: Callable[[Case], None]) -> Model:
    """The case works on numbers alone, so that any part of it can be cut out and run."""
    stand_in = _StandIn(module, note)
    labels = labels_for(module, stand_in.outputs)
    declare_labels(module, Labels())
    return with_labels(stand_in, labels)


def _numbering(
    stand_in: Model, given: Mapping[str, Any]
) -> Callable[[Mapping[str, Any]], Mapping[str, Any]]:
    return partial(stand_in.as_numbers, given) if isinstance(stand_in, LabelledModel) else dict


def _first_frame(case: Case, feedback: Feedback | None) -> Frames:
    """An input that decides the model's structure is a constant of the case, and in no frame."""
    known = (
        {spec.name: spec for spec in feedback.step_specs if spec.dtype != STRING}
        if feedback
        else {}
    )
    specs = [known.get(spec.name, spec) for spec in input_specs(case.module)]
    feedback = Feedback(feedback.states if feedback else (), specs)
    return Frames(feedback, [{x.name: case.inputs[x.name] for x in feedback.inputs}])


def _not_arrays(frontend: Frontend) -> list[str]:
    return [x.name for x in frontend.inputs() if x.is_sequence or x.refusal]


class _StandIn(Model):
    """Takes the place of a compiled model, only to learn what that would be given."""

    def __init__(self, module: ModuleOp, note: Callable[[Case], None]) -> None:
        name_ops(module)
        self._module, self._note, self.inputs = module, note, input_specs(module)
        outputs = nn.Graph.of(module).outputs.items()
        self.outputs = tuple(describe_tensor(name, nn.type_of(value)) for name, value in outputs)
        self.kernels, self.threads = (), 1

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        arrays, sizes = bind_inputs(self.inputs, inputs)
        if Guards.of(self._module).claims:  # Only a run shows whether the data fit this module.
            evaluate_graph(nn.Graph.of(self._module), arrays, {**sizes, **FIRST_RUN})
        self._note(
            Case(self._module, {x.name: a for x, a in zip(self.inputs, arrays, strict=True)})
        )
        return {spec.name: np.empty(0, spec.dtype) for spec in self.outputs}
