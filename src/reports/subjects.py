"""A report is about a compiled model, an `.nnx` file, or a source that is to be compiled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from nnopt.abi import Manifest
from nnopt.artifacts.artifact import read_artifact, read_build
from nnopt.compilation import build_artifact, compile_model
from nnopt.errors import UsageError
from nnopt.options import Options
from nnopt.runtime.callable import Model
from nnopt.sources import Source
from nnopt.sources.resolved import ResolvedSource, resolve
from nnopt.targets.cpu import Cpu

SourceOrModel: TypeAlias = ResolvedSource | Model


def subject_of(given: Source | Model) -> SourceOrModel:
    return given if isinstance(given, Model) else resolve(given)


def title_of(subject: SourceOrModel) -> str:
    path = None if isinstance(subject, Model) else subject.path
    return "model" if path is None else path.absolute().name


def file_of(subject: SourceOrModel) -> Path | None:
    """Returns the subject's file, or the one that it was compiled from."""
    if isinstance(subject, Model):
        return subject.origin.source_path if subject.origin else None
    return subject.path


def options_of(subject: SourceOrModel, given: Mapping[str, Any]) -> Options | None:
    """Converts the keywords of `nnopt.compile`. A subject that is compiled already has none."""
    if isinstance(subject, Model) and given:
        raise UsageError(f"the model is compiled already, so '{min(given)}' has no effect")
    if isinstance(subject, Model) or (not given and subject.is_artifact):
        return None
    return Options.from_keywords(**given)


def manifest_of(subject: SourceOrModel, options: Options | None, listings: bool) -> Manifest | None:
    """Needs no device. Returns None if the model compiles nothing until it is given inputs."""
    if isinstance(subject, Model):
        return subject.manifest
    if options is None:
        return read_artifact(subject.given).program.manifest
    if isinstance(options.target, Cpu) and listings:
        options = replace(options, timed=True)  # Only such a build keeps its kernels' IR.
    if options.target.name == "cpu":
        return compile_model(subject, options).manifest
    return build_artifact(subject, options).program.manifest


def runnable(subject: SourceOrModel, options: Options | None) -> Model:
    if isinstance(subject, Model):
        return subject
    if options is None:
        return compile_model(subject, read_build(subject.given).options())
    return compile_model(subject, replace(options, timed=True))
