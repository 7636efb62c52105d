"""The typical values of a module's dynamic sizes, which the passes take as size hints.

The user may state them. The rest are guessed from how the model uses each axis, before the first
pass, and all are kept in an attribute, so that stored IR compiles as its source does.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index
from nnopt.dialects.operation import walk
from nnopt.dialects.records import RecordAttr
from nnopt.errors import ModelError

TYPICAL_ATTRIBUTE = "nn.typical"

BATCH = 1
SEQUENCE = 128

SAMPLE_ELEMENTS = 3 * 256 * 256
"""A photograph has about this many elements, and so has a feature map or a spectrogram."""

SHORTEST_SIDE = 16
LONGEST_SIDES = (1 << 16, 256, 64)
"""These bound the guesses for a signal, an image and a volume."""


def typical_sizes(module: ModuleOp) -> dict[str, int]:
    record = module.attributes.get(TYPICAL_ATTRIBUTE, RecordAttr.of({}))
    sizes = record.value if isinstance(record, RecordAttr) else None
    if not isinstance(sizes, dict) or not all(type(x) is int and x > 0 for x in sizes.values()):
        raise ModelError(f"{TYPICAL_ATTRIBUTE} must give each name a positive whole number")
    return dict(sizes)


def declare_typical_sizes(module: ModuleOp, sizes: Mapping[str, int]) -> None:
    """These are added to those that the module has, and override them."""
    if sizes:
        merged = {**typical_sizes(module), **sizes}
        module.attributes[TYPICAL_ATTRIBUTE] = RecordAttr.of(dict(sorted(merged.items())))


def complete_typical_sizes(module: ModuleOp) -> dict[str, int]:
    """Guess the sizes that a graph still lacks, record them, and give all of the module's."""
    sizes = typical_sizes(module)
    graph = next((op for op in module.ops if isinstance(op, FuncOp)), None)
    if graph is None or not graph.body.blocks:
        return sizes
    inputs = [x.type for x in graph.args if isinstance(x.type, nn.TensorType)]
    if not (dynamic := index.symbols(*(size for x in inputs for size in x.shape))):
        return sizes
    ops = list(walk(graph))
    if not dynamic <= sizes.keys():
        uses = _AxisUses.of(inputs, ops)
        # Token ids come first, as they tell most surely what a sequence is.
        for tensor in sorted(inputs, key=lambda x: x.dtype.kind == "f"):
            sizes = _guesses(tensor, uses, sizes) | sizes
    for op in ops:  # The importers bind symbols to long expressions.
        if isinstance(op, nn.BindOp) and isinstance(named := op.value.owner, nn.SizesOp):
            with index.using_hints(sizes):
                sizes[op.symbol] = max(index.size_hint(named.values.data[0]), 1)
    declare_typical_sizes(module, sizes)
    return sizes


@dataclass
class _AxisUses:
    """Sorts symbols by what the ops do along their axes."""

    windowed: set[str] = field(default_factory=set)
    """A convolution or a pool slides along these."""
    sequential: set[str] = field(default_factory=set)
    """Attention or a loop runs along these."""
    leading: set[str] = field(default_factory=set)
    """These count whole matrices or images, and not just the rows of one matrix."""

    @staticmethod
    def of(inputs: Sequence[nn.TensorType], ops: Sequence[Operation]) -> _AxisUses:
        uses = _AxisUses()
        results = [op.type for op in ops if isinstance(op, nn.TensorOp)]
        uses.leading.update(
            *(index.symbols(x.shape[0]) for x in (*inputs, *results) if len(x.shape) > 2)
        )
        for op in ops:
            if isinstance(op, nn.WindowOp):
                uses.windowed |= index.symbols(*op.take_apart(nn.type_of(op.input).shape)[2])
            elif isinstance(op, nn.SoftmaxOp):
                uses.sequential |= index.symbols(op.type.shape[op.axis.data])
            elif isinstance(op, nn.ForOp):
                uses.sequential |= index.symbols(op.count.data)
        return uses

    def batch_of(self, shape: Sequence[Index]) -> frozenset[str]:
        """The batch is an input's first axis, or its second if time comes first."""
        first = index.symbols(*shape[:1])
        if first & self.sequential and len(shape) > 2:
            return index.symbols(shape[1]) - self.sequential - self.windowed
        return (first & self.leading) - self.sequential - self.windowed


def _guesses(tensor: nn.TensorType, uses: _AxisUses, known: Mapping[str, int]) -> dict[str, int]:
    """Guess the sizes of one input. An axis with no clear role, as in a table, gets none."""
    batch = uses.batch_of(tensor.shape)
    others = sorted(index.symbols(*tensor.shape) - batch)
    guesses = dict.fromkeys(batch, BATCH)
    is_windowed = not uses.windowed.isdisjoint(others)
    is_ids = tensor.dtype.kind == "i" and tensor.dtype.itemsize >= 4
    has_plane = len(others) > 1 and len(tensor.shape) > 3 and uses.sequential.isdisjoint(others)
    if (is_windowed or has_plane) and not is_ids:
        stated = [known[name] for name in others if name in known]
        return guesses | dict.fromkeys(others, max(stated, default=_side(tensor, len(others))))
    in_sequence = (x for x in others if batch or is_windowed or x in uses.sequential)
    return guesses | dict.fromkeys(in_sequence, SEQUENCE)


def _side(tensor: nn.TensorType, dynamic_axes: int) -> int:
    """Give the power of two for the dynamic axes that brings a sample nearest its usual size."""
    channels = math.prod(size for size in tensor.shape[1:] if isinstance(size, int))
    exponent = round(math.log2(SAMPLE_ELEMENTS / max(channels, 1)) / dynamic_axes)
    longest = LONGEST_SIDES[min(dynamic_axes, len(LONGEST_SIDES)) - 1]
    return min(max(1 << max(exponent, 0), SHORTEST_SIDE), longest)
