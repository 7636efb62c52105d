"""Finding the files that a model needs beside its own, without importing the model."""

from __future__ import annotations

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

from nnopt.sources import MLIR_OPENINGS, SAVED_MODEL_FILES, text_encoding
from nnopt.sources.protobuf import ONNX_FIELDS, bytes_at, delimited_fields

_SAVED_MODEL_PARTS = (
    "variables/*",
    "assets/**/*",
    "assets.extra/**/*",
    "fingerprint.pb",
    "keras_metadata.pb",
)

_SHARED_STORE_MARKER = ".huggingface-shared-blobs"
"""Hugging Face's cache spreads a model's files over the subfolders of the folder with this file."""

_MLIR_WEIGHTS = re.compile(r'\bnn\.weights"?\s*=\s*"((?:[^"\\]|\\.)*)"')

_EXTERNAL_DATA = 13
"""This is the number of that field in onnx.proto's tensor."""


def companions_of(model: Path) -> list[str]:
    """Name the files relative to the model's folder. A file that is not a model has none."""
    names: list[str] = []
    with suppress(OSError, ValueError, RecursionError):  # An importer says what is damaged.
        names.extend(_named_files(model))
    return [name for name in dict.fromkeys(names) if not _climbs(name)]


def may_be_external_data(name: str, model: Path) -> bool:
    """Whether an ONNX model may read the file of this name, which must be in its folder."""
    return not _climbs(name) and lies_beside(model.parent / name, model)


def _climbs(name: str) -> bool:
    return Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name


def lies_beside(path: Path, model: Path) -> bool:
    # A download cache may hold the model and its weights as links into one other folder.
    homes = [model.parent.resolve(), model.resolve().parent]
    if os.path.isfile((store := homes[1].parent) / _SHARED_STORE_MARKER):
        homes.append(store)
    target = Path(os.path.realpath(path))  # `resolve` may raise on a loop of links.
    return any(target.is_relative_to(home) for home in homes)


def _named_files(model: Path) -> Iterator[str]:
    if not model.is_file():
        return
    if model.name in SAVED_MODEL_FILES:
        files = (file for part in _SAVED_MODEL_PARTS for file in model.parent.glob(part))
        yield from (str(file.relative_to(model.parent)) for file in files if file.is_file())
        return
    with model.open("rb") as file:
        head = file.read(4096)
        if head.startswith(b"\x08") or model.suffix.lower() == ".onnx":
            with suppress(ValueError):
                names = dict.fromkeys(_external_data(file, "model", 0, file.seek(0, os.SEEK_END)))
                yield from (name for name in names if may_be_external_data(name, model))
        encoding = text_encoding(head)
        opening = head.decode(encoding, "replace").lstrip().encode()
        if opening.startswith(MLIR_OPENINGS) or model.suffix.lower() == ".mlir":
            file.seek(0)
            lines = io.TextIOWrapper(file, encoding, "replace")
            before_resources = takewhile(lambda line: not line.startswith("{-#"), lines)
            if found := _MLIR_WEIGHTS.search("".join(before_resources)):
                # MLIR escapes a byte as Python does, but with no x.
                escaped = re.sub(r"\\(?:(\\)|(?=[0-9A-Fa-f]{2}))", _python_escape, found[1])
                yield os.fsdecode(codecs.decode(escaped, "unicode_escape").encode("latin-1"))


def _python_escape(match: re.Match[str]) -> str:
    return match[0] if match[1] else r"\x"


def _external_data(file: BinaryIO, message: str, start: int, end: int) -> Iterator[str]:
    for number, _, first, last in delimited_fields(file, start, end):
        if (message, number) == ("tensor", _EXTERNAL_DATA):
            parts = delimited_fields(file, first, last)
            entry = {x.number: bytes_at(file, x.start, x.end) for x in parts}
            if entry.get(1) == b"location":
                yield os.fsdecode(entry.get(2, b""))
        elif inner := ONNX_FIELDS[message].get(number):
            yield from _external_data(file, inner, first, last)
