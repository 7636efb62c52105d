"""Winograd convolution of bytes. It is exact, so the results stay the same bit for bit.

The transforms are i16, so it pays only where the processor multiplies words as fast as bytes.
Transformed weights would be eight times as large, so they are made while the model runs, for one
group of filters at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from nnopt.dialects import index, nn
from nnopt.dialects.dots import I8, I16, Dot
from nnopt.dialects.dtypes import U8, Array
from nnopt.dialects.nn.builder import Tensor, build, constant
from nnopt.dialects.nn.known_values import constant_name, constant_value
from nnopt.transforms.integer.sum_ranges import product_range
from nnopt.transforms.rewriting import Rewrite

GROUP = 16
"""A group has this many filters, whose weights fill a register of AVX2."""

CACHED_GROUP = 300_000
"""This many bytes of transformed weights stay in a small L2, beside the image's tiles."""

# The cost model counts in multiply-adds of a matrix product that runs at full speed.
WEIGHT = 4
"""This is the cost of transforming one weight."""
SPILLED_WEIGHT = 30
"""Transforming a weight costs this much in a group that does not fit in L2."""
TRANSFORM = 16
"""This is the cost of transforming one value of the image and moving it through the cache."""
START = 400_000
"""This is the cost of running three more kernels."""


def integer_winograd(instructions: Sequence[Dot]) -> list[Rewrite]:
    """Return the rewrite, unless the processor has something faster for bytes of any size."""
    exact = [dot for dot in instructions if not dot.saturates]
    if not exact or exact[0].input != I16:
        return []
    return [Rewrite(partial(use_integer_winograd, depth=exact[0].depth), (nn.ConvOp,))]


def use_integer_winograd(conv: nn.ConvOp, depth: int) -> Tensor | None:
    """`depth` is the number of neighbouring channels that one lane of the instruction sums."""
    weights, x = constant_value(conv.weights), Tensor(conv.input)
    if weights is None or weights.dtype != I8 or x.dtype not in (I8, U8) or not conv.widening.data:
        return None
    if weights.shape[2:] != (3, 3) or len(weights) % GROUP or weights.shape[1] % depth:
        return None
    if {*conv.strides.data, *conv.dilations.data, conv.groups.data} != {1} or not weights.size:
        return None
    largest = int(np.abs(product_range(weights, (1, 2, 3), x.dtype)).max())
    exact = [tile for tile in nn.WINOGRAD_PAIRS if largest < nn.winograd_integer_limit(tile, 2)]
    if (tile := min([1, *exact], key=lambda tile: _cost(conv, tile))) == 1:
        return None

    matrices = _matrices(weights, constant_name(conv.weights), tile, depth)
    x = x.move_axis(conv.channel_axis, -1)
    tiles = build(nn.WinogradInputOp, x, tile=tile, pads=conv.pads.data, fill=int(conv.fill.data))
    products = build(nn.MatmulOp, tiles.transpose((3, 4, 0, 1, 2, 5)), matrices, widening=True)
    products = products.transpose((3, 4, 5, 1, 2, 0, 6)).reshape((*tiles.shape[:-1], len(weights)))
    return untiled(conv, products, tile)


def untiled(conv: nn.ConvOp, products: Tensor, tile: int) -> Tensor:
    """Apply the output transform and the bias, and restore the convolution's layout."""
    sizes = conv.take_apart(conv.type.shape)[2]
    image = build(nn.WinogradOutputOp, products, tile=tile, sizes=sizes)
    if conv.bias is not None:
        image = image + Tensor(conv.bias)
    return image.move_axis(-1, conv.channel_axis)


def _matrices(weights: Array, name: str, tile: int, depth: int) -> Tensor:
    """Build a channels-by-filters matrix for each group and point, laid out as it is read."""
    groups, channels, points = len(weights) // GROUP, weights.shape[1], tile + 2
    words = channels // depth
    arranged = weights.reshape(groups, GROUP, words, depth, 3, 3).transpose(0, 2, 4, 5, 1, 3)
    stored = constant(arranged.reshape(groups, words, 3, 3, -1), name=f"{name}.grouped")
    values = build(nn.WinogradFilterOp, stored, tile=tile)
    values = values.reshape((groups, words, points, points, GROUP, depth))
    shape = (groups, points, points, 1, 1, channels, GROUP)
    return values.transpose((0, 2, 3, 1, 5, 4)).reshape(shape)


def tile_count(conv: nn.ConvOp, tile: int) -> int:
    """Estimate how many tiles the result has."""
    batch, _, space = conv.take_apart(conv.type.shape)
    per_image = math.prod(-(-index.size_hint(size) // tile) for size in space)
    return per_image * index.size_hint(batch)


def _cost(conv: nn.ConvOp, tile: int) -> float:
    """Estimate the cost. A tile of 1 is the direct convolution."""
    filters, channels = map(index.size_hint, nn.type_of(conv.weights).shape[:2])
    tiles, points = tile_count(conv, tile), (tile + 2) ** 2
    if tile == 1:
        return tiles * points * channels * filters
    transforms = START + TRANSFORM * tiles * points * (channels + filters)
    is_cached = points * channels * GROUP * I16.itemsize <= CACHED_GROUP
    return (
        tiles + (WEIGHT if is_cached else SPILLED_WEIGHT)
    ) * points * channels * filters + transforms
