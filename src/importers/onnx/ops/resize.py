"""Resize and Upsample: the size of the result, and where in the input each of its cells lies."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F32, F64, I64, DType
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    constant,
    iota,
    maximum,
    minimum,
    size_value,
    where,
)
from nnopt.dialects.nn.decompositions.interpolation import (
    Cubic,
    Filter,
    Linear,
    Taps,
    blending_type,
    taps_around,
)
from nnopt.dialects.nn.decompositions.resize import (
    blend_along,
    blend_evenly,
    normalized,
    only_inside,
    pick_along,
)
from nnopt.errors import ModelError
from nnopt.importers.onnx.registry import OnnxNode, converts

_MAX_DENOMINATOR = 64
"""A scale such as 2, 1.5 or 0.25 multiplies exactly, so the size stays an index expression."""

_HALF = 0.5 + 1e-6
"""A coordinate that misses a half only by a rounding error still counts as a tie."""

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: build(nn.CeilOp, x.cast(F64) - _HALF),
    "round_prefer_ceil": lambda x: build(nn.FloorOp, x.cast(F64) + _HALF),
    "floor": lambda x: build(nn.FloorOp, x),
    "ceil": lambda x: build(nn.CeilOp, x),
}

_REPEATING = {
    *itertools.product(["asymmetric", "tf_half_pixel_for_nn"], ["floor"]),
    *itertools.product(
        ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"],
        ["round_prefer_floor", "round_prefer_ceil"],
    ),
}
"""With these transformations and roundings, a whole scale repeats every cell equally often."""


@dataclass(frozen=True)
class _Stretch:
    """One axis going from `old` to `new` cells. `scale` need not be quite their ratio."""

    axis: int
    old: Index
    new: Index
    scale: Tensor
    region: tuple[Tensor, Tensor] | None = None
    ratio: Fraction | None = None
    """The scale, if it is known exactly."""

    def repeats(self, transformation: str, rounding: str) -> int | None:
        """How often each cell is the nearest, if that is the same for all."""
        ratio = self.ratio
        if ratio is None or ratio.denominator != 1 or (transformation, rounding) not in _REPEATING:
            return None
        return ratio.numerator

    def even_steps(self, transformation: str) -> tuple[float, int] | None:
        """The first coordinate and the step to the next, if that is a whole number above 1."""
        if self.ratio is None or self.ratio.numerator != 1 or self.ratio == 1:
            return None
        step = self.ratio.denominator
        is_centred = transformation == "pytorch_half_pixel" and index.at_most(2, self.new)
        if is_centred or transformation == "half_pixel":
            return (step - 1) / 2, step
        return (0, step) if transformation == "asymmetric" else None

    def coordinates(self, transformation: str, dtype: DType) -> Tensor:
        """Return the input coordinate of each cell of the result."""
        x, scale = iota(self.new).cast(dtype), self.scale.cast(dtype)
        old, new = size_value(self.old, dtype), size_value(self.new, dtype)
        match transformation:
            case "asymmetric":
                return x / scale
            case "half_pixel":
                return (x + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / (scale * old)) + (x + 0.5) / scale - 0.5
            case "pytorch_half_pixel":
                return where(new > 1, (x + 0.5) / scale - 0.5, 0)
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / scale
            case "align_corners":
                return x * (old - 1) / maximum(new - 1, 1)
            case "tf_crop_and_resize" if self.region is not None:
                start, end = (bound.cast(dtype) for bound in self.region)
                spread = start * (old - 1) + x * (end - start) * (old - 1) / (new - 1)
                return where(new > 1, spread, 0.5 * (start + end) * (old - 1))
        raise ModelError(f"'{transformation}' is not a coordinate transformation")


def _scalars(node: OnnxNode, vector: Tensor, count: int, role: str) -> list[Tensor]:
    """The entries one by one, so that constants among them are still known as such."""
    if node.static([vector.size], f"length of the {role}") != [count]:
        raise ModelError(f"the {role} must have {count} entries, not {vector.size}")
    if isinstance(joined := vector.value.owner, nn.ConcatOp) and vector.rank == 1:
        parts = [Tensor(part) for part in joined.inputs]
        lengths = node.static([part.size for part in parts], f"length of the {role}")
        return [x for pair in zip(parts, lengths, strict=True) for x in _scalars(node, *pair, role)]
    return [vector.reshape([count]).narrow(0, entry, 1).reshape(()) for entry in range(count)]


def _by_scale(node: OnnxNode, axis: int, old: Index, scale: Tensor) -> _Stretch:
    if (known := node.peek(scale)) is not None:
        if not 0 < float(known) < math.inf:
            raise ModelError(f"a scale must be positive, not {known}")
        if (ratio := Fraction(float(known))).denominator <= _MAX_DENOMINATOR:
            new = old * ratio.numerator // ratio.denominator
            return _Stretch(axis, old, new, scale, ratio=ratio)
    # In float32, as ONNX infers shapes: 10 cells at a scale of 0.7 give 7, not 6.
    (new,) = node.sizes(build(nn.FloorOp, size_value(old, F32) * scale.cast(F32)).cast(I64), "size")
    return _Stretch(axis, old, new, scale)


def _exact_ratio(old: Index, new: Index) -> Fraction | None:
    """The ratio of two sizes, if it is the same whatever values their symbols have."""
    guess = Fraction(max(index.size_hint(new), 1), max(index.size_hint(old), 1))
    return guess if new * guess.denominator == old * guess.numerator else None


def _by_sizes(
    node: OnnxNode, x: Tensor, axes: Sequence[int], sizes: Sequence[Index], policy: str
) -> list[_Stretch]:
    if len(sizes) != len(axes):
        raise ModelError(f"the sizes must have {len(axes)} entries, not {len(sizes)}")
    stretches = [
        _Stretch(axis, x.shape[axis], new, size_value(new, F64) / size_value(x.shape[axis], F64))
        for axis, new in zip(axes, sizes, strict=True)
    ]
    if policy == "stretch":
        return [replace(s, ratio=_exact_ratio(s.old, s.new)) for s in stretches]
    if policy not in ("not_larger", "not_smaller"):
        raise ModelError(f"'{policy}' is not a value of keep_aspect_ratio_policy")
    pick = minimum if policy == "not_larger" else maximum
    scale = functools.reduce(pick, (stretch.scale for stretch in stretches))

    def scaled(old: Index) -> Index:
        return node.sizes((scale * size_value(old, F64) + 0.5).cast(I64), "size")[0]

    return [replace(stretch, new=scaled(stretch.old), scale=scale) for stretch in stretches]


def _changes_nothing(node: OnnxNode, stretch: _Stretch, from_sizes: bool) -> bool:
    def is_equal(scalar: Tensor, number: int) -> bool:
        known = node.peek(scalar)
        return known is not None and float(known) == number

    whole = stretch.region is None or all(map(is_equal, stretch.region, (0, 1)))
    return whole and stretch.new == stretch.old and (from_sizes or is_equal(stretch.scale, 1))


def _cheapest_order(stretches: Sequence[_Stretch]) -> list[_Stretch]:
    """Shrink outer axes first and grow them last: an inner axis is gathered cell by cell.

    An image of unknown size that gets a fixed one counts as shrinking, as it may be of any size.
    """

    def turn(stretch: _Stretch) -> tuple[bool, int]:
        may_be_huge = bool(index.symbols(stretch.old)) and not index.symbols(stretch.new)
        grows = not may_be_huge and index.size_hint(stretch.new) >= index.size_hint(stretch.old)
        return grows, -stretch.axis if grows else stretch.axis

    return sorted(stretches, key=turn)


def _stretches(
    node: OnnxNode,
    x: Tensor,
    scales: Tensor | None,
    sizes: Tensor | None = None,
    roi: Tensor | None = None,
    axes: Sequence[int] = (),
    policy: str = "stretch",
) -> list[_Stretch]:
    """The axes that change, in the order in which to resize them."""
    axes = [x.axis(axis) for axis in axes or range(x.rank)]
    if len(set(axes)) < len(axes):
        raise ModelError(f"the axes {axes} repeat")
    # Opset 11 has no way to leave an input out but to make it empty.
    scales, sizes = (
        None if given is None or given.size == 0 else given for given in (scales, sizes)
    )
    if sizes is not None and scales is None:
        stretches = _by_sizes(node, x, axes, node.sizes(sizes, "sizes"), policy)
    elif scales is not None and sizes is None:
        factors = zip(axes, _scalars(node, scales, len(axes), "scales"), strict=True)
        stretches = [_by_scale(node, axis, x.shape[axis], scale) for axis, scale in factors]
    else:
        raise ModelError("exactly one of scales and sizes must be given")
    if roi is not None:
        bounds = _scalars(node, roi, 2 * len(axes), "roi")
        regions = zip(stretches, bounds, bounds[len(axes) :], strict=False)
        stretches = [replace(stretch, region=(start, end)) for stretch, start, end in regions]
    from_sizes = sizes is not None and policy == "stretch"
    return _cheapest_order([s for s in stretches if not _changes_nothing(node, s, from_sizes)])


def _antialiased(node: OnnxNode, at: Tensor, kernel: Filter, scale: Tensor) -> Taps:
    """When the axis shrinks, the filter widens to match."""
    zoom = where(scale > 0, minimum(scale.cast(F64), 1), 1)
    (reach,) = node.sizes(build(nn.CeilOp, kernel.radius / zoom).cast(I64), "filter's width")
    return taps_around(at, kernel, reach, zoom)


def _repeated(
    x: Tensor, stretches: Sequence[_Stretch], transformation: str, rounding: str
) -> tuple[Tensor, list[_Stretch]]:
    """Resize in one pass the axes whose cells only repeat, and give the other stretches."""
    counts = {s.axis: count for s in stretches if (count := s.repeats(transformation, rounding))}
    if counts:
        x = build(nn.RepeatOp, x, counts=[counts.get(axis, 1) for axis in range(x.rank)])
    return x, [stretch for stretch in stretches if stretch.axis not in counts]


@converts("Resize", since=11)
def resize(
    node: OnnxNode,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if mode not in ("nearest", "linear", "cubic"):
        raise ModelError(f"'{mode}' is not a mode of resizing")
    if nearest_mode not in _ROUNDINGS:
        raise ModelError(f"'{nearest_mode}' is not a value of nearest_mode")
    transformation = coordinate_transformation_mode
    crops = transformation == "tf_crop_and_resize"
    if crops and roi is None:
        raise ModelError("tf_crop_and_resize needs a roi")
    region = roi if crops else None
    kernel = Cubic(cubic_coeff_a) if mode == "cubic" else Linear()
    result = x if mode == "nearest" else x.cast(blending_type(x.dtype))
    beyond: list[Tensor] = []
    stretches = _stretches(node, x, scales, sizes, region, axes, keep_aspect_ratio_policy)
    if mode == "nearest":
        result, stretches = _repeated(x, stretches, transformation, nearest_mode)
    for stretch in stretches:
        steps = stretch.even_steps(transformation)
        if steps and mode == "linear" and not antialias:
            result = blend_evenly(result, stretch.axis, stretch.new, *steps)
            continue
        if steps and mode == "nearest" and steps[1].bit_count() == 1:  # Float32 is exact then.
            first = node.value(_ROUNDINGS[nearest_mode](constant(steps[0], F32)), "first cell")
            result = result.narrow(stretch.axis, int(first), stretch.new, steps[1])
            continue
        # Which cell is nearest hangs on the last bit, and runtimes work that out in float32.
        at = stretch.coordinates(transformation, F32 if mode == "nearest" else F64)
        if mode == "nearest":
            result = pick_along(result, stretch.axis, _ROUNDINGS[nearest_mode](at))
        else:
            taps = (
                _antialiased(node, at, kernel, stretch.scale)
                if antialias
                else taps_around(at, kernel)
            )
            taps = only_inside(taps, stretch.old) if exclude_outside else taps
            taps = normalized(taps) if antialias or exclude_outside else taps
            result = blend_along(result, stretch.axis, taps)
        if crops:
            outside = (at < 0) | (at > size_value(stretch.old - 1, at.dtype))
            beyond.append(outside.along(stretch.axis, x.rank))
    for outside in beyond:
        result = where(outside, constant(extrapolation_value, F32).cast(result.dtype), result)
    return result if result.dtype == x.dtype else build(nn.RoundOp, result).cast(x.dtype)


@converts("Resize", since=10)
@converts("Upsample", since=9)
def resize_by_scales(node: OnnxNode, x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    if mode != "nearest":
        mode = "linear" if mode == "bilinear" else mode  # Early exporters wrote this.
        return resize(node, x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric")
    x, stretches = _repeated(x, _stretches(node, x, scales), "asymmetric", "floor")
    for stretch in stretches:
        # These versions round up when an axis shrinks, and down when it grows.
        at = stretch.coordinates("asymmetric", F32)
        cells = where(stretch.scale < 1, build(nn.CeilOp, at), build(nn.FloorOp, at))
        x = pick_along(x, stretch.axis, cells)
    return x


@converts("Upsample")
def upsample(
    node: OnnxNode, x: Tensor, *, scales: Sequence[float], mode: str = "nearest"
) -> Tensor:
    return resize_by_scales(node, x, constant(scales, F32), mode=mode)
