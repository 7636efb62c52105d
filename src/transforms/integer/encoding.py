"""Rewriting quantize(f(dequantize(a), ...)) as integer arithmetic, for each kind of `f`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt
from xdsl.ir import SSAValue

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F32, F64, I32, I64, Array
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, constant, rebuild
from nnopt.dialects.nn.decompositions import requantization
from nnopt.dialects.nn.decompositions.requantization import QuantizedTensor, Rounding
from nnopt.dialects.nn.known_values import constant_value
from nnopt.transforms.integer.matching import (
    MAX_REGION,
    Clamp,
    UnaryFunction,
    is_bytes,
    is_move,
    quantized_source,
    real_constant,
)
from nnopt.transforms.integer.products import SPAN, BiasedSums
from nnopt.transforms.matching import producer

ROOM = 2**30
"""A sum may reach this magnitude."""

MIN_FRACTION_BITS = 9
"""With these, a rounded factor moves a weighted sum by less than a quarter of a step."""


@dataclass(frozen=True)
class Encoder:
    """Quantizes float values with one scale, within `limits`, and builds no float tensor."""

    qparams: QuantParams
    rounding: Rounding
    limits: tuple[int, int]
    depth: int = 0

    def quantized(self, value: SSAValue) -> Tensor | None:
        if self.depth > MAX_REGION:
            return None
        inner, op = replace(self, depth=self.depth + 1), value.owner
        if (known := real_constant(value)) is not None:
            return constant(self._encode(known))
        if source := quantized_source(value):
            return self._rescaled(source)
        if clamp := Clamp.of(value):
            return inner._clamped(clamp)
        match op:
            case nn.DequantizeOp():
                return self._from_sums(op)
            case nn.ConcatOp():
                parts = [part for x in op.operands if (part := inner.quantized(x)) is not None]
                return rebuild(op, *parts) if len(parts) == len(op.operands) else None
            case nn.PadOp():
                quantized = inner.quantized(op.input)
                return quantized and rebuild(op, quantized, fill=int(self._encode(op.fill.data)))
            case nn.TensorOp() if is_move(op):
                quantized = inner.quantized(op.operands[0])
                return quantized and rebuild(op, quantized, *map(Tensor, op.operands[1:]))
            case nn.ReduceOp() | nn.AveragePoolOp():
                return self._summed(op)
            case nn.SoftmaxOp():
                return self._softmax(op)
            case nn.CastOp() if is_bytes(op.input):
                pixels = Tensor(op.input)
                return self._rescaled(QuantizedTensor(pixels, QuantParams(1.0, 0, pixels.dtype)))
        return (
            self._biased(value)
            or self._tabulated(value)
            or self._product(value)
            or self._weighted_sum(value)
            or self._extreme(value)
        )

    def _encode(self, values: npt.ArrayLike) -> Array:
        return np.asarray(np.clip(self.qparams.encode(values), *self.limits))

    def _requantize(self, sums: Tensor, unit: npt.ArrayLike) -> Tensor | None:
        """The multiplier is a quotient in float32, as in onnxruntime."""
        with np.errstate(all="ignore"):
            multiplier = np.asarray(unit, F32) / np.float32(self.qparams.scale)
        if not np.isfinite(multiplier).all():
            return None
        return requantization.requantize(sums, multiplier, self.qparams, self.rounding, self.limits)

    def _clamped(self, clamp: Clamp) -> Tensor | None:
        """Rounding keeps the order of numbers, so a bound may be applied after it."""
        bound, (low, high) = self._encode(clamp.bound), self.limits
        if bound.size == 1:
            limits = (bound.item(), high) if clamp.is_floor else (low, bound.item())
            return replace(self, limits=limits).quantized(clamp.input)
        quantized = self.quantized(clamp.input)
        extreme = builder.maximum if clamp.is_floor else builder.minimum
        return quantized and extreme(quantized, constant(bound, name="bound"))

    def _rescaled(self, source: QuantizedTensor) -> Tensor | None:
        if source.qparams != self.qparams:
            return self._requantize(source.centred(), source.qparams.scale)
        (low, high), quantized = self.limits, source.tensor
        quantized = builder.maximum(quantized, low) if low > self.qparams.limits[0] else quantized
        return builder.minimum(quantized, high) if high < self.qparams.limits[1] else quantized

    def _from_sums(self, op: nn.DequantizeOp) -> Tensor | None:
        unit, sums = constant_value(op.scale), Tensor(op.input)
        if unit is None or op.zero_point is not None or sums.dtype != I32:
            return None
        return self._requantize(sums, unit)

    def _biased(self, value: SSAValue) -> Tensor | None:
        """A float bias is rounded to units of the sums, if those are finer than the result."""
        biased = BiasedSums.of(value)
        if biased is None or np.abs(biased.unit).max(initial=0) > self.qparams.scale:
            return None
        return self._requantize(biased.add(), biased.unit)

    def _tabulated(self, value: SSAValue) -> Tensor | None:
        function = UnaryFunction.giving(value, is_opaque=lambda _: False)
        source = quantized_source(function.argument) if function else None
        if function is None or source is None:
            return None
        arguments = source.qparams.decode(requantization.every_byte(source.qparams.dtype))
        table = self._encode(function.apply(arguments))
        return requantization.lookup(source.tensor, table, self.qparams)

    def _product(self, value: SSAValue) -> Tensor | None:
        op = producer(value, nn.MulOp)
        if op is None or not (a := quantized_source(op.lhs)) or not (b := quantized_source(op.rhs)):
            return None
        return self._requantize(a.centred() * b.centred(), a.qparams.scale * b.qparams.scale)

    def _extreme(self, value: SSAValue) -> Tensor | None:
        op = value.owner
        if not isinstance(op, nn.MaxOp | nn.MinOp):
            return None
        sources = (source for x in op.operands if (source := quantized_source(x)))
        parts = [part for source in sources if (part := self._rescaled(source)) is not None]
        return rebuild(op, *parts) if len(parts) == len(op.operands) else None

    def _weighted_sum(self, value: SSAValue) -> Tensor | None:
        """The weights become integers with as many bits as the sum has room for."""
        with np.errstate(all="ignore"):
            affine = _Affine.of(value, np.asarray(1 / self.qparams.scale))
        if affine is None or not affine.terms or not 0 < affine.largest < math.inf:
            return None
        bits = min(math.floor(math.log2(ROOM / affine.largest)), 30)
        if bits < MIN_FRACTION_BITS and (self.rounding == Rounding.FLOAT or bits < 0):
            return None

        def whole(numbers: Array) -> Array:
            return np.asarray(np.rint(np.ldexp(numbers, bits)), I32)

        first, *others = (
            source.centred() * constant(whole(weight), name="factor")
            if weight.ndim
            else source.centred(int(whole(weight)))
            for source, weight in affine.terms
        )
        sums = sum(others, first)
        if affine.offset.any():
            sums += constant(whole(affine.offset), name="offset")
        sums = sums.broadcast(Tensor(value).shape)
        return requantization.requantize(sums, 2.0**-bits, self.qparams, self.rounding, self.limits)

    def _summed(self, op: nn.ReduceOp | nn.AveragePoolOp) -> Tensor | None:
        if (source := quantized_source(op.input)) is None:
            return None
        scale = source.qparams.scale
        if isinstance(op, nn.AveragePoolOp):
            # The pool divides, so its inputs get bits for the fraction first.
            factor = ROOM // 256 >> math.prod(op.window.data).bit_length()
            if factor < 1 << MIN_FRACTION_BITS:
                return None
            return self._requantize(rebuild(op, source.centred(factor)), scale / factor)
        count = index.product(source.tensor.shape[axis] for axis in op.axes.data)
        if op.kind.data == "product" or count == 0 or index.at_most(ROOM // SPAN, count):
            return None
        if isinstance(count, int):
            divisor = count if op.kind.data == "mean" else 1
            return self._requantize(rebuild(op, source.centred(), kind="sum"), scale / divisor)
        if op.kind.data == "sum":
            # A dynamic length needs 64 bits. Clamping is exact if the results saturate before it.
            if ROOM * scale <= (SPAN + 1) * self.qparams.scale:
                return None
            total = rebuild(op, source.centred().cast(I64))
            clamped = builder.minimum(builder.maximum(total, -ROOM), ROOM)
            return self._requantize(clamped.cast(I32), scale)
        factor = 1 << 16
        mean = rebuild(op, source.centred(factor).cast(I64)).cast(I32)
        return self._requantize(mean, scale / factor)

    def _softmax(self, op: nn.SoftmaxOp) -> Tensor | None:
        """Where there are floats, they are both faster and more exact."""
        source, length = quantized_source(op.input), op.type.shape[op.axis.data]
        is_long = index.at_most(requantization.LONG_SOFTMAX + 1, length)
        if source is None or self.rounding == Rounding.FLOAT or is_long:
            return None
        shares = requantization.integer_softmax(source.tensor, source.qparams.scale, op.axis.data)
        return self._requantize(*shares)


@dataclass(frozen=True)
class _Affine:
    """A sum of centred quantized tensors with constant weights, plus a constant."""

    terms: tuple[tuple[QuantizedTensor, Array], ...]
    offset: Array

    @staticmethod
    def of(value: SSAValue, weight: Array, depth: int = 4) -> _Affine | None:
        """Express `value * weight` as such a sum, if possible."""
        op = value.owner
        if (known := real_constant(value)) is not None:
            return _Affine((), weight * known.astype(F64))
        if source := quantized_source(value):
            return _Affine(((source, np.asarray(weight * source.qparams.scale)),), np.zeros(()))
        if depth and isinstance(op, nn.AddOp | nn.SubOp):
            a = _Affine.of(op.lhs, weight, depth - 1)
            b = _Affine.of(op.rhs, weight if isinstance(op, nn.AddOp) else -weight, depth - 1)
            return a and b and _Affine(a.terms + b.terms, a.offset + b.offset)
        if depth and isinstance(op, nn.MulOp | nn.DivOp):
            if (known := real_constant(op.rhs)) is not None:
                weight = weight * known if isinstance(op, nn.MulOp) else weight / known
                return _Affine.of(op.lhs, weight, depth - 1)
            if isinstance(op, nn.MulOp) and (known := real_constant(op.lhs)) is not None:
                return _Affine.of(op.rhs, weight * known, depth - 1)
        return None

    @property
    def largest(self) -> float:
        parts = [self.offset, *(SPAN * weight for _, weight in self.terms)]
        return sum(float(np.abs(part).max(initial=0)) for part in parts)
