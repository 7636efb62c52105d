"""What the installed release of the onnx package lacks. A model that needs it is refused."""

from __future__ import annotations

import onnx

from nnopt.errors import UnsupportedError

KNOWN_OPSET = onnx.defs.onnx_opset_version()

_FIRST_WITH_NARROW_TYPES = 24
"""Before onnx 1.19, which brought this opset, bfloat16 and narrower types came as wider ones."""


def upgrade_advice(subject: str) -> str:
    return f"{subject} needs a newer onnx than {onnx.__version__}; run: pip install --upgrade onnx"


def require_opset(version: int, subject: str) -> None:
    if version > KNOWN_OPSET:
        raise UnsupportedError(upgrade_advice(subject))


def require_narrow_types(name: str) -> None:
    require_opset(_FIRST_WITH_NARROW_TYPES, f"the element type {name}")
