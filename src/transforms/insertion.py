"""Building ops at a given place in an existing graph."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import partial

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from nnopt.dialects.nn.builder import building


def building_before(op: Operation) -> AbstractContextManager[None]:
    return building(partial(Rewriter.insert_op, insertion_point=InsertPoint.before(op)))


def building_after(value: SSAValue) -> AbstractContextManager[None]:
    owner = value.owner
    place = InsertPoint.at_start(owner) if isinstance(owner, Block) else InsertPoint.after(owner)
    return building(partial(Rewriter.insert_op, insertion_point=place))
