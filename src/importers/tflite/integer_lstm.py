"""The cell of a quantized LSTM, in the integer arithmetic of LiteRT or of TFLite Micro.

A recurrent layer magnifies an error of one step, so every rounding here is the reference's. One
product serves all the gates, whose sums then have the shape [..., gates, cells].
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import index
from nnopt.dialects.dots import I8, I16
from nnopt.dialects.dtypes import I32, I64, Array
from nnopt.dialects.nn.builder import Tensor, concat, constant, maximum, minimum, where
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.integer_products import integer_matmul
from nnopt.dialects.nn.decompositions.requantization import Rounding, requantize
from nnopt.dialects.nn.known_values import constant_name, constant_value
from nnopt.errors import ModelError
from nnopt.importers.tflite import interpolation
from nnopt.importers.tflite.fixed_point import (
    ONE,
    SUMS,
    fixed_function,
    multiplied,
    reciprocal_root,
    requantized_once,
    rounded_shift,
    saturated,
    scaled,
    shortened,
    single,
)
from nnopt.importers.tflite.lstm import CANDIDATE, FORGET, INPUT, OUTPUT, Lstm
from nnopt.importers.tflite.operands import Operand
from nnopt.importers.tflite.products import Matmul, exact_sums
from nnopt.importers.tflite.registry import TFLiteNode
from nnopt.importers.tflite.tensors import TensorInfo

_GATE_BITS = 3
"""The whole bits of the argument of a gate's sigmoid or tanh."""

_GATE = QuantParams(2.0 ** (_GATE_BITS - 15), 0, I16)

_MAX_MEMORY_BITS = 6
_INTERMEDIATES = 5

_NORM_BITS = 10
"""A normalized sum has this much fraction."""

_VARIANCE_GUARD = 10_000
"""Times the scale of a normalization's weights, this stands in for a variance of 0."""


def integer_lstm(
    node: TFLiteNode, layer: Lstm, intermediates: Sequence[TensorInfo], squash: str
) -> IntegerLstm | str:
    """Choose the cell, or say why there is none. A form that only one runtime has is that one's."""
    matrices = (*layer.weights, *layer.recurrent, *filter(None, [layer.projection]))
    x, hidden, memory = layer.x.qparams, layer.hidden.qparams, layer.memory.qparams
    if not all(w.qparams and w.qparams.dtype == I8 and w.tensor.rank == 2 for w in matrices):
        return "an integer LSTM needs int8 weight matrices that each have one scale"
    if not (x and hidden and x.dtype == hidden.dtype and x.dtype in (I8, I16)):
        return "an integer LSTM needs its input and its hidden state both in int8 or in int16"
    if not (memory and memory.dtype == I16):
        return "an integer LSTM needs a cell state in int16"
    if any(bias.tensor.dtype.kind != "i" for bias in layer.biases):
        return "an integer LSTM needs integer biases"
    bits = 15 + round(math.log2(memory.scale))
    is_plain = layer.first_gate == INPUT and not any([*layer.peepholes, *layer.norms])
    is_centred = x.dtype == I8 or x.zero_point == hidden.zero_point == 0
    micro_has = is_plain and is_centred and not layer.projection and squash == "TANH"
    micro = MicroLstm(layer, bits) if micro_has and abs(bits) < 15 else None
    if micro and node.is_micro and node.op_type != "LSTM":
        return micro
    inner = [info.qparams for info in intermediates]
    if x.dtype == I16:
        return micro or "an LSTM on int16 runs in integers only in TFLite Micro's plain form"
    if not 0 <= bits <= _MAX_MEMORY_BITS:
        return micro or "the scale of its cell state is too coarse or fine for the integer tanh"
    gates = range(layer.first_gate, OUTPUT + 1)
    is_normed = any(layer.norms)
    if len(inner) != _INTERMEDIATES or not inner[-1] or (is_normed and None in inner[gates[0] :]):
        return micro or "the file gives no scales for the LSTM's intermediate tensors"
    if is_normed and not all(layer.norms[n] for n in gates):
        return "only some of its gates have layer normalization"
    units = [x.scale if x and is_normed else _GATE.scale for x in inner[:-1]]
    return LiteRTLstm(layer, bits, inner[-1], units)


