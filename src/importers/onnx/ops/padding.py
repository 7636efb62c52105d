"""Operators that pad and crop."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, build, constant
from nnopt.dialects.nn.decompositions.padding import pad_from_border
from nnopt.dialects.nn.extension import Border
from nnopt.errors import ModelError
from nnopt.importers.extents import filled_around, with_plain_sizes
from nnopt.importers.onnx.registry import OnnxNode, converts

_BORDERS: dict[str, Border] = {"edge": "edge", "reflect": "reflect", "wrap": "wrap"}


def _on_every_axis(x: Tensor, axes: Sequence[int], pads: Sequence[Index]) -> Shape:
    """Extend the pads of some axes to all the axes."""
    if len(pads) != 2 * len(axes):
        raise ModelError(f"{len(axes)} axes need {2 * len(axes)} pads, not {len(pads)}")
    if len(set(map(x.axis, axes))) < len(axes):
        raise ModelError(f"the axes {list(axes)} repeat")
    widths: list[Index] = [0] * (2 * x.rank)
    for position, axis in enumerate(map(x.axis, axes)):
        widths[axis], widths[x.rank + axis] = pads[position], pads[len(axes) + position]
    return tuple(widths)


def _pad(node: OnnxNode, x: Tensor, pads: Shape, mode: str, fill: Tensor | None) -> Tensor:
    if mode in _BORDERS:
        return pad_from_border(x, pads, _BORDERS[mode])
    if mode != "constant":
        raise ModelError(f"'{mode}' is not a mode of padding")
    if fill is None or fill.size == 0:
        return build(nn.PadOp, x, pads=pads)
    return filled_around(node, x, pads, fill)


@converts("Pad")
def pad_by_attributes(
    node: OnnxNode, x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    fill = constant(value).cast(x.dtype)
    return _pad(node, x, _on_every_axis(x, range(x.rank), pads), mode, fill)


@converts("Pad", since=11)
def pad_by_inputs(
    node: OnnxNode,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    chosen = range(x.rank) if axes is None else node.ints(axes, "axes")
    widths = _on_every_axis(x, chosen, node.sizes(pads, "pads", signed=True))
    if node.context.values[pads.value] is None:
        widths = with_plain_sizes(x, widths)
    return _pad(node, x, widths, mode, value)


@converts("CenterCropPad")
def center_crop_pad(
    node: OnnxNode, x: Tensor, shape: Tensor, *, axes: Sequence[int] = ()
) -> Tensor:
    axes, sizes = axes or range(x.rank), node.sizes(shape, "shape")
    if len(sizes) != len(axes):
        raise ModelError(f"the shape must have {len(axes)} entries, not {len(sizes)}")
    growths = [size - x.shape[x.axis(axis)] for axis, size in zip(axes, sizes, strict=True)]
    # Whether cells are added or removed, an odd one is at the end.
    befores = [index.maximum(n, 0) // 2 - index.maximum(-n, 0) // 2 for n in growths]
    afters = [growth - before for growth, before in zip(growths, befores, strict=True)]
    return build(nn.PadOp, x, pads=_on_every_axis(x, axes, befores + afters))
