"""The forms in which a model can be given, told apart without loading xDSL or any framework."""

from __future__ import annotations

import codecs
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeGuard

from nnopt.errors import ModelError

if TYPE_CHECKING:
    from onnx import ModelProto
    from xdsl.dialects.builtin import ModuleOp


@dataclass(frozen=True)
class Serialized:
    """Holds the bytes of an ONNX or TFLite file, a compiled model or a TensorFlow graph."""

    data: bytes
    is_graph_def: bool = False


@dataclass(frozen=True)
class TorchGraph:
    """A PyTorch program that has been exported to ONNX. Pickles name this class."""

    onnx: bytes
    weights: Mapping[str, Any]
    """These arrays take the place of the graph's inputs of the same names."""
    conditions: tuple[str, ...] = ()
    """Tracing assumed these of the inputs' sizes."""
    digest: str | None = None


class Message(Protocol):
    """A protobuf, such as a GraphDef."""

    def SerializeToString(self, *, deterministic: bool = ...) -> bytes: ...


class Traceable(Protocol):
    """A Keras model or a `tf.function`."""

    @property
    def name(self) -> object: ...


class TorchObject(Protocol):
    """A `torch.nn.Module` or an exported program."""

    def named_parameters(self) -> object: ...


Source: TypeAlias = (
    "str | os.PathLike[str] | ModelProto | ModuleOp | Serialized | Message | Traceable"
    " | TorchGraph | TorchObject"
)

STANDARD_INPUT = "-"

MLIR_OPENINGS = (b"//", b"builtin.", b'"builtin.', b"module", b"func.", b"loop.", b"llvm.", b"#")

MLIR_BYTECODE = b"ML\xefR"
MLIR_BYTECODE_ADVICE = (
    "is MLIR bytecode, and nnopt reads MLIR as text; "
    "convert it with 'mlir-opt --allow-unregistered-dialect FILE -o model.mlir'"
)

ARTIFACT_MAGIC = b"\x89nnopt\r\n"
"""A compiled model begins with these bytes."""

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


def path_of(source: Source) -> Path | None:
    """The model's own file. For a SavedModel's folder, that is the one with the graph."""
    if not isinstance(source, str | os.PathLike) or is_standard_input(source):
        return None
    path = Path(source)
    return next((path / name for name in SAVED_MODEL_FILES if os.path.isfile(path / name)), path)


def contents_of(source: Source) -> bytes:
    """Give the bytes of a model that is one file, or that is bytes already."""
    if isinstance(source, Serialized):
        return source.data
    path = path_of(source)
    assert path is not None
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def text_encoding(data: bytes) -> str:
    """Windows PowerShell writes UTF-16 when it sends output to a file."""
    return "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def is_tflite(data: bytes) -> bool:
    """A FlatBuffer has its identifier after the offset of its root."""
    return data[4:8] == b"TFL3"


def is_standard_input(source: object) -> bool:
    return isinstance(source, str) and source == STANDARD_INPUT


def is_module(source: object) -> TypeGuard[ModuleOp]:
    return _is_instance(source, "xdsl.dialects.builtin", "ModuleOp")


def is_proto(source: object) -> TypeGuard[ModelProto]:
    return _is_instance(source, "onnx", "ModelProto")


def is_graph_def(source: object) -> TypeGuard[Message]:
    return _is_instance(source, "tensorflow.core.framework.graph_pb2", "GraphDef")


def is_keras_model(source: object) -> bool:
    return _is_instance(source, "keras", "Model")


def is_tf_function(source: object) -> bool:
    """Tell whether it is a `tf.function`, concrete or not."""
    return _is_instance(source, "tensorflow.python.types.core", "Callable")


def is_torch_module(source: object) -> bool:
    return _is_instance(source, "torch.nn", "Module")


def is_exported_program(source: object) -> bool:
    return _is_instance(source, "torch.export", "ExportedProgram")


def is_estimator(source: object) -> bool:
    """Tell whether it is a scikit-learn estimator or pipeline."""
    return _is_instance(source, "sklearn.base", "BaseEstimator")


def _is_instance(source: object, module: str, name: str) -> bool:
    home = sys.modules.get(module)  # Whoever holds such an object has imported its class.
    return isinstance(source, getattr(home, name, ()))
