"""Finding the two loads that a sum of products multiplies, and seeing them as words."""

from __future__ import annotations

from xdsl.ir import SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.dots import FACTOR_TYPES
from nnopt.dialects.dtypes import I32

Factors = tuple[loop.LoadOp, loop.LoadOp]


def factors_of(reduction: loop.ReduceOp) -> Factors | None:
    """The loads, if the reduction sums their products, as they are or widened to i32."""
    product = reduction.term.owner
    if reduction.function.data != "add" or not isinstance(product, loop.ComputeOp):
        return None
    if product.function.data != "mul":
        return None
    a, b = (_narrow(x).owner for x in product.args)
    if not isinstance(a, loop.LoadOp) or not isinstance(b, loop.LoadOp):
        return None
    plain = all(load.parent_op() is reduction and not load.lookups for load in (a, b))
    return (a, b) if plain else None


def decoded_factors(reduction: loop.ReduceOp) -> Factors | None:
    """Of a sum of `a` times a weight that is worked out from other loads: `a`, and the codes.

    The codes are the load that moves with every axis that the others do, such as their scales.
    """
    product = reduction.term.owner
    if not isinstance(product, loop.ComputeOp) or product.function.data != "mul":
        return None
    if reduction.function.data != "add" or loop.dtype_of(reduction.result).kind != "f":
        return None
    loads = [op for op in reduction.body.block.ops if isinstance(op, loop.LoadOp)]
    a, weight = (x.owner for x in product.args)
    if not isinstance(a, loop.LoadOp) or a not in loads or any(x.lookups for x in loads):
        return None
    if not a.result.has_one_use() or isinstance(weight, loop.LoadOp):
        return None
    others = [load for load in loads if load is not a]
    moving = index.variables(*(load.offset for load in others))
    codes = (x for x in others if loop.dtype_of(x.result) in FACTOR_TYPES)
    return next(((a, x) for x in codes if index.variables(x.offset) == moving), None)


def widened_factors(reduction: loop.ReduceOp) -> Factors | None:
    """The factors, if they are small integers and their sum is an i32."""
    factors = factors_of(reduction) if loop.dtype_of(reduction.result) == I32 else None
    small = factors and all(loop.dtype_of(load.result) in FACTOR_TYPES for load in factors)
    return factors if small else None


def dot_factors(reduction: loop.ReduceOp) -> Factors | None:
    """The factors, if a dot-product instruction can do the reduction's last axis."""
    factors, axes = widened_factors(reduction), reduction.axes.data
    if factors is None or not axes or (depth := axes[-1].extent) not in (1, 2, 4):
        return None
    assert isinstance(depth, int)
    whole = depth == 1 or all(reads_words(load, axes[-1].name, depth) for load in factors)
    return factors if whole else None


def reads_words(access: loop.AccessOp, name: str, depth: int) -> bool:
    """Whether an axis of `depth` steps goes through one whole word of the buffer's rows."""
    if not access.at.data or access.lookups:
        return False
    *outer, last = access.at.data
    if last.index is None or last.padded or name in index.variables(*(p.index or 0 for p in outer)):
        return False
    start, length = last.index - index.variable(name), loop.buffer_type(access.buffer).shape[-1]
    return name not in index.variables(start) and start % depth == 0 and length % depth == 0


def fills_word(store: loop.StoreOp, name: str, count: int) -> bool:
    """Whether the small integers that an axis of `count` steps stores make up one word."""
    dtype = loop.dtype_of(store.value)
    return dtype in FACTOR_TYPES and count in (2, 4) and reads_words(store, name, count)


def _narrow(value: SSAValue) -> SSAValue:
    cast = value.owner
    if not isinstance(cast, loop.ComputeOp) or cast.function.data != "cast":
        return value
    widens = loop.dtype_of(value) == I32 and loop.dtype_of(cast.args[0]) in FACTOR_TYPES
    return cast.args[0] if widens else value
