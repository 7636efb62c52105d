"""Cross-layer equalisation: evening out the ranges of the channels between two layers.

Dividing a channel of the first layer by some positive number, and multiplying the second layer's
weights for it by the same, changes nothing if only ReLU and pooling come between. The number is
chosen so that both layers' weights for that channel have one range, as Nagel et al. propose in
"Data-Free Quantization Through Weight Equalization and Bias Correction".
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from xdsl.ir import Operation, SSAValue

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, F64, Array
from nnopt.dialects.nn.builder import constant
from nnopt.dialects.nn.known_values import constant_name, constant_value
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.insertion import building_before
from nnopt.transforms.integer.matching import Clamp, Layer

MAX_SWEEPS = 20

SETTLED = 0.02
"""Sweeps end when no channel's range changes by more than this fraction."""

MAX_FACTOR = 2.0**6
"""This bounds the total factor, or a nearly dead channel's bias would swamp the others."""


@dataclass(frozen=True)
class EqualizePass(GraphPass):
    """Even out the ranges of the weights' channels between neighbouring layers."""

    name = "equalize"

    def transform(self, graph: nn.Graph) -> None:
        links = [link for op in graph.block.ops if (link := _Link.into(op))]
        weights = {layer: _matrices(layer) for link in links for layer in (link.first, link.second)}
        factors = {link: np.ones(weights[link.first][..., 0, 0].size) for link in links}
        for _ in range(MAX_SWEEPS):
            changes = [_balance(weights[x.first], weights[x.second], factors[x]) for x in links]
            if max(changes, default=0) < SETTLED:
                break
        for layer, matrices in weights.items():
            if isinstance(layer, nn.ConvOp):
                _set(layer, 1, matrices.reshape(_array(layer.weights).shape))
            else:
                _set(layer, 1, matrices[0, :, :, 0].T)
        for link, factor in factors.items():
            link.divide_channels(factor)
        graph.dce()


@dataclass(frozen=True, eq=False)
class _Link:
    first: Layer
    second: Layer
    bounds: tuple[nn.BinaryOp, ...]
    """These clamps lie between the layers, as in ReLU6, and their bounds are divided too."""

    @staticmethod
    def into(second: Operation) -> _Link | None:
        if not isinstance(second, Layer) or not _is_adjustable(second):
            return None
        value, bounds = second.input, list[nn.BinaryOp]()
        axis = _channel_axis(second, value)
        while value.has_one_use() and isinstance(op := value.owner, nn.TensorOp):
            if isinstance(op, Layer):
                fits = _is_adjustable(op) and op.channel_axis == axis
                return _Link(op, second, tuple(bounds)) if fits else None
            if clamp := Clamp.of(value):
                if isinstance(op, nn.BinaryOp) and clamp.bound.any():
                    bounds.append(op)
                value = clamp.input
            elif isinstance(op, nn.PoolOp) and op.channel_axis == axis:
                value = op.input
            else:
                break
        return None

    def divide_channels(self, factor: Array) -> None:
        if self.first.bias is not None:
            _set(self.first, 2, _array(self.first.bias) / factor)
        trailing = len(self.first.type.shape) - self.first.channel_axis - 1
        for op in self.bounds:
            clamp = Clamp.of(op.result)
            assert clamp is not None
            position = 1 if op.lhs is clamp.input else 0
            _set(op, position, clamp.bound / factor.reshape([-1] + [1] * trailing))


def scale_outputs(conv: nn.ConvOp, factors: Array) -> None:
    """Multiply each channel of the result, through constant weights and bias."""
    for position, operand in enumerate(conv.operands[1:], start=1):
        _set(conv, position, (_array(operand).T * factors).T)


def scale_inputs(conv: nn.ConvOp, factors: Array) -> None:
    """Multiply the constant weights that meet each channel of the input."""
    scaled = _matrices(conv) * factors.reshape(conv.groups.data, 1, -1, 1)
    _set(conv, 1, scaled.reshape(_array(conv.weights).shape))


def _channel_axis(layer: Layer, x: SSAValue) -> int:
    return layer.channel_axis if isinstance(layer, nn.ConvOp) else len(nn.type_of(x).shape) - 1


def _is_adjustable(layer: Layer) -> bool:
    constants = [constant_value(x) for x in layer.operands[1:]]
    if any(
        x is None or x.dtype != F32 or not x.size or not np.isfinite(x).all() for x in constants
    ):
        return False
    return isinstance(layer, nn.ConvOp) or len(nn.type_of(layer.weights).shape) == 2


def _matrices(layer: Layer) -> Array:
    """View the weights by group, output channel, input channel and cell of the window."""
    weights = _array(layer.weights).astype(F64, order="C")
    if isinstance(layer, nn.ConvOp):
        groups = layer.groups.data
        return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    return weights.T[None, :, :, None]


def _balance(first: Array, second: Array, total: Array) -> float:
    """Rescale in place, and give the largest change."""
    outgoing, incoming = np.abs(first).max((2, 3)).ravel(), np.abs(second).max((1, 3)).ravel()
    alive = (outgoing > 0) & (incoming > 0)
    wanted = np.sqrt(np.divide(outgoing, incoming, np.ones_like(total), where=alive))
    factor = np.clip(total * wanted, 1 / MAX_FACTOR, MAX_FACTOR) / total
    first /= factor.reshape(*first.shape[:2], 1, 1)
    second *= factor.reshape(len(second), 1, -1, 1)
    total *= factor
    return float(np.abs(factor - 1).max())


def _array(value: SSAValue) -> Array:
    array = constant_value(value)
    assert array is not None
    return array


def _set(op: Operation, position: int, values: Array) -> None:
    """Give the op a new constant, since other ops may share the old one."""
    name = constant_name(op.operands[position], "bound")
    with building_before(op):
        op.operands[position] = constant(values.astype(F32, order="C"), name=name).value
