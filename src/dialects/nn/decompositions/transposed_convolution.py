"""Transposed convolution, without multiplying by inserted zeros.

With stride `s`, output `m * s + r` only meets the taps `r`, `r + s`, `r + 2s` and so on. So each
phase `r` is an ordinary convolution of the input. Phases with equally many taps are computed
together, as extra output channels of one `nn.conv`, and then all are interleaved. In a depthwise
layer each phase stays a convolution of its own, whose vectors can run across the groups.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, build, concat, iota
from nnopt.dialects.nn.decompositions.padding import pad_axis
from nnopt.dialects.nn.decompositions.patches import Window, add_patches

_MAX_PHASED_RANK = 3
"""Each axis may double the number of convolutions."""

_FEW_PHASES = 8
"""More phases than this fill a vector themselves."""

Convolve = Callable[..., Tensor]
"""A function that convolves an image with weights, given the parameters of `nn.conv`."""

_OF_REALS: Convolve = partial(build, nn.ConvOp)


def transposed_convolution(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    space: Shape,
    convolve: Convolve = _OF_REALS,
) -> Tensor:
    """Weights are input channels, output channels of one group, window, whose shape is static.

    The result has the spatial sizes `space`, and starts after the window's leading pads.
    A `convolve` for integers serves up to three axes, none of them both strided and dilated.
    """
    grouped = weights.reshape([groups, weights.shape[0] // groups, *weights.shape[1:]])
    regular = all(1 in steps for steps in zip(window.strides, window.dilations, strict=True))
    if regular and window.rank <= _MAX_PHASED_RANK:
        return _by_phases(x, grouped, bias, window, space, convolve)
    result = _by_patches(x, grouped, window, space)
    return result if bias is None else result + bias.along(1, x.rank)


@dataclass(frozen=True)
class _PhaseRun:
    """Neighbouring phases of one axis that have the same number of taps."""

    first: int
    count: int
    taps: int


@dataclass(frozen=True)
class _Phases:
    """On one axis, every phase is computed for the steps `m` from `start` up to `stop`."""

    length: Index
    stride: int
    dilation: int
    runs: list[_PhaseRun]
    start: Index
    stop: Index

    @staticmethod
    def of(window: Window, axis: int, length: Index, size: Index, apart: bool) -> _Phases:
        stride, dilation, skipped = window.strides[axis], window.dilations[axis], window.pads[axis]
        taps, longer = divmod(index.static_size(window.shape[axis]), stride)
        runs = [_PhaseRun(0, longer, taps + 1), _PhaseRun(longer, stride - longer, taps)]
        runs = [run for run in runs if run.count and run.taps]
        if apart:
            runs = [_PhaseRun(run.first + n, 1, run.taps) for run in runs for n in range(run.count)]
        # A convolution's pads cannot be negative, so a few steps may be computed and then cropped.
        start = index.minimum(skipped // stride, (runs[-1].taps - 1) * dilation)
        stop = index.maximum(index.ceil_div(skipped + size, stride), length)
        return _Phases(length, stride, dilation, runs, start, index.maximum(stop, start + 1))


def _by_phases(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    window: Window,
    space: Shape,
    convolve: Convolve,
) -> Tensor:
    # All this is done channels-last, where interleaving moves whole rows of channels.
    rank, (groups, _, filters) = window.rank, weights.shape[:3]
    apart = groups != 1 and filters == 1 and math.prod(window.strides) <= _FEW_PHASES
    axes = [_Phases.of(window, n, x.shape[2 + n], size, apart) for n, size in enumerate(space)]

    def phases(chosen: Sequence[_PhaseRun]) -> Tensor:
        if len(chosen) == rank:
            return _convolve(x, weights, axes, chosen, convolve)
        axis, place = axes[len(chosen)], 2 + 2 * len(chosen)
        parts = [phases([*chosen, run]) for run in axis.runs]
        joined = concat(parts, place) if len(parts) > 1 else parts[0]
        return pad_axis(joined, place, 0, axis.stride - joined.shape[place])  # No tap is there.

    result = phases([])
    if bias is not None:
        result += bias.reshape([groups, filters])
    lengths = [(axis.stop - axis.start) * axis.stride for axis in axes]
    result = result.reshape([x.shape[0], *lengths, groups * filters])
    for number, (axis, size) in enumerate(zip(axes, space, strict=True)):
        result = result.narrow(1 + number, window.pads[number] - axis.start * axis.stride, size)
    return result.move_axis(-1, 1)


def _convolve(
    x: Tensor,
    weights: Tensor,
    axes: Sequence[_Phases],
    runs: Sequence[_PhaseRun],
    convolve: Convolve,
) -> Tensor:
    """One run of phases on each axis, as [batch, step, phase, step, phase, ..., group, filter]."""
    rank, (groups, depth, filters) = len(axes), weights.shape[:3]
    befores = []
    for number, (axis, run) in enumerate(zip(axes, runs, strict=True)):
        backwards = (run.taps - 1 - iota(run.taps)) * axis.stride + run.first
        weights = weights.take(iota(run.count).unsqueeze([1]) + backwards, 3 + 2 * number)
        befores.append((run.taps - 1) * axis.dilation - axis.start)
    weights = weights.transpose([0, *range(3, weights.rank, 2), 2, 1, *range(4, weights.rank, 2)])
    channels = [groups, *(run.count for run in runs), filters]
    result = convolve(
        x,
        weights.reshape([index.product(channels), depth, *(run.taps for run in runs)]),
        groups=groups,
        strides=(1,) * rank,
        dilations=tuple(axis.dilation for axis in axes),
        pads=(*befores, *(axis.stop - axis.length for axis in axes)),
    )
    result = result.move_axis(1, -1).reshape([x.shape[0], *result.shape[2:], *channels])
    pairs = [place for axis in range(rank) for place in (1 + axis, rank + 2 + axis)]
    return result.transpose([0, *pairs, rank + 1, 2 * rank + 2])


def _by_patches(x: Tensor, weights: Tensor, window: Window, space: Shape) -> Tensor:
    """The general way: each input cell times the whole window, added up where they overlap."""
    (batch, _, *counts), (groups, depth, filters) = x.shape, weights.shape[:3]
    area, cells = index.product(counts), index.product(window.shape)
    rows = x.reshape([batch, groups, depth, area]).move_axis(-1, -2)
    products = rows @ weights.reshape([groups, depth, filters * cells])
    patches = products.reshape([batch, groups, area, filters, cells]).transpose([2, 4, 0, 1, 3])
    return add_patches(patches.reshape([*counts, cells, batch, groups * filters]), window, space)
