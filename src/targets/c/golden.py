"""The golden vectors of a self-test: what the simulation gives for each layer of a program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from nnopt.dialects import loop, nn
from nnopt.dialects.dtypes import Array
from nnopt.dialects.nn.reference import evaluate_graph, evaluate_steps
from nnopt.dialects.stages import StagePass
from nnopt.lowering.nn_to_loop import NnToLoopPass
from nnopt.runtime.inputs import bind_inputs, varied_inputs
from nnopt.targets.signatures import feedback_of

FRAMES = 3
"""How many runs in a row are stored for a model with state."""


@dataclass(frozen=True)
class Golden:
    """One run of the simulation. A layer inside control flow has no single result."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    layers: Sequence[Array | None] = ()


class Recorder:
    """Watches a model's passes. The outputs come from the model as given, before any of them.

    Layers exist only after the graph passes. Their results are noted by buffer, which stays the
    same value when later passes merge or move the calls.
    """

    def __init__(self, module: ModuleOp, inputs: Mapping[str, object]) -> None:
        """`inputs` are those of the first frame."""
        graph, feedback = nn.Graph.of(module), feedback_of(module)
        arrays, _ = bind_inputs(feedback.inputs, inputs)
        first = {spec.name: x for spec, x in zip(feedback.inputs, arrays, strict=True)}
        count = FRAMES if feedback.states else 1
        frames = [varied_inputs(feedback.inputs, first, number) for number in range(count)]

        def step(given: Mapping[str, Array]) -> dict[str, Array]:
            results = evaluate_graph(graph, [given[name] for name in graph.inputs], {})
            return dict(zip(graph.outputs, results, strict=True))

        self._step_inputs, self._frames = list[list[Array]](), list[Golden]()
        for frame, (given, results) in zip(frames, feedback.steps(step, frames), strict=True):
            self._step_inputs.append([given[name] for name in graph.inputs])
            self._frames.append(Golden([*frame.values()], [*feedback.outputs(results).values()]))
        self._results: list[dict[SSAValue, Array]] = [{} for _ in frames]

    @contextmanager
    def watch(self, step: StagePass, module: ModuleOp) -> Iterator[None]:
        if not isinstance(step, NnToLoopPass):
            yield
            return
        graph = nn.Graph.of(module)
        graph.remove_unused()
        results = [_layer_results(graph, inputs) for inputs in self._step_inputs]
        yield
        calls = (op for op in loop.ProgramOp.within(module).body.ops if isinstance(op, loop.CallOp))
        buffers = [call.args[-1] for call in calls]
        self._results = [dict(zip(buffers, arrays, strict=True)) for arrays in results]

    def golden(self, module: ModuleOp) -> list[Golden]:
        """Each frame's vectors, for a module at the end of the loop stage."""
        program = loop.ProgramOp.within(module)
        buffers = [x.args[-1] if x.parent_op() is program else None for x in program.calls]
        return [
            replace(frame, layers=[None if x is None else results.get(x) for x in buffers])
            for frame, results in zip(self._frames, self._results, strict=True)
        ]


def _layer_results(graph: nn.Graph, inputs: Sequence[Array]) -> list[Array]:
    return [
        arrays[0]
        for op, arrays in evaluate_steps(graph, inputs)
        if isinstance(op, nn.TensorOp | nn.FusedOp)
        and not isinstance(op, nn.ConstantOp | nn.ReshapeOp)
        and arrays[0].size
    ]
