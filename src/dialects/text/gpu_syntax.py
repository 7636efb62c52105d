"""Upstream's custom syntax for the `gpu` ops that we use. xDSL reads only their generic form."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.dialects import gpu
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, Operation, Region
from xdsl.parser import Parser

from nnopt.dialects.gpux import KERNEL_ATTRIBUTE

GPU_SYNTAX: dict[str, type[Operation]] = {}
"""Each class only parses, and gives an op of xDSL's own class."""

_Parse = Callable[[Parser], Operation]


def _syntax_of(name: str) -> Callable[[_Parse], _Parse]:
    def register(parse: _Parse) -> _Parse:
        GPU_SYNTAX[name] = type(name, (Operation,), {"name": name, "parse": staticmethod(parse)})
        return parse

    return register


@_syntax_of("gpu.module")
def _module(parser: Parser) -> Operation:
    name, body = parser.parse_symbol_name(), parser.parse_region()
    body = body if body.blocks else Region(Block())
    return gpu.ModuleOp.create(properties={"sym_name": name}, regions=[body])


@_syntax_of("gpu.func")
def _function(parser: Parser) -> Operation:
    def parse_argument() -> Parser.Argument:
        argument = parser.parse_argument()
        parser.parse_optional_location()
        return argument

    name = parser.parse_symbol_name().data
    arguments = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_argument)
    marks = {KERNEL_ATTRIBUTE: UnitAttr()} if parser.parse_optional_keyword("kernel") else {}
    given = parser.parse_optional_attr_dict_with_keyword()
    types = [argument.type for argument in arguments]
    function = gpu.FuncOp(name, (types, ()), parser.parse_region(arguments))
    function.attributes |= {**marks, **(given.data if given else {})}
    return function


def _dimension(parser: Parser) -> gpu.DimensionAttr:
    return gpu.DimensionAttr(parser.parse_str_enum(gpu.DimensionEnum))


_syntax_of("gpu.block_id")(lambda parser: gpu.BlockIdOp(_dimension(parser)))
_syntax_of("gpu.thread_id")(lambda parser: gpu.ThreadIdOp(_dimension(parser)))
_syntax_of("gpu.barrier")(lambda parser: gpu.BarrierOp())
_syntax_of("gpu.return")(lambda parser: gpu.ReturnOp([]))
