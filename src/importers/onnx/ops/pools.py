"""Pools over windows and over whole images, and the inverse of max pooling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from nnopt.dialects import index, nn
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, build, full, iota, size_value, sqrt, where
from nnopt.dialects.nn.decompositions.addressing import (
    checked_from_start,
    offsets,
    scatter,
    with_shape,
)
from nnopt.dialects.nn.decompositions.patches import OUTSIDE, Window, find_peaks
from nnopt.errors import ModelError
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.onnx.windows import Ints, WindowAttributes
from nnopt.importers.overhang import FittedWindow


@dataclass(frozen=True, kw_only=True)
class PoolAttributes(WindowAttributes):
    kernel_shape: Ints
    ceil_mode: int = 0

    def window(self, x: Tensor) -> Window:
        """`ceil_mode` pads the ends further, but no window may start in the end padding."""
        window, ends = self.sliding(x.shape, self.kernel_shape), []
        if not self.ceil_mode:
            return window
        for axis, size in enumerate(x.shape[2:]):
            stride, filled = window.strides[axis], window.pads[axis] + size
            slack = size + window.padding(axis) - window.span(axis)
            count = index.minimum(index.ceil_div(slack, stride) + 1, index.ceil_div(filled, stride))
            ends.append(index.maximum(window.reach(axis, count) - filled, 0))
        return replace(window, pads=(*window.pads[: window.rank], *ends))

    def fitted(self, node: OnnxNode, x: Tensor) -> FittedWindow:
        return FittedWindow.of(node, x.shape, 2, self.window(x), may_hang=True)


def _average(x: Tensor, fitted: FittedWindow, counted_pads: Shape) -> Tensor:
    shape, parameters = fitted.window.shape, fitted.window.parameters
    pooled = build(nn.AveragePoolOp, x, window=shape, counted_pads=counted_pads, **parameters)
    return fitted.trimmed(pooled)


@converts("AveragePool")
def average_pool(
    node: OnnxNode, x: Tensor, *, attrs: PoolAttributes, count_include_pad: int = 0
) -> Tensor:
    fitted = attrs.fitted(node, x)
    pads = attrs.sliding(x.shape, attrs.kernel_shape).pads  # Those of `ceil_mode` never count.
    if node.opset < 19 and not attrs.ceil_mode:  # onnxruntime then counts what hangs over.
        pads = fitted.window.pads
    return _average(x, fitted, pads if count_include_pad else (0,) * len(pads))


@converts("MaxPool")
def max_pool(
    node: OnnxNode, x: Tensor, *, attrs: PoolAttributes, storage_order: int = 0
) -> list[Tensor]:
    fitted = attrs.fitted(node, x)
    space, window = x.shape[2:], fitted.window
    peaks = build(nn.MaxPoolOp, x, window=window.shape, **window.parameters)
    if node.output_count < 2:
        return [fitted.trimmed(peaks)]
    area = size_value(index.product(space))
    found = find_peaks(x, peaks, window)
    planes = iota(x.shape[0] * x.shape[1]).reshape([*x.shape[:2], *[1] * window.rank])
    indices = planes * area + (_column_major(found, space) if storage_order else found)
    return [fitted.trimmed(peaks), fitted.trimmed(where(found < area, indices, OUTSIDE))]


def _column_major(row_major: Tensor, space: Shape) -> Tensor:
    steps = zip(index.row_major_strides(space), space, strict=True)
    coordinates = [row_major / size_value(stride) % size_value(size) for stride, size in steps]
    return offsets(coordinates[::-1], space[::-1])


@converts("MaxUnpool")
def max_unpool(
    node: OnnxNode,
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    attrs: PoolAttributes,
) -> Tensor:
    window = attrs.stated(x.shape, attrs.kernel_shape)
    space = (window.reach(axis, n) - window.padding(axis) for axis, n in enumerate(x.shape[2:]))
    shape = [*x.shape[:2], *space] if output_shape is None else node.sizes(output_shape, "shape")
    if len(shape) != x.rank:
        raise ModelError(f"the output shape must have {x.rank} entries, not {len(shape)}")
    nn.Requirements().computable(size := index.product(shape))
    places = checked_from_start(with_shape(indices, x.shape, "indices"), size)
    return scatter(full([size], 0, x.dtype), places, x).reshape(shape)


def _lp_norm(x: Tensor, p: int, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    if p < 1:
        raise ModelError(f"p must be positive, not {p}")
    if p == 1:
        return add_up(abs(x))
    if p == 2:
        return sqrt(add_up(x * x))
    return build(nn.PowOp, add_up(build(nn.PowOp, abs(x), p)), 1 / p)


@converts("LpPool")
def lp_pool(node: OnnxNode, x: Tensor, *, attrs: PoolAttributes, p: int = 2) -> Tensor:
    fitted = attrs.fitted(node, x)
    cells = float(index.static_size(index.product(fitted.window.shape)))
    return _lp_norm(x, p, lambda powers: _average(powers, fitted, fitted.window.pads) * cells)


@converts("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _lp_norm(x, p, lambda powers: powers.reduce("sum", range(2, x.rank)))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: OnnxNode, x: Tensor) -> Tensor:
    return x.reduce("max" if node.op_type == "GlobalMaxPool" else "mean", range(2, x.rank))
