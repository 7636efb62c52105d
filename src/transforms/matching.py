"""Small questions that rewrites ask about the graph around an op."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TypeVar

from xdsl.ir import SSAValue

from nnopt.dialects import nn
from nnopt.dialects.dtypes import Array
from nnopt.dialects.nn.builder import Tensor, as_tensor
from nnopt.dialects.nn.known_values import constant_value

Op = TypeVar("Op", bound=nn.TensorOp)


def producer(value: SSAValue, kind: type[Op]) -> Op | None:
    return value.owner if isinstance(value.owner, kind) else None


def either_order(op: nn.BinaryOp) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Give the operands as written, and also swapped if the op commutes."""
    yield op.lhs, op.rhs
    if isinstance(op, nn.AddOp | nn.MulOp):
        yield op.rhs, op.lhs


def value_of(tensor: Tensor | SSAValue) -> Array | None:
    """Return the tensor's elements, if they are known at compile time."""
    return constant_value(as_tensor(tensor).value)


def is_about(value: float | None, expected: float) -> bool:
    """Compare up to rounding to float32, which is how exporters write such constants."""
    return value is not None and math.isclose(value, expected, rel_tol=2e-7)
