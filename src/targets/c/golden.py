"""The golden vectors of a self-test: what the simulation gives for each layer of a program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from nnopt.dialects import loop, nn
from nnopt.dialects.dots import I16
from nnopt.dialects.dtypes import F32, F64, U8, Array
from nnopt.dialects.nn.interpreter.reference import evaluate_graph, evaluate_steps
from nnopt.dialects.stages import StagePass
from nnopt.lowering.nn_to_loop import NnToLoopPass
from nnopt.runtime.inputs import bind_inputs, varied_inputs
from nnopt.targets.c.error_scales import Spreads, scale_exponents, spreads_of
from nnopt.targets.signatures import feedback_of

FRAMES = 3
"""A model with state stores this many runs in a row."""


@dataclass(frozen=True)
class Vector:
    """A tensor of the simulation, and how far rounding can move each element, if that is known."""

    values: Array
    spread: Array | None = None

    def stored(self) -> Array:
        """Give the values as bytes. Floats are followed by a byte for each one's tolerance."""
        parts = [self.values]
        if self.values.dtype in (F32, F64):
            parts.append(scale_exponents(self.values, self.spread))
        return np.frombuffer(b"".join(part.tobytes() for part in parts), U8)


@dataclass(frozen=True)
class Golden:
    """One run of the simulation. A layer inside control flow has no single result."""

    inputs: Sequence[Vector]
    outputs: Sequence[Vector]
    layers: Sequence[Vector | None] = ()
    is_coarse: bool = False
    """Whether float products run in int16, and so round more than the simulation's."""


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
            spreads = _layers(graph, self._step_inputs[-1])[1]
            shown = feedback.outputs(results).items()
            outputs = [Vector(x, spreads.get(graph.outputs[name])) for name, x in shown]
            self._frames.append(Golden([*map(Vector, frame.values())], outputs))
        self._output_names = list(feedback.outputs(results))
        self._results: list[dict[SSAValue, Vector | None]] = [{} for _ in frames]

    @contextmanager
    def watch(self, step: StagePass, module: ModuleOp) -> Iterator[None]:
        if not isinstance(step, NnToLoopPass):
            yield
            return
        graph = nn.Graph.of(module)
        graph.dce()
        results, is_coarse = [], _scales_rows(graph)
        for number, inputs in enumerate(self._step_inputs):
            layers, spreads = _layers(graph, inputs)
            results.append(layers)
            # An output has the rounding of the simulation before the passes, and of the code after.
            later = (spreads.get(graph.outputs[name]) for name in self._output_names)
            outputs = list(map(_widened, self._frames[number].outputs, later))
            self._frames[number] = replace(
                self._frames[number], outputs=outputs, is_coarse=is_coarse
            )
        yield
        calls = (op for op in loop.ProgramOp.within(module).body.ops if isinstance(op, loop.CallOp))
        buffers = [call.args[-1] for call in calls]
        self._results = [dict(zip(buffers, arrays, strict=True)) for arrays in results]

    def golden(self, module: ModuleOp) -> list[Golden]:
        """Give each frame's test vectors, for a module at the end of the loop stage."""
        program = loop.ProgramOp.within(module)
        buffers = [x.args[-1] if x.parent_op() is program else None for x in program.calls]
        return [
            replace(frame, layers=[None if x is None else results.get(x) for x in buffers])
            for frame, results in zip(self._frames, self._results, strict=True)
        ]


def _widened(vector: Vector, spread: Array | None) -> Vector:
    if vector.spread is None or spread is None or spread.shape != vector.spread.shape:
        return Vector(vector.values)
    return Vector(vector.values, np.maximum(vector.spread, spread))


def _layers(graph: nn.Graph, inputs: Sequence[Array]) -> tuple[list[Vector | None], Spreads]:
    """Scaled rows have no vector, as the order of a float sum decides their integers."""
    steps = evaluate_steps(graph, inputs)
    spreads, is_coarse = spreads_of(graph, inputs, steps), _scales_rows(graph)
    layers = [
        None if is_coarse and arrays[0].dtype == I16 else Vector(arrays[0], spreads.get(op.result))
        for op, arrays in steps
        if isinstance(op, nn.TensorOp | nn.FusedOp)
        and not isinstance(op, nn.ConstantOp | nn.ReshapeOp)
        and nn.type_of(op.result).size != 0
    ]
    return layers, spreads


def _scales_rows(graph: nn.Graph) -> bool:
    return any(isinstance(op, nn.ScaleRowsOp) for op in graph.block.walk())
