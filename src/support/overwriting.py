"""Deciding whether a file may be replaced: not if a command reads it, or a model needs it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from nnopt.errors import UsageError
from nnopt.sources import SAVED_MODEL_FILES
from nnopt.sources.companions import companions_of
from nnopt.support import plugins

_RESULT_SUFFIXES = (".nnx", ".mlir", ".onnx", ".npz", ".html", ".json", ".ll", ".s", ".ptx", ".cl")
"""No tool keeps weights under such a name, so replacing one need not read every model beside it."""

_inputs = ContextVar[tuple[tuple[Path | None, Mapping[Path, str]], ...]]("inputs", default=())


@contextmanager
def sparing(model: Path | None, others: Mapping[Path, str] | None = None) -> Iterator[None]:
    """In this block, nothing replaces the model's files, or `others`, which maps files to roles."""
    token = _inputs.set((*_inputs.get(), (model, others or {})))
    try:
        yield
    finally:
        _inputs.reset(token)


def check_replaceable(path: Path) -> None:
    if role := role_of(path):
        raise UsageError(f"{path} is {role}; write the result to another file")


def role_of(path: Path, apart_from: Path | None = None) -> str | None:
    """Return what the file is needed as, if anything but the model `apart_from` needs it."""
    if not os.path.isfile(path):
        return None
    return next((role for file, role in _needed(path, apart_from) if is_same(file, path)), None)


def is_same(a: Path, b: Path) -> bool:
    """Tell whether both exist and are one file, however they are spelled or linked."""
    with suppress(OSError):
        return os.path.samefile(a, b)
    return False


def _needed(near: Path, apart_from: Path | None) -> Iterator[tuple[Path, str]]:
    for model, others in _inputs.get():
        yield from others.items()
        if model is not None:
            yield model, "the model itself"
            yield from _parts_of(model)
    for file in plugins.loaded_files():
        yield Path(file), "a plugin"
    if (real := Path(os.path.realpath(near))).suffix.lower() in _RESULT_SUFFIXES:
        return
    # A hard link to `apart_from` keeps its contents when that is replaced, so it does count.
    leaving = apart_from and os.path.realpath(apart_from)
    for folder in dict.fromkeys([near.absolute().parent, real.parent]):
        for model in _possible_models(folder):
            parts = list(_parts_of(model))
            yield from parts if parts and os.path.realpath(model) != leaving else ()


def _possible_models(folder: Path) -> Iterator[Path]:
    yield from (folder.parent / name for name in SAVED_MODEL_FILES)
    with suppress(OSError):
        yield from folder.iterdir()


def _parts_of(model: Path) -> Iterator[tuple[Path, str]]:
    return ((model.parent / name, f"part of the model {model}") for name in companions_of(model))
