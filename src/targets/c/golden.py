"""The golden vectors of a self-test: what the simulation gives for each layer of a program."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from nnopt.dialects import loop, nn
from nnopt.dialects.dtypes import Array
from nnopt.dialects.nn.reference import evaluate_graph, evaluate_steps
from nnopt.dialects.stages import StagePass
from nnopt.lowering.nn_to_loop import NnToLoopPass


@dataclass(frozen=True)
class Golden:
    """One run of the simulation. A layer inside control flow has no single result."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    layers: Sequence[Array | None]


class Recorder:
    """Watches a model's passes. The outputs come from the model as given, before any of them.

    Layers exist only after the graph passes. Their results are noted by buffer, which stays the
    same value when later passes merge or move the calls.
    """

    def __init__(self, module: ModuleOp, inputs: Sequence[Array]) -> None:
        self._inputs = inputs
        self._outputs = evaluate_graph(nn.Graph.of(module), inputs, {})
        self._results: dict[SSAValue, Array] = {}

    @contextmanager
    def watch(self, step: StagePass, module: ModuleOp) -> Iterator[None]:
        if not isinstance(step, NnToLoopPass):
            yield
            return
        graph = nn.Graph.of(module)
        graph.remove_unused()
        results = [
            arrays[0]
            for op, arrays in evaluate_steps(graph, self._inputs)
            if isinstance(op, nn.TensorOp | nn.FusedOp)
            and not isinstance(op, nn.ConstantOp | nn.ReshapeOp)
            and arrays[0].size
        ]
        yield
        calls = (op for op in loop.ProgramOp.within(module).body.ops if isinstance(op, loop.CallOp))
        self._results = {call.args[-1]: x for call, x in zip(calls, results, strict=True)}

    def golden(self, module: ModuleOp) -> Golden:
        """For a module at the end of the loop stage."""
        program = loop.ProgramOp.within(module)
        layers = [
            self._results.get(call.args[-1]) if call.parent_op() is program else None
            for call in program.calls
        ]
        return Golden(self._inputs, self._outputs, layers)
