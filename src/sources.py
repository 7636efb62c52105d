"""The forms in which a model can be given, told apart without loading onnx or xDSL."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

if TYPE_CHECKING:
    from onnx import ModelProto
    from xdsl.dialects.builtin import ModuleOp


@dataclass(frozen=True)
class Serialized:
    """The bytes of an ONNX file."""

    data: bytes


Source: TypeAlias = "str | os.PathLike[str] | ModelProto | ModuleOp | Serialized"

STANDARD_INPUT = "-"


def path_of(source: Source) -> Path | None:
    if isinstance(source, str | os.PathLike) and source != STANDARD_INPUT:
        return Path(source)
    return None


def is_proto(source: object) -> TypeGuard[ModelProto]:
    onnx = sys.modules.get("onnx")  # Whoever holds a ModelProto has imported it.
    return onnx is not None and isinstance(source, onnx.ModelProto)
