"""Weights that stay in memory as narrow as they were stored, such as float16 or bytes.

In the graph they are a *decoder*: a cast or a dequantize of constants that `fold` has left alone.
Fusion puts a decoder into each kernel that reads it, where the weights are widened in registers.
"""

from __future__ import annotations

from typing import TypeGuard

from xdsl.ir import SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.blob import Blob
from nnopt.dialects.dtypes import F32, Array
from nnopt.dialects.nn.interpreter.evaluation import evaluate_op
from nnopt.dialects.nn.known_values import constant_value

MANY_WEIGHTS = 1 << 10
"""Fewer weights than this save too little memory to be worth a conversion in the kernel."""

Decoder = nn.CastOp | nn.DequantizeOp


def is_decoder(op: object) -> TypeGuard[Decoder]:
    """Whether an op makes many float32 values of constants that take at most half their bytes."""
    if not isinstance(op, Decoder) or op.type.dtype != F32:
        return False
    if not all(isinstance(x.owner, nn.ConstantOp) for x in op.operands):
        return False
    stored, *parameters = map(nn.type_of, op.operands)
    count = index.static_size(stored.size)
    few_parameters = all(8 * index.static_size(x.size) <= count for x in parameters)
    is_narrow = stored.dtype.itemsize <= 2 and stored.dtype.kind != "b"
    return is_narrow and count >= MANY_WEIGHTS and stored.shape == op.type.shape and few_parameters


def are_fixed(weights: SSAValue) -> bool:
    """Whether weights are known at compile time, as a constant or through a decoder."""
    return isinstance(weights.owner, nn.ConstantOp) or is_decoder(weights.owner)


def decoded(weights: SSAValue) -> Array | None:
    """Returns the values of fixed weights. Narrow ones are widened anew by each call."""
    if not is_decoder(op := weights.owner):
        return constant_value(weights)
    return evaluate_op(op, [x for x in map(constant_value, op.operands) if x is not None], {})


def stored_blob(weights: SSAValue) -> Blob | None:
    """Returns the constant that holds fixed weights, in the type that they are stored in."""
    return nn.constant_blob(weights.owner.input if is_decoder(weights.owner) else weights)


def weights_name(weights: SSAValue) -> str:
    return blob.name if (blob := stored_blob(weights)) else "constant"
