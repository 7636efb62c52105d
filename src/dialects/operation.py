"""The base class of the ops in our dialects."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Iterator

from xdsl.ir import Operation
from xdsl.irdl import IRDLOperation


class _Nominal(ABCMeta):
    """An op's class has no virtual subclasses, so `isinstance` need not search for any.

    Passes ask it of every op many times, and `ABCMeta`'s own answer takes five times as long.
    """

    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__


class DialectOp(IRDLOperation, metaclass=_Nominal):
    """An xDSL op, with quicker forms of what passes ask of every op. They mean the same."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def walk(self, *, reverse: bool = False, region_first: bool = False) -> Iterator[Operation]:
        if not self.regions:
            return iter((self,))
        return super().walk(reverse=reverse, region_first=region_first)
