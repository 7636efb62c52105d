"""Finding TensorFlow 1's loops, and making a While step of each.

A loop is a frame. Each variable takes this path, and what does not vary has just an Enter:

    Enter -> Merge -> Switch(LoopCond) -> Exit
               ^        '-> the body -> NextIteration -.
               '---------------------------------------'
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nnopt.errors import ModelError
from nnopt.importers.diagnostics import blaming
from nnopt.importers.tensorflow.structure import Body, GraphStep, Port, Steps

INSIDE_LOOP = "LoopVariable"
"""The op of a step that is a parameter of a loop's body, and has no value anywhere else."""

_ARITIES = {"Enter": 1, "Exit": 1, "NextIteration": 1, "LoopCond": 1, "Switch": 2}


def kind_of(step: GraphStep) -> str:
    """The op, of which there is also a form for references to variables."""
    return step.op.removeprefix("Ref")


@dataclass(frozen=True)
class _Variable:
    enter: GraphStep
    inside: GraphStep
    """The variable's Merge, or its Enter if it has no Merge."""
    following: Port


def with_loops(steps: Steps) -> Steps:
    frames: dict[bytes, list[GraphStep]] = defaultdict(list)
    readers: dict[Port, list[GraphStep]] = defaultdict(list)
    for step in steps.values():
        if len(step.inputs) != _ARITIES.get(kind_of(step), len(step.inputs)):
            with blaming(step.name, step.op):
                raise ModelError(f"it cannot have {len(step.inputs)} inputs")
        if kind_of(step) == "Enter" and step.node is not None:
            name = step.node.attr.get("frame_name")
            frames[b"" if name is None else name.s].append(step)
        elif kind_of(step) in ("Merge", "Switch", "Exit") and step.inputs:
            for port in step.inputs if kind_of(step) == "Merge" else step.inputs[:1]:
                readers[port].append(step)
    result = dict(steps)
    for enters in frames.values():
        with blaming(enters[0].name, enters[0].op):
            replacements = list(_Frame(steps, readers, enters).steps_in(result))
        result.update({step.name: step for step in replacements})
    return result


@dataclass(frozen=True)
class _Frame:
    steps: Steps
    readers: dict[Port, list[GraphStep]]
    enters: Sequence[GraphStep]

    def steps_in(self, graph: Steps) -> Iterator[GraphStep]:
        """The replacements for the frame's own nodes. The While takes the LoopCond's name."""
        variables = [variable for enter in self.enters for variable in self._variables(enter)]
        switches = [(n, x) for n, v in enumerate(variables) for x in self._switches(v.inside)]
        for variable in variables:
            yield GraphStep(variable.inside.name, INSIDE_LOOP, ())
        conditions = {switch.inputs[1].step for _, switch in switches}
        if not conditions:
            return  # Nothing leaves the loop, so nothing needs it.
        if len(conditions) > 1:
            raise ModelError("its frame has more than one LoopCond")
        condition = self.steps[conditions.pop()]
        parameters = tuple(Port(variable.inside.name) for variable in variables)
        yield GraphStep(
            condition.name,
            "While",
            tuple(variable.enter.inputs[0] for variable in variables),
            tuple(name for enter in self.enters for name in enter.controls),
            bodies={
                "cond": Body(graph, parameters, condition.inputs),
                "body": Body(graph, parameters, tuple(x.following for x in variables)),
            },
        )
        for position, switch in switches:
            yield GraphStep(switch.name, "IdentityN", (parameters[position],) * 2)
            for leave in self._readers(switch, "Exit"):
                yield GraphStep(leave.name, "IdentityN", (Port(condition.name, position),))

    def _variables(self, enter: GraphStep) -> Iterator[_Variable]:
        merged = False
        for merge in self._readers(enter, "Merge"):
            if back := [x for x in merge.inputs if self._is(x, "NextIteration")]:
                merged = True
                yield _Variable(enter, merge, self.steps[back[0].step].inputs[0])
        if not merged:
            yield _Variable(enter, enter, Port(enter.name))

    def _switches(self, step: GraphStep) -> list[GraphStep]:
        return [x for x in self._readers(step, "Switch") if self._is(x.inputs[1], "LoopCond")]

    def _readers(self, step: GraphStep, kind: str) -> list[GraphStep]:
        return [x for x in self.readers.get(Port(step.name), ()) if kind_of(x) == kind]

    def _is(self, port: Port, kind: str) -> bool:
        return port.step in self.steps and kind_of(self.steps[port.step]) == kind
