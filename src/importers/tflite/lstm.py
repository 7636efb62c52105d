"""The operands of an LSTM by their roles, and its cell in LiteRT's integer arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnopt.abi.quantization import QuantParams
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import I32
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, concat, maximum, minimum
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.integer_products import integer_matmul
from nnopt.dialects.nn.decompositions.recurrent import split_gates
from nnopt.dialects.nn.decompositions.requantization import Rounding, requantize
from nnopt.errors import ModelError
from nnopt.importers.tensorflow.arguments import require_rank
from nnopt.importers.tflite.fixed_point import scaled, single
from nnopt.importers.tflite.int16_curves import ONE, rounded_shift, saturated, sigmoid, tanh
from nnopt.importers.tflite.operands import Operand
from nnopt.importers.tflite.tensors import TensorInfo

INPUT, FORGET, CANDIDATE, OUTPUT = range(4)
"""The gates, in the order of their parameters."""

_OPERANDS = 24

_GATE_BITS = 3
"""The whole bits of a gate's sum, which is an int16."""


@dataclass(frozen=True)
class Lstm:
    """An LSTM's operands. Without an input gate, that gate is 1 minus the forget gate."""

    x: Operand
    weights: Sequence[Operand]
    recurrent: Sequence[Operand]
    biases: Sequence[Operand]
    """These three have an entry for each gate that the layer has."""
    peepholes: Sequence[Operand | None]
    norms: Sequence[Operand | None]
    projection: Operand | None
    offset: Operand | None
    hidden: Operand
    memory: Operand
    cell_clip: float
    projection_clip: float

    @staticmethod
    def of(operands: Sequence[Operand | None], cell_clip: float, projection_clip: float) -> Lstm:
        given = [*operands, *[None] * (_OPERANDS - len(operands))]
        first = int(given[1] is None)
        x, hidden, memory = _present([given[0], *given[18:20]], "states")
        weights, recurrent, biases = (
            _present(given[n + first : n + 4], "weights") for n in (1, 5, 12)
        )
        for matrix in weights:
            require_rank(matrix.tensor, 2, "weights")
        return Lstm(
            x,
            weights,
            recurrent,
            biases,
            peepholes=[*given[9:11], None, given[11]],
            norms=given[20:24],
            projection=given[16],
            offset=given[17],
            hidden=hidden,
            memory=memory,
            cell_clip=cell_clip,
            projection_clip=projection_clip,
        )

    @property
    def first_gate(self) -> int:
        return OUTPUT + 1 - len(self.weights)

    @property
    def sizes(self) -> tuple[Index, Index]:
        """The lengths of a row of the hidden state and of the memory."""
        return (self.projection or self.weights[0]).tensor.shape[0], self.weights[0].tensor.shape[0]

    def by_gate(self, sums: Tensor) -> dict[int, Tensor]:
        return dict(enumerate(split_gates(sums, len(self.weights)), self.first_gate))


def _present(operands: Sequence[Operand | None], role: str) -> list[Operand]:
    if None in operands:
        raise ModelError(f"some of its {role} are absent")
    return [x for x in operands if x]


