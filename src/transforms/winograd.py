"""Winograd convolution: fewer multiplications, for larger weights and somewhat more rounding.

The image is cut into tiles and transformed. Each of a tile's points then needs one matrix product
over the channels, with weights transformed at compile time, and a last transform gives the image.

In floats, a result's error then depends on its whole tile and not only on its own window. So a
layer becomes a branch: `nn/winograd_guard.py` checks the input at run time, and the direct
convolution runs if the check fails. Layers in which any change of rounding shows stay direct.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from nnopt.dialects import index, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.debug_info.flop_count import flops_of
from nnopt.dialects.dtypes import F32, Array
from nnopt.dialects.nn.builder import Tensor, add, build, constant, located
from nnopt.dialects.nn.control_builder import choose
from nnopt.dialects.nn.exactness import feeds_sensitive_op, has_exact_sums, keeps_sign, live_filters
from nnopt.dialects.nn.narrow_weights import decoded, is_decoder, weights_name
from nnopt.dialects.nn.winograd import WINOGRAD_PAIRS, winograd_filter_matrix
from nnopt.dialects.nn.winograd_guard import BLOCK, is_fallback
from nnopt.machine import GpuMachine, Machine
from nnopt.transforms.canonicalize import VIEW_REWRITES
from nnopt.transforms.dot_operands import FamilyPass
from nnopt.transforms.fuse import CostedPass, fusion_groups
from nnopt.transforms.insertion import building_before
from nnopt.transforms.integer_winograd import integer_winograd, tile_count, untiled
from nnopt.transforms.rewriting import apply_rewrites

# The cost model counts in multiply-adds of a matrix product that runs at full speed.
FETCH = 12
"""This is the cost of fetching one weight from main memory."""
TRANSFORM = 16
"""This is the cost of transforming one value and moving it through the cache."""
CHECK = 4
"""This is the cost of reading one value of the input for the guard."""
START = 250_000
"""This is the cost of running four more kernels."""

MAX_RATIO = 16.0**2
"""The energies of a tile's blocks may differ by this ratio. On photographs, ResNets reach 12^2."""

MAX_OVER_SPREAD = {1: 8.0, 2: 4.0}
"""By the number of axes, the root of a block's energy may be this many times the spread of any
block in its tile. One axis rounds less. A voice of Piper reaches 4, and ResNets reach 1.3."""

TYPICAL_SCALE = 2.0**20
"""A channel's scale is about this, and at least 1, so that the squares of tiny inputs count too."""

# Together these keep every transformed value, and every sum, far from overflow.
MAX_ENERGY = 2.0**120
MAX_WEIGHT = 2.0**24

NEGLIGIBLE = 2.0**-12
"""A weight this far below the others of its filter and channel counts as zero."""
MAX_SPARSITY = 0.3
"""At most this share of a filter's weights may be negligible."""
MIN_SHARE = 1 / 16
"""A filter ignores a channel, or a cell of its window, whose weights are this small on average."""
MIN_CORNER_SHARE = 1 / 32
"""It ignores a channel at a padded image's corner if the four weights there are this small."""
MAX_SHARE = 8
"""A channel's scale is raised until no filter weighs it more than this many times as much."""

NEGLIGIBLE_GAIN = 0.01
"""The layers that gain least stay direct, while together they save under this share of a model."""

_ENDS = np.array([[1, 0], [1, 1], [0, 1]], F32) / 2
_CORNER_MEANS = np.kron(_ENDS, _ENDS)
"""This takes a 3x3 window to the means of its four 2x2 corners."""


@dataclass(frozen=True)
class WinogradPass(CostedPass, FamilyPass):
    """Run convolutions with a window of 3 as Winograd's F(4) or F(2), where that is faster."""

    name = "winograd"

    def for_machine(self, machine: Machine | GpuMachine) -> Self:
        return CostedPass.for_machine(FamilyPass.for_machine(self, machine), machine)

    def transform(self, graph: nn.Graph) -> None:
        convs = (op for op in graph.walk() if isinstance(op, nn.ConvOp))
        suitable = [layer for conv in convs if (layer := _WinogradConv.of(conv))]
        layers = {layer.conv: layer for layer in _worth_compiling(suitable, graph)}
        # A kernel cannot reach into a branch, so the ops that fuse with a layer go in with it.
        groups = fusion_groups(graph, {}, self.known_lanes) if layers else []
        group_of = {op: group for group in groups for op in group}
        for conv, layer in layers.items():
            _replace_by_branch(layer, group_of.get(conv, [conv]))
        apply_rewrites(graph, [*integer_winograd(self.instructions()), *VIEW_REWRITES])


