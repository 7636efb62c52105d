"""Recurrent layers, over a sequence or for one step. Each gives its result, then its next state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nnopt.dialects import nn
from nnopt.dialects.nn.builder import Tensor, build, concat, maximum, minimum, sqrt
from nnopt.dialects.nn.decompositions.recurrent import Cell, run_cell
from nnopt.dialects.nn.decompositions.requantization import dequantize
from nnopt.importers.nodes import Takes
from nnopt.importers.tensorflow.arguments import require_rank
from nnopt.importers.tflite.integer_lstm import IntegerLstm, integer_lstm
from nnopt.importers.tflite.lstm import CANDIDATE, FORGET, INPUT, OUTPUT, Lstm
from nnopt.importers.tflite.operands import Operand, quantized
from nnopt.importers.tflite.products import Matmul, times_weights
from nnopt.importers.tflite.registry import TFLiteNode, converts
from nnopt.importers.tflite.scope import activated
from nnopt.importers.tflite.tensors import TensorInfo

_NORM_EPSILON = 1e-8

_ONE_STEP = ("RNN", "LSTM")


@dataclass(frozen=True)
class _Products:
    """How a layer multiplies by its weights, which are [output, input]."""

    is_quantized: bool
    """Whether its input is quantized. It still computes in floats, from dequantized weights."""
    asymmetric: bool

    def __call__(self, x: Tensor, *matrices: Operand) -> Tensor:
        """The products side by side."""
        for matrix in matrices:
            require_rank(matrix.tensor, 2, "weights")
        if self.is_quantized or not any(matrix.quantization for matrix in matrices):
            return x @ concat([matrix.real() for matrix in matrices], 0).transpose([1, 0])
        turned = (matrix.transposed(1, 0) for matrix in matrices)
        return concat([times_weights(Matmul(), x, w, None, self.asymmetric) for w in turned], -1)


def _time_first(node: TFLiteNode, x: Tensor, time_major: bool) -> Tensor:
    """Arrange the input as [steps, batch, features]."""
    if node.op_type in _ONE_STEP:
        require_rank(x, 2)
        return x.unsqueeze([0])
    require_rank(x, 3)
    return x if time_major else x.transpose([1, 0, 2])


def _unrolled(
    node: TFLiteNode, cell: Cell, projected: Tensor, state: Sequence[Tensor], time_major: bool
) -> list[Tensor]:
    """The results of all steps, laid out as the input is, and the last state."""
    if projected.shape[0] == 1:  # A streaming model needs no loop.
        last = cell(projected.squeeze([0]), *state)
        outputs = last[0].unsqueeze([0])
    else:
        outputs, *last = run_cell(cell, projected, state)
    is_step = node.op_type in _ONE_STEP
    return [outputs.squeeze([0]) if is_step else _time_first(node, outputs, time_major), *last]


def _clipped(x: Tensor, limit: float) -> Tensor:
    return minimum(maximum(x, -limit), limit) if limit > 0 else x


@converts("UNIDIRECTIONAL_SEQUENCE_RNN", "RNN", takes=Takes.OPERANDS)
def simple(
    node: TFLiteNode,
    x: Operand,
    weights: Operand,
    recurrent: Operand,
    bias: Operand,
    state: Operand,
    *,
    squash: str,
    asymmetric: bool,
    time_major: bool = False,
) -> list[Tensor]:
    if x.quantization is not None:
        node.float_reasons[node.name] = "TFLite defines no integer arithmetic for a simple RNN"
    times = _Products(x.quantization is not None, asymmetric)
    projected = times(_time_first(node, x.real(), time_major), weights) + bias.real()

    def step(given: Tensor, hidden: Tensor) -> list[Tensor]:
        return [activated(given + times(hidden, recurrent), squash)]

    return _unrolled(node, step, projected, [state.real().reshape(projected.shape[1:])], time_major)


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM", takes=Takes.OPERANDS)
def lstm(
    node: TFLiteNode,
    x: Operand,
    *others: Operand | None,
    squash: str,
    cell_clip: float,
    projection_clip: float,
    asymmetric: bool,
    intermediates: Sequence[TensorInfo],
    time_major: bool = False,
    diagonal: bool = False,
) -> list[Tensor]:
    layer = Lstm.of([x, *others], cell_clip, projection_clip)
    integer = integer_lstm(node, layer, intermediates, squash)
    if isinstance(integer, IntegerLstm):
        projected = integer.projected(_time_first(node, x.tensor, time_major))
        step, state = integer.step, [layer.hidden.tensor, layer.memory.tensor]
    else:
        if x.quantization is not None:
            node.float_reasons[node.name] = integer
        times = _Products(x.quantization is not None, asymmetric)
        projected = times(_time_first(node, x.real(), time_major), *layer.weights)
        step = _float_cell(node, layer, times, squash, diagonal)
        state = [layer.hidden.real(), layer.memory.real()]
    start = [x.reshape([projected.shape[1], n]) for x, n in zip(state, layer.sizes, strict=True)]
    return _unrolled(node, step, projected, start, time_major)


def _float_cell(
    node: TFLiteNode, layer: Lstm, times: _Products, squash: str, diagonal: bool
) -> Cell:
    def gate(number: int, total: Tensor, memory: Tensor) -> Tensor:
        if peephole := layer.peepholes[number]:
            total += peephole.real() * memory
        if norm := layer.norms[number]:
            total -= total.reduce("mean", [-1])
            total *= norm.real() / sqrt((total * total).reduce("mean", [-1]) + _NORM_EPSILON)
        total += layer.biases[number - layer.first_gate].real()
        return activated(total, squash) if number == CANDIDATE else build(nn.SigmoidOp, total)

    def step(projected: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        if diagonal:
            recalled = concat([hidden * vector.real() for vector in layer.recurrent], -1)
        else:
            recalled = times(hidden, *layer.recurrent)
        totals = layer.by_gate(projected + recalled)
        keep = gate(FORGET, totals[FORGET], memory)
        admit = gate(INPUT, totals[INPUT], memory) if INPUT in totals else 1 - keep
        memory = keep * memory + admit * gate(CANDIDATE, totals[CANDIDATE], memory)
        memory = _clipped(memory, layer.cell_clip)
        hidden = gate(OUTPUT, totals[OUTPUT], memory) * activated(memory, squash)
        if layer.projection:
            hidden = times(hidden, layer.projection)
            hidden = hidden + layer.offset.real() if layer.offset else hidden
            hidden = _clipped(hidden, layer.projection_clip)
        if node.result.is_quantized:
            hidden = dequantize(quantized(hidden, node.result), node.qparams)
        return [hidden, memory]

    return step
