"""Which nodes of the source model an op came from, kept in its MLIR location."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from xdsl.dialects.builtin import (
    ArrayAttr,
    FusedLoc,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Attribute, Operation

FEW_SOURCES = 64
"""Merging ops copies up to this many names. Longer lists are nested, to keep merging cheap."""

_NOTHING = NoneAttr()


def location_of(names: Iterable[str]) -> LocationAttr:
    return _joined([*map(_named, dict.fromkeys(names))])


def _named(name: str) -> NameLoc:
    """Every source node gets one, and checking its two fields would be most of the cost."""
    location = object.__new__(NameLoc)
    vars(location).update(desc=StringAttr(name), location=_NOTHING)
    return location


def merged(*ops: Operation) -> LocationAttr:
    """The location of what replaces `ops`. Its cost does not grow with what they have absorbed."""
    locations = {id(op.location): op.location for op in ops}.values()
    if all(map(_is_short, locations)):
        parts = (part for x in locations for part in _parts(x) or [x])
        return _joined([*{x.desc.data: x for x in parts if isinstance(x, NameLoc)}.values()])
    return _joined([x for x in locations if not isinstance(x, UnknownLoc)])


def flatten(ops: Sequence[Operation]) -> None:
    """Undo the nesting of `merged`. A long list inside several locations goes to the last."""
    flat: dict[int, tuple[LocationAttr, LocationAttr]] = {}
    taken: set[int] = set()
    for op in reversed(ops):
        if not (parts := _parts(nested := op.location)):
            continue
        if id(nested) not in flat and any(map(_parts, parts)):
            taken.discard(id(nested))
            flat[id(nested)] = nested, location_of(_names(nested, taken))
        op.location = flat.get(id(nested), (nested, nested))[1]


def sources(*ops: Operation) -> tuple[str, ...]:
    """The names of the source nodes behind `ops`, each once."""
    names: list[str] = []
    seen: set[int] = set()
    for op in ops:
        if type(location := op.location) is NameLoc:
            names.append(location.desc.data)
        elif type(location) is FusedLoc:
            parts = _parts(location)
            plain = [part.desc.data for part in parts if type(part) is NameLoc]
            names += plain if len(plain) == len(parts) <= FEW_SOURCES else _names(location, seen)
    return tuple(dict.fromkeys(names))


def describe(op: Operation) -> str:
    """How an error message points at an op."""
    return f"{nodes} ({op.name})" if (nodes := quoted_sources(op)) else op.name


def quoted_sources(op: Operation) -> str:
    """Name an op's source nodes for a message. The text is empty if it has none."""
    if not (names := sources(op)):
        return ""
    quoted = ", ".join(f"'{name}'" for name in names[:FEW_SOURCES])
    more = f" and {len(names) - FEW_SOURCES} more" if len(names) > FEW_SOURCES else ""
    return f"{'node' if len(names) == 1 else 'nodes'} {quoted}{more}"


def _joined(parts: Sequence[LocationAttr]) -> LocationAttr:
    if len(parts) > 1:
        return FusedLoc(ArrayAttr(parts), _NOTHING)
    return parts[0] if parts else UnknownLoc()


def _parts(location: Attribute) -> Sequence[Attribute]:
    if type(location) is FusedLoc and isinstance(location.locations, ArrayAttr):
        return location.locations.data
    return ()


def _is_short(location: Attribute) -> bool:
    parts = _parts(location)
    return len(parts) <= FEW_SOURCES and FusedLoc not in map(type, parts)


def _names(location: Attribute, seen: set[int]) -> Iterator[str]:
    """Yields a location's names. It skips the long lists in `seen`, and adds those it reads."""
    pending = [location]
    while pending:
        part = pending.pop()
        if isinstance(part, NameLoc):
            yield part.desc.data
        elif id(part) not in seen:
            if not _is_short(part):
                seen.add(id(part))
            pending += reversed(_parts(part))
