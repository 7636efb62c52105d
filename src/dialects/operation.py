"""The base class of the ops in our dialects, with quicker forms of xDSL's commonest methods.

They mean the same as xDSL's, and use its private fields, which the pinned version makes safe.
"""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Iterator
from typing import Any, Self

from xdsl.ir import Block, Operation, OpResult, Region, SSAValue, SSAValues, Use
from xdsl.irdl import IRDLOperation, VarIRConstruct
from xdsl.irdl.operations import BeforeVariadicSingleAccessor


class Nominal(ABCMeta):
    """Such a class has no virtual subclasses, so `isinstance` need not search for any.

    Passes ask it of every op many times, and `ABCMeta`'s own answer takes five times as long.
    """

    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__


class _OpClass(Nominal):
    def __setattr__(cls, name: str, value: object) -> None:
        """xDSL's accessor for a named operand, result or region makes up to six calls."""
        if type(value) is BeforeVariadicSingleAccessor and value.construct in _FIELDS:
            value = _item_of(_FIELDS[value.construct], value.idx)
        super().__setattr__(name, value)


_FIELDS = {
    VarIRConstruct.OPERAND: "_operands",
    VarIRConstruct.RESULT: "results",
    VarIRConstruct.REGION: "regions",
}


def _item_of(field: str, position: int) -> property:
    item: Any = tuple.__getitem__
    return property(lambda op: item(getattr(op, field), position))


class DialectOp(IRDLOperation, metaclass=_OpClass):
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def walk(self, *, reverse: bool = False, region_first: bool = False) -> Iterator[Operation]:
        if not self.regions:
            return iter((self,))
        if reverse or region_first:
            return super().walk(reverse=reverse, region_first=region_first)
        return walk(self)

    def clone(
        self,
        value_mapper: dict[SSAValue, SSAValue] | None = None,
        block_mapper: dict[Block, Block] | None = None,
        **options: bool,
    ) -> Self:
        """Our ops have no successors and define values before their uses, so one sweep does."""
        if options:
            return super().clone(value_mapper, block_mapper, **options)
        values = {} if value_mapper is None else value_mapper
        copy = object.__new__(type(self))
        copy._operands = SSAValues([values.get(x, x) for x in self._operands])
        copy._operand_uses = tuple([Use(copy, n) for n in range(len(copy._operands))])
        for operand, use in zip(copy._operands, copy._operand_uses, strict=True):
            operand.add_use(use)
        copy.results = SSAValues([OpResult(x._type, copy, x.index) for x in self.results])
        for old, new in zip(self.results, copy.results, strict=True):
            values[old], new._name = new, old._name
        copy.properties, copy.attributes = self.properties.copy(), self.attributes.copy()
        copy.location, copy.regions = self.location, ()
        for region in self.regions:
            blocks = {} if block_mapper is None else block_mapper
            copy.add_region(Region([_clone_block(x, values, blocks) for x in region.blocks]))
        return copy


def _clone_block(
    block: Block, values: dict[SSAValue, SSAValue], blocks: dict[Block, Block]
) -> Block:
    copy = blocks[block] = Block()
    for old in block.args:
        values[old] = new = copy.insert_arg(old.type, old.index, old.location)
        new._name = old._name
    op, last = block._first_op, None
    while op is not None:
        made = op.clone(values, blocks)
        made.parent, made._prev_op = copy, last
        if last is None:
            copy._first_op = made
        else:
            last._next_op = made
        op, last = op._next_op, made
    copy._last_op = last
    return copy


def walk(root: Operation) -> Iterator[Operation]:
    """Yield what `root.walk()` does, for an op of any dialect."""
    yield root
    for region in root.regions:
        block = region._first_block
        while block is not None:
            current, block = block, block._next_block
            yield from walk_block(current)


def walk_block(block: Block) -> Iterator[Operation]:
    """Yield what `block.walk()` does. An op may be erased in its turn."""
    op = block._first_op
    while op is not None:
        current, op = op, op._next_op
        if current.regions:
            yield from walk(current)
        else:
            yield current


def ops_of(block: Block) -> list[Operation]:
    """Give `list(block.ops)`."""
    ops, op = [], block._first_op
    while op is not None:
        ops.append(op)
        op = op._next_op
    return ops
