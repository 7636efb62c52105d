"""Which nodes of the source model an op came from, kept in its MLIR location."""

from __future__ import annotations

from collections.abc import Iterable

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

MAX_SOURCES = 64
"""An op that absorbs nodes one by one copies their names each time, so only the first are kept."""


def location_of(names: Iterable[str]) -> LocationAttr:
    kept = list(dict.fromkeys(names))[:MAX_SOURCES]
    parts = [NameLoc(StringAttr(name), NoneAttr()) for name in kept]
    if len(parts) > 1:
        return FusedLoc(ArrayAttr(parts), NoneAttr())
    return parts[0] if parts else UnknownLoc()


def sources(*ops: Operation) -> tuple[str, ...]:
    """The names of the source nodes behind `ops`, each once."""
    return tuple(dict.fromkeys(name for op in ops for name in _names(op.location)))


def describe(op: Operation) -> str:
    """How an error message points at an op."""
    names = sources(op)
    if not names:
        return op.name
    quoted = ", ".join(f"'{name}'" for name in names)
    return f"{'node' if len(names) == 1 else 'nodes'} {quoted} ({op.name})"


def _names(location: Attribute) -> list[str]:
    if isinstance(location, NameLoc):
        return [location.desc.data]
    if isinstance(location, FusedLoc) and isinstance(location.locations, ArrayAttr):
        return [name for part in location.locations for name in _names(part)]
    return []
