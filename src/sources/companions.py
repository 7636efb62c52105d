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

_ONNX_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "external data"},
}
"""For each message of onnx.proto, these fields lead to external data."""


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
    """Walks the protobuf by seeking, so that weights inside it are never read."""
    for number, first, last in _delimited_fields(file, start, end):
        inner = _ONNX_FIELDS[message].get(number)
        if inner == "external data":
            entry = {n: _bytes_at(file, a, b) for n, a, b in _delimited_fields(file, first, last)}
            if entry.get(1) == b"location":
                yield os.fsdecode(entry.get(2, b""))
        elif inner is not None:
            yield from _external_data(file, inner, first, last)


def _delimited_fields(file: BinaryIO, start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Give the number, start and end of each field that is a message or a string."""
    while start < end:
        file.seek(start)
        number, kind = divmod(_varint(file), 8)
        if kind not in (0, 1, 2, 5):
            raise ValueError("not a protobuf")
        value = _varint(file) if kind in (0, 2) else 0
        first = file.tell()
        start = first + {0: 0, 1: 8, 2: value, 5: 4}[kind]
        if kind == 2 and start <= end:
            yield number, first, start


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a protobuf")


def _bytes_at(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)
