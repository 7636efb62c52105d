"""Telling a model's format from its content, and saying so when a file is not a model."""

from __future__ import annotations

import codecs
import re
import zipfile
from enum import Enum, auto
from pathlib import Path

from nnopt import sources
from nnopt.errors import ModelError
from nnopt.sources import text_encoding


class Format(Enum):
    ONNX = auto()
    MLIR = auto()
    ARTIFACT = auto()
    GRAPH_DEF = auto()
    SAVED_MODEL = auto()
    KERAS = auto()
    TF_FUNCTION = auto()
    TFLITE = auto()
    PYTORCH = auto()
    GGUF = auto()


HDF5_SIGNATURE = b"\x89HDF"
GGUF_MAGIC = b"GGUF"

_SAVE_AS_PT2 = "load it in PyTorch, and write a .pt2 file with torch.export.save"
_PICKLE = f"is a Python pickle; export it to ONNX, or if it is a PyTorch checkpoint, {_SAVE_AS_PT2}"

_NOT_MODELS = {
    b"version https://git-lfs": "is a Git LFS pointer, not a model; run 'git lfs pull'",
    b"<!doctype html": "is a web page (HTML), not a model; the download probably failed",
    b"<html": "is a web page (HTML), not a model; the download probably failed",
    b"<?xml": "is an XML document, not a model",
    b"pk\x03\x04": "is a zip archive; unpack it first",
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    b"\x93numpy": "is a NumPy array, not a model",
    sources.MLIR_BYTECODE.lower(): sources.MLIR_BYTECODE_ADVICE,
    b"\x80\x02": _PICKLE,
    b"\x80\x04": _PICKLE,
}

# A protobuf has no magic number, but its first fields are always the same ones.
_LENGTH = rb"[\x80-\xff]*[\x00-\x7f]"
_COMMENTS = rb"(?:\s|#[^\n]*\n)*"
_OPENINGS = {
    # Schema version 1, a meta graph, and the first field of that.
    rb"\x08\x01\x12" + _LENGTH + rb"[\x0a\x12]": Format.SAVED_MODEL,
    # ir_version.
    rb"\x08": Format.ONNX,
    # A node, its name, and the tag of its op.
    rb"\x0a" + _LENGTH + rb"\x0a" + _LENGTH + rb"[!-~]+\x12": Format.GRAPH_DEF,
    _COMMENTS + rb"(?:saved_model_schema_version\s*:|meta_graphs[\s:]*[{<])": Format.SAVED_MODEL,
    _COMMENTS + rb"(?:node|library|versions)[\s:]*[{<]": Format.GRAPH_DEF,
    GGUF_MAGIC: Format.GGUF,
    HDF5_SIGNATURE: Format.KERAS,
    sources.ARTIFACT_MAGIC: Format.ARTIFACT,
}
_SUFFIXES = {
    ".mlir": Format.MLIR,
    ".nnx": Format.ARTIFACT,
    ".pb": Format.GRAPH_DEF,
    ".pbtxt": Format.GRAPH_DEF,
    ".keras": Format.KERAS,
    ".h5": Format.KERAS,
    ".hdf5": Format.KERAS,
    ".tflite": Format.TFLITE,
    ".pt2": Format.PYTORCH,
    ".gguf": Format.GGUF,
}
"""The suffix decides if the content does not, so that the right reader says what is wrong."""

_CHECKPOINT_FILE = re.compile(r"checkpoint|.*\.(index|data-\d+-of-\d+)")


def sniff(path: Path) -> Format:
    head, suffix = _head_of(path), path.suffix.lower()
    if sources.is_tflite(head):
        return Format.TFLITE
    if head.startswith(b"PK"):
        members = _members_of(path)
        if suffix == ".keras" or {"config.json", "metadata.json"} <= members:
            return Format.KERAS
        inner = {name.partition("/")[2] for name in members}
        if "archive_format" in inner or (suffix == ".pt2" and not members):
            return Format.PYTORCH
        if "constants.pkl" in inner:
            raise ModelError(f"{path} is a TorchScript archive; export its module to ONNX")
        if "data.pkl" in inner:
            raise ModelError(f"{path} is a PyTorch checkpoint, with no graph; {_SAVE_AS_PT2}")
    text = head.decode("utf-16", "replace").encode() if text_encoding(head) == "utf-16" else head
    text = text.removeprefix(codecs.BOM_UTF8)
    for pattern, found in _OPENINGS.items():
        if re.match(pattern, text):
            return found
    opening = text.lstrip().lower()
    for signature, explanation in _NOT_MODELS.items():
        if opening.startswith(signature):
            raise ModelError(f"{path} {explanation}")
    if suffix == ".meta":
        raise ModelError(
            f"{path} is the graph of a TensorFlow checkpoint, without its weights; "
            "restore both with import_meta_graph, and export a SavedModel or a frozen graph"
        )
    if _CHECKPOINT_FILE.fullmatch(path.name):
        raise _checkpoint_error(path)
    if head[8:10] == b'{"':
        raise ModelError(f"{path} is a safetensors file, which holds weights but no graph")
    if opening.startswith(sources.MLIR_OPENINGS) and suffix != ".pbtxt":  # Both may start with '#'.
        return Format.MLIR
    return _SUFFIXES.get(suffix, Format.ONNX)


def _head_of(path: Path) -> bytes:
    try:
        if path.is_fifo():
            raise ModelError(f"{path} is a pipe, which can be read only once; give a file")
        with path.open("rb") as file:
            head = file.read(4096)
    except FileNotFoundError:
        if Path(f"{path}.index").exists():  # A checkpoint goes by the stem of its files.
            raise _checkpoint_error(path) from None
        raise ModelError(f"{path}: no such file") from None
    except IsADirectoryError:
        if any(path.glob("*.index")):
            raise _checkpoint_error(path) from None
        raise ModelError(f"{path} is a folder with no saved_model.pb, not a model") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if not head:
        raise ModelError(f"{path} is empty (0 bytes)")
    return head


def _members_of(path: Path) -> set[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return set(archive.namelist())
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return set()


def _checkpoint_error(path: Path) -> ModelError:
    return ModelError(
        f"{path} is a TensorFlow checkpoint, which holds weights but no graph to run; "
        "restore it into its model, and export that as a SavedModel or a frozen graph"
    )
