"""Inferring the scale, zero point and layout of a model's quantized inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from xdsl.ir import SSAValue

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import nn
from nnopt.dialects.nn.encodings import Side
from nnopt.dialects.nn.layouts import image_layouts
from nnopt.transforms.integer.matching import is_bytes, is_move, op_qparams

_KEEP = (nn.PadOp, nn.ConcatOp, nn.MaxOp, nn.MinOp)
"""Like the moves, these ops keep the scale and zero point of their first operand."""


def interface_encodings(graph: nn.Graph) -> dict[tuple[Side, str], QuantParams]:
    """Describe the inputs that the graph dequantizes and the outputs that it has just quantized."""
    found: dict[tuple[Side, str], QuantParams] = {}
    layouts = image_layouts(graph)
    given: dict[SSAValue, QuantParams] = {}
    for name, value in graph.inputs.items():
        read = set(_consumer_qparams(value))
        if len(read) == 1 and (qparams := read.pop()):
            given[value] = qparams
            found["input", name] = replace(qparams, layout=layouts.get(name))
    for name, value in graph.outputs.items():
        if qparams := producer_qparams(value, given):
            found["output", name] = replace(qparams, layout=layouts.get(name))
    return found


def _consumer_qparams(quantized: SSAValue) -> Iterator[QuantParams | None]:
    """Yield the parameters of each op that dequantizes a value, looking through data movement."""
    pending = [quantized]
    while pending:
        for op in (use.operation for use in pending.pop().uses if use.index == 0):
            if isinstance(op, nn.DequantizeOp):
                yield op_qparams(op)
            elif is_move(op) or isinstance(op, nn.PadOp):
                pending.append(op.results[0])


def producer_qparams(
    quantized: SSAValue, known: Mapping[SSAValue, QuantParams]
) -> QuantParams | None:
    """Return the parameters of the op that quantized a value, looking through data movement."""
    while isinstance(op := quantized.owner, nn.TensorOp) and (is_move(op) or isinstance(op, _KEEP)):
        quantized = op.operands[0]
    if isinstance(op, nn.RequantizeOp | nn.LookupOp) and is_bytes(quantized):
        return QuantParams(float(op.scale.data), op.zero_point.data, op.type.dtype)
    return op_qparams(op) if isinstance(op, nn.QuantizeOp) else known.get(quantized)
