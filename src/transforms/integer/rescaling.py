"""Replacing fixed-point requantization with `nn.rescale`, which takes a third of the instructions.

The bias, the zero point and the rounding constants become one offset for each channel, and all the
channels share their shifts. `staircases.py` finds these numbers, and proves that no result changes.
Where it finds none, the op stays as it is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from nnopt.dialects import nn
from nnopt.dialects.dtypes import I32, I64, Array, DType
from nnopt.dialects.nn.builder import Tensor, build, building, constant, located, rebuild
from nnopt.dialects.nn.decompositions.requantization import every_byte
from nnopt.dialects.nn.known_values import (
    KnownValues,
    constant_name,
    constant_value,
    is_replaceable,
    scalar_constant,
)
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.integer.staircases import Lines, Staircases, fit
from nnopt.transforms.integer.sum_ranges import sum_range
from nnopt.transforms.matching import producer
from nnopt.transforms.rewriting import Rewrite, apply_rewrites

Layer = nn.ConvOp | nn.MatmulOp

TERM_BITS = 21
"""The larger term of a sum of two bytes gets this much fraction, which leaves room for the rest."""


@dataclass(frozen=True)
class FoldRequantizationPass(GraphPass):
    """Fold the bias, zero point and rounding of integer layers and sums into one multiply-add."""

    name = "fold-requantization"
    suits_export = False  # `restore-pairs` cannot see through it.

    def transform(self, graph: nn.Graph) -> None:
        ops = [op for op in graph.block.walk() if isinstance(op, nn.RequantizeOp)]
        fitted = _fit_layers([op for op in ops if _gives_bytes(op)])

        def replace(op: nn.RequantizeOp) -> Tensor | None:
            if op in fitted:
                return _rescaled_layer(op, fitted[op])
            return _rescaled_sum(op) if _gives_bytes(op) else None

        if ops:
            apply_rewrites(graph, [Rewrite(replace, (nn.RequantizeOp,), True)], repeat=False)


def _gives_bytes(op: nn.RequantizeOp) -> bool:
    return op.shift is not None and op.type.dtype.itemsize == 1 and op.low.data < op.high.data


def _fit_layers(ops: Sequence[nn.RequantizeOp]) -> dict[nn.RequantizeOp, Lines]:
    """Layers of one shape get the same shifts if they can, so that they still share a kernel."""
    groups: dict[Hashable, dict[nn.RequantizeOp, Staircases]] = defaultdict(dict)
    for op in ops:
        if isinstance(layer := op.input.owner, Layer) and (stairs := _staircases(op, layer)):
            types = tuple(x.type for x in (*layer.operands, layer.result))
            groups[types, stairs.zero_point, stairs.is_symmetric][op] = stairs
    fitted: dict[nn.RequantizeOp, Lines] = {}
    for group in groups.values():
        if together := fit([*group.values()]):
            fitted |= zip(group, together, strict=True)
        elif len(group) > 1:
            fitted |= {op: alone[0] for op, stairs in group.items() if (alone := fit([stairs]))}
    return fitted


def _trailing_axes(layer: Layer) -> int:
    """Counts the result's axes after that of the filters."""
    return len(layer.type.shape) - 1 - layer.channel_axis if isinstance(layer, nn.ConvOp) else 0


def _staircases(op: nn.RequantizeOp, layer: Layer) -> Staircases | None:
    """With one multiplier for all the filters there is one staircase, and so still one after."""
    multiplier, shift, sums = *map(constant_value, (op.multiplier, op.shift)), sum_range(layer)
    if multiplier is None or shift is None or sums is None or not op.input.has_one_use():
        return None
    if op.type.shape != layer.type.shape or multiplier.min() <= 0 or shift.min() < 31:
        return None
    multiplier, shift = np.broadcast_arrays(multiplier, shift)
    by_filter = (len(sums[0]), *[1] * _trailing_axes(layer))
    if multiplier.size == 1:
        sums = sums[0].min(keepdims=True), sums[1].max(keepdims=True)
    elif multiplier.size != by_filter[0] or multiplier.shape[-len(by_filter) :] != by_filter:
        return None
    limits, twice = (op.low.data, op.high.data), op.double_rounding.data
    stairs = Staircases.of_fixed_point(
        multiplier.ravel(), shift.ravel(), sums, op.zero_point.data, limits, twice
    )
    if _loses_weights(stairs) and not is_replaceable(layer.weights):
        return None
    return stairs.with_one_sum_where_flat()


def _loses_weights(stairs: Staircases) -> bool:
    """Whether a filter has several sums and only one result."""
    return bool((stairs.is_flat & (stairs.least < stairs.most)).any())


