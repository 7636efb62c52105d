"""The model that `nnopt.compile` makes of a module, an exported program or a `.pt2` file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from nnopt.compat.pytorch import caching, gradients
from nnopt.compat.pytorch.calling import CallingConvention
from nnopt.compat.pytorch.executable import Executable
from nnopt.compat.pytorch.threads import run_beside_pytorch
from nnopt.compat.pytorch.tracing import ModuleTracer, Trace, Tracer, trace_program
from nnopt.errors import InputError, UsageError
from nnopt.importers.pytorch.exporting import export_onnx
from nnopt.importers.pytorch.interface import Interface, user_outputs
from nnopt.importers.pytorch.library import exclusively
from nnopt.importers.pytorch.tensors import read_only_array, to_cuda_tensor, to_tensor
from nnopt.names import Outputs
from nnopt.options import Options
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import checked_names
from nnopt.runtime.measurement import Measurement
from nnopt.support.overwriting import sparing


def compile_pytorch(
    source: Any, examples: object, dynamic_shapes: object, options: Options
) -> TorchModel:
    """`source` is a module if there are examples, and else an exported program or a path."""
    if options.fixed.outputs is not None or options.fixed.state is not None:
        raise UsageError(
            "outputs= and state= would change how a PyTorch model is called; "
            "save it with torch.export.save, and give them with the .pt2 file"
        )
    if examples is not None:
        return TorchModel(ModuleTracer.checked(source, examples, dynamic_shapes), options)
    if isinstance(source, ExportedProgram):
        return TorchModel(partial(trace_program, source), options)
    from nnopt.importers.pytorch.archive import load_program

    path = Path(source).absolute()
    return TorchModel(partial(trace_program, load_program(path)), options, path)


class _Compiled:
    """Holds all that follows from one trace."""

    def __init__(self, trace: Trace, options: Options) -> None:
        program, interface = trace.program, Interface.of(trace.program)

        def export() -> dict[str, Any]:
            made = export_onnx(program, interface)
            return {"onnx": caching.encoded(made.onnx), "updated": made.updated}

        names = [operand.name for operand in interface.operands]
        facts = (names, interface.outputs, interface.dim_names, interface.conditions)
        found = caching.remembered(
            program.graph_module, (*facts, str(program.graph_signature)), export
        )
        self.trace, self.convention = trace, CallingConvention(program, trace.parameters)
        self.outputs, self.updated = interface.outputs, found["updated"]
        self.weights = [trace.weights[x.name] for x in interface.operands if x.is_weight]
        self.inputs = names[len(self.weights) :]  # The weights always come first.
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
        results = (examples.get(x.name) for x in user_outputs(program) if not hasattr(x, "value"))
        self.results = list(results)
        constants = (n for n in range(len(self.weights)) if n not in self.updated)
        onnx = caching.decoded(found["onnx"])
        self.executable = Executable(onnx, names, constants, options, interface.conditions)

    def blank_operands(self) -> list[Any]:
        return [*self.weights, *[None] * len(self.inputs)]


class TorchModel(Model):
    """Is called as its module is, and gives tensors for tensors and arrays for arrays."""

    def __init__(self, tracer: Tracer, options: Options, path: Path | None = None) -> None:
        self._tracer, self._options, self._path = tracer, options, path
        self._compiled = _Compiled(tracer(), options)
        self._describe(self._frozen())

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        compiled = self._current()
        convention = compiled.convention
        return convention.nested(self._run(compiled, convention.flat(args, kwargs)))

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        compiled = self._current()
        results = self._run(compiled, _in_order(inputs, compiled.inputs))
        return Outputs(zip(compiled.outputs, results, strict=True))

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        compiled = self._current()
        operands = [*compiled.weights, *_in_order(inputs, compiled.inputs)]
        model, arrays = compiled.executable.prepare(operands)
        return model.measure(arrays)

    def with_timers(self) -> Model:
        return self._frozen().with_timers()

    def save(self, path: str | os.PathLike[str]) -> None:
        with sparing(self._path):
            self._frozen().save(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._frozen().__reduce__()

    def _frozen(self) -> Model:
        """Give an ordinary model, with the weights as they are now."""
        compiled = self._current()
        return compiled.executable.frozen(compiled.blank_operands())

    def _current(self) -> _Compiled:
        if not self._compiled.trace.is_current():
            with exclusively():
                if not self._compiled.trace.is_current():
                    self._compiled = _Compiled(self._tracer(), self._options)
        return self._compiled

    def _describe(self, model: Model) -> None:
        self.inputs = tuple(x for x in model.inputs if x.name in self._compiled.inputs)
        self.outputs = model.outputs[: len(self._compiled.outputs)]
        self.kernels, self.manifest, self.threads = model.kernels, model.manifest, model.threads
        self._described = model

    def _run(self, compiled: _Compiled, inputs: Sequence[Any]) -> list[Any]:
        operands = [*compiled.weights, *inputs]
        model, arrays = compiled.executable.prepare(operands)
        if model is not self._described:
            self._describe(model)
        for position in compiled.updated:
            _check_updatable(operands, position)
        results = run_beside_pytorch(model, arrays)
        sources = gradients.needing_gradients(operands) if torch.is_grad_enabled() else []
        for position in reversed(compiled.updated):
            _write_back(operands[position], np.asarray(results.pop()), sources)
        if inputs and not any(map(torch.is_tensor, inputs)):
            return list(map(_as_array, results, compiled.results))
        device = next((x.device for x in inputs if getattr(x, "is_cuda", False)), None)
        pairs = zip(results, compiled.results)  # noqa: B905
        return [_as_tensor(x, like, sources, device) for x, like in pairs]


def _in_order(inputs: Mapping[str, object], names: Sequence[str]) -> list[object]:
    inputs = checked_names(inputs, names, names)
    return [inputs[name] for name in names]


def _as_array(array: Any, like: Any) -> Any:
    if not isinstance(like, torch.Tensor):
        return array.item()
    return array.view(f"c{2 * array.itemsize}")[..., 0] if like.is_complex() else array


def _as_tensor(
    array: Any, like: Any, sources: Sequence[torch.Tensor], device: torch.device | None = None
) -> Any:
    if not isinstance(like, torch.Tensor):
        return np.asarray(array).item()
    tensor = to_tensor(array) if device is None else to_cuda_tensor(array, device)
    tensor = torch.view_as_complex(tensor) if like.is_complex() else tensor
    return gradients.guarded(tensor, sources) if sources else tensor


def _check_updatable(operands: Sequence[Any], position: int) -> None:
    """The graph was traced as if an operand that it updates shared its memory with no other."""
    if not torch.is_tensor(updated := operands[position]):
        raise InputError("the model updates an input in place, so that input must be a tensor")
    array = read_only_array(updated)
    others = (x for n, x in enumerate(operands) if n != position and torch.is_tensor(x))
    sharing = (x for x in others if x.untyped_storage() is updated.untyped_storage())
    if any(np.shares_memory(array, read_only_array(x)) for x in sharing):
        raise InputError("the model updates an input in place that overlaps another; clone one")


def _write_back(operand: torch.Tensor, array: Any, sources: Sequence[torch.Tensor]) -> None:
    with torch.inference_mode(operand.is_inference()), torch.no_grad():
        operand.copy_(_as_tensor(array, operand, ()))
    if sources and operand.grad_fn is not None:
        gradients.guard_in_place(operand, sources)
