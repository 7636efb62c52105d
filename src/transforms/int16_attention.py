"""Attention's two products in int16, where both operands are scaled while the model runs.

Every key and every value has a scale of its own. One that is masked, as the later ones of a causal
model are, therefore has no effect on the result, however large it is.
"""

from __future__ import annotations

import math

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from nnopt.dialects import index, nn
from nnopt.dialects.dots import I16
from nnopt.dialects.dtypes import BY_NAME, F32, I32, highest
from nnopt.dialects.nn.builder import Tensor, build, constant, located, where
from nnopt.transforms.insertion import building_before
from nnopt.transforms.int16_costs import Int16Costs

MAX_LENGTH = 2048
"""Over a longer sum, the errors would be several times those of TF32."""


def attend_in_int16(graph: nn.Graph, costs: Int16Costs) -> None:
    for softmax in [op for op in graph.block.walk() if isinstance(op, nn.SoftmaxOp)]:
        first, second = _product_before(softmax.input, costs), _product_after(softmax.result)
        if first is None or second is None or softmax.axis.data != len(softmax.type.shape) - 1:
            continue
        if all(map(_can_scale, (first, second))) and costs.pays_for_attention(first, second):
            for op, multiply in ((first, _scores), (second, _weighted_values)):
                with building_before(op), located(op.location):
                    product = multiply(Tensor(op.input), Tensor(op.weights))
                op.result.replace_all_uses_with(product.value)
                Rewriter.erase_op(op)


def _can_scale(op: nn.MatmulOp) -> bool:
    """With a dynamic number of queries there may be only one, which would not pay for scaling."""
    (*_, rows, depth), columns = nn.type_of(op.input).shape, op.type.shape[-1]
    is_plain = op.type.dtype == F32 and not op.widening.data and op.bias is None
    is_fixed = not index.symbols(rows, depth, columns)
    return is_plain and is_fixed and op.type.size != 0 and depth in range(1, MAX_LENGTH + 1)


def _scores(queries: Tensor, transposed_keys: Tensor) -> Tensor:
    """The keys' steps come last, so a huge key overflows only where its scores do."""
    keys = transposed_keys.move_axis(-1, -2)
    scaled = build(nn.ScaleRowsOp, keys)
    low, high = (scaled[..., position].unsqueeze([-2]) for position in (-2, -1))
    steps = (low.cast(BY_NAME["ui16"]).cast(I32) | (high.cast(I32) << 16)).bitcast(F32)
    pairs = scaled[..., :-2].reshape((*keys.shape[:-1], scaled.shape[-1] // 2 - 1, 2))
    rows = build(nn.ScaleRowsOp, queries)
    return build(nn.ScaledMatmulOp, rows, pairs.move_axis(-2, -3), constant(1, F32)) * steps


def _weighted_values(probabilities: Tensor, values: Tensor) -> Tensor:
    """Each value is divided by its largest element, and its probability is multiplied by that.

    No finite element then exceeds `limit`, which keeps every column under `COLUMN_NORM`. The
    others are summed apart, and their infinity or NaN takes the place of their column's results.
    """
    *batch, count, width = values.shape
    limit = min(int(nn.COLUMN_NORM / math.sqrt(index.static_size(count))), int(highest(I16)))
    peaks = where(abs(values) < math.inf, abs(values), 0).reduce("max", -1)
    specials = where(abs(values) < math.inf, 0, values).reduce("sum", -2)
    rounded = build(nn.RoundOp, values / peaks * limit).cast(I16)  # The cast makes 0 of a NaN.
    if count % 2:
        rounded = build(nn.PadOp, rounded, pads=(*(0,) * (2 * values.rank - 2), 1, 0))
    pairs = rounded.reshape((*batch, rounded.shape[-2] // 2, 2, width)).move_axis(-2, -1)
    rows = build(nn.ScaleRowsOp, probabilities * peaks.reshape((*batch, 1, count)))
    return build(nn.ScaledMatmulOp, rows, pairs, constant(1 / limit, F32)) + specials


def _product_before(scores: SSAValue, costs: Int16Costs) -> nn.MatmulOp | None:
    """Looks back through scales, masks and reshapes.

    A mask that differs between queries may be causal, and then float32 skips half of the work.
    """
    op = scores.owner
    if not scores.has_one_use() or not isinstance(op, nn.ElementwiseOp | nn.ReshapeOp):
        return op if isinstance(op, nn.MatmulOp) and scores.has_one_use() else None
    by_query = [x for x in op.operands if nn.type_of(x).shape[-2:-1] not in ((), (1,))]
    if len(by_query) > 1 and not costs.everywhere:
        return None
    return next(filter(None, (_product_before(x, costs) for x in by_query or op.operands)), None)


def _product_after(probabilities: SSAValue) -> nn.MatmulOp | None:
    while (use := probabilities.get_unique_use()) and use.index == 0:
        if not isinstance(op := use.operation, nn.ReshapeOp):
            return op if isinstance(op, nn.MatmulOp) else None
        probabilities = op.result
    return None
