"""Elementwise ops. Those with no entry of their own, a user's too, follow from their formulas."""

from __future__ import annotations

from nnopt.dialects import nn
from nnopt.dialects.dtypes import I64
from nnopt.dialects.formula import Scalar, nodes
from nnopt.exporters.onnx.scalars import write_formula
from nnopt.exporters.onnx.writer import GraphWriter, exports


@exports(nn.ElementwiseOp)
def by_formula(op: nn.ElementwiseOp, g: GraphWriter) -> str:
    given = {Scalar(nn.type_of(operand).dtype): g[operand] for operand in op.operands}
    root = op.scalar(*given)
    result = write_formula(g, root, given)
    uses_all = given.keys() <= set(nodes(root))
    return result if uses_all else g.node("Expand", result, g.sizes(op.type.shape))


@exports(nn.ReluOp)
def relu(op: nn.ReluOp, g: GraphWriter) -> str:
    return g.node("Relu", g[op.input]) if op.type.dtype.kind == "f" else by_formula(op, g)


@exports(nn.SigmoidOp)
def sigmoid(op: nn.SigmoidOp, g: GraphWriter) -> str:
    return g.node("Sigmoid", g[op.input])


@exports(nn.GeluOp)
def gelu(op: nn.GeluOp, g: GraphWriter) -> str:
    return g.node("Gelu", g[op.input], approximate="tanh" if op.approximate.data else "none")


@exports(nn.CheckIndexOp)
def check_index(op: nn.CheckIndexOp, g: GraphWriter) -> str:
    # Gather counts negative positions from the end, and refuses those that are out of range.
    positions = g.as_type(op.input, I64)
    return g.node("Gather", g.range(op.extent.data), positions)