@dataclass(frozen=True)
class IntegerLstm(ABC):
    layer: Lstm
    memory_bits: int
    """The whole bits of the memory, which is an int16."""

    def projected(self, x: Tensor) -> Tensor:
        """Return the input's sums for each gate. Layer normalization adds the bias itself."""
        layer = self.layer
        return self._sums(x, layer.x, layer.weights, () if any(layer.norms) else layer.biases)

    @abstractmethod
    def step(self, projected: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        """Return the next hidden state and memory."""

    @abstractmethod
    def _share(self, sums: Tensor, unit: float, gate: int, is_recurrent: bool) -> Tensor:
        """Bring one product's sums, whose scale is `unit`, to the scale of the gate's total."""

    def _totals(self, projected: Tensor, hidden: Tensor) -> Tensor:
        """Each gate has a loop of its own, in which its multipliers are literals."""
        layer, totals = self.layer, []
        recalled = self._sums(hidden, layer.hidden, layer.recurrent)
        for at, gate in enumerate(self._order):
            given, kept = (w[gate - layer.first_gate] for w in (layer.weights, layer.recurrent))
            first = self._share(projected.narrow(1, at, 1), _unit(layer.x, given), gate, False)
            second = self._share(recalled.narrow(1, at, 1), _unit(layer.hidden, kept), gate, True)
            totals.append(saturated(first.cast(I32) + second.cast(I32)).cast(I16))
        return concat(totals, 1)

    @property
    def _order(self) -> list[int]:
        """The candidate comes last, so that the gates with a sigmoid lie side by side."""
        return [INPUT, FORGET, OUTPUT, CANDIDATE][self.layer.first_gate :]

    def _in_order(self, operands: Sequence[Operand]) -> list[Operand]:
        return [operands[gate - self.layer.first_gate] for gate in self._order]

    def _sums(
        self, x: Tensor, like: Operand, weights: Sequence[Operand], biases: Sequence[Operand] = ()
    ) -> Tensor:
        """Multiply `x`, which is quantized as `like` is, by each gate's weights."""
        cells, depth = self.layer.sizes[1], x.shape[-1]
        matrices = [
            with_shape(w.tensor, [cells, depth], "weights") for w in self._in_order(weights)
        ]
        vectors = [with_shape(b.tensor, [cells], "bias") for b in biases and self._in_order(biases)]
        matrix, bias = _side_by_side(matrices), _side_by_side(vectors) if vectors else None
        if x.dtype == I16:
            sums = exact_sums(Matmul(), x, matrix, bias)
        else:
            sums = integer_matmul(x, _qparams(like).zero_point, matrix, 0, bias and bias.cast(I32))
        return sums.reshape([*x.shape[:-1], len(matrices), cells])


@dataclass(frozen=True)
class MicroLstm(IntegerLstm):
    """TFLite Micro composes the cell of its dense layer, its MUL, and its sigmoid and tanh."""

    def step(self, projected: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        layer, kept, shown = self.layer, _qparams(self.layer.memory), _qparams(self.layer.hidden)
        totals = self._totals(projected, hidden)
        gates = interpolation.sigmoid(totals[:, :-1].cast(I32) * 3).cast(I16)
        admit, keep, emit = (gates[:, n].cast(I32) for n in range(3))
        candidate = interpolation.tanh(totals[:, -1].cast(I32) * 3)
        old = scaled(keep * memory.cast(I32), 2.0**-15)
        new = saturated(scaled(admit * candidate, 2.0**-30 / kept.scale))
        limit = int(min(layer.cell_clip / kept.scale, ONE))
        total = old + new
        total = minimum(maximum(total, -limit), limit) if layer.cell_clip > 0 else saturated(total)
        memory, right = total.cast(I16), _GATE_BITS - self.memory_bits
        argument = memory.cast(I32) * (3 << max(-right, 0))
        argument = (argument + (1 << right - 1)) >> right if right > 0 else argument
        product = emit * interpolation.tanh(argument)
        return [requantize(product, 2.0**-30 / shown.scale, shown, Rounding.LITERT), memory]

    def _share(self, sums: Tensor, unit: float, gate: int, is_recurrent: bool) -> Tensor:
        if self.layer.x.tensor.dtype == I16:
            return requantized_once(sums, shortened(unit / _GATE.scale), _GATE, _GATE.limits)
        return requantize(sums, unit / _GATE.scale, _GATE, Rounding.LITERT)


@dataclass(frozen=True)
class LiteRTLstm(IntegerLstm):
    inner: QuantParams
    """These quantize the hidden state before its projection."""
    units: Sequence[float]
    """Each gate's sums have this scale before they are normalized."""

    def step(self, projected: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        layer, order, totals = self.layer, self._order, self._totals(projected, hidden)
        # Without peepholes, one loop serves all the gates.
        early = None if any(layer.peepholes) else self._normalized(totals, order)
        shared = early and fixed_function("sigmoid", early[:, :-1], _GATE_BITS)

        def gate(number: int, memory: Tensor) -> Tensor:
            at, function = order.index(number), "tanh" if number == CANDIDATE else "sigmoid"
            if shared and number != CANDIDATE:
                return shared[:, at].cast(I32)
            argument = early[:, at] if early else self._peeping(totals[:, at], number, memory)
            return fixed_function(function, argument, _GATE_BITS).cast(I32)

        keep = gate(FORGET, memory)
        admit = gate(INPUT, memory) if INPUT in order else ONE - keep
        added = rounded_shift(admit * gate(CANDIDATE, memory), 15 + self.memory_bits)
        total = rounded_shift(keep * memory.cast(I32), 15) + added
        limit = self._steps(layer.cell_clip, layer.memory)
        memory = (minimum(maximum(total, -limit), limit) if limit else saturated(total)).cast(I16)
        product = gate(OUTPUT, memory) * fixed_function("tanh", memory, self.memory_bits).cast(I32)
        return [self._hidden(product), memory]

    def _share(self, sums: Tensor, unit: float, gate: int, is_recurrent: bool) -> Tensor:
        """The second product is added to the first before it saturates."""
        multiplier = single(single(unit) / self.units[gate])
        return requantize(sums, multiplier, SUMS if is_recurrent else _GATE, Rounding.LITERT)

    def _peeping(self, total: Tensor, gate: int, memory: Tensor) -> Tensor:
        """Add what one gate sees of the memory, and normalize it."""
        if peephole := self.layer.peepholes[gate]:
            unit = 2.0 ** (self.memory_bits - 15) * _qparams(peephole).scale / self.units[gate]
            seen = scaled(peephole.tensor.cast(I32) * memory.cast(I32), single(unit))
            total = saturated(total.cast(I32) + seen).cast(I16)
        return self._normalized(total.unsqueeze([1]), [gate]).squeeze([1])

    def _normalized(self, totals: Tensor, gates: Sequence[int]) -> Tensor:
        """LiteRT's variance is right only if the number of cells is a power of two. So is this."""
        layer, cells = self.layer, index.static_size(totals.shape[-1])
        norms = [norm for gate in gates if (norm := layer.norms[gate])]
        if not norms:
            return totals
        biases = [layer.biases[n - layer.first_gate] for n in gates]
        scales = [_qparams(x).scale for x in norms]
        weights, bias = (
            _side_by_side([with_shape(x.tensor, [cells], role) for x in parts]).reshape([-1, cells])
            for parts, role in ((norms, "normalization weights"), (biases, "bias"))
        )
        x, square_unit = totals.cast(I32), 1 << 2 * _NORM_BITS
        mean = (x.cast(I64).reduce("sum", [-1]) << _NORM_BITS) / cells
        squares = (x * x).cast(I64).reduce("sum", [-1]) * (square_unit // cells)
        variance = ((squares - mean * mean) / square_unit).cast(I32)
        guards = _by_gate([min(max(int(single(_VARIANCE_GUARD * n)), 1), 1 << 30) for n in scales])
        root = reciprocal_root(where(variance < 1, constant(guards, I32), variance))
        steps = multiplied((totals.cast(I32) << _NORM_BITS) - mean.cast(I32), *root)
        weighted = rounded_shift(steps * weights.cast(I32) + bias.cast(I32), _NORM_BITS)
        return requantize(weighted, _by_gate(scales) / _GATE.scale, _GATE, Rounding.LITERT)

    def _hidden(self, product: Tensor) -> Tensor:
        """For a projection, LiteRT subtracts the zero point, which moves where values saturate."""
        layer, qparams = self.layer, _qparams(self.layer.hidden)
        to_inner, zero = single(2.0**-30 / self.inner.scale), -self.inner.zero_point
        if (weights := layer.projection) is None:
            return requantize(product, to_inner, self.inner, Rounding.LITERT)
        inner = saturated(scaled(product, to_inner) + zero, I8).cast(I8)
        units = weights.tensor.shape[:1]
        bias = with_shape(layer.offset.tensor, units, "bias") if layer.offset else None
        sums = integer_matmul(inner, zero, weights.transposed(1, 0).tensor, 0, bias)
        multiplier = single(single(_qparams(weights).scale * self.inner.scale) / qparams.scale)
        limit = self._steps(layer.projection_clip, layer.hidden)
        limits = (-limit, limit) if limit else None  # LiteRT clips around the stored 0.
        return requantize(sums, multiplier, qparams, Rounding.LITERT, limits)

    @staticmethod
    def _steps(clip: float, state: Operand) -> int:
        """Quantize a clipping limit with the state's scale. 0 stands for no limit."""
        qparams = _qparams(state)
        return int(min(single(clip / qparams.scale), qparams.limits[1])) if clip > 0 else 0


def _qparams(x: Operand) -> QuantParams:
    if x.qparams is None:
        raise ModelError("each operand of an integer layer needs one scale")
    return x.qparams


def _unit(x: Operand, weights: Operand) -> float:
    return _qparams(x).scale * _qparams(weights).scale


def _by_gate(numbers: Sequence[float]) -> Array:
    return np.reshape(numbers, [-1, 1])


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """Join vectors, or transposed matrices. Constants fold, so their sums can go into the bias."""
    known = [array.T for x in parts if (array := constant_value(x.value)) is not None]
    if len(known) < len(parts):
        return concat([x.transpose(reversed(range(x.rank))) for x in parts], -1)
    joined = np.ascontiguousarray(np.concatenate(known, -1))
    return constant(joined, name=constant_name(parts[0].value))
