"""The functions that `nnopt` exports."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import nn, storage
from nnopt.dialects.dtypes import Array
from nnopt.dialects.nn.evaluation import evaluate_graph
from nnopt.dialects.nn.signature import Specialization
from nnopt.dialects.stages import Stage
from nnopt.errors import InputError, ModelError, UsageError
from nnopt.importers.sniff import Format, sniff
from nnopt.progress import progress_display
from nnopt.runtime.inputs import bind_inputs
from nnopt.runtime.model import CompiledModel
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
    fixed = _specialization(shapes or {}, dims or {}, outputs)
    if isinstance(source, ModuleOp):
        return _specialized(source.clone(), fixed)
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if source == "-":
        return _specialized(_parse(sys.stdin.buffer.read(), "<stdin>", Path()), fixed)
    if path is not None and sniff(path) == Format.MLIR:
        return _specialized(_parse(path.read_bytes(), str(path), path.parent), fixed)

    import onnx  # Slow to load, and an .mlir file does not need it.

    from nnopt.importers.onnx import import_model, read_model

    model = source if path is None else read_model(path)
    if not isinstance(model, onnx.ModelProto):
        kinds = "a path, an onnx.ModelProto or a module"
        raise UsageError(f"a model is {kinds}, not {type(source).__name__}")
    return import_model(model, path, fixed)


def optimize(module: ModuleOp, passes: str | Sequence[str]) -> None:
    """Run passes, given as a list or separated by commas, on a module in place."""
    pipeline = Pipeline.parse(passes)
    goal = max([pipeline.named_stage(module), *(step.stage for step in pipeline.passes)])
    pipeline.run(module, goal, choose_cpu("cpu", None).machine)


def evaluate(module: Source, inputs: Mapping[str, object]) -> dict[str, Array]:
    """Run a model with NumPy, op by op, generating no code: the reference for compiled models."""
    module = module if isinstance(module, ModuleOp) else load(module)
    graph = nn.Graph.of(module)
    arrays, sizes = bind_inputs(input_specs(module), inputs)
    return dict(zip(graph.outputs, evaluate_graph(graph, arrays, sizes), strict=True))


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
) -> CompiledModel:
    """Compile a model to native code. `passes`, if given, takes the place of `opt_level`."""
    level = level_passes(_whole_number(opt_level, "opt_level"))
    pipeline = Pipeline.parse(level if passes is None else passes)
    cpu = choose_cpu(target, threads)
    cpu.check_runs_here()
    with progress_display() as progress, _collector_paused():
        progress("load")
        module = load(source, shapes=shapes, dims=dims, outputs=outputs)
        pipeline.run(module, Stage.LLVM, cpu.machine, progress)
        progress("machine code")
        return load_in_process(module, cpu)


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
    shapes: Mapping[str, Sequence[int]], dims: Mapping[str, int], outputs: Sequence[str] | None
) -> Specialization:
    def size(value: object, name: str) -> int:
        number = _whole_number(value, f"a size of '{name}'")
        if number < 0:
            raise InputError(f"a size of '{name}' cannot be {number}")
        return number

    return Specialization(
        {name: tuple(size(value, name) for value in shape) for name, shape in shapes.items()},
        {name: size(value, name) for name, value in dims.items()},
        [outputs] if isinstance(outputs, str) else outputs,
    )


def _parse(data: bytes, name: str, folder: Path) -> ModuleOp:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{name} is damaged, or is not MLIR: it is not UTF-8 text") from error
    return storage.parse(text.replace("\r\n", "\n"), name, folder)


def _specialized(module: ModuleOp, fixed: Specialization) -> ModuleOp:
    if fixed != Specialization():
        if Stage.of(module) != Stage.NN:
            raise UsageError("shapes and outputs can be chosen only in the nn stage")
        fixed.apply(nn.Graph.of(module))
    return module
