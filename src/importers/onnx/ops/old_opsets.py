"""Operators as they were before opset 7, each written in terms of its successor."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorProto

from nnopt.dialects import nn
from nnopt.dialects.dtypes import BOOL, I64
from nnopt.dialects.nn.builder import Tensor, concat, constant
from nnopt.dialects.nn.decompositions.slicing import tiled
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.elementwise import parametric_relu
from nnopt.importers.nodes import Takes
from nnopt.importers.onnx.ops import (
    arithmetic,
    casts,
    linear_algebra,
    movement,
    norms,
    padding,
    pools,
    random,
    reshape,
    resize,
)
from nnopt.importers.onnx.registry import OnnxNode, converts

Ints = Sequence[int]


@converts("Add", "Div", "Mul", "Pow", "Sub", before=7)
@converts("And", "Equal", "Greater", "Less", "Or", "Xor", before=7)
def binary(
    node: OnnxNode, a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None
) -> Tensor:
    """With `broadcast`, the axes of `b` line up with those of `a` from `axis` on."""
    if broadcast and axis is not None and b.size != 1:
        if (trailing := a.rank - a.axis(axis) - b.rank) < 0:
            raise ModelError(f"{listed(b.shape)} does not fit {listed(a.shape)} from axis {axis}")
        b = b.reshape([*b.shape, *[1] * trailing])
        nn.Requirements().broadcasts_to(b.shape, a.shape)
    return arithmetic.power(node, a, b) if node.op_type == "Pow" else arithmetic.binary(node, a, b)


@converts("PRelu", before=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """A vector has a slope for each channel."""
    return parametric_relu(x, slope.along(1, x.rank) if slope.rank == 1 < x.rank else slope)


@converts("Selu", before=6)
def selu(x: Tensor, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Tensor:
    return arithmetic.selu(x, alpha=alpha, gamma=gamma)


@converts("Gemm", before=7)
def gemm(
    node: OnnxNode,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    attrs: linear_algebra.GemmAttributes,
    broadcast: int = 0,
) -> Tensor:
    return linear_algebra.gemm(node, a, b, c, attrs=attrs)


@converts("BatchNormalization", before=7)
def batch_normalization(
    node: OnnxNode,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int | None = None,
) -> list[Tensor]:
    """Without `is_test` the number of outputs decides, as it does in opset 7."""
    is_training = node.output_count > 1 if is_test is None else not is_test
    # Early exporters wrote spatial=0 with a parameter for each channel, too.
    spatial = spatial or scale.shape == x.shape[1:2]
    parameters = scale, bias, mean, variance
    return norms.normalize_batch(x, parameters, epsilon, momentum, spatial, is_training)


@converts("Dropout", before=7, takes=Takes.NARROW)
def dropout(node: OnnxNode, x: Tensor, *, is_test: int = 1, ratio: float = 0.5) -> list[Tensor]:
    """Without `is_test` it passes its input on, as it does in opset 7."""
    result, mask = random.dropout(node, x, None, constant(not is_test, BOOL), ratio=ratio)
    return [result, mask.cast(x.dtype)]


@converts("Cast", before=6, takes=Takes.NARROW)
def cast(x: Tensor, *, to: str) -> Tensor:
    if (name := to.upper()) not in TensorProto.DataType.keys():  # noqa: SIM118
        raise ModelError(f"'{to}' is not an ONNX element type")
    return casts.cast(x, to=TensorProto.DataType.Value(name))


@converts("Concat", before=4, takes=Takes.NARROW)
def join(first: Tensor, *rest: Tensor, axis: int = 1) -> Tensor:
    return concat([first, *rest], axis)


@converts("Reshape", before=5, takes=Takes.NARROW)
def reshape_by_attribute(node: OnnxNode, x: Tensor, *, shape: Ints) -> Tensor:
    return reshape.reshape(node, x, constant(shape, I64))


@converts("Split", before=2, takes=Takes.NARROW)
def split_up(
    node: OnnxNode, x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, split: Ints = ()
) -> list[Tensor]:
    """The sizes have the type of the data."""
    return movement.split_up(node, x, sizes and sizes.cast(I64), axis=axis, split=split)


@converts("Tile", before=6, takes=Takes.NARROW)
def tile(node: OnnxNode, x: Tensor, tiles: Tensor, axis: Tensor) -> Tensor:
    (count,) = node.sizes(tiles.reshape(()).cast(I64), "tiles")
    (chosen,) = node.ints(axis.reshape(()).cast(I64), "axis")
    return tiled(x, nn.replaced((1,) * x.rank, x.axis(chosen), count))


@converts("Pad", before=2)
def pad(
    node: OnnxNode, x: Tensor, *, paddings: Ints, mode: str = "constant", value: float = 0.0
) -> Tensor:
    return padding.pad_by_attributes(node, x, pads=paddings, mode=mode, value=value)


def _whole(p: float) -> int:
    if not p.is_integer():
        raise UnsupportedError(f"p must be a whole number, not {p:g}")
    return int(p)


@converts("LpPool", before=2)
def lp_pool(node: OnnxNode, x: Tensor, *, attrs: pools.PoolAttributes, p: float = 2.0) -> Tensor:
    return pools.lp_pool(node, x, attrs=attrs, p=_whole(p))


@converts("GlobalLpPool", before=2)
def global_lp_pool(x: Tensor, *, p: float = 2.0) -> Tensor:
    return pools.global_lp_pool(x, p=_whole(p))


@converts("Upsample", before=7)
def upsample(
    node: OnnxNode, x: Tensor, *, height_scale: float, width_scale: float, mode: str = "nearest"
) -> Tensor:
    return resize.upsample(node, x, scales=[1, 1, height_scale, width_scale], mode=mode)
