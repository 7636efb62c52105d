"""Convolutions: ordinary, transposed, deformable and causal."""

from __future__ import annotations

from dataclasses import replace

from nnopt.dialects import index, nn
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, build
from nnopt.dialects.nn.recipes.addressing import with_shape
from nnopt.dialects.nn.recipes.transposed_convolution import transposed_convolution
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.onnx.registry import Node, converts
from nnopt.importers.onnx.windows import SAME, Ints, sliding_window, split_padding, stated_window


def _kernel(weights: Tensor, kernel_shape: Ints) -> Shape:
    shape = weights.shape[2:]
    if kernel_shape and not index.symbols(*shape) and tuple(kernel_shape) != shape:
        raise ModelError(f"kernel_shape is {kernel_shape}, but the weights have {listed(shape)}")
    return shape


def _require_groups(x: Tensor, groups: int) -> None:
    require, message = nn.Requirements(), f"{x.shape[1]} channels do not make {groups} equal groups"
    require.that(groups > 0, message)
    require.equal(x.shape[1] % groups, 0, message)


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
    kernel = _kernel(weights, kernel_shape)
    window = sliding_window(x.shape, kernel, auto_pad, pads, strides, dilations)
    operands = (x, weights) if bias is None else (x, weights, bias)
    return build(nn.ConvOp, *operands, groups=group, **window.parameters)


@converts("ConvTranspose")
def conv_transpose(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    kernel = node.static(_kernel(weights, kernel_shape), "shape of the window")
    window = stated_window(x.shape, kernel, auto_pad, pads, strides, dilations)
    x = with_shape(x, nn.replaced(x.shape, 1, weights.shape[0]), "input")
    _require_groups(x, group)
    if bias is not None:
        bias = with_shape(bias, [weights.shape[1] * group], "bias")
    extra = output_padding or [0] * window.rank
    if len(extra) != window.rank or min(extra) < 0:
        raise ModelError(f"output_padding must be {window.rank} numbers, none of them negative")
    if len(output_shape) not in (0, window.rank, x.rank):
        raise ModelError(f"output_shape must have {window.rank} entries, not {len(output_shape)}")

    whole = [window.reach(axis, size) + extra[axis] for axis, size in enumerate(x.shape[2:])]
    space: Shape = tuple(size - window.padding(axis) for axis, size in enumerate(whole))
    if output_shape or auto_pad in SAME:
        scaled = (size * stride for size, stride in zip(x.shape[2:], window.strides, strict=True))
        space = tuple(output_shape[-window.rank :] or scaled)
        # An output that is larger than the whole grows at its end.
        totals = [index.maximum(a - b, 0) for a, b in zip(whole, space, strict=True)]
        window = replace(window, pads=split_padding(totals, auto_pad))
    if any(index.at_most(size, -1) for size in space):
        raise ModelError(f"the result would have the spatial sizes {listed(space)}")
    return transposed_convolution(x, weights, bias, window, group, space)
