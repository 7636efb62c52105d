"""Reading the attributes that convolutions and pools share."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, build
from nnopt.dialects.nn.decompositions.patches import Window
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.nodes import Node
from nnopt.importers.registry import AttributeGroup
from nnopt.importers.tensorflow.arguments import Ints, require_rank


def group_count(node: Node, channels: Index, depth: Index) -> int:
    """Count the groups of a convolution whose filters each read `depth` input channels."""
    if channels == depth:
        return 1
    channels, depth = node.static([channels, depth], "number of channels")
    if depth == 0 or channels % depth or not channels:
        raise ModelError(f"the filter expects {depth} input channels, but the input has {channels}")
    return channels // depth


@dataclass(frozen=True, kw_only=True)
class WindowAttributes(AttributeGroup):
    strides: Ints
    padding: str
    data_format: str = "NHWC"
    dilations: Ints = ()
    explicit_paddings: Ints = ()


@dataclass(frozen=True)
class Layout:
    """Where an image has its channels. TensorFlow lists strides and the like in the same order."""

    rank: int
    channels_last: bool

    @staticmethod
    def of(x: Tensor, data_format: str) -> Layout:
        if data_format == "NCHW_VECT_C":
            raise UnsupportedError(f"the data format {data_format} is not supported")
        require_rank(x, len(data_format))
        return Layout(x.rank, data_format.endswith("C"))

    @property
    def channel_axis(self) -> int:
        return self.rank - 1 if self.channels_last else 1

    @property
    def space(self) -> slice:
        return slice(1, -1) if self.channels_last else slice(2, None)

    def spatial(self, entries: Ints, role: str, neutral: int = 1) -> tuple[int, ...]:
        """Pick the spatial entries from an attribute that has one for every axis."""
        if len(entries) != self.rank or min(entries) < neutral:
            raise ModelError(f"the {role} must be {self.rank} numbers of at least {neutral}")
        if (entries[0], entries[self.channel_axis]) != (neutral, neutral):
            raise UnsupportedError(f"the {role} must be {neutral} for the batch and the channels")
        return tuple(entries[self.space])

    def window(self, image: Shape, shape: Shape, attrs: WindowAttributes) -> Window:
        steps = self.spatial(attrs.strides, "strides")
        gaps = self.spatial(attrs.dilations or [1] * self.rank, "dilations")
        window = Window(shape, steps, gaps, (0,) * 2 * len(shape))
        if any(index.at_most(size, 0) for size in shape):
            raise ModelError("the window is empty")
        if attrs.padding == "SAME":  # An odd cell goes at the end.
            totals = window.padding_to_cover(image[self.space])
            return replace(window, pads=(*(n // 2 for n in totals), *(n - n // 2 for n in totals)))
        if attrs.padding == "EXPLICIT":
            sides = attrs.explicit_paddings[::2], attrs.explicit_paddings[1::2]
            starts, ends = (self.spatial(side, "paddings", 0) for side in sides)
            return replace(window, pads=starts + ends)
        return window

    def slide(
        self, kind: type[nn.WindowOp], window: Window, /, *operands: Tensor, **parameters: object
    ) -> Tensor:
        return build(
            kind, *operands, channels_last=self.channels_last, **window.parameters, **parameters
        )
