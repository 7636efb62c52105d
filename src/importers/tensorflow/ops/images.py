"""Resizing, cropping and warping images. As in TensorFlow, coordinates are float32."""

from __future__ import annotations

from dataclasses import replace

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import F32, I64
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import (
    Tensor,
    build,
    constant,
    equal,
    full,
    iota,
    maximum,
    minimum,
    size_value,
    where,
)
from nnopt.dialects.nn.decompositions.addressing import checked_from_start, with_shape
from nnopt.dialects.nn.decompositions.arithmetic import round_half_away
from nnopt.dialects.nn.decompositions.interpolation import (
    Box,
    Cubic,
    Filter,
    Gaussian,
    Lanczos,
    Linear,
    Mitchell,
    Taps,
    taps_around,
)
from nnopt.dialects.nn.decompositions.resize import blend_along, normalized, only_inside, pick_along
from nnopt.dialects.nn.decompositions.sampling import Cells, sample
from nnopt.dialects.nn.extension import Border
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.nodes import Node
from nnopt.importers.tensorflow.arguments import one_size, require_rank
from nnopt.importers.tensorflow.registry import converts

_CUBIC_STEPS = 1024
"""TensorFlow looks cubic weights up in a table with this many entries for a cell."""

_FILTERS: dict[str, Filter] = {
    "box": Box(),
    "gaussian": Gaussian(),
    "keyscubic": Cubic(-0.5),
    "lanczos1": Lanczos(1),
    "lanczos3": Lanczos(3),
    "lanczos5": Lanczos(5),
    "mitchellcubic": Mitchell(),
    "triangle": Linear(),
}
_BORDERS: dict[str, Border | None] = {
    "CONSTANT": None,
    "NEAREST": "edge",
    "REFLECT": "symmetric",
    "WRAP": "wrap",
}


def _new_size(node: Node, images: Tensor, size: Tensor) -> Shape:
    require_rank(images, 4, "images")
    lengths = node.sizes(with_shape(size, [2], "size"), "size")
    if any(index.at_most(length, 0) for length in lengths):
        raise ModelError(f"the size must be positive, not {listed(lengths)}")
    return tuple(lengths)


def _spacing(old: Index, new: Index, align_corners: bool) -> Tensor:
    """How many cells of the input lie between neighbours of the result."""
    source, result = size_value(old, F32), size_value(new, F32)
    if not align_corners:
        return source / result
    return where(result > 1, (source - 1) / (result - 1), source / result)


@converts("ResizeNearestNeighbor", "ResizeBilinear", "ResizeBicubic", "ResizeArea")
def resize(
    node: Node,
    images: Tensor,
    size: Tensor,
    *,
    align_corners: bool,
    half_pixel_centers: bool = False,
) -> Tensor:
    if align_corners and half_pixel_centers:
        raise ModelError("align_corners and half_pixel_centers exclude each other")
    height, width = _new_size(node, images, size)
    x = images if node.op_type == "ResizeNearestNeighbor" else images.cast(F32)
    for axis, new in ((2, width), (1, height)):
        if (old := x.shape[axis]) == new:
            continue
        spacing, cells = _spacing(old, new, align_corners), iota(new).cast(F32)
        at = (cells + 0.5 if half_pixel_centers else cells) * spacing
        centres = at - 0.5 if half_pixel_centers else at
        match node.op_type:
            case "ResizeNearestNeighbor":
                x = pick_along(x, axis, round_half_away(at) if align_corners else at)
            case "ResizeBilinear":
                x = blend_along(x, axis, taps_around(centres, Linear()))
            case "ResizeBicubic":
                x = blend_along(x, axis, _cubic_taps(centres, old, half_pixel_centers))
            case _:
                x = blend_along(x, axis, _area_taps(node, cells, spacing))
    return x


def _cubic_taps(at: Tensor, length: Index, half_pixel_centers: bool) -> Taps:
    at = build(nn.RoundOp, at * _CUBIC_STEPS) / _CUBIC_STEPS
    if half_pixel_centers:
        return normalized(only_inside(taps_around(at, Cubic(-0.5)), length))
    return taps_around(at, Cubic(-0.75))


def _area_taps(node: Node, cells: Tensor, spacing: Tensor) -> Taps:
    """Each cell of the input counts as far as the result's cell covers it."""
    start, end = ((edge * spacing).unsqueeze([1]) for edge in (cells, cells + 1))
    count = one_size(node, build(nn.CeilOp, spacing).cast(I64) + 1, "filter's width")
    positions = start.cast(I64) + iota(count)
    edges = positions.cast(F32)
    return Taps(positions, maximum(minimum(edges + 1, end) - maximum(edges, start), 0) / spacing)