@dataclass(frozen=True)
class IntegerLstm:
    """An int8 layer with an int16 memory, whose scale is a power of two."""

    layer: Lstm
    inner: QuantParams
    """These quantize the hidden state before its projection."""
    memory_bits: int
    """The whole bits of the memory."""

    @staticmethod
    def of(layer: Lstm, intermediates: Sequence[TensorInfo]) -> IntegerLstm | None:
        """Return None for any other form of LSTM, such as one with layer normalization."""
        matrices = (*layer.weights, *layer.recurrent, *filter(None, [layer.projection]))
        operands = (layer.x, layer.hidden, *matrices)
        is_int8 = all(x.qparams and x.qparams.dtype == I8 for x in operands)
        memory = layer.memory.qparams
        if not (is_int8 and memory and memory.dtype == I16) or any(layer.norms):
            return None
        if len(intermediates) != 5 or any(x.tensor.rank != 2 for x in matrices):
            return None
        inner, bits = intermediates[4].qparams, 15 + round(math.log2(memory.scale))
        return IntegerLstm(layer, inner, bits) if inner and 0 <= bits <= 6 else None

    def projected(self, x: Tensor) -> Tensor:
        """The input's share of each gate, side by side."""
        qparams = _qparams(self.layer.x)
        pairs = zip(self.layer.weights, self.layer.biases, strict=True)
        return saturated(concat([_to_gate(x, qparams, w, bias.tensor) for w, bias in pairs], -1))

    def step(self, projected: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        layer, memory = self.layer, memory.cast(I32)
        qparams = _qparams(layer.hidden)
        recalled = concat([_to_gate(hidden, qparams, w) for w in layer.recurrent], -1)
        totals = saturated(projected + recalled)
        sums = layer.by_gate(totals)
        # Without peepholes, one loop serves all the gates.
        plain = layer.by_gate(sigmoid(totals, _GATE_BITS))

        def gate(number: int, memory: Tensor) -> Tensor:
            if (peephole := layer.peepholes[number]) is None:
                return plain[number]
            unit = single(2.0 ** (self.memory_bits - _GATE_BITS) * _qparams(peephole).scale)
            seen = scaled(peephole.tensor.cast(I32) * memory, unit)
            return sigmoid(saturated(sums[number] + seen), _GATE_BITS)

        keep = gate(FORGET, memory)
        admit = gate(INPUT, memory) if INPUT in sums else ONE - keep
        added = rounded_shift(admit * tanh(sums[CANDIDATE], _GATE_BITS), 15 + self.memory_bits)
        memory = saturated(rounded_shift(keep * memory, 15) + added)
        if limit := self._steps(layer.cell_clip, layer.memory):
            memory = minimum(maximum(memory, -limit), limit)
        product = gate(OUTPUT, memory) * tanh(memory, self.memory_bits)
        hidden = requantize(
            product, single(2.0**-30 / self.inner.scale), self.inner, Rounding.LITERT
        )
        return [self._projection(hidden), memory.cast(I16)]

    def _projection(self, hidden: Tensor) -> Tensor:
        layer, qparams = self.layer, _qparams(self.layer.hidden)
        if layer.projection is None:
            return hidden
        bias = layer.offset.tensor if layer.offset else None
        sums, unit = _product(hidden, self.inner, layer.projection, bias)
        limit = self._steps(layer.projection_clip, layer.hidden)
        limits = (-limit, limit) if limit else None  # LiteRT clips around the stored 0.
        return requantize(sums, single(unit / qparams.scale), qparams, Rounding.LITERT, limits)

    @staticmethod
    def _steps(clip: float, state: Operand) -> int:
        """Quantize a clipping limit with the state's scale. 0 stands for no limit."""
        qparams = _qparams(state)
        return int(min(single(clip / qparams.scale), qparams.limits[1])) if clip > 0 else 0


def _qparams(x: Operand) -> QuantParams:
    if x.qparams is None:
        raise ModelError("each operand of an integer layer needs one scale")
    return x.qparams


def _product(
    x: Tensor, qparams: QuantParams, weights: Operand, bias: Tensor | None
) -> tuple[Tensor, float]:
    """Return the integer sums of `x` times the weights, and their scale."""
    bias = None if bias is None else with_shape(bias, weights.tensor.shape[:1], "bias")
    sums = integer_matmul(x, qparams.zero_point, weights.transposed(1, 0).tensor, 0, bias)
    return sums, single(_qparams(weights).scale * qparams.scale)


def _to_gate(
    x: Tensor, qparams: QuantParams, weights: Operand, bias: Tensor | None = None
) -> Tensor:
    sums, unit = _product(x, qparams, weights, bias)
    return scaled(sums, unit * 2.0 ** (15 - _GATE_BITS))
