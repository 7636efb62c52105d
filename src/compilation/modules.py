"""Working on a module without generating code: loading, saving, optimizing and evaluating it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import ENTROPY
from nnopt.abi.entropy import draw_entropy
from nnopt.compilation.readers import ONE_MODEL, read
from nnopt.compilation.readers import Reading as Reading
from nnopt.compilation.variants import specializing_model
from nnopt.dialects import nn, storage
from nnopt.dialects.functions import is_one_model
from nnopt.dialects.nn.encodings import describe_tensors
from nnopt.dialects.nn.interpreter.reference import evaluate_graph
from nnopt.dialects.nn.labels import labels_for
from nnopt.dialects.nn.state import states_of
from nnopt.errors import UsageError
from nnopt.names import Outputs
from nnopt.options import Fixed, choose_passes
from nnopt.passes.instrumentation import Observer, PassLog, timing
from nnopt.passes.manager import Pipeline
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import bind_inputs
from nnopt.runtime.labels import with_labels
from nnopt.runtime.state import carrying_state
from nnopt.sources.resolved import ResolvedSource, resolve
from nnopt.targets.signatures import input_specs
from nnopt.targets.target import Target


def load(
    source: ResolvedSource,
    fixed: Fixed,
    observers: Sequence[Observer] = (),
    reading: Reading = ONE_MODEL,
) -> ModuleOp:
    with timing("import", observers):
        model = read(source, fixed, observers=observers, reading=reading)
        return model if isinstance(model, ModuleOp) else model.plain_module(reading.has_heap)


def save(module: ModuleOp, path: Path) -> None:
    if not isinstance(module, ModuleOp):
        raise UsageError("save takes a module; a compiled model has a `save` method of its own")
    if path.suffix.lower() == ".onnx":
        from nnopt.exporters.onnx import save_model

        save_model(module if is_one_model(module) else load(resolve(module), Fixed.checked()), path)
    elif path.suffix.lower() == ".mlir":
        storage.save(module, path)
    else:
        raise UsageError(f"a module is saved as an .mlir or .onnx file, not as {path.name}")


def optimize(
    module: ModuleOp, passes: str | Sequence[object], target: Target, summary: bool
) -> list[dict[str, Any]] | None:
    if not isinstance(module, ModuleOp):
        raise UsageError("optimize takes a module; call nnopt.load first")
    pipeline, log = Pipeline.of(choose_passes(passes), target), PassLog()
    pipeline.run(module, pipeline.reached_stage(module), [log] if summary else [])
    return log.records if summary else None


def reference_model(source: ResolvedSource, fixed: Fixed) -> Model:
    given = source.given
    if isinstance(given, ModuleOp) and fixed == Fixed.checked() and is_one_model(given):
        return _evaluated(given)  # It is only read, so it needs no copy.
    frontend = read(source, fixed)
    if isinstance(frontend, ModuleOp):
        return _evaluated(frontend)
    first = frontend.try_plain_import()
    if (module := frontend.sole_module(first)) is not None and states_of(module):
        return _evaluated(module)
    return specializing_model(frontend, lambda module, key: _evaluated_step(module), 1, first)


def _evaluated(module: ModuleOp) -> Model:
    return carrying_state(_evaluated_step(module), states_of(module))


def _evaluated_step(module: ModuleOp) -> Model:
    step = _Evaluated(module)
    return with_labels(step, labels_for(module, step.outputs))


class _Evaluated(Model):
    def __init__(self, module: ModuleOp) -> None:
        self._graph, self.inputs = nn.Graph.of(module), input_specs(module)
        types = {name: nn.type_of(value) for name, value in self._graph.outputs.items()}
        self.outputs = tuple(describe_tensors(module, "output", types))
        self.kernels, self.threads = (), 1

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        arrays, sizes = bind_inputs(self.inputs, inputs)
        outputs = evaluate_graph(self._graph, arrays, {**sizes, ENTROPY: draw_entropy()})
        return Outputs(zip(self._graph.outputs, outputs, strict=True))
