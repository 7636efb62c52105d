"""What `nnopt MODEL` does: load each part of the input, run the passes, and write the result."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from xdsl.dialects.builtin import ModuleOp

from nnopt.cache.entries import ModelCache
from nnopt.cli import parts
from nnopt.cli.choices import chosen_options, chosen_source, note
from nnopt.compilation import modules
from nnopt.compilation.codegen import make_text, text_forms
from nnopt.compilation.readers import document_of
from nnopt.compilation.steps import Steps
from nnopt.dialects import functions, storage
from nnopt.dialects.diagnostics import Diagnostic, DiagnosticError
from nnopt.dialects.stages import Stage
from nnopt.dialects.text.document import SPLIT_MARKER, Document
from nnopt.errors import ModelError, UsageError
from nnopt.exporters.linalg import export_text
from nnopt.sources.sniff import Format
from nnopt.support.files import write_whole
from nnopt.support.progress import progress_display

_IMPLIED_TARGETS = {"gpu": "cuda", "ptx": "cuda", "opencl": "opencl"}
_STAGES = {str(stage): stage for stage in Stage}

_EXPORTS = ("onnx", "linalg")

Result = ModuleOp | Iterable[str] | None
"""It is text, in pieces, for a form that is not a stage, and None for a part that has failed."""


def transform(arguments: Namespace) -> None:
    job = _Job(arguments)
    if not job.verifies and not arguments.split_input_file:
        job.write([job.process()])
        return
    if job.source.format != Format.MLIR:
        raise UsageError("--split-input-file and --verify-diagnostics are for MLIR text")
    document = document_of(job.source)
    job.write(job.process_all(document.split() if arguments.split_input_file else [document]))


class _Job:
    def __init__(self, arguments: Namespace) -> None:
        arguments.target = arguments.target or _IMPLIED_TARGETS.get(arguments.emit)
        self.arguments, self.options = arguments, chosen_options(arguments)
        self.source, target = chosen_source(arguments), self.options.target
        self.output: Path | None = None if arguments.output == Path("-") else arguments.output
        self.emit = _form(arguments.emit, self.output)
        if self.emit not in (None, *_EXPORTS, *_STAGES, *text_forms(target)):
            raise UsageError(f"the target {target.name} has no {self.emit} to emit")
        if self.emit == "onnx" and arguments.split_input_file:
            raise UsageError("an ONNX file holds one model, so the input cannot be split")
        self.only_expected: bool = getattr(arguments, "verify_diagnostics=only_expected")
        self.verifies: bool = arguments.verify_diagnostics or self.only_expected
        self.unregistered: bool = arguments.allow_unregistered_dialect
        self.steps = Steps(self.options, ModelCache(self.source, self.options))
        self.pipeline = self.steps.pipeline
        if self.emit in _EXPORTS and isinstance(self.options.passes, int):
            suitable = tuple(x for x in self.pipeline.passes if x.suits_export)
            self.pipeline = replace(self.pipeline, passes=suitable)

    def process_all(self, documents: Iterable[Document]) -> Iterator[Result]:
        """A part that fails does not stop the others."""
        errors: list[Diagnostic] = []
        for document in documents:
            process = partial(self.process, document)
            try:
                if self.verifies:
                    yield parts.verifying_diagnostics(document, process, self.only_expected)
                else:
                    yield process()
            except ModelError as error:
                errors += parts.diagnostics_of(error)
                yield None
        if errors:
            raise DiagnosticError(*errors)

    def process(self, part: Document | None = None) -> Result:
        options, pipeline = self.options, self.pipeline
        with progress_display() as progress, ExitStack() as around:
            progress("load")
            reading = modules.Reading(True, self.unregistered, part, options.has_heap)
            module = modules.load(self.source, options.fixed, options.observers, reading)
            form = self.emit or str(pipeline.named_stage(module))
            if module.body.block.is_empty:
                return module if form in _STAGES else None
            if part is not None:
                around.enter_context(parts.errors_placed_at(module))
            if form not in _STAGES or options.tune or options.schedules:
                functions.keep_one(module)
            if form not in _STAGES and self.unregistered:
                parts.refuse_unregistered(module)
            goal = Stage.NN if form in _EXPORTS else _STAGES.get(form, pipeline.last_stage)
            guards = [parts.guarding_unregistered] * self.unregistered
            self.steps.lower(module, goal, {}, pipeline, guards)
            progress("write")
            result: Result = module
            if form == "linalg":
                result = export_text(module)
            elif form not in (*_STAGES, "onnx"):
                result = [make_text(module, options.target, form, options.observers)]
        later = [step.name for step in pipeline.passes if step.stage > goal]
        if later and self.arguments.passes and not self.emit:
            note(f"'{later[0]}' works on a later stage; see its effect with --emit loop")
        return result

    def write(self, results: Iterable[Result]) -> None:
        """A file is written only if every part has succeeded."""
        if self.output is not None or self.emit == "onnx":
            results = list(results)
            if self.emit == "onnx" and results == [None]:  # Its error was expected.
                return None
            if isinstance(module := results[0], ModuleOp) and len(results) == 1:
                if self.emit == "onnx":
                    return _write_onnx(module, self.output)
                assert self.output is not None
                return storage.save(module, self.output, self.arguments.mlir_print_op_generic)
        if self.output is None:
            return self._print(results, sys.stdout)

        def write_file(draft: Path) -> None:
            with draft.open("w", encoding="utf-8") as stream:
                self._print(results, stream)

        return write_whole({self.output: write_file})

    def _print(self, results: Iterable[Result], stream: IO[str]) -> None:
        most_bytes = 0 if stream.isatty() else self.arguments.elide
        for number, result in enumerate(results):
            stream.write(f"{SPLIT_MARKER}\n" if number else "")
            if isinstance(result, ModuleOp):
                storage.write(result, stream, self.arguments.mlir_print_op_generic, most_bytes)
            else:
                stream.writelines(result or ())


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
