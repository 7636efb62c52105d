"""The functions that `nnopt` exports."""

from __future__ import annotations

import copy
import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import nn, storage
from nnopt.dialects.nn.reference import evaluate_graph
from nnopt.dialects.nn.signature import Specialization, describe_tensor
from nnopt.dialects.stages import Stage
from nnopt.errors import InputError, ModelError, UsageError
from nnopt.importers.sniff import Format, sniff, text_encoding
from nnopt.progress import progress_display
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import bind_inputs
from nnopt.targets.cpu import Cpu, find_cpu, usable_cores
from nnopt.targets.jit import input_specs, load_in_process
from nnopt.targets.pipeline import Pipeline, level_passes

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | ModuleOp"

MAX_THREADS = 1024


def load(
    source: Source,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
) -> ModuleOp:
    """Read a model into a new module in the `nn` dialect.

    `shapes` fixes the shapes of inputs, and `dims` fixes dimensions by name. `outputs` chooses
    the tensors to compute; in an ONNX model they may be any of its tensors.
    """
    fixed = _specialization(shapes, dims, outputs)
    model, path = _read(source)
    if isinstance(model, ModuleOp):
        return _specialized(model, fixed)

    from nnopt.importers.onnx import Givens, import_model

    return import_model(model, path, fixed, Givens()).module


def optimize(module: ModuleOp, passes: str | Sequence[str]) -> None:
    """Run passes, given as a list or separated by commas, on a module in place."""
    if not isinstance(module, ModuleOp):
        raise UsageError("optimize takes a module; call nnopt.load first")
    pipeline = Pipeline.parse(passes)
    goal = max([pipeline.named_stage(module), *(step.stage for step in pipeline.passes)])
    pipeline.run(module, goal, choose_cpu("cpu", None).machine)


def evaluate(module: Source, inputs: Mapping[str, object]) -> dict[str, Any]:
    """Run a model with NumPy, op by op, generating no code: the reference for compiled models."""
    if isinstance(module, ModuleOp):
        return _Evaluated(module).run(inputs)
    return _build(module, Specialization(), _Evaluated, threads=1).run(inputs)


class _Evaluated(Model):
    def __init__(self, module: ModuleOp) -> None:
        self._graph, self.inputs = nn.Graph.of(module), input_specs(module)
        outputs = self._graph.outputs.items()
        self.outputs = tuple(describe_tensor(name, nn.type_of(value)) for name, value in outputs)
        self.kernels, self.threads = (), 1

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        outputs = evaluate_graph(self._graph, *bind_inputs(self.inputs, inputs))
        return dict(zip(self._graph.outputs, outputs, strict=True))


def compile(
    source: Source,
    opt_level: int = 3,
    target: str = "cpu",
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    passes: str | Sequence[str] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
) -> Model:
    """Compile a model to native code. `passes`, if given, takes the place of `opt_level`."""
    level = level_passes(_whole_number(opt_level, "opt_level"))
    pipeline = Pipeline.parse(level if passes is None else passes)
    cpu = choose_cpu(target, threads)
    cpu.check_runs_here()

    def build(module: ModuleOp) -> Model:
        with progress_display() as progress, _collector_paused():
            pipeline.run(module, Stage.LLVM, cpu.machine, progress)
            progress("machine code")
            return load_in_process(module, cpu)

    with progress_display() as progress, _collector_paused():
        progress("load")
        return _build(source, _specialization(shapes, dims, outputs), build, cpu.machine.threads)


def _read(source: Source) -> tuple[ModuleOp | onnx.ModelProto, Path | None]:
    if isinstance(source, ModuleOp):
        return source.clone(), None
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if source == "-":
        return _parse(sys.stdin.buffer.read(), "<stdin>", Path()), None
    if path is not None and sniff(path) == Format.MLIR:
        return _parse(path.read_bytes(), str(path), path.parent), path

    import onnx  # Slow to load, and an .mlir file does not need it.

    from nnopt.importers.onnx import read_model

    model = source if path is None else read_model(path)
    if not isinstance(model, onnx.ModelProto):
        kinds = "a path, an onnx.ModelProto or a module"
        raise UsageError(f"a model is {kinds}, not {type(source).__name__}")
    return model, path


def _build(
    source: Source, fixed: Specialization, build: Callable[[ModuleOp], Model], threads: int
) -> Model:
    model, path = _read(source)
    if isinstance(model, ModuleOp):
        return build(_specialized(model, fixed))

    from nnopt.variants import VariantModel, import_plain

    first = import_plain(model, path, fixed)
    if not isinstance(first, ModuleOp):
        # Later cases are imported from it, so it must not be one that the caller may change.
        return VariantModel(
            model if path else copy.deepcopy(model), path, fixed, build, threads, first
        )
    del model  # It holds a second copy of the weights.
    return build(first)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Lowering makes objects by the hundred thousand, and each collection would scan them all."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def choose_cpu(target: str, threads: int | None) -> Cpu:
    count = usable_cores() if threads is None else _whole_number(threads, "threads")
    if not 1 <= count <= MAX_THREADS:
        raise UsageError(f"the number of threads is 1 to {MAX_THREADS}, not {count}")
    return find_cpu(target).with_threads(count)


def _whole_number(value: object, what: str) -> int:
    if not isinstance(value, Integral):
        raise UsageError(f"{what} must be a whole number, not {value!r}")
    return int(value)


def _specialization(
    shapes: Mapping[str, Sequence[int]] | None,
    dims: Mapping[str, int] | None,
    outputs: Sequence[str] | None,
) -> Specialization:
    def size(value: object, name: str) -> int:
        number = _whole_number(value, f"a size of '{name}'")
        if number < 0:
            raise InputError(f"a size of '{name}' cannot be {number}")
        return number

    def shape(value: object, name: str) -> tuple[int, ...]:
        if not isinstance(value, Iterable):
            raise UsageError(f"shapes must give '{name}' a tuple of sizes, not {value!r}")
        return tuple(size(entry, name) for entry in value)

    if not all(given is None or isinstance(given, Mapping) for given in (shapes, dims)):
        raise UsageError("shapes and dims are dicts, as in shapes={'input': (1, 3, 224, 224)}")
    if outputs is not None and not outputs:
        raise UsageError("outputs must name at least one output")
    return Specialization(
        {name: shape(value, name) for name, value in (shapes or {}).items()},
        {name: size(value, name) for name, value in (dims or {}).items()},
        [outputs] if isinstance(outputs, str) else outputs,
    )


def _parse(data: bytes, name: str, folder: Path) -> ModuleOp:
    try:
        text = data.decode(text_encoding(data))
    except UnicodeDecodeError as error:
        raise ModelError(f"{name} is damaged, or is not MLIR: it is not UTF-8 text") from error
    return storage.parse(text.replace("\r\n", "\n"), name, folder)


def _specialized(module: ModuleOp, fixed: Specialization) -> ModuleOp:
    if fixed != Specialization():
        if Stage.of(module) != Stage.NN:
            raise UsageError("shapes and outputs can be chosen only in the nn stage")
        fixed.apply(nn.Graph.of(module))
    return module