def _rescaled_layer(op: nn.RequantizeOp, lines: Lines) -> Tensor:
    layer = op.input.owner
    assert isinstance(layer, Layer)
    weights, bias = Tensor(layer.weights), constant_value(layer.bias)
    flat = lines.stairs.is_flat
    if flat.any():  # These filters lose their weights, and so their range.
        bias = np.where(flat, lines.stairs.least, 0 if bias is None else bias)
        array = constant_value(layer.weights)
        assert array is not None
        flat = flat.reshape(-1, *[1] * (array.ndim - 1)) if isinstance(layer, nn.ConvOp) else flat
        if (array * flat).any():
            weights = constant(array * ~flat, name=constant_name(layer.weights))
    with located(layer.location):
        sums = rebuild(layer, layer.input, weights)
    return _rescaled(op, sums, lines, bias, _trailing_axes(layer))


def _rescaled(
    op: nn.RequantizeOp, sums: Tensor, lines: Lines, bias: Array | None = None, trailing: int = 0
) -> Tensor:
    shifts = lines.shifts
    offset = lines.offset + (0 if bias is None else bias.astype(I64) << shifts.left)
    tables = {"offset": offset, "multiplier": lines.multiplier}
    tables |= {"gap": lines.gap} if lines.gap.any() else {}
    operands = (
        # An offset may wrap, since its sum with the shifted value does not.
        constant(x.astype(I32).reshape((-1, *[1] * trailing) if x.size > 1 else ()), name=name)
        for name, x in tables.items()
    )
    kept = {name: op.parameters[name] for name in ("to", "low", "high")}
    with located(op.location):
        return build(nn.RescaleOp, sums, *operands, **vars(shifts), **kept)


@dataclass(frozen=True)
class _Term:
    """Bytes less their zero point, times a constant that may be rounded."""

    centre: nn.CentreOp
    rounding: nn.RequantizeOp | None
    slope: float

    @staticmethod
    def of(value: SSAValue) -> _Term | None:
        rounding = producer(value, nn.RequantizeOp)
        centre = producer(rounding.input if rounding else value, nn.CentreOp)
        if centre is None or nn.type_of(centre.input).dtype.itemsize != 1:
            return None
        if rounding is None:
            return _Term(centre, None, centre.factor.data)
        slope = _slope(rounding)
        return None if slope is None else _Term(centre, rounding, slope * centre.factor.data)

    @property
    def dtype(self) -> DType:
        return nn.type_of(self.centre.input).dtype

    def exact(self, x: Tensor) -> Tensor:
        x = rebuild(self.centre, x)
        return _applied(self.rounding, x) if self.rounding else x


def _slope(op: nn.RequantizeOp) -> float | None:
    multiplier, shift = scalar_constant(op.multiplier), op.shift and scalar_constant(op.shift)
    return None if multiplier is None or not isinstance(shift, float) else multiplier / 2**shift


def _applied(op: nn.RequantizeOp, sums: Tensor) -> Tensor:
    """Applies an op that has one multiplier to other sums."""
    return rebuild(op, sums, *(constant(scalar_constant(x) or 0, I32) for x in op.operands[1:]))


def _rescaled_sum(op: nn.RequantizeOp) -> Tensor | None:
    """Adds or subtracts two tensors of bytes more cheaply, if all 65,536 cases come out alike."""
    total, slope = op.input.owner, _slope(op)
    if not isinstance(total, nn.AddOp | nn.SubOp) or slope is None or slope <= 0:
        return None
    first, second = map(_Term.of, total.operands)
    if first is None or second is None or not (first.slope and second.slope):
        return None
    slopes = first.slope, -second.slope if isinstance(total, nn.SubOp) else second.slope
    unit = max(map(abs, slopes)) / 2**TERM_BITS
    factors = [x / unit for x in slopes]

    def approximate(a: Tensor, b: Tensor) -> Tensor:
        return _times(a, factors[0]) + _times(b, factors[1])

    with building(lambda _: None):
        a, b = constant(every_byte(first.dtype)[:, None]), constant(every_byte(second.dtype))
        exact = _applied(op, rebuild(total, first.exact(a), second.exact(b)))
        known = KnownValues()
        sums, results = known[approximate(a, b).value], known[exact.value]
    assert sums is not None and results is not None
    origin = factors[0] * first.centre.zero_point.data + factors[1] * second.centre.zero_point.data
    stairs = Staircases.of_table(
        sums, results, slope * unit, origin, op.zero_point.data, (op.low.data, op.high.data)
    )
    if stairs is None or (fitted := fit([stairs])) is None:
        return None
    with located(total.location):
        cheap = approximate(Tensor(first.centre.input), Tensor(second.centre.input))
    return _rescaled(op, cheap, fitted[0])


def _times(x: Tensor, factor: float) -> Tensor:
    """Multiplies bytes by a real factor of up to `2**TERM_BITS`, and rounds down."""
    if factor == int(factor):
        return build(nn.CentreOp, x, factor=int(factor))
    multiplier = constant(round(factor * 2**9), I32)
    return build(nn.RescaleOp, x.cast(I32), 0, multiplier, left=23, to=I32)
