"""The compiler from end to end: reading a source, running the passes and making a program."""

from __future__ import annotations

import copy
import gc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import TensorSpec
from nnopt.cache.entries import ModelCache, Outline
from nnopt.dialects import nn, storage
from nnopt.dialects.nn.reference import evaluate_graph
from nnopt.dialects.nn.signature import Specialization, describe_tensor
from nnopt.dialects.stages import Stage
from nnopt.errors import ModelError, UsageError
from nnopt.files import Watch, unwatched
from nnopt.importers.sniff import Format, sniff, text_encoding
from nnopt.lowering.schedules.passes import choose_schedules
from nnopt.lowering.schedules.preferences import Preferences
from nnopt.options import Fixed, Options, choose_cpu
from nnopt.progress import progress_display
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import bind_inputs
from nnopt.runtime.model import CompiledModel
from nnopt.sources import STANDARD_INPUT, Serialized, Source, is_proto, path_of
from nnopt.targets.jit import input_specs, make_program
from nnopt.targets.pipeline import Pipeline, Progress, level_passes
from nnopt.targets.tuning import search

if TYPE_CHECKING:
    from onnx import ModelProto

# The ONNX importer is slow to load and an .mlir file does not need it, hence the local imports.


def load(source: Source, fixed: Fixed) -> ModuleOp:
    model = _read(source)
    if isinstance(model, ModuleOp):
        return _specialized(model, _specialization(fixed))

    from nnopt.importers.onnx import Givens, import_model

    return import_model(model, path_of(source), _specialization(fixed), Givens()).module


def read_header(source: Source) -> Mapping[str, Any]:
    """What an ONNX model says of itself. A module says nothing."""
    from nnopt.importers.onnx.header import header_of

    path = path_of(source)
    model = None if path and sniff(path) == Format.MLIR else _read(source)
    return header_of(model) if is_proto(model) else {}


def optimize(module: ModuleOp, passes: str | Sequence[str]) -> None:
    if not isinstance(module, ModuleOp):
        raise UsageError("optimize takes a module; call nnopt.load first")
    pipeline = Pipeline.parse(passes)
    goal = max([pipeline.named_stage(module), *(step.stage for step in pipeline.passes)])
    pipeline.run(module, goal, choose_cpu("cpu", None).machine)


def reference_model(source: Source) -> Model:
    model = source if isinstance(source, ModuleOp) else _read(source)
    if isinstance(model, ModuleOp):
        return _Evaluated(model)

    from nnopt.variants import Family, VariantModel

    family = Family(model, path_of(source), Specialization())
    first = family.usual_case()
    if (module := family.sole_module(first)) is not None and not family.overridable:
        return _Evaluated(module)
    return VariantModel(family, lambda module, case: _Evaluated(module), 1, first)


class _Evaluated(Model):
    def __init__(self, module: ModuleOp) -> None:
        self._graph, self.inputs = nn.Graph.of(module), input_specs(module)
        outputs = self._graph.outputs.items()
        self.outputs = tuple(describe_tensor(name, nn.type_of(value)) for name, value in outputs)
        self.kernels, self.threads = (), 1

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        outputs = evaluate_graph(self._graph, *bind_inputs(self.inputs, inputs))
        return dict(zip(self._graph.outputs, outputs, strict=True))


def compile_model(
    source: Source,
    options: Options,
    cache: ModelCache,
    choose_sizes: Callable[[Sequence[TensorSpec]], Mapping[str, int]],
) -> tuple[Model, tuple[str, ...]]:
    """The model, and the initializers that are inputs too but that it takes as constants."""
    pipeline_of(options)  # A wrong name is reported before any slow work.
    with progress_display() as progress, _collector_paused() as was_running:
        progress("load")
        module, overridable = _import(source, options, cache)
        if isinstance(module, Model):
            return module, ()
        gc.collect(0)  # The importer's cycles hold the file's own copy of the weights.
        outline = Outline(input_specs(module), overridable)
        sizes = dict(choose_sizes(outline.inputs))
        if Stage.of(module) == Stage.NN:
            _specialized(module, Specialization(dims=sizes))
        model = _build(options, cache, module, sizes)
        cache.store_outline(outline)
        del module
        if was_running:  # Then it is due in any case, and the heap is about to be trimmed.
            gc.collect(1)
        return model, overridable


