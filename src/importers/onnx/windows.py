"""Reading the attributes that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from nnopt.dialects import index
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.decompositions.patches import Window
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError

Ints = Sequence[int]

SAME = ("SAME_UPPER", "SAME_LOWER")


def stated_window(
    image: Shape, shape: Sequence[Index], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> Window:
    """The attributes with their defaults filled in. Any `auto_pad` leaves the pads at zero."""
    rank, unpadded = len(shape), (0,) * 2 * len(shape)
    window = Window(
        tuple(shape),
        tuple(strides or [1] * rank),
        tuple(dilations or [1] * rank),
        tuple(pads) or unpadded,
    )
    lengths = (len(image) - 2, len(window.strides), len(window.dilations), len(window.pads) / 2)
    if rank == 0 or any(length != rank for length in lengths):
        raise ModelError(
            f"the window {listed(shape)}, strides, dilations and pads do not all suit "
            f"an input of shape {listed(image)}"
        )
    if min(window.strides + window.dilations) < 1:
        raise ModelError("strides and dilations must be positive")
    if any(index.at_most(size, 0) for size in shape):
        raise ModelError("the window is empty")
    if auto_pad in ("VALID", *SAME):
        return replace(window, pads=unpadded)
    if auto_pad not in ("NOTSET", ""):
        raise ModelError(f"'{auto_pad}' is not a value of auto_pad")
    if min(pads, default=0) < 0:
        raise ModelError("pads cannot be negative")
    return window


def sliding_window(
    image: Shape, shape: Sequence[Index], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> Window:
    """The window of a convolution or a pool, with `auto_pad` worked out."""
    window = stated_window(image, shape, auto_pad, pads, strides, dilations)
    if auto_pad not in SAME:
        return window
    return replace(window, pads=split_padding(window.padding_to_cover(image[2:]), auto_pad))


def split_padding(totals: Sequence[Index], auto_pad: str) -> Shape:
    """Share each axis's padding between its ends. Only SAME_UPPER puts an odd cell last."""
    less, more = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    return less + more if auto_pad == "SAME_UPPER" else more + less
