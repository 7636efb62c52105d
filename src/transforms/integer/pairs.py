"""Integer layers back as float layers between quantize and dequantize, as other runtimes want them.

This undoes `integer-layers`, so that pass makes the same layers of the result. Fixed-point
multipliers have no such form, and stay.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from nnopt.abi.quantization import QuantParams
from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F32, F64, I32, Array
from nnopt.dialects.nn import builder
from nnopt.dialects.nn.builder import Tensor, build, constant, located, rebuild
from nnopt.dialects.nn.decompositions.requantization import dequantize, quantize
from nnopt.dialects.nn.encodings import stated_encodings
from nnopt.dialects.nn.known_values import constant_value
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.integer.interface import producer_qparams
from nnopt.transforms.integer.matching import Layer, is_bytes
from nnopt.transforms.matching import producer
from nnopt.transforms.rewriting import Rewrite, apply_rewrites


@dataclass(frozen=True)
class RestorePairsPass(GraphPass):
    """Spell integer layers as float layers between quantize and dequantize pairs."""

    name = "restore-pairs"

    def transform(self, graph: nn.Graph) -> None:
        restore_pairs(graph)


def restore_pairs(graph: nn.Graph) -> None:
    """The graph must have no fused groups."""
    module = graph.function.parent_op()
    stated = stated_encodings(module) if isinstance(module, ModuleOp) else {}
    given = {
        value: QuantParams(known.scale, known.zero_point, nn.type_of(value).dtype)
        for name, value in graph.inputs.items()
        if (known := stated.get(("input", name)))
    }
    decoder = _Decoder(given)
    rewrites = [
        Rewrite(decoder.requantize, (nn.RequantizeOp,)),
        Rewrite(decoder.dequantize, (nn.DequantizeOp,)),
    ]
    apply_rewrites(graph, rewrites, repeat=False)


@dataclass(frozen=True)
class _Decoder:
    inputs: dict[SSAValue, QuantParams]

    def requantize(self, op: nn.RequantizeOp) -> Tensor | None:
        multiplier = constant_value(op.multiplier)
        if op.shift is not None or multiplier is None:
            return None
        qparams = QuantParams(float(F32.type(op.scale.data)), op.zero_point.data, op.type.dtype)
        if (x := self.product(op.input, multiplier, qparams.scale)) is None:
            x = self.real(op.input, multiplier.astype(F64) * qparams.scale)
        low, high = qparams.decode([op.low.data, op.high.data]).tolist()
        if op.low.data > qparams.limits[0]:
            x = builder.maximum(x, low) if low else build(nn.ReluOp, x)
        x = builder.minimum(x, high) if op.high.data < qparams.limits[1] else x
        return quantize(x, qparams)

    def dequantize(self, op: nn.DequantizeOp) -> Tensor | None:
        unit = constant_value(op.scale)
        return None if unit is None or op.zero_point else self.product(op.input, unit, 1.0)

    def qparams(self, quantized: SSAValue, zero_point: int | None) -> QuantParams:
        """Any scale gives the same numbers, but runtimes look for the producer's."""
        unscaled = QuantParams(1.0, 0, nn.type_of(quantized).dtype)
        qparams = producer_qparams(quantized, self.inputs) or unscaled
        return qparams if zero_point is None else replace(qparams, zero_point=zero_point)

    def product(self, sums: SSAValue, multiplier: Array, scale: float) -> Tensor | None:
        """Build `sums * multiplier * scale` as a float layer."""
        layer = sums.owner
        if not isinstance(layer, Layer) or not layer.widening.data or not sums.has_one_use():
            return None
        weights = constant_value(layer.weights)
        bias = np.zeros((), I32) if layer.bias is None else constant_value(layer.bias)
        if weights is None or bias is None or not all(map(is_bytes, layer.operands[:2])):
            return None
        is_conv, rank = isinstance(layer, nn.ConvOp), len(layer.type.shape)
        aligned = (1,) * (rank - multiplier.ndim) + multiplier.shape
        if multiplier.size != aligned[layer.channel_axis] or not (is_conv or weights.ndim == 2):
            return None
        fill = layer.fill.data if isinstance(layer, nn.ConvOp) else None
        qparams = self.qparams(layer.input, fill)
        steps = _weight_scales(multiplier.ravel(), qparams.scale, scale)
        summed = tuple(range(1, weights.ndim)) if is_conv else (0,)
        bias = bias + weights.sum(summed, I32) * np.int32(qparams.zero_point)
        shape = [-1] + [1] * (weights.ndim - 1) * is_conv if steps.size > 1 else []
        unit = (np.float32(qparams.scale) * steps).reshape(shape[:1])
        operands = [
            dequantize(Tensor(layer.input), qparams),
            build(nn.DequantizeOp, Tensor(layer.weights), constant(steps.reshape(shape))),
        ]
        if bias.any():
            operands.append(build(nn.DequantizeOp, constant(bias, name="bias"), constant(unit)))
        with located(layer.location):
            return rebuild(layer, *operands, widening=False, **({"fill": 0} if is_conv else {}))

    def real(self, sums: SSAValue, unit: Array) -> Tensor:
        """Build `sums * unit` in float, with the dequantize ops as far up as they go."""
        op = sums.owner
        if (known := constant_value(sums)) is not None:
            return constant(known * unit, F32)
        match op:
            case nn.CentreOp():
                qparams, factor = self.qparams(op.input, op.zero_point.data), op.factor.data
                # A large factor was rounded, and stands for a little more or less than it says.
                slack = 1 / factor if factor > 256 else 0
                real = dequantize(Tensor(op.input), qparams)
                return _times(real, unit * factor / qparams.scale, slack)
            case nn.AddOp() | nn.SubOp():
                return rebuild(op, *(self.real(x, unit) for x in op.operands))
            case nn.MulOp() if (factor_values := constant_value(op.rhs)) is not None:
                return self.real(op.lhs, unit * factor_values).broadcast(op.type.shape)
            case nn.MulOp() if centre := producer(op.lhs, nn.CentreOp):
                own = np.asarray(self.qparams(centre.input, None).scale)
                return self.real(op.lhs, own) * self.real(op.rhs, unit / own)
            case nn.AveragePoolOp() if unit.size == 1:
                return rebuild(op, self.real(op.input, unit))
            case nn.ReduceOp() if unit.size == 1 and op.kind.data == "sum":
                count = index.product(Tensor(op.input).shape[axis] for axis in op.axes.data)
                centre = producer(op.input, nn.CentreOp)
                if centre and isinstance(count, int) and count:
                    if unit.item() < 0.75 * self.qparams(centre.input, None).scale:
                        return rebuild(op, self.real(op.input, unit * count), kind="mean")
                    return rebuild(op, self.real(op.input, unit))
        return build(nn.DequantizeOp, Tensor(sums), constant(unit, F32))


def _times(x: Tensor, factor: Array, slack: float) -> Tensor:
    return x if np.allclose(factor, 1, rtol=0, atol=slack + 1e-6) else x * constant(factor, F32)


def _weight_scales(multiplier: Array, input_scale: float, output_scale: float) -> Array:
    """Find the float32 scales from which `integer-layers` gets exactly these multipliers."""
    best = guess = (multiplier.astype(F64) * output_scale / input_scale).astype(F32)
    for distance in (3, -3, 2, -2, 1, -1, 0):
        near = (guess.view(I32) + distance).view(F32)
        with np.errstate(all="ignore"):
            exact = np.float32(input_scale) * near / np.float32(output_scale) == multiplier
        best = np.where(exact, near, best)
    return np.asarray(best)
