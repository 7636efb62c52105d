"""Contractions of f16 values, with their operands left in f16.

Arithmetic on f16 is done in float32. The product of two f16 values is exact in float32, so a
kernel that widens for itself gives the same results from half the memory, and it is what tensor
cores do. An operand that was computed in float32 is never narrowed, since it may not fit. The
weights that it meets still are.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import BY_NAME, F32
from nnopt.dialects.nn.builder import Tensor, build, constant
from nnopt.dialects.nn.narrow_weights import MANY_WEIGHTS, are_fixed
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.rewriting import apply_rewrites, rewrite
from nnopt.transforms.shrink_weights import exactly_f16

F16 = BY_NAME["f16"]

_VIEWS = (nn.ReshapeOp, nn.TransposeOp, nn.SliceOp, nn.BroadcastOp)


@dataclass(frozen=True)
class HalfProductsPass(GraphPass):
    """Let convolutions and matrix products of f16 values read them as f16, for tensor cores."""

    name = "half-products"

    def transform(self, graph: nn.Graph) -> None:
        apply_rewrites(graph, [multiply_halves], repeat=False)


@rewrite
def multiply_halves(op: nn.MatmulOp | nn.ConvOp) -> Tensor | None:
    operands = op.operands[:2]
    count = index.size_hint(nn.type_of(op.weights).size)
    has_many_weights = are_fixed(op.weights) and count >= MANY_WEIGHTS
    if op.type.dtype != F32 or op.widening.data:
        return None
    if not has_many_weights and not any(map(_was_half, operands)):
        return None
    a, b = map(_as_half, operands)
    if a is None and has_many_weights:
        a = Tensor(op.input)
    if a is None or b is None:
        return None
    parameters = {**op.parameters, "widening": True}
    return build(type(op), a, b, *map(Tensor, op.operands[2:]), **parameters)


def _was_half(value: SSAValue) -> bool:
    op = value.owner
    if isinstance(op, _VIEWS):
        return _was_half(op.input)
    return isinstance(op, nn.CastOp) and nn.type_of(op.input).dtype == F16


def _as_half(value: SSAValue) -> Tensor | None:
    """Return the same values in f16, if they are known to fit exactly."""
    op = value.owner
    if isinstance(op, _VIEWS):
        source = _as_half(op.input)
        return None if source is None else build(type(op), source, **op.parameters)
    if isinstance(op, nn.ConstantOp):
        half = exactly_f16(op.value.data.array)
        return None if half is None else constant(half, name=f"{op.value.data.name}.f16")
    return Tensor(op.input) if isinstance(op, nn.CastOp) and _was_half(value) else None
