"""Convolutions: ordinary, transposed, deformable and causal."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from nnopt.dialects import index, nn
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, build, concat
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.nn.decompositions.interpolation import Linear
from nnopt.dialects.nn.decompositions.padding import pad_axis
from nnopt.dialects.nn.decompositions.patches import merge_last
from nnopt.dialects.nn.decompositions.sampling import sample
from nnopt.dialects.nn.decompositions.transposed_convolution import transposed_convolution
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.node_log import record_layer
from nnopt.importers.onnx.registry import OnnxNode, converts
from nnopt.importers.onnx.windows import (
    SAME,
    Ints,
    WindowAttributes,
    split_padding,
)


@dataclass(frozen=True, kw_only=True)
class ConvAttributes(WindowAttributes):
    group: int = 1
    kernel_shape: Ints = ()

    def kernel(self, weights: Tensor) -> Shape:
        stated, shape = self.kernel_shape, weights.shape[2:]
        if stated and not index.symbols(*shape) and tuple(stated) != shape:
            raise ModelError(f"kernel_shape is {stated}, but the weights have {listed(shape)}")
        return shape

    def parameters(self, x: Tensor, weights: Tensor) -> dict[str, Any]:
        """Translate the attributes into the parameters of `nn.conv`."""
        return {"groups": self.group, **self.sliding(x.shape, self.kernel(weights)).parameters}


def _require_groups(x: Tensor, groups: int) -> None:
    require, message = nn.Requirements(), f"{x.shape[1]} channels do not make {groups} equal groups"
    require.that(groups > 0, message)
    require.equal(x.shape[1] % groups, 0, message)


@converts("Conv")
def conv(
    x: Tensor, weights: Tensor, bias: Tensor | None = None, *, attrs: ConvAttributes
) -> Tensor:
    return build(nn.ConvOp, x, weights, *filter(None, [bias]), **attrs.parameters(x, weights))


@converts("ConvTranspose")
def conv_transpose(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    attrs: ConvAttributes,
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Tensor:
    kernel = node.static(attrs.kernel(weights), "shape of the window")
    window, group = attrs.stated(x.shape, kernel), attrs.group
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
    if output_shape or attrs.auto_pad in SAME:
        scaled = (size * stride for size, stride in zip(x.shape[2:], window.strides, strict=True))
        space = tuple(output_shape[-window.rank :] or scaled)
        # An output that is larger than the whole grows at its end.
        totals = [index.maximum(a - b, 0) for a, b in zip(whole, space, strict=True)]
        window = replace(window, pads=split_padding(totals, attrs.auto_pad))
    if any(index.at_most(size, -1) for size in space):
        raise ModelError(f"the result would have the spatial sizes {listed(space)}")
    record_layer("conv_transpose", window, group)
    return transposed_convolution(x, weights, bias, window, group, space)


@converts("DeformConv")
def deform_conv(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    attrs: ConvAttributes,
    offset_group: int = 1,
) -> Tensor:
    kernel = attrs.kernel(weights)
    window = attrs.stated(x.shape, kernel)
    _require_groups(x, offset_group)
    (batch, channels, *space), rank = x.shape, window.rank
    counts, cells = window.counts(x.shape[2:]), index.product(kernel)

    # Each offset group is sampled as an image of its own, at [image, *counts, *kernel].
    def per_cell(values: Tensor) -> Tensor:
        spread = values.reshape([batch * offset_group, cells, *counts]).move_axis(1, -1)
        return spread.reshape([batch * offset_group, *counts, *kernel])

    offset = with_shape(offset, [batch, offset_group * cells * rank, *counts], "offsets")
    shifts = offset.reshape([batch * offset_group, cells, rank, *counts])
    coordinates = []
    for axis, count in enumerate(counts):
        others = [1 + place for place in range(2 * rank) if place % rank != axis]
        regular = window.positions(axis, count).unsqueeze([0, *others]).cast(x.dtype)
        coordinates.append(regular + per_cell(shifts.narrow(2, axis, 1)))
    images = x.reshape([batch * offset_group, channels // offset_group, *space])
    samples = sample(images, coordinates, Linear(), border=None)
    if mask is not None:
        mask = with_shape(mask, [batch, offset_group * cells, *counts], "mask")
        samples *= per_cell(mask).unsqueeze([-1])

    # What is left is a convolution that takes the cells of each window as its one spatial axis.
    area = index.product(counts)
    patches = samples.reshape([batch, offset_group, area, cells, channels // offset_group])
    patches = patches.transpose([0, 2, 3, 1, 4]).reshape([batch, area * cells, channels])
    (stride,) = node.static([cells], "shape of the window")
    flat, by_window = merge_last(weights, rank), ConvAttributes(group=attrs.group, strides=[stride])
    result = conv(patches.move_axis(-1, 1), flat, bias, attrs=by_window)
    return result.reshape([*result.shape[:2], *counts])


@converts("CausalConvWithState")
def causal_conv_with_state(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Tensor]:
    if activation not in ("none", "silu", "swish"):
        raise ModelError(f"'{activation}' is not an activation")
    if x.rank != 3 or weights.rank != 3:
        raise ModelError(
            f"expected rank 3, not shapes {listed(x.shape)} and {listed(weights.shape)}"
        )
    window = WindowAttributes(dilations=[dilation]).stated(x.shape, weights.shape[2:])
    (channels,) = node.static(weights.shape[:1], "number of channels")
    x = with_shape(x, nn.replaced(x.shape, 1, channels), "input")
    length, history = x.shape[2], window.span(0) - 1
    if past_state is None:
        samples = pad_axis(x, 2, history, 0)
    else:
        samples = concat([with_shape(past_state, [*x.shape[:2], history], "past state"), x], 2)
    # A convolution needs one window even if the input is empty.
    pads = (0, index.maximum(1 - length, 0))
    operands = (samples, weights) if bias is None else (samples, weights, bias)
    result = build(nn.ConvOp, *operands, groups=channels, **replace(window, pads=pads).parameters)
    result = result.narrow(2, 0, length)
    if activation != "none":
        result *= build(nn.SigmoidOp, result)
    return [result, samples.narrow(2, length, history)]
