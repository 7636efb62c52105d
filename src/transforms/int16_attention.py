"""Attention's two products in int16, where both operands are scaled while the model runs.

Every key and every value has a scale of its own. One that is masked, as the later ones of a causal
model are, therefore has no effect on the result, however large it is.
"""

from __future__ import annotations

import math
from functools import partial

from xdsl.ir import SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.dots import I16
from nnopt.dialects.dtypes import BY_NAME, F32, I32, highest
from nnopt.dialects.nn.builder import Tensor, build, constant
from nnopt.transforms.int16_costs import Int16Costs
from nnopt.transforms.rewriting import Rewrite

MAX_LENGTH = 2048
"""Over a longer sum, the errors would be several times those of TF32."""


def attention_rewrites(costs: Int16Costs) -> list[Rewrite]:
    return [Rewrite(partial(attend_in_int16, costs=costs), (nn.MatmulOp,))]


def attend_in_int16(op: nn.MatmulOp, costs: Int16Costs) -> Tensor | None:
    a, b = Tensor(op.input), Tensor(op.weights)
    if op.type.dtype != F32 or op.widening.data or op.bias is not None:
        return None
    # With a dynamic number of queries there may be only one, which would not pay for the scaling.
    depth = a.shape[-1]
    if index.symbols(a.shape[-2], *b.shape[-2:]) or depth not in range(1, MAX_LENGTH + 1):
        return None
    if op.type.size == 0 or not costs.pays_at_run_time(op):
        return None
    if _feeds_softmax(op.result):
        return _scores(a, b.move_axis(-1, -2))
    return _weighted_values(a, b) if _comes_from_softmax(op.input) else None


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """The keys' steps come last, so a huge key overflows only where its scores do."""
    scaled = build(nn.ScaleRowsOp, keys)
    low, high = (scaled[..., position].unsqueeze([-2]) for position in (-2, -1))
    steps = (low.cast(BY_NAME["ui16"]).cast(I32) | (high.cast(I32) << 16)).bitcast(F32)
    pairs = scaled[..., :-2].reshape((*keys.shape[:-1], scaled.shape[-1] // 2 - 1, 2))
    rows = build(nn.ScaleRowsOp, queries)
    return build(nn.ScaledMatmulOp, rows, pairs.move_axis(-2, -3), constant(1, F32)) * steps


def _weighted_values(probabilities: Tensor, values: Tensor) -> Tensor:
    """Each value is divided by its largest element, and its probability is multiplied by that.

    No element then exceeds `limit`, which keeps every column under `COLUMN_NORM`.
    """
    *batch, count, width = values.shape
    limit = min(int(nn.COLUMN_NORM / math.sqrt(index.static_size(count))), int(highest(I16)))
    peaks = abs(values).reduce("max", -1)
    rounded = build(nn.RoundOp, values / peaks * limit).cast(I16)  # The cast makes 0 of a NaN.
    if count % 2:
        rounded = build(nn.PadOp, rounded, pads=(*(0,) * (2 * values.rank - 2), 1, 0))
    pairs = rounded.reshape((*batch, rounded.shape[-2] // 2, 2, width)).move_axis(-2, -1)
    rows = build(nn.ScaleRowsOp, probabilities * peaks.reshape((*batch, 1, count)))
    return build(nn.ScaledMatmulOp, rows, pairs, constant(1 / limit, F32))


def _feeds_softmax(value: SSAValue) -> bool:
    """Looks through scales, masks and reshapes."""
    while value.has_one_use():
        op = next(iter(value.uses)).operation
        if not isinstance(op, nn.ElementwiseOp | nn.ReshapeOp):
            return isinstance(op, nn.SoftmaxOp)
        value = op.result
    return False


def _comes_from_softmax(value: SSAValue) -> bool:
    while isinstance(value.owner, nn.ReshapeOp):
        value = value.owner.input
    op = value.owner
    return isinstance(op, nn.SoftmaxOp) and op.axis.data == len(op.type.shape) - 1
