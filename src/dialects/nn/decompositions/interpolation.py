"""Interpolation along one axis: which cells a fractional coordinate meets, with what weights."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, F64, I64, DType
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, build, equal, exp, iota, maximum, size_value, where


@dataclass(frozen=True)
class Taps:
    """Both tensors have one shape, as a rule [..., tap]. Positions may lie beyond the axis."""

    positions: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Linear:
    radius = 1

    def weigh(self, distance: Tensor) -> Tensor:
        return maximum(1 - distance, 0)


@dataclass(frozen=True)
class Cubic:
    """Keys's cubic convolution, whose slope at distance 1 is `a`."""

    a: float = -0.75
    radius = 2

    def weigh(self, distance: Tensor) -> Tensor:
        near = ((self.a + 2) * distance - (self.a + 3)) * distance * distance + 1
        far = self.a * (distance - 1) * (distance - 2) * (distance - 2)
        return where(distance >= 2, 0, where(distance >= 1, far, near))


@dataclass(frozen=True)
class Mitchell:
    """Mitchell and Netravali's cubic, with both parameters at a third."""

    radius = 2

    def weigh(self, distance: Tensor) -> Tensor:
        near = (7 / 6 * distance - 2) * distance * distance + 8 / 9
        far = ((-7 / 18 * distance + 2) * distance - 10 / 3) * distance + 16 / 9
        return where(distance >= 2, 0, where(distance >= 1, far, near))


@dataclass(frozen=True)
class Box:
    radius = 1

    def weigh(self, distance: Tensor) -> Tensor:
        return where(equal(distance, 0.5), 0.5, (distance < 0.5).cast(distance.dtype))


@dataclass(frozen=True)
class Gaussian:
    """The filter has a standard deviation of half a cell, and is cut off at three of those."""

    radius = 2

    def weigh(self, distance: Tensor) -> Tensor:
        return where(distance >= 1.5, 0, exp(-2 * distance * distance))


@dataclass(frozen=True)
class Lanczos:
    radius: int

    def weigh(self, distance: Tensor) -> Tensor:
        angle = math.pi * distance
        waves = build(nn.SinOp, angle) * build(nn.SinOp, angle / self.radius)
        inside = where(distance <= 1e-3, 1, self.radius * waves / (angle * angle))
        return where(distance > self.radius, 0, inside)


Filter = Linear | Cubic | Mitchell | Box | Gaussian | Lanczos


def taps_around(
    coordinates: Tensor, kernel: Filter, reach: Index | None = None, zoom: Tensor | None = None
) -> Taps:
    """A `zoom` below 1 stretches the filter, which then meets `reach` cells on either side."""
    reach = kernel.radius if reach is None else reach
    steps = iota(2 * reach) - size_value(reach - 1)
    return taps_at(coordinates.unsqueeze([-1]), steps, kernel, zoom)


def taps_at(at: Tensor, steps: Tensor, kernel: Filter, zoom: Tensor | None = None) -> Taps:
    """The cells that lie `steps` from the one below each coordinate. The two broadcast."""
    below = build(nn.FloorOp, at)
    distance = abs(steps.cast(at.dtype) - (at - below))
    return Taps(
        below.cast(I64) + steps, kernel.weigh(distance if zoom is None else distance * zoom)
    )


def blending_type(dtype: DType) -> DType:
    """The float type in which elements are blended."""
    if dtype.kind == "f":
        return dtype
    return F32 if dtype.itemsize <= 2 else F64
