"""The commands that show the compiler's work: the IR after some passes, and the passes."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path

from nnopt import driver
from nnopt.cache.entries import ModelCache
from nnopt.cli.choices import chosen_fixed, chosen_level, note
from nnopt.dialects import storage
from nnopt.dialects.stages import Stage
from nnopt.errors import UsageError
from nnopt.files import write_whole
from nnopt.options import Options
from nnopt.progress import progress_display
from nnopt.targets.emit import IR_STAGES, machine_text
from nnopt.targets.pipeline import PASSES, level_passes, summary


def transform(arguments: Namespace) -> None:
    level, fixed = chosen_level(arguments), chosen_fixed(arguments)
    options = Options.checked(
        level, arguments.passes, arguments.target, arguments.threads, fixed, arguments.tune
    )
    pipeline, cpu = driver.pipeline_of(options), options.cpu
    output: Path | None = None if arguments.output == Path("-") else arguments.output
    if output is not None and output.suffix.lower() == ".onnx":
        raise UsageError(f"the output is IR text and not ONNX, so do not call it {output.name}")
    with progress_display() as progress:
        progress("load")
        module = driver.load(arguments.model, fixed)
        form = arguments.emit or str(pipeline.named_stage(module))
        goal = IR_STAGES.get(form, Stage.LLVM)
        driver.lower(module, goal, options, progress, ModelCache(arguments.model, options), {})
        progress("write")
        if form in IR_STAGES and output is not None:
            storage.save(module, output)
            text = ""
        else:
            text = storage.to_text(module) if form in IR_STAGES else machine_text(module, form, cpu)
    later = [step.name for step in pipeline.passes if step.stage > goal]
    if later and arguments.passes and not arguments.emit:
        note(f"'{later[0]}' works on a later stage; see its effect with --emit loop")
    if output is None:
        sys.stdout.write(text)
    elif text:
        write_whole({output: lambda draft: draft.write_text(text, encoding="utf-8")})


def passes(arguments: Namespace) -> None:
    names = PASSES if arguments.level is None else level_passes(chosen_level(arguments))
    for name in names:
        print(f"{name:<17}{summary(PASSES[name])}")
    if not names:
        note("this level runs no passes: each op becomes one plain kernel")
