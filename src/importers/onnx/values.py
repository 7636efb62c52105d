"""What a name in an ONNX graph can stand for while it is imported.

Sequences and optionals never reach the IR. A sequence is a list of tensors whose length is known
while importing, and an optional is either its element or `ABSENT`.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

from nnopt.dialects.nn.builder import Tensor
from nnopt.errors import UnsupportedError


@dataclass(frozen=True)
class TensorList:
    items: tuple[Tensor, ...]


class Absent(Enum):
    ABSENT = "absent"


ABSENT = Absent.ABSENT

Value: TypeAlias = Tensor | TensorList | Absent


class VariesInLoopError(UnsupportedError):
    """Something that must be known while importing changes from one iteration to the next."""
