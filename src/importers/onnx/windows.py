"""Reading the attributes that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nnopt.dialects import index
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.decompositions.patches import Window
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.registry import AttributeGroup

Ints = Sequence[int]

SAME = ("SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True, kw_only=True)
class WindowAttributes(AttributeGroup):
    auto_pad: str = "NOTSET"
    dilations: Ints = ()
    pads: Ints = ()
    strides: Ints = ()

    def stated(self, image: Shape, shape: Sequence[Index]) -> Window:
        """Check the attributes and fill in defaults. Any `auto_pad` leaves the pads at zero."""
        rank, unpadded = len(shape), (0,) * 2 * len(shape)
        strides, dilations = (tuple(x or [1] * rank) for x in (self.strides, self.dilations))
        pads = tuple(self.pads) or unpadded
        if rank == 0 or {len(image) - 2, len(strides), len(dilations), len(pads) / 2} != {rank}:
            raise ModelError(
                f"the window {listed(shape)}, strides, dilations and pads do not all suit "
                f"an input of shape {listed(image)}"
            )
        if min(strides + dilations) < 1:
            raise ModelError("strides and dilations must be positive")
        if any(index.at_most(size, 0) for size in shape):
            raise ModelError("the window is empty")
        if self.auto_pad in ("VALID", *SAME):
            pads = unpadded
        elif self.auto_pad not in ("NOTSET", ""):
            raise ModelError(f"'{self.auto_pad}' is not a value of auto_pad")
        if min(pads) < 0:
            raise ModelError("pads cannot be negative")
        return Window(tuple(shape), strides, dilations, pads)

    def sliding(self, image: Shape, shape: Sequence[Index]) -> Window:
        """Return the window of a convolution or a pool, with `auto_pad` worked out."""
        window = self.stated(image, shape)
        if self.auto_pad not in SAME:
            return window
        totals = window.padding_to_cover(image[2:])
        return replace(window, pads=split_padding(totals, self.auto_pad))


def split_padding(totals: Sequence[Index], auto_pad: str) -> Shape:
    """Share each axis's padding between its ends. Only SAME_UPPER puts an odd cell last."""
    less, more = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    return less + more if auto_pad == "SAME_UPPER" else more + less
