"""Which inputs and outputs of a model are images, and in which order their axes stand."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.ir import Operation, SSAValue

from nnopt.dialects import nn
from nnopt.dialects.nn.windows import WindowOp

_SPACE = {3: "W", 4: "HW", 5: "DHW"}

Axes = tuple[int, ...]
"""Maps each axis of a tensor to the axis of the input or output that it is."""


def image_layouts(graph: nn.Graph) -> dict[str, str]:
    """Gives a layout such as "NCHW" to each input or output that leads to a convolution or pool."""
    found = {}
    for name, value in (*graph.inputs.items(), *graph.outputs.items()):
        if (layout := _layout(value)) is not None:
            found[name] = layout
    return found


def _layout(start: SSAValue) -> str | None:
    rank = len(nn.type_of(start).shape)
    waiting, seen = [(start, tuple(range(rank)))], {start}
    while waiting and rank in _SPACE:
        value, axes = waiting.pop(0)
        for op in (value.owner, *(use.operation for use in value.uses)):
            if isinstance(op, WindowOp) and value in (op.operands[0], op.result):
                letters = f"N{_SPACE[rank]}C" if op.channels_last.data else f"NC{_SPACE[rank]}"
                return "".join(letters[axes.index(axis)] for axis in range(rank))
            for other, moved in _neighbours(op, value, axes) if isinstance(op, Operation) else ():
                if other not in seen and len(nn.type_of(other).shape) == rank:
                    seen.add(other)
                    waiting.append((other, moved))
    return None


def _neighbours(op: Operation, value: SSAValue, axes: Axes) -> Iterator[tuple[SSAValue, Axes]]:
    """The tensors across `op` that have the same axes as `value`."""
    if isinstance(op, nn.TransposeOp):
        order = op.order.data
        if value is op.result:
            yield op.input, tuple(axes[order.index(axis)] for axis in range(len(axes)))
        else:
            yield op.result, tuple(axes[axis] for axis in order)
    elif isinstance(op, nn.ElementwiseOp | nn.PadOp | nn.SliceOp | nn.ConcatOp | nn.BatchNormOp):
        yield from ((other, axes) for other in (op.operands if value is op.result else op.results))
