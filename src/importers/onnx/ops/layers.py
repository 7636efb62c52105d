"""The operators that layers are made of: convolution, pooling, matrix products and norms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, build, constant, sqrt
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.onnx.registry import Node, converts

Ints = Sequence[int]


@dataclass(frozen=True)
class _Geometry:
    """A window's attributes with the defaults filled in and `auto_pad` worked out."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Shape

    @staticmethod
    def of(
        x: Tensor, window: Shape, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
    ) -> _Geometry:
        rank = len(window)
        geometry = _Geometry(
            tuple(strides or [1] * rank),
            tuple(dilations or [1] * rank),
            tuple(pads or [0] * 2 * rank),
        )
        lengths = (
            x.rank - 2,
            len(geometry.strides),
            len(geometry.dilations),
            len(geometry.pads) / 2,
        )
        if any(length != rank for length in lengths):
            raise ModelError(
                f"the window {listed(window)}, strides, dilations and pads do not all suit "
                f"an input of shape {listed(x.shape)}"
            )
        if min(geometry.strides, default=1) < 1:
            raise ModelError("strides must be positive")
        if auto_pad in ("NOTSET", ""):
            return geometry
        if auto_pad == "VALID":
            return replace(geometry, pads=(0,) * 2 * rank)
        if auto_pad not in ("SAME_UPPER", "SAME_LOWER"):
            raise ModelError(f"'{auto_pad}' is not a value of auto_pad")
        totals = [
            geometry.shortfall(axis, window, size, index.ceil_div(size, geometry.strides[axis]))
            for axis, size in enumerate(x.shape[2:])
        ]
        less, more = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
        return replace(geometry, pads=less + more if auto_pad == "SAME_UPPER" else more + less)

    def span(self, axis: int, window: Shape) -> Index:
        return (window[axis] - 1) * self.dilations[axis] + 1

    def shortfall(self, axis: int, window: Shape, size: Index, count: Index) -> Index:
        """How many cells `size` lacks to hold `count` windows."""
        return index.maximum((count - 1) * self.strides[axis] + self.span(axis, window) - size, 0)

    def rounded_up(self, x: Tensor, window: Shape) -> _Geometry:
        """Pad the ends for `ceil_mode`. No window may start in the end padding."""
        rank = len(window)
        ends = []
        for axis, size in enumerate(x.shape[2:]):
            stride, reach = self.strides[axis], self.pads[axis] + size
            slack = reach + self.pads[rank + axis] - self.span(axis, window)
            count = index.minimum(index.ceil_div(slack, stride) + 1, index.ceil_div(reach, stride))
            ends.append(self.shortfall(axis, window, reach, count))
        return replace(self, pads=(*self.pads[:rank], *ends))

    @property
    def parameters(self) -> dict[str, Any]:
        return {"strides": self.strides, "pads": self.pads, "dilations": self.dilations}


@converts("Conv")
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = weights.shape[2:]
    if kernel_shape and not index.symbols(*window) and tuple(kernel_shape) != window:
        raise ModelError(f"kernel_shape is {kernel_shape}, but the weights have {listed(window)}")
    geometry = _Geometry.of(x, window, auto_pad, pads, strides, dilations)
    operands = (x, weights) if bias is None else (x, weights, bias)
    return build(nn.ConvOp, *operands, groups=group, **geometry.parameters)


@converts("MaxPool", "AveragePool")
def pool(
    node: Node,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,  # Of the indices output only.
    strides: Ints = (),
) -> Tensor:
    window = tuple(kernel_shape)
    stated = _Geometry.of(x, window, auto_pad, pads, strides, dilations)
    geometry = stated.rounded_up(x, window) if ceil_mode else stated
    if node.op_type == "MaxPool":
        return build(nn.MaxPoolOp, x, window=window, **geometry.parameters)
    counted = stated.pads if count_include_pad else (0,) * len(stated.pads)
    return build(nn.AveragePoolOp, x, window=window, counted_pads=counted, **geometry.parameters)


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node, x: Tensor) -> Tensor:
    return x.reduce("max" if node.op_type == "GlobalMaxPool" else "mean", range(2, x.rank))


@converts("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@converts("Gemm")
def gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.rank != 2 or (a.rank != 2 if node.opset < 29 else a.rank == 0):
        raise ModelError(f"expected matrices, not shapes {listed(a.shape)} and {listed(b.shape)}")
    if a.dtype.kind != "f" and not (alpha.is_integer() and beta.is_integer()):
        raise UnsupportedError("integer matrices need whole numbers for alpha and beta")
    product = (a.move_axis(-1, -2) if transA and a.rank > 1 else a) @ (
        b.transpose([1, 0]) if transB else b
    )
    product = product if alpha == 1 else product * alpha
    if c is None or beta == 0:
        return product
    nn.Requirements().broadcasts_to(c.shape, product.shape)
    return product + (c if beta == 1 else c * beta)


@converts("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # Of training only.
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise UnsupportedError("training mode is not supported; export the model for inference")
    scale, bias, mean, variance = (p.cast(x.dtype) for p in (scale, bias, mean, variance))
    if not spatial:  # Each position has statistics of its own.
        return (x - mean) / sqrt(variance + epsilon) * scale + bias
    return build(nn.BatchNormOp, x, scale, bias, mean, variance, axis=1, epsilon=epsilon)


def _standardize(x: Tensor, axis: int, epsilon: float) -> Tensor:
    """Zero mean and unit variance over the axes from `axis` on."""
    rows = x.reshape([*x.shape[:axis], index.product(x.shape[axis:])])
    return build(nn.LayerNormOp, rows, epsilon=epsilon).reshape(x.shape)


@converts("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,  # The least precision for the statistics, which every float here has.
) -> Tensor:
    scaled = _standardize(x, x.axis(axis), epsilon) * scale
    return scaled if bias is None else scaled + bias


@converts("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return _standardize(x, 2, epsilon) * scale.along(1, x.rank) + bias.along(1, x.rank)


@converts("Dropout")
def dropout(
    node: Node,
    x: Tensor,
    rate: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> list[Tensor]:
    if training_mode is not None and node.value(training_mode, "training mode").any():
        raise UnsupportedError("training mode is not supported; export the model for inference")
    kept = constant(True) if node.opset >= 10 else constant(1, x.dtype)
    return [x, kept.broadcast(x.shape)]