@converts("ScaleAndTranslate")
def scale_and_translate(
    node: Node,
    images: Tensor,
    size: Tensor,
    scale: Tensor,
    translation: Tensor,
    *,
    kernel_type: str,
    antialias: bool,
) -> Tensor:
    if (kernel := _FILTERS.get(kernel_type.lower())) is None:
        raise ModelError(f"the kernel type must be one of {', '.join(_FILTERS)}")
    lengths, x = _new_size(node, images, size), images.cast(F32)
    scale, translation = (
        with_shape(scale, [2], "scale"),
        with_shape(translation, [2], "translation"),
    )
    for axis, new in enumerate(lengths, 1):
        old, spacing = x.shape[axis], 1 / scale.narrow(0, axis - 1, 1)
        at = (iota(new).cast(F32) + 0.5) * spacing - spacing * translation.narrow(0, axis - 1, 1)
        # When the axis shrinks, the filter widens to match.
        width = maximum(spacing, 1) if antialias else constant(1, F32)
        span = minimum(build(nn.CeilOp, width * kernel.radius).cast(I64), size_value(old + 1))
        reach = one_size(node, span, "filter's width") if antialias else kernel.radius
        taps = normalized(only_inside(taps_around(at - 0.5, kernel, reach, 1 / width), old))
        inside = ((at >= 0) & (at <= size_value(old, F32))).unsqueeze([1])
        x = blend_along(x, axis, replace(taps, weights=where(inside, taps.weights, 0)))
    return x


@converts("CropAndResize")
def crop_and_resize(
    node: Node,
    image: Tensor,
    boxes: Tensor,
    box_ind: Tensor,
    crop_size: Tensor,
    *,
    method: str,
    extrapolation_value: float,
) -> Tensor:
    lengths = _new_size(node, image, crop_size)
    corners = with_shape(boxes, [box_ind.size, 4], "boxes")
    taps, inside = [], constant(True)
    for axis, new in enumerate(lengths):
        last, count = size_value(image.shape[1 + axis] - 1, F32), size_value(new, F32)
        start, end = corners.narrow(1, axis, 1), corners.narrow(1, 2 + axis, 1)
        spread = start * last + iota(new).cast(F32) * ((end - start) * last / (count - 1))
        at = where(count > 1, spread, 0.5 * (start + end) * last).unsqueeze([2 - axis])
        inside &= (at >= 0) & (at <= last)
        at = maximum(minimum(at, last), 0)
        if method == "nearest":
            taps.append(Taps(round_half_away(at).cast(I64).unsqueeze([-1]), constant([1], F32)))
        else:
            taps.append(taps_around(at, Linear()))
    sources = checked_from_start(box_ind, image.shape[0]).along(0, 4)
    terms = Cells.of(image.cast(F32).move_axis(-1, 1)).weighted(sources, taps)
    return where(
        inside.unsqueeze([-1]), terms.reduce("sum", [-2]).squeeze([-2]), extrapolation_value
    )


@converts("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def projective_transform(
    node: Node,
    images: Tensor,
    transforms: Tensor,
    output_shape: Tensor,
    fill_value: Tensor | None = None,
    *,
    interpolation: str,
    fill_mode: str,
) -> Tensor:
    if interpolation not in ("NEAREST", "BILINEAR") or fill_mode not in _BORDERS:
        raise ModelError(f"'{interpolation}' with '{fill_mode}' is not a way of sampling")
    height, width = _new_size(node, images, output_shape)
    require_rank(transforms, 2, "transforms")
    matrix = with_shape(transforms, [transforms.shape[0], 8], "transforms")
    a, b, c, d, e, f, g, h = (matrix.narrow(1, n, 1).unsqueeze([2]) for n in range(8))
    row, column = iota(height).cast(F32).unsqueeze([1]), iota(width).cast(F32)
    depth = (g * column + h * row + 1).broadcast([images.shape[0], height, width])
    sources = [(d * column + e * row + f) / depth, (a * column + b * row + c) / depth]
    if (border := _BORDERS[fill_mode]) is not None:
        sources = [
            _folded(at, size_value(n, F32), border)
            for at, n in zip(sources, images.shape[1:3], strict=True)
        ]
    is_nearest = interpolation == "NEAREST"
    sources = [round_half_away(at) for at in sources] if is_nearest else sources

    def read(x: Tensor) -> Tensor:
        return sample(x.move_axis(-1, 1), sources, None if is_nearest else Linear(), None)

    x = images if images.dtype.kind == "f" else images.cast(F32)
    fill = constant(0, x.dtype) if fill_value is None else fill_value.reshape(()).cast(x.dtype)
    uncovered = 1 - read(full([*x.shape[:3], 1], 1, x.dtype))
    return where(equal(depth, 0).unsqueeze([-1]), fill, read(x) + uncovered * fill)


def _folded(at: Tensor, length: Tensor, border: Border) -> Tensor:
    """TensorFlow's own way of bringing a coordinate into the image, which is not quite NumPy's."""
    if border == "wrap":
        period = maximum(length - 1, 1)
        turns = (abs(at) / period).cast(I64).cast(F32)
        at = where(
            at < 0, at + length * (turns + 1), where(at > length - 1, at - length * turns, at)
        )
    elif border == "symmetric":
        phase = abs(at + 0.5) % (2 * length)
        at = minimum(phase, 2 * length - phase) - 0.5
    return maximum(minimum(at, length - 1), 0)