def variant_model(source: Source, options: Options, cache: ModelCache) -> Model:
    """An ONNX model that compiles nothing until it sees a case."""
    from nnopt.variants import Family, VariantModel

    model, path = _read(source), cache.files.main.path if cache.files else None
    assert is_proto(model)
    family = Family(model, path, _specialization(options.fixed), cache.watch)
    return VariantModel(family, partial(_build, options, cache), options.threads, None)


def _import(
    source: Source, options: Options, cache: ModelCache
) -> tuple[ModuleOp | Model, tuple[str, ...]]:
    """The one module and its overridable initializers, or a model that compiles for each case."""
    model, fixed = _read(source, cache.watch), _specialization(options.fixed)
    if isinstance(model, ModuleOp):
        return _specialized(model, fixed), ()

    from nnopt.variants import Family, VariantModel

    family = Family(model, path_of(source), fixed, cache.watch)
    first = family.usual_case()
    if (module := family.sole_module(first)) is not None:
        return module, family.overridable
    if model is source:  # Later cases are imported from it, and the caller may change it.
        family = Family(copy.deepcopy(model), None, fixed)
    return VariantModel(family, partial(_build, options, cache), options.threads, first), ()


def _build(options: Options, cache: ModelCache, module: ModuleOp, case: object) -> Model:
    program = cache.program(case)
    if program is None:
        with progress_display() as progress, _collector_paused():
            lower(module, Stage.LLVM, options, progress, cache, case)
            progress("machine code")
            program = make_program(module, options.cpu)
        cache.store_program(case, program)
    return CompiledModel(program)


def lower(
    module: ModuleOp,
    goal: Stage,
    options: Options,
    progress: Progress,
    cache: ModelCache,
    case: object,
) -> None:
    """Run the passes, with the schedules of a search that is asked for or remembered."""
    pipeline, found = pipeline_of(options), cache.tuning(case)
    if found != {} and goal > Stage.NN:
        before, pipeline = pipeline.cut_at_scheduling(module)
        before.run(module, Stage.LOOP, options.cpu.machine, progress)
        if found is None:
            choices = search(module, options.cpu, options.tune, progress)
            cache.store_tuning(case, found := {name: asdict(x) for name, x in choices.items()})
        choices = {name: Preferences(**plain) for name, plain in found.items()}
        choose_schedules(module, options.cpu.machine, choices)
    pipeline.run(module, goal, options.cpu.machine, progress)


def pipeline_of(options: Options) -> Pipeline:
    passes = options.passes
    return Pipeline.parse(level_passes(passes) if isinstance(passes, int) else passes)


@contextmanager
def _collector_paused() -> Iterator[bool]:
    """Lowering makes objects by the hundred thousand, and each collection would scan them all.

    They stay in the young generations, which can be collected without a look at the caller's.
    """
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield was_running
    finally:
        if was_running:
            gc.enable()


def _read(source: Source, watch: Watch = unwatched) -> ModuleOp | ModelProto:
    if isinstance(source, ModuleOp):
        return source.clone()
    if is_proto(source):
        return source
    if isinstance(source, Serialized):
        from nnopt.importers.onnx import parse_model

        return parse_model(source.data)
    if isinstance(source, str) and source == STANDARD_INPUT:
        return _parse(sys.stdin.buffer.read(), "<stdin>", Path(), watch)
    if (path := path_of(source)) is None:
        kinds = "a path, an onnx.ModelProto or a module"
        raise UsageError(f"a model is {kinds}, not {type(source).__name__}")
    if sniff(path) == Format.MLIR:
        return _parse(path.read_bytes(), str(path), path.parent, watch)

    from nnopt.importers.onnx import read_model

    return read_model(path)


def _parse(data: bytes, name: str, folder: Path, watch: Watch) -> ModuleOp:
    try:
        text = data.decode(text_encoding(data))
    except UnicodeDecodeError as error:
        raise ModelError(f"{name} is damaged, or is not MLIR: it is not UTF-8 text") from error
    return storage.parse(text.replace("\r\n", "\n"), name, folder, watch)


def _specialization(fixed: Fixed) -> Specialization:
    return Specialization(fixed.shapes, fixed.dims, fixed.outputs)


def _specialized(module: ModuleOp, fixed: Specialization) -> ModuleOp:
    if fixed != Specialization():
        if Stage.of(module) != Stage.NN:
            raise UsageError("shapes and outputs can be chosen only in the nn stage")
        fixed.apply(nn.Graph.of(module))
    return module
