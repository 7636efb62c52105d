"""The values that a name in an ONNX graph can stand for during import.

Sequences and optionals never reach the IR. A sequence is a list of tensors whose length is known
while importing, and an optional is either its element or `ABSENT`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.control_builder import ShapeChangeError


@dataclass(frozen=True)
class TensorSequence:
    items: tuple[Tensor, ...]


class Absent(Enum):
    ABSENT = "absent"


ABSENT = Absent.ABSENT

Value: TypeAlias = Tensor | TensorSequence | Absent


def only_tensors(values: Sequence[Value]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < len(values):
        raise ShapeChangeError("a sequence or an optional cannot pass through a loop or a branch")
    return tensors
