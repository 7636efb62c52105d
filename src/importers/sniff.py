"""Telling what a file is from its first bytes, and saying so when it is not a model."""

from __future__ import annotations

import codecs
from enum import Enum, auto
from pathlib import Path

from nnopt.errors import ModelError, UnsupportedError


class Format(Enum):
    ONNX = auto()
    MLIR = auto()


_NOT_MODELS = {
    b"version https://git-lfs": "is a Git LFS pointer, not a model; run 'git lfs pull'",
    b"<!doctype html": "is a web page (HTML), not a model; the download probably failed",
    b"<html": "is a web page (HTML), not a model; the download probably failed",
    b"<?xml": "is an XML document, not a model",
    b"pk\x03\x04": "is a zip archive, such as a PyTorch or Keras checkpoint; export it to ONNX",
    b"\x1f\x8b": "is compressed with gzip; unpack it first",
    b"\x89hdf": "is an HDF5 file, such as a Keras model; export it to ONNX",
    b"\x93numpy": "is a NumPy array, not a model",
    b"gguf": "is a GGUF file; export the model to ONNX",
    b"\x80\x02": "is a Python pickle, such as a PyTorch checkpoint; export it to ONNX",
    b"\x80\x04": "is a Python pickle, such as a PyTorch checkpoint; export it to ONNX",
}
_MLIR_OPENINGS = (b"//", b"builtin.", b'"builtin.', b"module", b"func.", b"loop.", b"llvm.", b"#")


def text_encoding(data: bytes) -> str:
    """Windows PowerShell writes UTF-16 when it sends output to a file."""
    return "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def sniff(path: Path) -> Format:
    try:
        with path.open("rb") as file:
            head = file.read(4096)
    except FileNotFoundError:
        raise ModelError(f"{path}: no such file") from None
    except IsADirectoryError:
        raise ModelError(f"{path} is a folder, not a model file") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if not head:
        raise ModelError(f"{path} is empty (0 bytes)")
    text = head.decode("utf-16", "replace").encode() if text_encoding(head) == "utf-16" else head
    opening = text.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    for signature, explanation in _NOT_MODELS.items():
        if opening.startswith(signature):
            raise ModelError(f"{path} {explanation}")
    if (
        head[0] == 0x08 and head[4:8] != b"TFL3"
    ):  # The tag of ir_version, an ONNX model's first field.
        return Format.ONNX
    if head[8:10] == b'{"':
        raise ModelError(f"{path} is a safetensors file, which holds weights but no graph")
    if opening.startswith(_MLIR_OPENINGS) or path.suffix.lower() == ".mlir":
        return Format.MLIR
    if path.suffix.lower() in (".pb", ".pbtxt", ".tflite") or head[4:8] == b"TFL3":
        raise UnsupportedError(f"{path} is a TensorFlow model; nnopt reads ONNX and MLIR")
    return Format.ONNX
