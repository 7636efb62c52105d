"""A group of ops that runs as one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from nnopt.dialects import syntax
from nnopt.dialects.nn.base import TensorOp, TensorType, type_of
from nnopt.dialects.nn.sources import ConstantOp
from nnopt.dialects.operation import DialectOp


@irdl_op_definition
class YieldOp(DialectOp):
    name = "nn.yield"
    values = var_operand_def(TensorType)
    traits = traits_def(IsTerminator(), Pure())

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.values, printer.print_ssa_value)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        values = parser.parse_optional_undelimited_comma_separated_list(
            lambda: syntax.parse_optional_value(parser), lambda: syntax.parse_value(parser)
        )
        return cls.create(operands=values or ())


@irdl_op_definition
class FusedOp(DialectOp):
    """Only the last member's result reaches memory. Members use outside values directly."""

    name = "nn.fused"
    result = result_def(TensorType)
    body = region_def("single_block")
    traits = traits_def(Pure())

    @classmethod
    def around(cls, members: Sequence[TensorOp]) -> Self:
        """Group detached ops, given in order."""
        block = Block([*members, YieldOp.create(operands=[members[-1].result])])
        return cls.create(result_types=[members[-1].type], regions=[Region(block)])

    @property
    def members(self) -> list[TensorOp]:
        return [op for op in self.body.block.ops if isinstance(op, TensorOp)]

    def verify_(self) -> None:
        *members, last = self.body.block.ops
        if not members or members != self.members or not isinstance(last, YieldOp):
            raise VerifyException("a group holds tensor ops and ends with nn.yield")
        if any(isinstance(member, ConstantOp) for member in members):
            raise VerifyException("constants stay outside a group")
        if [*last.values] != [*members[-1].results] or last.operand_types != self.result_types:
            raise VerifyException("a group yields the result of its last op")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" : {type_of(self.result).data} ")
        printer.print_region(self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        parser.parse_punctuation(":")
        result = TensorType(syntax.parse_shaped(parser))
        return cls.create(result_types=[result], regions=[parser.parse_region()])


def inputs_of(members: Sequence[TensorOp]) -> list[SSAValue]:
    """The values that a group takes from outside, in order of first use."""
    inside = {member.result for member in members}
    used = (operand for member in members for operand in member.operands)
    return list(dict.fromkeys(operand for operand in used if operand not in inside))


def last_member(op: Operation) -> Operation:
    """The op that gives a group's result. Any other op stands for itself."""
    return op.members[-1] if isinstance(op, FusedOp) else op
