"""Building a model into a folder for C programs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nnopt.abi import TensorSpec
from nnopt.cache.entries import ModelCache
from nnopt.compilation.codegen import generating_code
from nnopt.compilation.modules import Reading, load
from nnopt.compilation.steps import Steps
from nnopt.dialects import nn
from nnopt.dialects.nn.layouts import image_layouts
from nnopt.dialects.nn.state import states_of
from nnopt.dialects.stages import Stage
from nnopt.errors import UsageError
from nnopt.lowering.fixed_sizes import require_fixed_inputs
from nnopt.options import Options
from nnopt.passes.instrumentation import announcing
from nnopt.runtime.inputs import seeded_inputs
from nnopt.sources import SAVED_MODEL_FILES
from nnopt.sources.resolved import ResolvedSource
from nnopt.support.folders import write_folder
from nnopt.support.garbage_collection import collector_paused
from nnopt.support.progress import progress_display
from nnopt.targets.boards.target import as_library
from nnopt.targets.c.footprint import Footprint
from nnopt.targets.c.golden import Golden, Recorder
from nnopt.targets.c.project import EDITABLE_FILES, OPTIONAL_FILES, Project
from nnopt.targets.c.spelling import checked_prefix, default_prefix
from nnopt.targets.signatures import feedback_of, input_specs

ChooseInputs = Callable[[Sequence[TensorSpec]], Mapping[str, object]]


@dataclass(frozen=True)
class CLibrary:
    """Describes the library that `nnopt.build_c` wrote."""

    folder: Path
    name: str
    """It names the object and the header, and begins every symbol."""
    files: tuple[str, ...]
    kept: tuple[str, ...]
    """These files were not replaced, because their user had changed them."""
    arena_bytes: int
    weight_bytes: int
    l1_bytes: int | None
    """This is None unless the library was built for a memory budget."""
    l2_bytes: int | None
    """This counts the arena, the inputs, the outputs and the state."""
    state_bytes: int | None = None
    """This is None unless the model has state."""
    shared_arena_bytes: int | None = None
    """An arena of this size holds the inputs and the outputs too."""
    footprint: Footprint | None = None
    """This counts all the flash and RAM, and is None unless the target is a board."""


def build_c(
    source: ResolvedSource,
    folder: Path,
    options: Options,
    *,
    name: str | None = None,
    profile: bool = False,
    self_test: bool = False,
    golden_inputs: ChooseInputs = seeded_inputs,
) -> CLibrary:
    target = as_library(options.target)
    prefix = _name_of(source.path) if name is None else checked_prefix(name)
    steps = Steps(options, ModelCache(source, options))
    with progress_display() as progress, collector_paused():
        progress("load")
        module = load(source, options.fixed, options.observers, Reading(has_heap=False))
        require_fixed_inputs(input_specs(module), states_of(module))
        is_graph = Stage.of(module) == Stage.NN
        layouts = image_layouts(nn.Graph.of(module)) if is_graph else {}
        if self_test and not is_graph:
            raise UsageError("a self-test needs the model at the nn stage, which can be simulated")
        recorder, golden = None, list[Golden]()
        if self_test:
            progress("simulate")
            recorder = Recorder(module, golden_inputs(feedback_of(module).inputs))
        if Stage.of(module) <= Stage.LOOP:
            observers = [recorder.watch] if recorder else []
            # Up to here the JIT's target serves, so schedules tuned for it are found and used.
            steps.lower(module, Stage.LOOP, {}, observers=observers)
            golden = recorder.golden(module) if recorder else []
            pipeline = replace(steps.pipeline, target=target)
            on_loops, whole = (pipeline.steps(Stage.LOOP, x) for x in (Stage.LOOP, Stage.LLVM))
            pipeline.apply(whole[len(on_loops) :], module, [announcing(progress)])
        progress("machine code")
        with generating_code(module, target, options.observers):
            project = Project(module, target, prefix, layouts)
            programs = ["profile"] * profile + ["selftest"] * self_test
            files = project.library_files() | project.example_files(programs)
            files |= project.profile_files() if profile else {}
            files |= project.self_test_files(golden) if golden else {}
    kept = write_folder(folder, files, f"{prefix}.h", EDITABLE_FILES, OPTIONAL_FILES)
    library = project.library
    return CLibrary(
        folder,
        prefix,
        tuple(files),
        tuple(kept),
        library.arena_bytes,
        library.weight_bytes,
        library.l1_bytes or None,
        library.l2_bytes or None,
        library.state_bytes or None,
        library.shared_arena_bytes or None,
        project.footprint(),
    )


def _name_of(path: Path | None) -> str:
    if path is None:
        return "model"
    return default_prefix(path.parent.name if path.name in SAVED_MODEL_FILES else path.stem)
