"""Constants, and the scalar ops where they stand outside of a structured op."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects.formula import Read, Scalar, nodes
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor
from nnopt.errors import ModelError
from nnopt.importers.linalg import elements
from nnopt.importers.linalg.bodies import BODY_OPS, Body
from nnopt.importers.linalg.formulas import generic, read
from nnopt.importers.linalg.ops.structured import Loops
from nnopt.importers.linalg.scalars import SCALAR_OPS
from nnopt.importers.linalg.scope import LinalgScope, Value, converts
from nnopt.importers.linalg.sizes import as_index
from nnopt.importers.linalg.tree import AffineMap, Constant, Op

MAX_SCALAR_NODES = 16


@converts(*BODY_OPS)
def scalar_op(scope: LinalgScope, op: Op) -> Sequence[Value]:
    if op.name == "arith.constant" and op["value"].type.shape is not None:
        return [_constant(scope, op["value"], op.results[0].removeprefix("%"))]
    return Body(scope).op(op)


def _constant(scope: LinalgScope, value: Constant, name: str) -> Tensor:
    shape, data = tuple(size or 0 for size in value.type.shape or ()), value.data
    if isinstance(data, str):
        if data not in scope.file.resources:
            advice = "; write the file again without --mlir-elide-* options"
            raise ModelError(f"the file does not hold the weights '{data}'{advice}")
        name, data = data, elements.from_bytes(scope.file.resources[data], value.type.dtype, shape)
    return builder.constant(data, name=name).broadcast(shape)


@converts(*SCALAR_OPS)
def elementwise(scope: LinalgScope, op: Op) -> Sequence[Value]:
    """Apply a scalar op to scalars, or to each element of tensors."""
    operands, convert = scope.operands(op), SCALAR_OPS[op.name]
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not tensors:
        return [_kept_short(scope, x) for x in Body(scope).op(op)]
    rank, shape = tensors[0].rank, tensors[0].shape
    outputs = [
        builder.full(shape, 0, x.dtype) for x in convert(op, [Scalar(x.dtype) for x in operands])
    ]
    maps = [
        AffineMap.picking(rank, range(rank * isinstance(x, Tensor))) for x in (*operands, *outputs)
    ]
    loops = Loops(scope, maps, operands, outputs)
    return loops.results(lambda _, args: convert(op, args[: len(operands)]))


def _kept_short(scope: LinalgScope, x: Scalar) -> Scalar:
    """Store a scalar that comes from data once its formula is long, for each reader repeats it."""
    parts = list(nodes(x))
    is_long = len(parts) > MAX_SCALAR_NODES and any(isinstance(y, Read) for y in parts)
    return read(generic({}, x), ()) if is_long and as_index(x, scope.bound) is None else x
