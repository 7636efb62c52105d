"""Integer layers, from the quantize and dequantize pairs with which formats describe them.

Dequantizing moves down past the ops that only move elements. A contraction of dequantized
operands becomes an integer one. Last, each quantize absorbs the ops between it and the
dequantize ops above. What matches none of this stays in float, and still means the same.

The results may differ by a step from the float arithmetic of the pairs. So no level includes
this pass: it runs once, when a model is read or quantized, and defines what the model computes.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import nn
from nnopt.dialects.dtypes import Array
from nnopt.dialects.nn.builder import Tensor, constant, rebuild
from nnopt.dialects.nn.decompositions.requantization import Rounding, dequantize
from nnopt.dialects.nn.encodings import state_encodings
from nnopt.dialects.nn.interpreter.evaluation import evaluate_op
from nnopt.dialects.nn.known_values import KnownValues, constant_fold, constant_value
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.integer.encoding import Encoder
from nnopt.transforms.integer.interface import interface_encodings
from nnopt.transforms.integer.matching import is_bytes, is_move, op_qparams, quantized_source
from nnopt.transforms.integer.packed import keep_weights_packed
from nnopt.transforms.integer.products import SPAN, add_whole_bias, multiply_quantized
from nnopt.transforms.matching import producer
from nnopt.transforms.rewriting import Rewrite, apply_rewrites, rewrite


@dataclass(frozen=True)
class IntegerLayersPass(GraphPass):
    """Turn layers between dequantize and quantize into integer arithmetic."""

    name = "integer-layers"

    fixed_point: bool = False
    """Whether multipliers are integers too, for processors without floating point."""

    def transform(self, graph: nn.Graph) -> None:
        rounding = Rounding.FIXED_POINT if self.fixed_point else Rounding.FLOAT

        def encode(op: nn.QuantizeOp) -> Tensor | None:
            if (qparams := op_qparams(op)) is None:
                return None
            return Encoder(qparams, rounding, qparams.limits).quantized(op.input)

        apply_rewrites(graph, [_settling_constants(), quantize_constant])
        apply_rewrites(graph, [move_quantized, pad_quantized, transpose_channels, move_channels])
        module = graph.function.parent_op()
        assert isinstance(module, ModuleOp)
        state_encodings(module, interface_encodings(graph))
        apply_rewrites(graph, [multiply_quantized, add_whole_bias, keep_weights_packed])
        apply_rewrites(graph, [Rewrite(encode, (nn.QuantizeOp,))])
        apply_rewrites(graph, [compare_quantized])


def _settling_constants() -> Rewrite:
    """Exporters reshape and cast scales, zero points and bounds, which must be plain to see."""
    values = KnownValues()

    def settle(op: nn.TensorOp) -> Tensor | None:
        operands = [*map(Tensor, op.operands)]
        for position, x in enumerate(operands[1:], start=1):
            is_vector = sum(size != 1 for size in x.shape) <= 1
            if (
                is_vector
                and constant_value(x.value) is None
                and not producer(x.value, nn.DequantizeOp)
            ):
                known = values[x.value]
                if known is not None and known.dtype != object:
                    operands[position] = constant(known)
        unchanged = [x.value for x in operands] == list(op.operands)
        return None if unchanged else rebuild(op, *operands)

    return Rewrite(settle, (nn.QuantizeOp, nn.DequantizeOp, nn.MaxOp, nn.MinOp))


@rewrite
def quantize_constant(op: nn.QuantizeOp) -> Tensor | None:
    """Training with quantization leaves float weights in the model, with a pair after them."""
    known = [array for x in op.operands if (array := constant_value(x)) is not None]
    weights = producer(op.input, nn.ConstantOp)
    if weights is None or len(known) < len(op.operands) or op.type.shape != weights.type.shape:
        return None
    return constant(evaluate_op(op, known, {}), name=weights.value.data.name)


@rewrite
def move_quantized(op: nn.TensorOp) -> Tensor | None:
    """move(dequantize(x))  ->  dequantize(move(x))."""
    source = quantized_source(op.operands[0]) if is_move(op) else None
    if source is None:
        return None
    if isinstance(op, nn.TransposeOp) and constant_value(source.tensor.value) is not None:
        return dequantize(_transposed(source.tensor, op.order.data), source.qparams)
    return dequantize(rebuild(op, source.tensor, *map(Tensor, op.operands[1:])), source.qparams)


@rewrite
def pad_quantized(op: nn.PadOp) -> Tensor | None:
    """Padding with zeros is padding with the zero point."""
    source = quantized_source(op.input)
    if source is None or op.fill.data != 0:
        return None
    return dequantize(rebuild(op, source.tensor, fill=source.qparams.zero_point), source.qparams)


@rewrite
def compare_quantized(op: nn.EqualOp) -> Tensor | None:
    """dequantize(a) == dequantize(b)  ->  a == b, for equal parameters that give no infinities."""
    a, b = map(quantized_source, op.operands)
    if a is None or b is None or a.qparams != b.qparams or a.qparams.scale * SPAN >= 2.0**127:
        return None
    return rebuild(op, a.tensor, b.tensor)


@rewrite
def transpose_channels(op: nn.TransposeOp) -> Tensor | None:
    """Weights with a scale for each channel are transposed along with their scales."""
    source = producer(op.input, nn.DequantizeOp)
    if source is None or not is_bytes(source.input):
        return None
    if any(constant_value(x) is None for x in source.operands):
        return None
    return rebuild(source, *(_transposed(Tensor(x), op.order.data) for x in source.operands))


@rewrite
def move_channels(op: nn.ReshapeOp | nn.GatherOp) -> Tensor | None:
    """Move the scales along in the other ops by which a transposed convolution sorts weights."""
    source, values = producer(op.input, nn.DequantizeOp), KnownValues()
    if source is None or not is_bytes(source.input) or op_qparams(source) is not None:
        return None
    stored = [array for x in source.operands if (array := constant_value(x)) is not None]
    if len(stored) < len(source.operands) or stored[0].shape != source.type.shape:
        return None
    others = [array for x in op.operands[1:] if (array := values[x]) is not None]
    if len(others) < len(op.operands) - 1 or any(x.dtype == object for x in others):
        return None
    moved = []
    for array in stored:
        whole = np.broadcast_to(array, stored[0].shape).astype(op.type.dtype)
        if (result := constant_fold(op, [whole, *others], whole.size)) is None:
            return None
        moved.append(result.astype(array.dtype))
    quantized, *parameters = moved[0], *map(_without_repeats, moved[1:])
    if any(x.size >= quantized.size for x in parameters):  # Each weight would get its own scale.
        return None
    assert isinstance(source.input.owner, nn.ConstantOp)
    name = source.input.owner.value.data.name
    return rebuild(source, constant(quantized, name=name), *map(constant, parameters))


def _without_repeats(array: Array) -> Array:
    """Return the smallest array that broadcasts to this one."""
    for axis in range(array.ndim if array.size else 0):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array


def _transposed(x: Tensor, order: tuple[int, ...]) -> Tensor:
    assert isinstance(x.value.owner, nn.ConstantOp)
    blob = x.value.owner.value.data
    if blob.array.size == 1 and x.rank < len(order):
        return x
    aligned = blob.array.reshape((1,) * (len(order) - x.rank) + blob.shape)
    return constant(aligned.transpose(order).copy(), name=blob.name)
