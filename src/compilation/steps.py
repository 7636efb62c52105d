"""The steps that need the compiler, and so run only on a miss in the cache."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import TensorSpec
from nnopt.artifacts.artifact import Artifact, Build
from nnopt.artifacts.kept_ir import Snapshot
from nnopt.cache.entries import ModelCache, Outline
from nnopt.cache.objects import ObjectCache
from nnopt.compilation.codegen import compiler_for, make_program, take_kernels
from nnopt.compilation.readers import Reading, read, specialized
from nnopt.compilation.variants import VariantModel, specializing_model
from nnopt.dialects import loop
from nnopt.dialects.nn.labels import declared_labels
from nnopt.dialects.nn.signature import Specialization
from nnopt.dialects.stages import Stage
from nnopt.errors import UsageError
from nnopt.importers.assumptions import Guards
from nnopt.importers.frontend import Frontend
from nnopt.importers.state_pairs import PairedFrontend
from nnopt.lowering.manifest import lowered_weights
from nnopt.lowering.schedules.choose import choose_schedules
from nnopt.lowering.schedules.preferences import Preferences
from nnopt.options import Options
from nnopt.passes.instrumentation import Observer, announcing, timing
from nnopt.passes.manager import Pipeline
from nnopt.runtime.callable import Model
from nnopt.runtime.labels import with_labels, with_strings
from nnopt.sources.resolved import ResolvedSource
from nnopt.sources.sniff import Format
from nnopt.support.chunks import sharing_the_gil
from nnopt.support.garbage_collection import collect_unless_first, collector_paused
from nnopt.support.progress import Progress, progress_display
from nnopt.targets.cpu import Cpu
from nnopt.targets.cpu_backend import KernelCompiler
from nnopt.targets.signatures import feedback_of


@dataclass(frozen=True)
class Optimized:
    """A module on its way to code generation, with what its artifact must record."""

    module: ModuleOp
    kernels: Iterator[loop.KernelOp]
    """The last passes finish each kernel as it is taken from here, and then the module."""
    after_graph_passes: Snapshot
    tuned: Mapping[str, Any]


class Steps:
    """Compiles one model under one set of options. A `key` names a specialization of the model."""

    def __init__(self, options: Options, cache: ModelCache) -> None:
        self.options, self.cache = options, cache
        self.pipeline = Pipeline.for_options(options)
        self._has_moved_weights = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Show progress, and put off garbage collection until the end."""
        with progress_display(), sharing_the_gil(), collector_paused() as was_running:
            yield
            if was_running and self._has_moved_weights:
                collect_unless_first()
            elif was_running:  # It is due in any case, and the heap is about to be trimmed.
                gc.collect(1)

    def _read(self, source: ResolvedSource) -> ModuleOp | Frontend:
        options, reading = self.options, Reading(has_heap=self.options.has_heap)
        return read(source, options.fixed, self.cache.watch, options.observers, reading)

    def import_model(self, source: ResolvedSource) -> tuple[ModuleOp, Outline] | Model:
        """Give the one module that serves all calls, or else a model that specializes on calls."""
        options = self.options
        with progress_display() as progress, timing("import", options.observers):
            progress("load")
            model = self._read(source)
            if isinstance(model, ModuleOp):
                return model, Outline(_given_inputs(model))
            first = model.try_plain_import(options.has_heap)
        if (module := model.sole_module(first)) is not None:
            outline = _outline_of(module, model)
            # A live model may be trained further, so its other cases come from today's weights.
            is_live = source.format in (Format.KERAS, Format.TF_FUNCTION) and source.path is None
            if not (is_live and (outline.assumes_shapes or outline.assumes_data)):
                return module, outline
        model = model.apart_from(source.given)  # Later specializations are imported from it.
        return specializing_model(model, self._specialization, options.threads, first)

    def import_lazily(self, source: ResolvedSource) -> VariantModel:
        """Give a model that compiles nothing until it is called. It keeps no state itself."""
        frontend = self._read(source)
        assert not isinstance(frontend, ModuleOp)
        frontend = frontend.step if isinstance(frontend, PairedFrontend) else frontend
        frontend = frontend.apart_from(source.given)
        return VariantModel(frontend, self._specialization, self.options.threads, None)

    def fix_sizes(self, module: ModuleOp, sizes: Mapping[str, int]) -> None:
        gc.collect(0)  # The importer's cycles hold the file's own copy of the weights.
        if Stage.of(module) == Stage.NN:
            specialized(module, Specialization(dims=sizes))

    def _optimize(self, module: ModuleOp, key: object) -> Optimized:
        start, goal = Stage.of(module), self.pipeline.last_stage
        self.pipeline.steps(start, goal)  # A wrong order is reported before any slow work.
        on_graph, later = self.pipeline.cut_at_lowering()
        with progress_display() as progress:
            on_graph.run(module, start, [announcing(progress)])
            snapshot, observers = Snapshot(module), [announcing(progress)]
            later, tuned = self._tune(module, key, later.for_code(), observers, progress)
            return Optimized(module, later.start(module, goal, observers), snapshot, tuned)

    def lower(
        self,
        module: ModuleOp,
        goal: Stage,
        key: object,
        pipeline: Pipeline | None = None,
        observers: Sequence[Observer] = (),
    ) -> None:
        """Run the passes, with the schedules of a new or remembered search."""
        pipeline = pipeline or self.pipeline
        with progress_display() as progress:
            observers = [announcing(progress), *observers]
            if goal > Stage.NN:
                pipeline, _ = self._tune(module, key, pipeline, observers, progress)
            pipeline.run(module, goal, observers)

    def _tune(
        self,
        module: ModuleOp,
        key: object,
        pipeline: Pipeline,
        observers: Sequence[Observer],
        progress: Progress,
    ) -> tuple[Pipeline, Mapping[str, Any]]:
        """If schedules are tuned, run the passes up to them. Give those left, and the choices."""
        if (found := self.cache.tuning(key)) == {}:
            return pipeline, {}
        if not isinstance(cpu := self.options.target, Cpu):
            raise UsageError(f"tuning is for CPUs, and not for {cpu.name}")
        before, pipeline = pipeline.cut_at_scheduling(module)
        before.run(module, Stage.LOOP, observers)
        if found is None:
            from nnopt.compilation.tuning import search

            with timing("tuning", self.options.observers):
                best = search(module, cpu, self.options.tune, progress)
            self.cache.store_tuning(key, found := {k: asdict(x) for k, x in best.items()})
        choices = {name: Preferences(**plain) for name, plain in found.items()}
        choose_schedules(module, cpu.machine, choices)
        return pipeline, found

    def build(self, module: ModuleOp, key: object) -> Artifact:
        objects = None if self.options.observers else ObjectCache.of(self.options.target)
        with compiler_for(module, self.options.target, objects) as compiler:
            return self._emit(self._optimize(module, key), compiler)

    def _emit(self, optimized: Optimized, compiler: KernelCompiler | None) -> Artifact:
        options, module = self.options, optimized.module
        with progress_display() as progress:
            progress("machine code")
            take_kernels(module, optimized.kernels, compiler)
            ir = optimized.after_graph_passes.kept_beside(lowered_weights(module))
            program = make_program(
                module, options.target, options.observers, options.timed, compiler
            )
        self._has_moved_weights = True
        passes, later = str(self.pipeline), str(self.pipeline.cut_at_lowering()[1])
        return Artifact(program, Build.of(options, passes, later, optimized.tuned), ir)

    def _specialization(self, module: ModuleOp, key: object) -> Model:
        if (artifact := self.cache.artifact(key)) is None:
            with progress_display(), collector_paused():
                artifact = self.build(module, key)
            self.cache.store_artifact(key, artifact)
        return with_labels(artifact.program.load(), artifact.program.manifest.labels)


def _outline_of(module: ModuleOp, frontend: Frontend) -> Outline:
    inputs, guards = _given_inputs(module), Guards.of(module)
    names = [size for spec in inputs for size in spec.shape if isinstance(size, str)]
    may_differ = len(set(names)) < len(names) or any(not spec.shape for spec in inputs)
    assumes_shapes = bool(guards.zeros) or (may_differ and frontend.has_loose_shapes)
    is_resizable = any(frontend.can_resize(spec.name) for spec in inputs)
    return Outline(inputs, frontend.overridable, assumes_shapes, bool(guards.claims), is_resizable)


def _given_inputs(module: ModuleOp) -> tuple[TensorSpec, ...]:
    """Describe the inputs that a caller gives."""
    return with_strings(feedback_of(module).inputs, declared_labels(module).string_inputs)
