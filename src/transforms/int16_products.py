"""Running float32 products in int16, which x86 multiplies faster. This is `precision="high"`.

Each row of the input is scaled by its norm while the model runs, so no samples are needed and no
sum can overflow; `dialects/nn/scaled.py` has the ops and the bound. Layers that read one tensor,
as those of queries, keys and values do, share its scaled rows.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from xdsl.rewriter import Rewriter

from nnopt.dialects import index, nn
from nnopt.dialects.blob import Blob
from nnopt.dialects.dots import VPDPWSSD
from nnopt.dialects.dtypes import F32, Array
from nnopt.dialects.nn.builder import Tensor, add, build, located
from nnopt.dialects.nn.narrow_weights import decoded, stored_blob, weights_name
from nnopt.errors import UsageError
from nnopt.machine import GpuMachine, Machine
from nnopt.transforms.canonicalize import VIEW_REWRITES
from nnopt.transforms.graph_pass import GraphPass
from nnopt.transforms.insertion import building_before
from nnopt.transforms.int16_attention import attend_in_int16
from nnopt.transforms.int16_costs import Int16Costs, Layer, int16_speedup
from nnopt.transforms.int16_weights import (
    channel_energies,
    channel_factors,
    crossed_weights,
    rounded_weights,
)
from nnopt.transforms.rewriting import apply_rewrites

MAX_DEPTH = 3072
"""A longer sum is cut into parts that are scaled apart, since the error grows with its root."""


@dataclass(frozen=True)
class Int16ProductsPass(GraphPass):
    """Run float32 products in int16, about as accurately as TF32, where that is faster."""

    name = "int16-products"
    suits_export = False

    speedup: float | None = None
    """Products of int16 are this much faster. By default the pipeline fills in the target's."""
    crossed: bool | None = None
    """Whether to trade multiplications for additions. By default, where the target gains by it."""
    everywhere: bool = False
    """Whether to take every product that stays accurate, also where that is slower."""

    def for_machine(self, machine: Machine | GpuMachine) -> Self:
        speedup = int16_speedup(machine) if self.speedup is None else self.speedup
        has_adders = isinstance(machine, Machine) and machine.spare_adders and machine.dot == "vnni"
        crossed = has_adders if self.crossed is None else self.crossed
        return replace(self, speedup=speedup, crossed=crossed)

    def transform(self, graph: nn.Graph) -> None:
        if self.speedup is not None and not self.speedup > 0:
            raise UsageError(f"the speedup of '{self.name}' must be positive, not {self.speedup}")
        costs = Int16Costs(self.speedup or VPDPWSSD.speed, self.everywhere, bool(self.crossed))
        readers: dict[Hashable, list[Layer]] = defaultdict(list)
        for op in graph.block.walk():
            if isinstance(op, Layer) and _has_rows(op):
                readers[op.input, op.parent].append(op)
        weights = _Weights(costs)
        for ops in readers.values():
            x = Tensor(ops[0].input)
            ops = [op for op in ops if costs.pays(x, [op], shared=True) and weights.suits(op)]
            if ops and costs.pays(x, ops):
                _replace_layers(x, ops, weights.rounded(ops))
        attend_in_int16(graph, costs)
        apply_rewrites(graph, VIEW_REWRITES)
        graph.dce()


def _has_rows(op: Layer) -> bool:
    """Tells whether fixed float weights meet whole rows along the input's last axis.

    Weights that are stored as bytes stay so, since int16 would double them.
    """
    weights, stored = nn.type_of(op.weights), stored_blob(op.weights)
    if stored is None or stored.dtype.itemsize < 2 or 0 in (op.type.size, weights.size):
        return False
    if op.type.dtype != F32 or op.widening.data:
        return False
    if isinstance(op, nn.MatmulOp):
        return all(size == 1 for size in weights.shape[:-2])
    return op.channels_last.data and op.groups.data == 1


@dataclass(frozen=True)
class _Part:
    """Holds the constants for some of an input's channels."""

    channels: slice
    factors: Blob
    layers: Sequence[Sequence[Blob]]
    """These are each layer's operands, but for its input and its bias."""
    crossed: Sequence[bool]


