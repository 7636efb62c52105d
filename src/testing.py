"""Help for the tests of one's own passes: a check of values, and the setup of a lit suite."""

from __future__ import annotations

import importlib
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import nn, storage
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.nn.state import declare_states
from nnopt.dialects.stages import Stage, StagePass
from nnopt.errors import ModelError
from nnopt.options import Fixed, choose_target
from nnopt.passes.manager import Pipeline
from nnopt.runtime.inputs import seeded_inputs
from nnopt.sources import Source
from nnopt.sources.resolved import resolve
from nnopt.verification.blame import members
from nnopt.verification.cases import Case
from nnopt.verification.compiler import Compiler
from nnopt.verification.expectation import Difference
from nnopt.verification.reading import read_subject
from nnopt.verification.shrinking import shrink

__all__ = ["assert_preserves", "configure_lit"]

_SHOWN_LINES = 40


def assert_preserves(
    passes: Any,
    source: Source,
    inputs: Mapping[str, object] | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    rounding: str | None = None,
    must_change: bool = False,
) -> ModuleOp:
    """Raise `AssertionError` unless a pass keeps a model's results, but for rounding.

    `passes` is a name, a pass or its class, a rewrite, or a list of those. With no `inputs`, they
    are seeded random data. `must_change` also fails a pass that leaves the model as it was, which
    proves nothing. The source is not touched, and the module after the passes is returned.
    """
    __tracebackhide__ = True
    choose = seeded_inputs if inputs is None else lambda specs: inputs
    subject = read_subject(resolve(source), Fixed.checked(shapes, dims, rounding=rounding), choose)
    case = subject.case
    listed = passes if isinstance(passes, list | tuple) else [passes]
    pipeline = Pipeline.of(listed, choose_target("cpu", None))
    compiler, done = Compiler(pipeline), list[StagePass]()
    goal = pipeline.reached_stage(case.module)
    module, has_changed = case.module, False
    for step in pipeline.steps(Stage.NN, goal):
        try:
            before, module = module, compiler.after(module, [step])
        except ModelError as error:  # It raised, or left invalid IR.
            raise AssertionError(str(error)) from error
        if step in pipeline.passes:  # The others only lead to its stage.
            has_changed |= step.converts or not _is_same(module, before)
        if Stage.of(module) == Stage.NN:
            _assert_same(step, case.on(before), compiler, [step])
            case = case.on(module)
        else:
            done.append(step)
            _assert_same(step, case, compiler, done)
    declare_states(module, subject.frames.feedback.states)
    if must_change and not has_changed:
        names = ", ".join(f"'{step.name}'" for step in pipeline.passes)
        raise AssertionError(f"{names} changed nothing in this model")
    return module


def configure_lit(config: Any, config_file: str) -> None:
    """Make a lit suite of the `.mlir` files in and under the folder of a `lit.cfg.py`."""
    formats = importlib.import_module("lit.formats")
    folder = Path(config_file).resolve().parent
    config.name, config.suffixes = folder.name, [".mlir"]
    config.test_format = formats.ShTest()
    config.test_source_root = config.test_exec_root = str(folder)
    # The tools beside lit's own Python come first, so its environment need not be activated.
    tools = str(Path(sys.executable).parent)
    config.environment["PATH"] = os.pathsep.join([tools, os.environ.get("PATH", os.defpath)])
    if not shutil.which("FileCheck", path=config.environment["PATH"]):
        # PyPI's port has a name in lower case. Paths and names such as FileCheck-22 are left alone.
        config.substitutions.append((r"(?<!\S)FileCheck(?!\S)", "filecheck"))
    if "PYTHONPATH" in os.environ:  # lit drops it, but the plugin's imports may rest on it.
        paths = os.environ["PYTHONPATH"].split(os.pathsep)
        config.environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    config.environment["NNOPT_CACHE_DIR"] = str(folder / "Output" / "cache")


def _is_same(a: ModuleOp, b: ModuleOp) -> bool:
    """Passes keep their own records in the attributes of the function, which do not count."""
    x, y = (nn.Graph.of(m).block if Stage.of(m) == Stage.NN else m.body.block for m in (a, b))
    return x.is_structurally_equivalent(y)


def _differences(compiler: Compiler, steps: Sequence[StagePass], case: Case) -> list[Difference]:
    if not any(step.converts for step in steps):
        return compiler.check_graph_steps(case, steps)
    so_far = Compiler(replace(compiler.pipeline, passes=tuple(steps)))
    return so_far.check_compiled(case, so_far.later_steps)


def _assert_same(
    step: StagePass, case: Case, compiler: Compiler, steps: Sequence[StagePass]
) -> None:
    __tracebackhide__ = True
    check = partial(_differences, compiler, steps)
    if not (differences := check(case)):
        return
    lines = [f"'{step.name}' changes the model's results", *(f"  {x}" for x in differences)]
    if small := shrink(case, check):
        if small.culprit and (names := provenance.sources(*members(small.culprit))):
            lines.append(f"The first wrong result is that of {', '.join(map(repr, names))}.")
        lines += ["These ops show it:", _listing(small.case.module)]
        lines += ["They become:", _listing(compiler.after(small.case.module, steps))]
    raise AssertionError("\n".join(lines))


def _listing(module: ModuleOp) -> str:
    lines = storage.to_text(module).splitlines()[1:-1]
    return "\n".join(lines[:_SHOWN_LINES] + ["  ..."] * (len(lines) > _SHOWN_LINES))
