"""Bounds inference: working back from one tile of a loop nest to the region that it touches.

`span_of` bounds one index, and `hull` joins such bounds. Tile and fuse wants regions that lie
inside their buffers, and may fall back on a whole axis, which only costs it speed. That would
break a scratchpad's budget, so a `BufferBox` is always tight, and may stick out into the padding.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce

from xdsl.ir import SSAValue

from nnopt.dialects import index, loop
from nnopt.dialects.dtypes import Number
from nnopt.dialects.index import Index


@dataclass(frozen=True)
class Span:
    """A run of positions on one axis. Only its start varies from tile to tile."""

    start: Index
    size: Index


Region = tuple[Span, ...]


def elements(region: Region) -> int:
    return math.prod(index.size_hint(span.size) for span in region)


def span_of(position: Index, inner: frozenset[str], extents: index.Extents) -> Span:
    """The run that holds an index while the `inner` axes go through their extents.

    Its start depends on the other axes alone, and its size is a number.
    """
    start: Index = 0
    width = 0
    for addend in index.addends(position):
        low, more = _reach(addend, inner, extents)
        start, width = start + low, width + more
    return Span(start, width + 1)


def _reach(addend: Index, inner: frozenset[str], extents: index.Extents) -> tuple[Index, int]:
    """Returns the lowest value of one term, and how far above that it can lie."""
    if isinstance(addend, int) or addend.variables.isdisjoint(inner):
        return addend, 0
    ((atoms, factor),) = addend.terms
    bounds = index.bounds(addend, extents)
    anywhere = int(bounds.low), int(bounds.high - bounds.low)
    if len(atoms) > 1 or addend.variables <= inner or atoms[0].kind == "mod":
        return anywhere
    spans = [span_of(arg, inner, extents) for arg in atoms[0].args]
    width = max(index.static_size(span.size) for span in spans) - 1
    if atoms[0].kind != "floordiv":
        pick = index.minimum if atoms[0].kind == "min" else index.maximum
        low = reduce(pick, (span.start for span in spans))
    elif isinstance(divisor := atoms[0].args[1], int):
        low, width = spans[0].start // divisor, -(-width // divisor)
    else:
        return anywhere
    return factor * (low if factor > 0 else low + width), abs(factor) * width


def hull(a: Span, b: Span, extents: index.Extents) -> Span:
    """Returns the shortest span that holds both."""
    base = a.start if isinstance(b.start - a.start, int) else 0
    low = min(index.bounds(x.start - base, extents).low for x in (a, b))
    high = max(index.bounds(x.start + x.size - base, extents).high for x in (a, b))
    return Span(base + int(low), int(high - low))


def span_inside(positions: Sequence[loop.Position], length: Index, extents: index.Extents) -> Span:
    """Bounds the positions on an axis, or gives all of it unless they move together with the tile.

    The span is kept inside the axis. It then holds every position that is inside, and so a
    padded index is outside the span exactly when it is outside the axis.
    """
    whole, indices = Span(0, length), [position.index or 0 for position in positions]
    shift, *others = {_tile_shift(x, extents) for x in indices}
    if others or shift == 0:
        return whole
    rests = [x - shift for x in indices]
    inner, is_padded = index.variables(*rests), any(p.padded for p in positions)
    if index.symbols(*rests, *(extents[name] for name in inner)):
        if (reach := _rising_span(rests, extents)) is None:
            return whole
        span = Span(shift + reach.start, reach.size)
        reads_ends = len(inner) == 1  # Of several loops, one could be empty.
    else:
        spans = (span_of(x, frozenset(extents), extents) for x in indices)
        span = reduce(lambda a, b: hull(a, b, extents), spans)
        reads_ends = all(index.is_affine(x - span.start) for x in indices)
    if reads_ends and not is_padded:
        return span  # Both ends are really read, so they are inside.
    if index.at_most(length, span.size):
        return whole
    size = index.minimum(span.size, length)
    return Span(index.minimum(index.maximum(span.start, 0), length - size), size)


def _tile_shift(position: Index, extents: index.Extents) -> Index:
    """Returns the part of an index that only the tile moves, or 0 if no such part stands apart."""
    shift = index.total(x for x in index.addends(position) if index.variables(x) - extents.keys())
    return 0 if index.variables(shift) & extents.keys() else shift


def _rising_span(indices: Sequence[Index], extents: index.Extents) -> Span | None:
    """Bounds indices that never fall as their variables rise, by their values at the loops' ends.

    That works for dynamic extents too, as long as the indices stay a fixed distance apart.
    """
    first = indices[0]
    distances = [distance for x in indices if isinstance(distance := x - first, int)]
    if len(distances) < len(indices) or not _never_falls(first):
        return None
    names = index.variables(first)
    low = index.substitute(first, dict.fromkeys(names, 0)) + min(distances)
    high = index.substitute(first, {name: extents[name] - 1 for name in names}) + max(distances)
    return Span(low, index.maximum(high - low + 1, 0))


def _never_falls(position: Index) -> bool:
    def rises(atom: index.Atom) -> bool:
        if atom.kind == "floordiv":
            return isinstance(atom.args[1], int) and _never_falls(atom.args[0])
        return atom.kind == "variable"

    terms = [term for term in index.terms_of(position) if any(x.variables for x in term[0])]
    return all(factor > 0 and len(atoms) == 1 and rises(atoms[0]) for atoms, factor in terms)


@dataclass(frozen=True)
class BufferBox:
    """The part of a buffer that some loads and stores touch in one tile."""

    buffer: SSAValue
    region: Region
    lookups: Mapping[int, SSAValue]
    """The axes on which data from outside the nest gives the one position."""
    accesses: Mapping[loop.AccessOp, Sequence[Index | None]]
    """Maps each access to its indices in the buffer, in terms of the tile's loops."""
    padded_axes: frozenset[int] = frozenset()
    fills: Mapping[str, Number] = field(default_factory=dict)
    """Loads give these outside the buffer. The keys are text, as NaN is unequal to itself."""

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(index.static_size(span.size) for span in self.region)

    @cached_property
    def bytes(self) -> int:
        return math.prod(self.shape) * loop.buffer_type(self.buffer).dtype.itemsize

    @property
    def runs(self) -> int:
        """Counts the contiguous runs of the buffer's memory that make up the box."""
        sizes, lengths = list(self.shape), list(loop.buffer_type(self.buffer).shape)
        while sizes and index.at_most(lengths.pop(), sizes.pop()):
            pass
        return math.prod(sizes)

    def inside(self, access: loop.AccessOp) -> list[Index | None]:
        """The indices of an access in the box. None stands for one that is still data."""
        places = enumerate(zip(self.accesses[access], self.region, strict=True))
        return [
            0 if axis in self.lookups else None if at is None else at - span.start
            for axis, (at, span) in places
        ]

    def joined(self, other: BufferBox, extents: index.Extents) -> BufferBox:
        """Returns a box that holds both, with their whole range where they move differently."""
        lookups = {n: x for n, x in self.lookups.items() if other.lookups.get(n) is x}
        lengths, region = loop.buffer_type(self.buffer).shape, []
        for axis, spans in enumerate(zip(self.region, other.region, strict=True)):
            if axis not in lookups and (axis in self.lookups or axis in other.lookups):
                spans = (Span(0, lengths[axis]), spans[axis in self.lookups])
            region.append(hull(*spans, extents))
        accesses = {**self.accesses, **other.accesses}
        padded, fills = self.padded_axes | other.padded_axes, {**self.fills, **other.fills}
        return BufferBox(self.buffer, tuple(region), lookups, accesses, padded, fills)


def merged(boxes: Sequence[BufferBox], extents: index.Extents) -> list[BufferBox]:
    """Boxes of one buffer become one if that is no larger, or if the buffer is written."""
    written = {x.buffer for x in boxes if any(isinstance(a, loop.StoreOp) for a in x.accesses)}
    kept: list[BufferBox] = []
    for box in boxes:
        for number, other in enumerate(kept):
            if other.buffer is box.buffer:
                both = other.joined(box, extents)
                saves = both.bytes <= other.bytes + box.bytes and len(both.fills) <= 1
                if saves or box.buffer in written:
                    kept[number] = both
                    break
        else:
            kept.append(box)
    return kept
