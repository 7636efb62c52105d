"""The way from a source to a model that runs. `compile_model` is the way in.

The compiler itself is imported only on a miss in the cache, and an artifact loads without even the
cache. Pickles come back in through the two `unpickle_` functions.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from nnopt.abi import TensorSpec
from nnopt.artifacts.artifact import Artifact, read_artifact, read_build
from nnopt.artifacts.processor import Processor
from nnopt.artifacts.provenance import Provenance
from nnopt.compilation.fallback import FallbackModel
from nnopt.errors import ModelError, UnsupportedError
from nnopt.options import Options, choose_target, within_cores
from nnopt.runtime.callable import Model, Origin
from nnopt.runtime.labels import with_labels
from nnopt.runtime.state import StatefulModel, carrying_state
from nnopt.sources import SAVED_MODEL_FILES, Serialized, Source, path_of
from nnopt.sources.files import ModelFiles, WatchedFile
from nnopt.sources.resolved import ResolvedSource, resolve
from nnopt.sources.sniff import Format
from nnopt.support.api_calls import api_call
from nnopt.support.garbage_collection import making_long_lived
from nnopt.support.system import trim_heap, usable_cores
from nnopt.targets.cpu import host
from nnopt.targets.target import is_built_in

if TYPE_CHECKING:
    from nnopt.cache.entries import ModelCache, Outline
    from nnopt.cache.model_copy import Bundle
    from nnopt.compilation.variants import VariantModel

ChooseSizes = Callable[[Sequence[TensorSpec]], Mapping[str, int]]
"""It sees the inputs before any code is made, and may fix the sizes that are still dynamic."""

_WORTH_TRIMMING = 1 << 20
"""The heap is trimmed for this many bytes of weights. Tiny models leave too little to matter."""


def _leave_dynamic(inputs: Sequence[TensorSpec]) -> Mapping[str, int]:
    return {}


def compile_model(
    source: ResolvedSource,
    options: Options,
    choose_sizes: ChooseSizes = _leave_dynamic,
) -> Model:
    from nnopt.targets.boards.target import runnable

    options = replace(options, target=runnable(options.target))
    options.target.check_runs_here()
    if source.is_artifact and read_build(source.given).serves(options):
        model = load_compiled(source)
        choose_sizes(model.inputs)
        return model
    return _compile(source, options, choose_sizes)


def build_artifact(source: ResolvedSource, options: Options) -> Artifact:
    """Compile for any target, whether or not this machine could run the code."""
    return _compile(source, options, load=False)


@overload
def _compile(source: ResolvedSource, options: Options, *, load: Literal[False]) -> Artifact: ...
@overload
def _compile(source: ResolvedSource, options: Options, choose_sizes: ChooseSizes) -> Model: ...
def _compile(
    source: ResolvedSource,
    options: Options,
    choose_sizes: ChooseSizes = _leave_dynamic,
    *,
    load: bool = True,
) -> Model | Artifact:
    from nnopt.cache.entries import ModelCache

    if source.is_artifact:
        options = read_build(source.given).with_precision_kept(options)

    # Look up.
    cache = ModelCache(source, options)
    outline = cache.outline()
    artifact = cache.artifact(dict(choose_sizes(outline.inputs))) if outline else None

    if outline is None or artifact is None:
        from nnopt.compilation.read_ahead import load_compiler

        load_compiler(source, options, cache.watch)
        cache.hash_ahead()
        with making_long_lived():
            from nnopt.compilation.steps import Steps

            steps = Steps(options, cache)
        with steps.running():
            # Import.
            imported = steps.import_model(source)
            if isinstance(imported, Model):  # It takes the steps below for each specialization.
                if not load:
                    raise _no_single_program(imported.why_specialized)
                imported.origin = _Recompilable(
                    _hold(source, cache), options, cache, None, imported.why_specialized
                )
                return imported
            module, outline = imported
            sizes = dict(choose_sizes(outline.inputs))
            # Only now does the cache know all of the model's files, so it may answer after all.
            if (artifact := cache.artifact(sizes)) is None:
                # Optimize, emit and store.
                steps.fix_sizes(module, sizes)
                artifact = steps.build(module, sizes)
                cache.store_artifact(sizes, artifact)
            cache.store_outline(outline)
            del module, imported

    # Load.
    built = _Built.of(artifact, source, options)
    if not load:
        return built.signed()
    model = built.load()
    if artifact.program.weights.block.size >= _WORTH_TRIMMING:
        trim_heap()
    if (
        outline.overridable
        or outline.assumes_shapes
        or outline.assumes_data
        or outline.is_resizable
    ):
        held = _hold(source, cache, copies=bool(outline.overridable))
        model = _with_fallback(model, outline, _Recompilable(held, options, cache, built))
    return model


def _with_fallback(usual: Model, outline: Outline, origin: _Recompilable) -> Model:
    step = usual.step if isinstance(usual, StatefulModel) else usual
    states = usual.feedback.states if isinstance(usual, StatefulModel) else ()
    model = carrying_state(
        FallbackModel(step, outline.overridable, origin.general_model, outline.is_resizable), states
    )
    model.assumes_data = outline.assumes_data
    model.origin = replace(origin, pickles_source=bool(outline.overridable or outline.assumes_data))
    return model


def load_compiled(
    source: ResolvedSource, threads: int | None = None, mapped: bool = False
) -> Model:
    if not source.is_artifact:
        raise ModelError(f"{source.path} is not a compiled model; `nnopt build` makes one")
    artifact = read_artifact(source.given, mapped)
    if processor := artifact.build.processor:
        processor.check_runs_here(str(source.path))
    wanted = min(artifact.build.threads, usable_cores()) if threads is None else threads
    count = choose_target("cpu", wanted).threads
    if processor and count > artifact.build.threads == 1:
        warnings.warn(
            f"{source.path} was built for one thread, and runs on one; "
            f"build it with --threads {count}",
            stacklevel=4,
        )
        count = 1
    stored_at = source.path and source.path.absolute()
    return _Built(artifact.with_threads(count), stored_at=stored_at).load()


@dataclass(frozen=True)
class _Built(Origin):
    artifact: Artifact
    file: WatchedFile | None = None
    """This is the source. Most models are never saved, so its hash is left until one is."""
    stored_at: Path | None = None
    """The `.nnx` file, if it was loaded from one."""

    @property
    def source_path(self) -> Path | None:
        return self.file.path if self.file else self.stored_at

    @staticmethod
    def of(artifact: Artifact, source: ResolvedSource, options: Options) -> _Built:
        from nnopt.cache.compiler_version import nnopt_version

        memory = None if options.memory is None else str(options.memory)
        made = Provenance(nnopt_version(), artifact.build.passes, options.fixed, memory)
        if source.is_artifact and (earlier := (build := read_build(source.given)).provenance):
            if options.passes == build.later_passes:
                made = replace(made, passes=earlier.passes, memory=memory or earlier.memory)
            return _Built(artifact.with_provenance(made.following(earlier)))
        if path := source.path:
            in_folder = path.name in SAVED_MODEL_FILES
            made = replace(made, source="/".join(path.absolute().parts[-1 - in_folder :]))
        return _Built(artifact.with_provenance(made), source.files.main if source.files else None)

    def signed(self) -> Artifact:
        provenance = self.artifact.build.provenance
        if provenance is None or self.file is None:
            return self.artifact
        return self.artifact.with_provenance(replace(provenance, sha256=self.file.sha256))

    def load(self) -> Model:
        program = self.artifact.program
        step = with_labels(program.load(), program.manifest.labels)
        model = carrying_state(step, program.manifest.states)
        model.origin = self
        return model

    def save(self, path: Path) -> None:
        from nnopt.support.overwriting import sparing

        with sparing(self.file.path if self.file else None):  # An .nnx may be saved over itself.
            self.signed().save(path)

    def reduce(self) -> tuple[Any, ...]:
        return unpickle_artifact, (self.signed().serialized().data, Processor.of(host()))

    def with_timers(self) -> Model | None:
        if self.artifact.build.timed:
            return None
        options = replace(self.artifact.build.options(), timed=True)
        return compile_model(resolve(self.artifact.serialized()), options)


@api_call()
def unpickle_artifact(data: bytes, sender: Processor) -> Model:
    """Pickles name this function. Code for `cpu` is made again on a new kind of processor."""
    source = resolve(Serialized(data))
    build = read_build(source.given)
    if build.processor is not None:
        differs = build.target == "cpu" and Processor.of(host()) not in (sender, build.processor)
        if differs or build.processor.obstacle():
            return _compile(source, build.options("cpu"), _leave_dynamic)
    return load_compiled(source)


@dataclass(frozen=True)
class _Recompilable(Origin):
    """Keeps the source and options, to recompile the model for new input ranks or values."""

    source: Callable[[], Source | Bundle]
    options: Options
    cache: ModelCache
    usual: _Built | None
    why_specialized: str | None = None
    pickles_source: bool = True
    """Otherwise a pickle holds the usual program, which loads without the compiler."""

    @property
    def source_path(self) -> Path | None:
        return self.cache.files.main.path if self.cache.files else None

    @api_call()
    def general_model(self) -> VariantModel:
        from nnopt.cache.model_copy import unpacked
        from nnopt.compilation.steps import Steps

        with unpacked(self.source()) as source:
            return Steps(self.options, self.cache).import_lazily(resolve(source))

    def save(self, path: Path) -> None:
        if self.usual is None:
            raise _no_single_program(self.why_specialized)
        self.usual.save(path)

    def reduce(self) -> tuple[Any, ...]:
        if self.usual is not None and not self.pickles_source:
            return self.usual.reduce()
        return unpickle_source, (self.source(), self.options)

    def with_timers(self) -> Model | None:
        from nnopt.cache.model_copy import unpacked

        if self.options.timed:
            return None
        with unpacked(self.source()) as source:
            return compile_model(resolve(source), replace(self.options, timed=True))


@api_call()
def unpickle_source(
    held: Source | Bundle, options: Options, beside: Sequence[str] = (), content: object = None
) -> Model:
    """Pickles name this function. Some give a path, and the `content` that it must still hold."""
    from nnopt.cache.model_copy import unpacked

    name = options.target.name  # A plugin's target comes whole, as the plugin may not be here.
    wanted = name if is_built_in(name) else options.target
    target = within_cores(choose_target(wanted, options.threads, options.precision))
    options = replace(options, target=target)
    with unpacked(held) as source:
        if content is not None and not _still_holds(path_of(source), beside, content):
            raise ModelError(f"the pickled model needs {source}, which is missing or has changed")
        return compile_model(resolve(source, options.threads), options)


def _still_holds(path: Path | None, beside: Sequence[str], content: object) -> bool:
    try:
        files = ModelFiles(path or Path(), threads=1)
        for name in beside:
            files.watch(name)
        return files.content(with_companions=True) == content
    except OSError:
        return False


def _hold(
    source: ResolvedSource, cache: ModelCache, copies: bool = True
) -> Callable[[], Source | Bundle]:
    """Return a function that gives the model again later, whatever becomes of the source.

    Most dynamic models might need it and hardly any does, so those make no copy of a large file.
    """
    from nnopt.cache.model_copy import keep_copy, keep_message, keep_open

    if source.files is None:
        return keep_message(source.given, source.format)
    if copies or source.format not in (Format.ONNX, Format.GRAPH_DEF, Format.TFLITE):
        return keep_copy(source.files, source.format, cache)
    return keep_open(source.files, source.format)


def _no_single_program(why: str | None) -> UnsupportedError:
    return UnsupportedError(
        "the model's structure depends on its inputs, so it compiles anew for each case and has "
        f"no one program to save, though it can be pickled: {why}"
    )
