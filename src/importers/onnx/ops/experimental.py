"""Operators that ONNX once called experimental and then dropped, and that onnxruntime still runs.

The converters for Core ML, CNTK and early PyTorch wrote them. They have no schema any more.
"""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32
from nnopt.dialects.nn.builder import Tensor, build, constant
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.arithmetic import softplus
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.ops import arithmetic, movement, norms
from nnopt.importers.onnx.registry import converts, converts_fused

converts("DynamicSlice", takes=Takes.NARROW)(movement.slice_by_inputs)
# A model that onnxruntime has optimized for a GPU keeps its copies between devices.
converts("MemcpyFromHost", "MemcpyToHost", takes=Takes.ANYTHING)(arithmetic.identity)


def _require_images(x: Tensor) -> None:
    if x.rank != 4:
        raise ModelError(f"the input must be a batch of images, not {listed(x.shape)}")


@converts_fused("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@converts_fused("Scale")
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x * scale


@converts_fused("ImageScaler")
def image_scaler(x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Tensor:
    _require_images(x)
    if not bias:
        return x * scale
    offsets = with_shape(constant(bias, F32).cast(x.dtype), x.shape[1:2], "bias")
    return x * scale + offsets.along(1, x.rank)


@converts_fused("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return build(nn.TanhOp, x * beta) * alpha


@converts_fused("ParametricSoftplus")
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return softplus(x * beta) * alpha


@converts("Crop", takes=Takes.NARROW)
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`scale` gives the height and the width, and then the far borders do not count."""
    _require_images(x)
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise ModelError("the border must be 4 sizes, and the scale 2")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return x.narrow(2, top, height).narrow(3, left, width)


@converts_fused("MeanVarianceNormalization", before=9)
def mean_variance_normalization(
    x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1
) -> Tensor:
    _require_images(x)
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    if normalize_variance:
        return norms.mean_variance_normalization(x, axes=axes)
    return x - x.reduce("mean", axes)