class _Weights:
    """Rounds weights once, however many layers use them, as in an unrolled loop."""

    def __init__(self, costs: Int16Costs) -> None:
        self._costs = costs
        self._energies: dict[Hashable, Array | None] = {}
        self._parts: dict[Hashable, list[_Part]] = {}

    def suits(self, op: Layer) -> bool:
        if (key := (op.name, op.weights)) not in self._energies:
            self._energies[key] = channel_energies(_matrices(op))
        return self._energies[key] is not None

    def rounded(self, ops: Sequence[Layer]) -> list[_Part]:
        """Takes layers that suit int16 and read one input."""
        keys, crossed = [(op.name, op.weights) for op in ops], [*map(self._costs.crosses, ops)]
        if (key := (*keys, *crossed)) not in self._parts:
            energies = [x for x in map(self._energies.get, keys) if x is not None]
            self._parts[key] = _parts(ops, crossed, channel_factors(energies))
        return self._parts[key]


def _matrices(op: Layer) -> Array:
    """Returns a layer's weights as cells of the window by channels by columns."""
    values = decoded(op.weights)
    assert values is not None
    if isinstance(op, nn.ConvOp):
        return values.reshape(*values.shape[:2], -1).T
    return values.reshape(1, *values.shape[-2:])


def _parts(ops: Sequence[Layer], crossed: Sequence[bool], factors: Array) -> list[_Part]:
    block = 4 * nn.RUN
    length = block * math.ceil(len(factors) / math.ceil(len(factors) / MAX_DEPTH) / block)

    def constants(op: Layer, is_crossed: bool, channels: slice) -> list[Blob]:
        limit = nn.CROSSED_LIMIT if is_crossed else nn.ROW_NORM
        pairs, steps = rounded_weights(_matrices(op)[:, channels], factors[channels], limit)
        if is_crossed:
            arrays = [*crossed_weights(pairs[0]), steps[0]]
            kinds = ["i16", "partners", "corrections", "steps"]
        else:
            shape = tuple(map(index.static_size, nn.type_of(op.weights).shape))
            leading = shape[2:] if isinstance(op, nn.ConvOp) else shape[:-2]
            arrays = [x.reshape(*leading, *x.shape[1:]) for x in (pairs, steps)]
            kinds = ["i16", "steps"]
        names = (f"{weights_name(op.weights)}.{kind}" for kind in kinds)
        return [*map(Blob.of, arrays, names)]

    def part(channels: slice) -> _Part:
        layers = [constants(*layer, channels) for layer in zip(ops, crossed, strict=True)]
        name = f"{weights_name(ops[0].weights)}.factors"
        return _Part(channels, Blob.of(factors[channels], name), layers, crossed)

    return [part(slice(start, start + length)) for start in range(0, len(factors), length)]


def _replace_layers(x: Tensor, ops: Sequence[Layer], parts: Sequence[_Part]) -> None:
    """Replaces the layers that read `x`, which stand in one block and in this order."""
    crossed = parts[0].crossed
    with building_before(ops[0]), located(ops[0].location):
        inputs = (x[..., part.channels] * _holding(part.factors) for part in parts)
        scaled = [build(nn.ScaleRowsOp, y, crossed=any(crossed)) for y in inputs]
    for number, op in enumerate(ops):
        with building_before(op), located(op.location):
            first, *others = (
                [rows, *map(_holding, part.layers[number])]
                for rows, part in zip(scaled, parts, strict=True)
            )
            total = _product(op, crossed[number], [*first, *map(Tensor, op.operands[2:])])
            for operands in others:
                total = total + _product(op, crossed[number], operands)
            op.result.replace_all_uses_with(total.reshape(op.type.shape).value)
        Rewriter.erase_op(op)


def _product(op: Layer, is_crossed: bool, operands: Sequence[Tensor]) -> Tensor:
    if is_crossed or isinstance(op, nn.MatmulOp):
        return build(nn.CrossedMatmulOp if is_crossed else nn.ScaledMatmulOp, *operands)
    window = {key: op.parameters[key] for key in ("strides", "pads", "dilations")}
    return build(nn.ScaledConvOp, *operands, channels_last=True, **window)


def _holding(blob: Blob) -> Tensor:
    return add(nn.ConstantOp.holding(blob))[0]
