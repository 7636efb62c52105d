"""Finding the layers in which a change of rounding would show.

Most layers round anyway, and their readers tolerate it. The exceptions must be computed in the
way that the model states, not by a faster algorithm that is equal only in real numbers.
"""

from __future__ import annotations

import numpy as np
from xdsl.ir import Operation, SSAValue, Use

from nnopt.dialects import nn
from nnopt.dialects.dtypes import Array
from nnopt.dialects.nn.known_values import scalar_constant

GRID_BITS = 12
"""Weights that are whole multiples of a power of two, in so few bits, can give exact sums."""

LEAST_LIVE = 2.0**-100
"""A filter with no larger weight has been switched off by training."""

_SMOOTH = nn.ExpOp | nn.Expm1Op | nn.SigmoidOp | nn.TanhOp | nn.ErfOp | nn.GeluOp
_STEEP = nn.SqrtOp | nn.LogOp | nn.FloorOp | nn.CeilOp | nn.RoundOp | nn.RemOp | nn.BitcastOp
_COMPARISONS = nn.EqualOp | nn.LessOp | nn.LessEqualOp
_MOVES = (
    nn.TransposeOp
    | nn.ReshapeOp
    | nn.BroadcastOp
    | nn.SliceOp
    | nn.GatherOp
    | nn.ConcatOp
    | nn.PadOp
    | nn.ExtendOp
    | nn.RepeatOp
    | nn.MaxPoolOp
)

MAX_FOLLOWED = 32
"""How many values the search follows from one layer, since a residual stream has no end."""


def live_filters(weights: Array) -> Array:
    """Returns the filters that training has not switched off. They lie along the first axis."""
    return weights if (live := _is_live(*_extremes(weights))).all() else weights[live]


def _is_live(lowest: Array, highest: Array) -> Array:
    live: Array = np.maximum(-lowest, highest) > LEAST_LIVE
    return live


def _extremes(weights: Array) -> tuple[Array, Array]:
    """Returns each filter's least and greatest weight, with 0 counted among them."""
    within = tuple(range(1, weights.ndim))
    return weights.min(within, initial=0), weights.max(within, initial=0)


def has_exact_sums(weights: Array) -> bool:
    """Tells whether some filter holds whole numbers, perhaps over a power of two.

    Counts, masks and binary networks rely on the sums of such a filter being exact.
    """
    if not weights.size:
        return False
    # Trained filters fail within their first few weights, which spares a pass over all of them.
    rows = weights.reshape(len(weights), -1)
    rows = live_filters(rows[_is_on_grid(rows[:, :16])])
    return bool(_is_on_grid(rows).any())


def _is_on_grid(rows: Array) -> Array:
    _, exponents = np.frexp(np.abs(rows).max(1, keepdims=True))
    scaled = np.ldexp(rows, np.maximum(GRID_BITS - exponents, 0))
    on_grid: Array = (scaled == np.rint(scaled)).all(1)
    return on_grid


def keeps_sign(weights: Array) -> bool:
    """Tells whether some filter has one sign, so that it sums one-signed inputs accurately."""
    lowest, highest = _extremes(weights)
    return bool((((lowest == 0) | (highest == 0)) & _is_live(lowest, highest)).any())


def feeds_sensitive_op(value: SSAValue) -> bool:
    """Tells whether a value's elements reach an op that can turn one ulp into a large error."""
    followed = [value]
    for current in followed:
        for use in current.uses:
            op = use.operation
            if _is_sensitive(op, use.index):
                return True
            result = _passed_to(use)
            if result is not None and result not in followed and len(followed) < MAX_FOLLOWED:
                followed.append(result)
    return False


def only_weights_products(value: SSAValue) -> bool:
    """Tells whether a value is only an operand of matrix products, as the weights of attention are.

    Its tiniest elements then do not matter, unless a sensitive op reads one of the products.
    """
    followed = [value]
    for current in followed:
        for use in current.uses:
            op, result = use.operation, _passed_to(use)
            if isinstance(op, nn.MatmulOp | nn.ScaleRowsOp) and use.index < 2:
                if feeds_sensitive_op(op.result):
                    return False
            elif isinstance(op, nn.EqualOp) and op.lhs is op.rhs:
                continue  # It only looks for NaN.
            elif result is None or _is_sensitive(op, use.index):
                return False
            elif result not in followed:
                followed.append(result)
    return True


def _passed_to(use: Use) -> SSAValue | None:
    """Returns the value that a use moves or maps its elements into, with their errors."""
    op = use.operation
    if isinstance(op, nn.YieldOp) and (parent := op.parent_op()) is not None:
        return parent.results[use.index]
    if isinstance(op, nn.ReduceOp) and op.kind.data in ("max", "min"):
        return op.result
    passes_on = isinstance(op, nn.ElementwiseOp | _MOVES) and not isinstance(op, _SMOOTH)
    return op.results[0] if passes_on else None


def _is_sensitive(op: Operation, operand: int) -> bool:
    if isinstance(op, _COMPARISONS):
        return not all(_is_activation(use.operation) for use in op.result.uses)
    if isinstance(op, nn.CastOp):
        return op.type.dtype.kind in "iub"
    if isinstance(op, nn.PowOp):
        return operand == 0 and (scalar_constant(op.rhs) or 0) < 1
    return isinstance(op, _STEEP) or (isinstance(op, nn.DivOp) and operand == 1)


def _is_activation(op: Operation) -> bool:
    """Leaky ReLU and its relatives select between two curves that meet, so they do not jump."""
    return isinstance(op, nn.SelectOp) and not any(map(scalar_constant, op.operands[1:]))
