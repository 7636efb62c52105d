"""What an edge of a TensorFlow graph can stand for while it is imported."""

from __future__ import annotations

from typing import TypeAlias

from nnopt.dialects.nn.builder import Tensor

Value: TypeAlias = Tensor
