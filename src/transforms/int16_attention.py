"""Attention's two products in int16, where both operands are scaled while the model runs.

Every key and every value has a scale of its own, and so has each of their channels. Masked keys do
not count towards the channels' scales, so they do not affect the result, however large they are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects import index, nn
from nnopt.dialects.dots import I16
from nnopt.dialects.dtypes import BY_NAME, F32, I32, highest
from nnopt.dialects.nn.builder import Tensor, build, constant, full, located, rebuild, where
from nnopt.transforms.insertion import building_before
from nnopt.transforms.int16_channels import equalized
from nnopt.transforms.int16_costs import Int16Costs

MAX_LENGTH = 2048
"""Over a longer sum, the errors would be several times those of TF32."""

MASKED = 5000
"""A key counts as masked if its score is lowered by this much. Some models mask with -10,000."""


def attend_in_int16(graph: nn.Graph, costs: Int16Costs) -> None:
    for softmax in [op for op in graph.block.walk() if isinstance(op, nn.SoftmaxOp)]:
        path, second = _path_from_product(softmax.input), _product_after(softmax.result)
        if not path or second is None or softmax.axis.data != len(softmax.type.shape) - 1:
            continue
        first, *steps = path
        assert isinstance(first, nn.MatmulOp)
        shapes = (first.type.shape, nn.type_of(second.input).shape)
        keeps_rows = len({(index.product(shape), shape[-2:]) for shape in shapes}) == 1
        keeps_rows &= softmax.type.shape[-1] == first.type.shape[-1]
        if not keeps_rows or any(op.parent is not softmax.parent for op in path):
            continue
        if all(map(_can_scale, (first, second))) and costs.pays_for_attention(first, second):
            for op in path:  # The keys need the mask, which may have been made after the product.
                assert op.parent is not None
                op.parent.detach_op(op)
                Rewriter.insert_op(op, InsertPoint.before(softmax))
            _replace_products(first, steps, second)


def _replace_products(
    first: nn.MatmulOp, steps: Sequence[nn.TensorOp], second: nn.MatmulOp
) -> None:
    with building_before(first), located(first.location):
        is_seen = _seen_keys(first, steps)
    for op, multiply, scores in (
        (first, _scores, first.result),
        (second, _weighted_values, second.input),
    ):
        with building_before(op), located(op.location):
            *batch, _, count = nn.type_of(scores).shape
            by_key = None if is_seen is None else is_seen.reshape((*batch, count, 1))
            product = multiply(Tensor(op.input), Tensor(op.weights), by_key)
        op.result.replace_all_uses_with(product.value)
        Rewriter.erase_op(op)


def _can_scale(op: nn.MatmulOp) -> bool:
    """With a dynamic number of queries there may be only one, which would not pay for scaling."""
    (*_, rows, depth), columns = nn.type_of(op.input).shape, op.type.shape[-1]
    is_plain = op.type.dtype == F32 and not op.widening.data and op.bias is None
    is_fixed = not index.symbols(rows, depth, columns)
    return is_plain and is_fixed and op.type.size != 0 and depth in range(1, MAX_LENGTH + 1)


def _seen_keys(product: nn.MatmulOp, steps: Sequence[nn.TensorOp]) -> Tensor | None:
    """Finds the mask by taking the steps on scores of zero. Mere numbers cannot mask anything."""
    scores = {op.result for op in (product, *steps)}
    if all(x in scores or nn.type_of(x).size == 1 for op in steps for x in op.operands):
        return None
    bias = full(product.type.shape, 0, F32)
    for op in steps:
        bias = rebuild(op, *(bias if x in scores else x for x in op.operands))
    row = bias.reshape(product.type.shape).narrow(-2, 0, 1)
    return ~(row < row.reduce("max", -1) - MASKED)


def _scores(queries: Tensor, transposed_keys: Tensor, is_seen: Tensor | None) -> Tensor:
    """The queries take over the scales of the keys' channels, as a layer's input does its weights'.

    The keys' steps come last, so a huge key overflows only where its scores do.
    """
    keys, scales = equalized(transposed_keys.move_axis(-1, -2), is_seen)
    scaled = build(nn.ScaleRowsOp, keys)
    low, high = (scaled[..., position].unsqueeze([-2]) for position in (-2, -1))
    steps = (low.cast(BY_NAME["ui16"]).cast(I32) | (high.cast(I32) << 16)).bitcast(F32)
    pairs = scaled[..., :-2].reshape((*keys.shape[:-1], scaled.shape[-1] // 2 - 1, 2))
    rows = build(nn.ScaleRowsOp, queries * scales)
    return build(nn.ScaledMatmulOp, rows, pairs.move_axis(-2, -3), constant(1, F32)) * steps


def _weighted_values(probabilities: Tensor, values: Tensor, is_seen: Tensor | None) -> Tensor:
    """Each value is divided by its largest element, and its probability is multiplied by that.

    No finite element then exceeds `limit`, which keeps every column under `COLUMN_NORM`. The
    others are summed apart, and their infinity or NaN takes the place of their column's results.
    """
    values, scales = equalized(values, is_seen)
    *batch, count, width = values.shape
    limit = min(int(nn.COLUMN_NORM / math.sqrt(index.static_size(count))), int(highest(I16)))
    peaks = where(abs(values) < math.inf, abs(values), 0).reduce("max", -1)
    specials = where(abs(values) < math.inf, 0, values).reduce("sum", -2)
    rounded = build(nn.RoundOp, values / peaks * limit).cast(I16)  # The cast makes 0 of a NaN.
    if count % 2:
        rounded = build(nn.PadOp, rounded, pads=(*(0,) * (2 * values.rank - 2), 1, 0))
    pairs = rounded.reshape((*batch, rounded.shape[-2] // 2, 2, width)).move_axis(-2, -1)
    rows = build(nn.ScaleRowsOp, probabilities * peaks.reshape((*batch, 1, count)))
    return build(nn.ScaledMatmulOp, rows, pairs, constant(1 / limit, F32)) * scales + specials


def _path_from_product(scores: SSAValue) -> list[nn.TensorOp]:
    """Returns a product and the scales, masks and reshapes that lead from it to `scores`, or none.

    A mask must be the same for all queries. Otherwise a key that one query may not see would reach
    it through the channels' scales. With a causal mask, float32 also skips half of the work.
    """
    op = scores.owner
    if not scores.has_one_use() or not isinstance(op, nn.ElementwiseOp | nn.ReshapeOp):
        return [op] if isinstance(op, nn.MatmulOp) and scores.has_one_use() else []
    by_query = [x for x in op.operands if nn.type_of(x).shape[-2:-1] not in ((), (1,))]
    if len(by_query) > 1:
        return []
    paths = filter(None, map(_path_from_product, by_query or op.operands))
    return next(([*path, op] for path in paths), [])


def _product_after(probabilities: SSAValue) -> nn.MatmulOp | None:
    while (use := probabilities.get_unique_use()) and use.index == 0:
        if not isinstance(op := use.operation, nn.ReshapeOp):
            return op if isinstance(op, nn.MatmulOp) else None
        probabilities = op.result
    return None