@dataclass(frozen=True)
class _WinogradConv:
    """A float convolution that is both safe and faster as Winograd's."""

    conv: nn.ConvOp
    weights: Array
    tile: int
    channel_scales: tuple[Array, Array]

    @staticmethod
    def of(conv: nn.ConvOp) -> _WinogradConv | None:
        stored = nn.type_of(conv.weights)
        if stored.dtype != F32 or stored.shape[2:] not in ((3,), (3, 3)):
            return None
        if {*conv.strides.data, *conv.dilations.data, conv.groups.data} != {1} or is_fallback(conv):
            return None
        if not _has_narrow_padding(conv) or stored.size == 0:
            return None
        if (tile := min([1, *WINOGRAD_PAIRS], key=functools.partial(_cost, conv))) == 1:
            return None
        if _wastes_narrow_weights(conv, tile) or (weights := decoded(conv.weights)) is None:
            return None
        if has_exact_sums(weights) or keeps_sign(weights) or feeds_sensitive_op(conv.result):
            return None
        scales = _channel_scales(weights, is_padded=any(pad != 0 for pad in conv.pads.data))
        return None if scales is None else _WinogradConv(conv, weights, tile, scales)

    def guard(self, x: Tensor) -> Tensor:
        """Builds the flag that says whether every tile of a channels-last input is safe."""
        conv, step = self.conv, self.tile // BLOCK
        sizes = conv.take_apart(conv.type.shape)[2]
        counts = tuple(index.ceil_div(size, self.tile) * step + 1 for size in sizes)
        blocks = {"starts": conv.pads.data[: len(sizes)], "counts": counts}
        upper, lower = (self._constant(scales, "channel_scales") for scales in self.channel_scales)
        energy = build(nn.BlockEnergyOp, x, upper, **blocks)
        gain = MAX_OVER_SPREAD[len(sizes)] / MAX_RATIO**0.5
        floor = build(nn.BlockFloorOp, energy, x, lower, gain=gain, **blocks)
        return build(
            nn.RangeCheckOp, energy, floor, window=step + 1, ratio=MAX_RATIO, limit=MAX_ENERGY
        )

    def convolve(self, x: Tensor) -> Tensor:
        """Builds the convolution's result from a channels-last input."""
        conv, rank = self.conv, x.rank - 2
        tiles = build(nn.WinogradInputOp, x, tile=self.tile, pads=conv.pads.data)
        points_first = [*range(1 + rank, 1 + 2 * rank), *range(1 + rank), 1 + 2 * rank]
        matrices = self._constant(_transformed(self.weights, self.tile), "winograd")
        products = tiles.transpose(points_first) @ matrices
        products = products.transpose(map(points_first.index, range(tiles.rank)))
        return untiled(conv, products, self.tile)

    def _constant(self, values: Array, suffix: str) -> Tensor:
        return constant(values, name=f"{weights_name(self.conv.weights)}.{suffix}")


def _worth_compiling(layers: Sequence[_WinogradConv], graph: nn.Graph) -> list[_WinogradConv]:
    """Each distinct layer brings six kernels, so those that save next to nothing stay direct."""
    if not layers or graph.ops(nn.LoopOp):  # A loop's layers may run any number of times.
        return list(layers)
    gains: dict[Hashable, float] = defaultdict(float)
    for layer in layers:
        gains[layer.conv.signature] += _cost(layer.conv, 1) - _cost(layer.conv, layer.tile)
    products = (op for op in graph.block.ops if isinstance(op, nn.ConvOp | nn.MatmulOp))
    remaining = sum(index.size_hint(flops_of(op)) / 2 for op in products) - sum(gains.values())
    ranked = sorted(gains, key=gains.__getitem__)
    totals = zip(ranked, itertools.accumulate(map(gains.__getitem__, ranked)), strict=True)
    direct = {key for key, total in totals if total < NEGLIGIBLE_GAIN * remaining}
    return [layer for layer in layers if layer.conv.signature not in direct]


def _replace_by_branch(layer: _WinogradConv, group: Sequence[nn.TensorOp]) -> None:
    """Puts a convolution and its epilogue into both arms of an `nn.if` on the guard."""
    conv, last = layer.conv, group[-1]
    before: set[Operation] = {conv}
    for op in reversed(group):
        if any(use.operation in before for use in op.result.uses):
            before.add(op)
    epilogue = [op for op in group if op not in before]

    def copied(ops: Sequence[nn.TensorOp], values: dict[SSAValue, SSAValue]) -> list[Tensor]:
        for op in ops:
            with located(op.location):
                add(op.clone(values))
        return [Tensor(values[last.result])]

    with building_before(last), located(conv.location):
        x = Tensor(conv.input).move_axis(conv.channel_axis, -1)
        (result,) = choose(
            layer.guard(x),
            lambda: copied(epilogue, {conv.result: layer.convolve(x).value}),
            lambda: copied([conv, *epilogue], {}),
        )
    assert isinstance(result.value.owner, nn.IfOp)
    result.value.owner.location = provenance.merged(conv, *epilogue)
    last.result.replace_all_uses_with(result.value)
    for op in reversed([conv, *epilogue]):
        Rewriter.erase_op(op)


