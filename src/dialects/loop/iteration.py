"""A loop inside a kernel that carries one scalar, as a walk down a decision tree does."""

from __future__ import annotations

from typing import Self

from xdsl.ir import Block, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator
from xdsl.utils.exceptions import VerifyException

from nnopt.dialects import syntax
from nnopt.dialects.dtypes import BOOL
from nnopt.dialects.loop.attributes import dtype_of
from nnopt.dialects.parameters import Int


@irdl_op_definition
class AdvanceOp(IRDLOperation):
    """`loop.advance %next while %moving` ends the body of a `loop.iterate`."""

    name = "loop.advance"
    following = operand_def()
    moving = operand_def()
    traits = traits_def(IsTerminator())

    def verify_(self) -> None:
        if not isinstance(self.parent_op(), IterateOp):
            raise VerifyException("it can only end a loop.iterate")
        if dtype_of(self.moving) != BOOL:
            raise VerifyException("the condition must be i1")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.following)
        printer.print_string(" while ")
        printer.print_ssa_value(self.moving)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        following = syntax.parse_value(parser)
        parser.parse_keyword("while")
        return cls.create(operands=[following, syntax.parse_value(parser)])


@irdl_op_definition
class IterateOp(IRDLOperation):
    """`loop.iterate 6 times %node = %root { ... }` applies its body to its own result.

    Where the body's condition is false, its step must leave the value unchanged. So a target may
    stop early, or may keep all the iterations of a register tile going until the last one rests.
    """

    name = "loop.iterate"
    initial = operand_def()
    count = prop_def(Int)
    body = region_def("single_block")
    result = result_def()

    @classmethod
    def of(cls, count: int, initial: SSAValue, body: Block) -> Self:
        return cls.create(
            operands=[initial],
            properties={"count": Int(count)},
            result_types=[initial.type],
            regions=[Region(body)],
        )

    @property
    def carried(self) -> SSAValue:
        return self.body.block.args[0]

    @property
    def advance(self) -> AdvanceOp:
        if not isinstance(last := self.body.block.last_op, AdvanceOp):
            raise VerifyException("its body ends with loop.advance")
        return last

    def verify_(self) -> None:
        carried = [self.initial, *self.body.block.args, self.advance.following, self.result]
        if len(carried) != 4 or len({*map(dtype_of, carried)}) != 1:
            raise VerifyException("it carries one value, which keeps its type")
        if self.count.data < 0:
            raise VerifyException("the count cannot be negative")
        if any(op.regions or not op.results for op in list(self.body.ops)[:-1]):
            raise VerifyException("its body holds only loads and arithmetic")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.count.text} times ")
        printer.print_block_argument(self.body.block.args[0], print_type=False)
        printer.print_string(" = ")
        printer.print_ssa_value(self.initial)
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        count = parser.parse_integer()
        parser.parse_keyword("times")
        carried = parser.parse_argument(expect_type=False)
        parser.parse_punctuation("=")
        initial = syntax.parse_value(parser)
        return cls.create(
            operands=[initial],
            properties={"count": Int(count)},
            result_types=[initial.type],
            regions=[parser.parse_region([carried.resolve(initial.type)])],
        )
