"""Questions about the quantized values of a graph."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import nn
from nnopt.dialects.blob import Blob
from nnopt.dialects.dtypes import F32, Array
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.decompositions.requantization import QuantizedTensor
from nnopt.dialects.nn.interpreter.evaluation import evaluate_op
from nnopt.dialects.nn.known_values import SMALL, constant_value
from nnopt.transforms.matching import producer

Layer = nn.ConvOp | nn.MatmulOp

MOVES = (
    nn.ReshapeOp,
    nn.TransposeOp,
    nn.BroadcastOp,
    nn.SliceOp,
    nn.GatherOp,
    nn.ExtendOp,
    nn.RepeatOp,
    nn.MaxPoolOp,
)
"""These ops only pick elements of their first operand, so they work on quantized values too."""

MAX_REGION = 32
"""One table, or one weighted sum, may stand for this many ops."""


def is_move(op: object) -> bool:
    picks_extreme = isinstance(op, nn.ReduceOp) and op.kind.data in ("max", "min")
    return picks_extreme or isinstance(op, MOVES)


def is_bytes(value: SSAValue) -> bool:
    dtype = nn.type_of(value).dtype
    return dtype.kind in "iu" and dtype.itemsize == 1


def op_qparams(op: nn.QuantizeOp | nn.DequantizeOp) -> QuantParams | None:
    """Return the op's scale and zero point, if they are constant, per tensor and for 8 bits."""
    quantized = op.result if isinstance(op, nn.QuantizeOp) else op.input
    encoding = op.encoding()
    scale, zero_point = encoding.get("scale"), encoding.get("zero_point")
    if not (is_bytes(quantized) and isinstance(scale, float) and isinstance(zero_point, int)):
        return None
    if not 0 < scale < math.inf or op.type.shape != nn.type_of(op.input).shape:
        return None
    return QuantParams(scale, zero_point, nn.type_of(quantized).dtype)


def quantized_source(value: SSAValue) -> QuantizedTensor | None:
    """Return the quantized tensor that `value` dequantizes, if there is one."""
    op = producer(value, nn.DequantizeOp)
    qparams = op_qparams(op) if op else None
    return QuantizedTensor(Tensor(op.input), qparams) if op and qparams else None


def real_constant(value: SSAValue) -> Array | None:
    """Return the real values of a constant, or of a small quantized one."""
    op = producer(value, nn.DequantizeOp)
    if op is None:
        return constant_value(value)
    known = [array for x in op.operands if (array := constant_value(x)) is not None]
    if len(known) < len(op.operands) or known[0].size > SMALL:
        return None
    return evaluate_op(op, known, {})


@dataclass(frozen=True)
class Clamp:
    """A clamp keeps `input` above or below a constant."""

    input: SSAValue
    bound: Array
    is_floor: bool

    @staticmethod
    def of(value: SSAValue) -> Clamp | None:
        op = value.owner
        if isinstance(op, nn.ReluOp):
            return Clamp(op.input, np.zeros((), F32), is_floor=True)
        if not isinstance(op, nn.MaxOp | nn.MinOp):
            return None
        for x, other in ((op.lhs, op.rhs), (op.rhs, op.lhs)):
            bound = real_constant(other)
            if bound is not None and x.type == value.type and not np.isnan(bound).any():
                return Clamp(x, bound, isinstance(op, nn.MaxOp))
        return None


@dataclass(frozen=True)
class UnaryFunction:
    """Elementwise ops, in order, that together are a function of one float tensor."""

    argument: SSAValue
    ops: tuple[nn.ElementwiseOp, ...]

    @staticmethod
    def giving(value: SSAValue, is_opaque: Callable[[SSAValue], bool]) -> UnaryFunction | None:
        """Find the largest such function, without looking inside opaque values."""
        found: UnaryFunction | None = None
        ops: list[nn.ElementwiseOp] = []
        frontier = {value: None}
        while len(ops) < MAX_REGION:
            # A value can be looked into once all its readers have been.
            ready = (x for x in frontier if not ops or all(u.operation in ops for u in x.uses))
            op = next((x.owner for x in ready if _is_plain(x) and not is_opaque(x)), None)
            if not isinstance(op, nn.ElementwiseOp):
                break
            ops.append(op)
            del frontier[op.result]
            frontier |= {x: None for x in op.operands if not _is_number(x)}
            if len(frontier) == 1 and (argument := next(iter(frontier))).type == value.type:
                found = UnaryFunction(argument, tuple(reversed(ops)))
        return found

    def apply(self, arguments: Array) -> Array:
        """Evaluate the function on a vector, through copies of its ops that have that shape."""
        values = {self.argument: arguments}
        for op in self.ops:
            numbers = {x: real_constant(x) for x in op.operands if x not in values}
            known = values | {x: n.reshape(()) for x, n in numbers.items() if n is not None}
            operands = [known[x] for x in op.operands]
            held = (nn.ConstantOp.holding(Blob.of(array)).result for array in operands)
            values[op.result] = evaluate_op(type(op).of(*held, **op.parameters), operands, {})
        return values[self.ops[-1].result]


def _is_plain(value: SSAValue) -> bool:
    op = value.owner
    return isinstance(op, nn.ElementwiseOp) and not isinstance(op, nn.QuantizedOp | nn.CheckIndexOp)


def _is_number(value: SSAValue) -> bool:
    return nn.type_of(value).size == 1 and real_constant(value) is not None


def is_real(value: SSAValue) -> bool:
    return nn.type_of(value).dtype == F32