def _has_narrow_padding(conv: nn.ConvOp) -> bool:
    """The guard does not see a window that holds only padding, whose result must be exactly 0.

    Nor does it see one that holds a single cell, where a tiny weight may meet a dominant channel.
    """
    return all(index.at_most(pad, 1) for pad in conv.pads.data)


def _wastes_narrow_weights(conv: nn.ConvOp, tile: int) -> bool:
    """Transformed weights are float32. Narrow ones get that only beside images that are larger."""
    filters, channels, *window = nn.type_of(conv.weights).shape
    images = index.size_hint(nn.type_of(conv.input).size + conv.type.size)
    transformed = index.size_hint(filters * channels * (tile + 2) ** len(window))
    return is_decoder(conv.weights.owner) and transformed > images


def _channel_scales(weights: Array, is_padded: bool) -> tuple[Array, Array] | None:
    """Returns how much each input channel counts towards a filter's error, and towards its sum.

    The guard pools the channels for all filters at once, and allows for one ignored channel. Where
    a filter ignores more, they can cause an error, but cannot be relied on to dwarf one. There are
    no scales for masked or pruned filters, or for weights that are huge or not finite.
    """
    filters = live_filters(weights)
    if not filters.size or not max(weights.max(), -weights.min()) <= MAX_WEIGHT:
        return None
    sizes = np.abs(filters).reshape(*filters.shape[:2], -1)
    sizes /= sizes.mean((1, 2), keepdims=True)
    kernels = np.einsum("fkt->fk", sizes) / sizes.shape[-1]
    typical = kernels.mean(0)
    scales = np.maximum(typical, kernels.max(0) / MAX_SHARE)
    ignores = kernels < MIN_SHARE * scales
    if is_padded and filters.ndim == 4:
        ignores |= (sizes @ _CORNER_MEANS).min(2) < MIN_CORNER_SHARE * scales
    counts = TYPICAL_SCALE * scales >= 1
    is_shared = counts & ~ignores[np.count_nonzero(ignores & counts, axis=1) > 1].any(0)

    is_live = typical > NEGLIGIBLE
    zeros = np.count_nonzero(sizes < (NEGLIGIBLE * typical * is_live)[:, None], axis=(1, 2))
    is_pruned = zeros.max() > MAX_SPARSITY * is_live.sum() * sizes.shape[-1]
    is_masked = np.einsum("fkt->ft", sizes).min() < MIN_SHARE * len(typical)
    if is_pruned or is_masked or typical[is_shared].sum() < typical.sum() / 2:
        return None
    upper = np.maximum(TYPICAL_SCALE * scales, 1)
    return upper, upper * is_shared


def _cost(conv: nn.ConvOp, tile: int) -> float:
    """Estimate the cost. A tile of 1 is the direct convolution."""
    filters, channels = map(index.size_hint, nn.type_of(conv.weights).shape[:2])
    tiles, rank = tile_count(conv, tile), len(conv.type.shape) - 2
    points: int = (tile + 2) ** rank
    weights = points * channels * filters
    transforms = START + TRANSFORM * tiles * points * (channels + filters)
    transforms += CHECK * tiles * tile**rank * channels
    return product_cost(tiles * weights, FETCH * weights) + (transforms if tile > 1 else 0)


def product_cost(multiplying: float, fetching: float) -> float:
    """Prefetching hides most of the shorter of the two behind the longer."""
    return max(multiplying, fetching) + min(multiplying, fetching) / 4


def winograd_cost(conv: nn.ConvOp) -> float:
    """Estimates a convolution as this pass would run it. The cost is infinite if it would not."""
    layer = _WinogradConv.of(conv)
    return float("inf") if layer is None else _cost(conv, layer.tile)


def _transformed(weights: Array, tile: int) -> Array:
    """Build a channels-by-filters matrix for each point, shaped to broadcast over the tiles."""
    filters, channels, *window = weights.shape
    matrix = functools.reduce(np.kron, [winograd_filter_matrix(tile)] * len(window))
    cells = weights.reshape(filters, channels, -1).transpose(1, 2, 0)
    values = np.empty((len(matrix), channels, filters), F32)
    # One large product would be no faster, and would leave BLAS's threads spinning long after it.
    np.matmul(matrix.astype(F32), cells, out=values.swapaxes(0, 1))
    return values.reshape([tile + 2] * len(window) + [1] * len(window) + [channels, filters])
