"""Loop-invariant code motion for matrix products that do not depend on earlier iterations."""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, nn
from nnopt.dialects.nn.builder import Tensor, located, rebuild
from nnopt.transforms.insertion import building_before
from nnopt.transforms.matching import producer

MANY_ROWS = 16
"""So many rows already pay for reading the weights, and their products stay in cache."""


def hoist_projections(graph: nn.Graph) -> None:
    """for i: x[i] @ w  ->  y = x @ w; for i: y[i].

    A recurrent layer projects its input so. One large product reads the weights once, and
    keeps every core busy.
    """
    for loop in [op for op in graph.walk() if isinstance(op, nn.ForOp)]:
        for product in [op for op in loop.body.block.ops if isinstance(op, nn.MatmulOp)]:
            if (row := _projected_row(loop, product)) is not None:
                _hoist(loop, product, row)


def _projected_row(loop: nn.ForOp, product: nn.MatmulOp) -> nn.GatherOp | None:
    row, others = producer(product.operands[0], nn.GatherOp), product.operands[1:]
    if row is None or row.axis.data != 0 or row.positions is not loop.body.block.args[0]:
        return None
    count, *rows, _ = Tensor(row.input).shape
    if count != loop.count.data or index.at_most(MANY_ROWS, index.product(rows)):
        return None
    if product.conditions() or any(Tensor(x).rank > 2 for x in others):
        return None  # A loop that never runs makes no checks. Batched weights may add axes.
    return row if all(_is_invariant(x, loop) for x in (row.input, *others)) else None


def _is_invariant(value: SSAValue, loop: nn.ForOp) -> bool:
    return isinstance(value.owner, nn.ConstantOp) or not loop.is_ancestor(value.owner)


def _hoist(loop: nn.ForOp, product: nn.MatmulOp, row: nn.GatherOp) -> None:
    operands = [row.input, *product.operands[1:]]
    for op in (x.owner for x in operands):
        if isinstance(op, nn.ConstantOp) and op.parent is loop.body.block:
            Rewriter.insert_op(loop.body.block.detach_op(op), InsertPoint.before(loop))
    with building_before(loop), located(product.location):
        whole = rebuild(product, *map(Tensor, operands))
    with building_before(product), located(row.location):
        product.result.replace_all_uses_with(whole.take(Tensor(row.positions)).value)
    Rewriter.erase_op(product)
    if row.result.first_use is None:
        Rewriter.erase_op(row)
