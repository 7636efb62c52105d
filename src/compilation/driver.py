"""The compiler from end to end: reading a source, running the passes and making a program."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import ENTROPY, TensorSpec
from nnopt.abi.entropy import draw_entropy
from nnopt.abi.names import Outputs
from nnopt.artifacts.artifact import Artifact, Build
from nnopt.artifacts.kept_ir import Snapshot
from nnopt.cache.entries import ModelCache, Outline
from nnopt.compilation.readers import read, specialized
from nnopt.compilation.tuning import search
from nnopt.compilation.variants import VariantModel, model_for_cases
from nnopt.dialects import nn, storage
from nnopt.dialects.nn.encodings import describe_tensors
from nnopt.dialects.nn.interpreter.reference import evaluate_graph
from nnopt.dialects.nn.signature import Specialization
from nnopt.dialects.nn.state import states_of
from nnopt.dialects.stages import Stage
from nnopt.errors import UsageError
from nnopt.lowering.schedules.passes import choose_schedules
from nnopt.lowering.schedules.preferences import Preferences
from nnopt.options import Fixed, Options, choose_passes, choose_target
from nnopt.passes.manager import Observer, Pipeline, announcing
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import bind_inputs
from nnopt.runtime.program import Program
from nnopt.runtime.state import carrying_state
from nnopt.sources import Source
from nnopt.support.progress import Progress, progress_display
from nnopt.targets.cpu import Cpu
from nnopt.targets.signatures import feedback_of, input_specs
from nnopt.targets.target import Target


def load(source: Source, fixed: Fixed) -> ModuleOp:
    model = read(source, fixed)
    return model if isinstance(model, ModuleOp) else model.plain_module()


def load_with_stated_sizes(source: Source, fixed: Fixed) -> ModuleOp:
    """For a target that cannot leave a size open."""
    model = read(source, fixed)
    return model if isinstance(model, ModuleOp) else model.with_stated_sizes().plain_module()


def save(module: ModuleOp, path: Path) -> None:
    if not isinstance(module, ModuleOp):
        raise UsageError("save takes a module; a compiled model has a `save` method of its own")
    if path.suffix.lower() == ".onnx":
        from nnopt.exporters.onnx import save_model

        save_model(module, path)
    elif path.suffix.lower() == ".mlir":
        storage.save(module, path)
    else:
        raise UsageError(f"a module is saved as an .mlir or .onnx file, not as {path.name}")


def optimize(
    module: ModuleOp, passes: str | Sequence[object], target: str, observers: Sequence[Observer]
) -> None:
    if not isinstance(module, ModuleOp):
        raise UsageError("optimize takes a module; call nnopt.load first")
    pipeline = Pipeline.of(choose_passes(passes), choose_target(target, None))
    goal = max([pipeline.named_stage(module), *(step.stage for step in pipeline.passes)])
    pipeline.run(module, goal, observers)


def reference_model(source: Source, fixed: Fixed) -> Model:
    if isinstance(source, ModuleOp) and fixed == Fixed.checked():
        return _evaluated(source)  # It is only read, so it needs no copy.
    family = read(source, fixed)
    if isinstance(family, ModuleOp):
        return _evaluated(family)
    first = family.usual_case()
    if (module := family.sole_module(first)) is not None and not family.overridable:
        return _evaluated(module)
    return model_for_cases(family, lambda module, case: _Evaluated(module), 1, first)


def _evaluated(module: ModuleOp) -> Model:
    return carrying_state(_Evaluated(module), states_of(module))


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


def compile_model(
    source: Source,
    options: Options,
    cache: ModelCache,
    choose_sizes: Callable[[Sequence[TensorSpec]], Mapping[str, int]],
) -> tuple[Artifact | Model, tuple[str, ...]]:
    """The artifact, or a model that compiles for each case if no one program serves them all.

    With it come the initializers that are inputs too, but that the artifact takes as constants.
    """
    pipeline_of(options)  # A wrong name is reported before any slow work.
    with progress_display() as progress, collector_paused() as was_running:
        progress("load")
        module, overridable = _import(source, options, cache)
        if isinstance(module, Model):
            return module, ()
        gc.collect(0)  # The importer's cycles hold the file's own copy of the weights.
        outline = Outline(feedback_of(module).inputs, overridable)
        sizes = dict(choose_sizes(outline.inputs))
        if Stage.of(module) == Stage.NN:
            specialized(module, Specialization(dims=sizes))
        artifact = _build(options, cache, module, sizes)
        cache.store_outline(outline)
        del module
        if was_running:  # Then it is due in any case, and the heap is about to be trimmed.
            gc.collect(1)
        return artifact, overridable


def variant_model(source: Source, options: Options, cache: ModelCache) -> Model:
    """A model that compiles nothing until it sees a case."""
    family = read(source, options.fixed, cache.watch)
    assert not isinstance(family, ModuleOp)
    family = family.apart_from(source)
    return VariantModel(family, partial(_build_variant, options, cache), options.threads, None)


def _import(
    source: Source, options: Options, cache: ModelCache
) -> tuple[ModuleOp | Model, tuple[str, ...]]:
    """The one module and its overridable initializers, or a model that compiles for each case."""
    family = read(source, options.fixed, cache.watch)
    if isinstance(family, ModuleOp):
        return family, ()
    first = family.usual_case()
    if (module := family.sole_module(first)) is not None:
        return module, family.overridable
    family = family.apart_from(source)  # Later cases are imported from it.
    build = partial(_build_variant, options, cache)
    return model_for_cases(family, build, options.threads, first), ()


def _build_variant(options: Options, cache: ModelCache, module: ModuleOp, case: object) -> Model:
    return _build(options, cache, module, case).program.load()


def _build(options: Options, cache: ModelCache, module: ModuleOp, case: object) -> Artifact:
    if (artifact := cache.artifact(case)) is not None:
        return artifact
    backend, pipeline = options.target.backend(), pipeline_of(options)
    on_graph, later = pipeline.cut_at_lowering()
    with progress_display() as progress, collector_paused():
        pipeline.steps(Stage.of(module), backend.last_stage)  # Is the order right?
        on_graph.run(module, Stage.of(module), [announcing(progress)])
        snapshot = Snapshot(module)
        tuned = _lower(module, later, backend.last_stage, options, progress, cache, case)
        ir = snapshot.kept_beside(backend.weights(module))
        progress("machine code")
        program = make_program(module, options.target)
    named = Pipeline.of(options.passes, options.target, memory=options.memory)
    artifact = Artifact(
        program, Build.of(options, str(named), str(named.cut_at_lowering()[1]), tuned), ir
    )
    cache.store_artifact(case, artifact)
    return artifact


def make_program(module: ModuleOp, target: Target) -> Program:
    return target.backend().program(module)


def lower(
    module: ModuleOp,
    goal: Stage,
    options: Options,
    progress: Progress,
    cache: ModelCache,
    case: object,
    observers: Sequence[Observer] = (),
) -> None:
    """Run the passes, with the schedules of a search that is asked for or remembered."""
    options = replace(options, observers=(*options.observers, *observers))
    _lower(module, pipeline_of(options), goal, options, progress, cache, case)


def _lower(
    module: ModuleOp,
    pipeline: Pipeline,
    goal: Stage,
    options: Options,
    progress: Progress,
    cache: ModelCache,
    case: object,
) -> Mapping[str, Any]:
    found, observers = cache.tuning(case), [announcing(progress)]
    if found != {} and goal > Stage.NN:
        if not isinstance(cpu := options.target, Cpu):
            raise UsageError(f"tuning is for CPUs, and not for {options.target.name}")
        before, pipeline = pipeline.cut_at_scheduling(module)
        before.run(module, Stage.LOOP, observers)
        if found is None:
            choices = search(module, cpu, options.tune, progress)
            cache.store_tuning(case, found := {name: asdict(x) for name, x in choices.items()})
        choices = {name: Preferences(**plain) for name, plain in found.items()}
        choose_schedules(module, cpu.machine, choices)
    pipeline.run(module, goal, observers)
    return found or {}


def pipeline_of(options: Options) -> Pipeline:
    pipeline = Pipeline.of(options.passes, options.target, options.timed, options.memory)
    return replace(pipeline.with_schedules(options.schedules), observers=options.observers)


@contextmanager
def collector_paused() -> Iterator[bool]:
    """Lowering makes objects by the hundred thousand, and each collection would scan them all.

    They stay in the young generations, which can be collected without a look at the caller's.
    """
    if was_running := gc.isenabled():
        _pausing_threads.add(threading.get_ident())
    gc.disable()
    try:
        yield was_running
    finally:
        if was_running:
            gc.enable()
            _pausing_threads.discard(threading.get_ident())


def _resume_collector() -> None:
    """A thread that paused it does not exist in a forked child."""
    if _pausing_threads - {threading.get_ident()}:
        _pausing_threads.clear()
        gc.enable()


_pausing_threads: set[int] = set()
os.register_at_fork(after_in_child=_resume_collector)
