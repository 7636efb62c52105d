"""Import a model, run passes and print the IR."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nnopt.cli.choices import add_model, chosen_options, chosen_source, note
from nnopt.errors import UsageError
from nnopt.support.files import write_whole
from nnopt.support.progress import progress_display

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

FORMS = ("nn", "loop", "gpu", "llvm", "llvm-ir", "asm", "ptx", "opencl", "onnx")

_IMPLIED_TARGETS = {"gpu": "cuda", "ptx": "cuda", "opencl": "opencl"}


def grammar(parser: ArgumentParser) -> None:
    add_model(parser, level=0)
    parser.add_argument("--emit", choices=FORMS, help="lower the model to this stage")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="weights go beside it")


def main(arguments: Namespace) -> None:
    from nnopt.cache.entries import ModelCache
    from nnopt.compilation import modules
    from nnopt.compilation.codegen import make_text, text_forms
    from nnopt.compilation.steps import Steps
    from nnopt.dialects import storage
    from nnopt.dialects.stages import Stage

    arguments.target = arguments.target or _IMPLIED_TARGETS.get(arguments.emit)
    options = chosen_options(arguments)
    steps = Steps(options, ModelCache(chosen_source(arguments), options))
    pipeline = steps.pipeline
    stages = {str(stage): stage for stage in Stage}
    output: Path | None = None if arguments.output == Path("-") else arguments.output
    arguments.emit = _form(arguments.emit, output)
    if arguments.emit not in (None, "onnx", *stages, *text_forms(options.target)):
        raise UsageError(f"the target {options.target.name} has no {arguments.emit} to emit")
    if arguments.emit == "onnx" and isinstance(options.passes, int):
        pipeline = replace(pipeline, passes=tuple(x for x in pipeline.passes if x.suits_export))
    with progress_display() as progress:
        progress("load")
        module = modules.load(chosen_source(arguments), options.fixed, options.observers)
        form = arguments.emit or str(pipeline.named_stage(module))
        goal = Stage.NN if form == "onnx" else stages.get(form, pipeline.last_stage)
        steps.lower(module, goal, {}, pipeline)
        progress("write")
        if form == "onnx":
            _write_onnx(module, output)
            return
        if form not in stages:
            text = make_text(module, options.target, form, options.observers)
        elif output is not None:
            storage.save(module, output)
            text = ""
        else:
            text = storage.to_text(module)
    later = [step.name for step in pipeline.passes if step.stage > goal]
    if later and arguments.passes and not arguments.emit:
        note(f"'{later[0]}' works on a later stage; see its effect with --emit loop")
    if output is None:
        sys.stdout.write(text)
    elif text:
        write_whole({output: lambda draft: draft.write_text(text, encoding="utf-8")})


def _form(emit: str | None, output: Path | None) -> str | None:
    suffix = output.suffix.lower() if output else ""
    if suffix == ".nnx":
        raise UsageError("an .nnx file is a compiled model, which `nnopt build` writes")
    if suffix == ".onnx" and emit not in (None, "onnx"):
        raise UsageError(f"the output is {emit} and not ONNX, so do not call it {output}")
    if emit == "onnx" and output is None and sys.stdout.isatty():
        raise UsageError("ONNX is a binary format, so give a file with -o")
    return "onnx" if suffix == ".onnx" else emit


def _write_onnx(module: ModuleOp, output: Path | None) -> None:
    from nnopt.exporters.onnx import export_model, save_model

    if output is None:
        sys.stdout.buffer.write(export_model(module).SerializeToString())
    else:
        save_model(module, output)
