"""Adds the ops that xDSL's `gpu` dialect lacks, for kernels whose indices are expressions.

A `gpu.func` holds the code of one thread, still in rolled `loop` ops. It opens with `gpux.ids`,
which lets index expressions name the block and the thread.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from xdsl.dialects import gpu
from xdsl.dialects.builtin import IndexType, ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Attribute, Block, Dialect, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, NoTerminator
from xdsl.utils.exceptions import VerifyException

from nnopt.abi.gpu import VECTOR_BYTES
from nnopt.abi.gpu import WARP as WARP
from nnopt.dialects import index, loop, syntax
from nnopt.dialects.diagnostics import OpError
from nnopt.dialects.index import Index
from nnopt.dialects.parameters import Dim, Dims, Int, Ints
from nnopt.errors import ModelError

KERNEL_ATTRIBUTE = "gpu.kernel"
"""Upstream marks a kernel with this attribute, and not with the property that xDSL has."""


@irdl_op_definition
class IdsOp(loop.LoopOp):
    """`gpux.ids [block < @n, thread < 128] = %0, %1 symbols [@n] bits 64 { ... }`

    The extents are those of one launch. `bits` is a width that every index inside fits in.
    """

    name = "gpux.ids"
    block_id = operand_def(IndexType)
    thread_id = operand_def(IndexType)
    symbols = prop_def(Dims)
    bits = prop_def(Int)
    traits = traits_def(NoTerminator(), HasParent(gpu.FuncOp))

    @classmethod
    def of(
        cls,
        axes: Sequence[loop.Axis],
        ids: Sequence[SSAValue],
        symbols: Sequence[Index],
        bits: int,
        body: Region,
    ) -> Self:
        properties: dict[str, Attribute] = {
            "axes": loop.AxesAttr(tuple(axes)),
            "symbols": Dims(tuple(symbols)),
            "bits": Int(bits),
        }
        return cls.create(operands=ids, properties=properties, regions=[body])

    def verify_(self) -> None:
        if len(self.names) != 2 or not isinstance(self.axes.data[1].extent, int):
            raise VerifyException("the ids are those of a block and of a fixed number of threads")
        if self.bits.data not in (32, 64):
            raise VerifyException("indices have 32 or 64 bits")
        _verify_names(self, frozenset(), index.symbols(*self.symbols.data))

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.axes.text} = ")
        printer.print_list(self.operands, printer.print_ssa_value)
        printer.print_string(f"{_symbols_text(self.symbols)} bits {self.bits.text} ")
        printer.print_region(self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        axes = loop.AxesAttr.parse_value(parser)
        parser.parse_punctuation("=")
        ids, symbols = syntax.parse_values(parser), _parse_symbols(parser)
        parser.parse_keyword("bits")
        return cls.of(axes, ids, symbols, parser.parse_integer(), parser.parse_region())


def _verify_names(op: Operation, variables: frozenset[str], symbols: frozenset[str]) -> None:
    variables = variables.union(op.names if isinstance(op, loop.LoopOp) else ())
    used = op.indices if isinstance(op, loop.IndexedOp) else []
    if unbound := (index.variables(*used) - variables) | (index.symbols(*used) - symbols):
        raise OpError(op, f"nothing gives {min(unbound)} a value")
    for inner in (inner for region in op.regions for inner in region.ops):
        _verify_names(inner, variables, symbols)


@irdl_op_definition
class LetOp(loop.LoopOp):
    """`gpux.let [row < 3, column < 5] = [block floordiv 5, block mod 5] { ... }`"""

    name = "gpux.let"
    at = prop_def(loop.PositionsAttr)
    traits = traits_def(NoTerminator())

    @classmethod
    def of(cls, axes: Sequence[loop.Axis], values: Sequence[Index], body: Region) -> Self:
        properties: dict[str, Attribute] = {
            "axes": loop.AxesAttr(tuple(loop.Axis(axis.name, axis.extent) for axis in axes)),
            "at": loop.PositionsAttr(tuple(map(loop.Position, values))),
        }
        return cls.create(properties=properties, regions=[body])

    @property
    def values(self) -> list[Index]:
        return [position.index for position in self.at.data if position.index is not None]

    def verify_(self) -> None:
        if len(self.values) != len(self.names):
            raise VerifyException("each name needs one value")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.axes.text} = {self.at.text} ")
        printer.print_region(self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        axes = loop.AxesAttr.parse_value(parser)
        parser.parse_punctuation("=")
        return cls.of(axes, Dims.parse_value(parser), parser.parse_region())


@irdl_op_definition
class GuardOp(loop.LoopOp):
    """`gpux.guard [thread < 100] { ... }` runs its body in the threads where that holds."""

    name = "gpux.guard"
    position = prop_def(Dim)
    limit = prop_def(Dim)
    traits = traits_def(NoTerminator())

    @classmethod
    def of(cls, position: Index, limit: Index, ops: Sequence[Operation] | Region) -> Self:
        properties: dict[str, Attribute] = {
            "axes": loop.AxesAttr(()),
            "position": Dim(position),
            "limit": Dim(limit),
        }
        body = ops if isinstance(ops, Region) else Region(Block(ops))
        return cls.create(properties=properties, regions=[body])

    def print(self, printer: Printer) -> None:
        printer.print_string(f" [{self.position.text} < {self.limit.text}] ")
        printer.print_region(self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        with parser.in_square_brackets():
            position = syntax.parse_index(parser)
            parser.parse_punctuation("<")
            limit = syntax.parse_index(parser)
        return cls.of(position, limit, parser.parse_region())


@irdl_op_definition
class ShuffleOp(IRDLOperation):
    """`gpux.shuffle %x xor 16` gives the `%x` of the thread whose id differs in those bits."""

    name = "gpux.shuffle"
    value = operand_def()
    distance = prop_def(Int)
    result = result_def()

    @classmethod
    def of(cls, value: SSAValue, distance: int) -> Self:
        properties = {"distance": Int(distance)}
        return cls.create(operands=[value], properties=properties, result_types=[value.type])

    def verify_(self) -> None:
        if not 0 < self.distance.data < WARP:
            raise VerifyException(f"a shuffle stays within a warp of {WARP} threads")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.value)
        printer.print_string(f" xor {self.distance.text}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        value = syntax.parse_value(parser)
        parser.parse_keyword("xor")
        return cls.of(value, parser.parse_integer())


@irdl_op_definition
class LaunchOp(loop.StepOp):
    """`gpux.launch @f(%x, %y) blocks [@n] threads 128 symbols [@n] call 0 checked`

    The kernel takes the buffers, then each symbol as an i64. If it is `checked`, it also takes
    the fault buffer and the i32 `call + 1`. `call` is a position among the manifest's kernels.
    With `call 0 also [1, 2]`, the launch does work of those calls too.
    """

    name = "gpux.launch"
    callee = prop_def(StringAttr)
    blocks = prop_def(Dim)
    threads = prop_def(Int)
    symbols = prop_def(Dims)
    call = prop_def(Int)
    also = prop_def(Ints, default_value=Ints(()))
    checked = opt_prop_def(UnitAttr)
    args = var_operand_def(loop.BufferType)

    @classmethod
    def of(
        cls,
        callee: str,
        args: Sequence[SSAValue],
        blocks: Index,
        threads: int,
        symbols: Sequence[Index],
        call: int,
        checked: bool,
        also: Sequence[int] = (),
    ) -> Self:
        properties: dict[str, Attribute] = {
            "callee": StringAttr(callee),
            "blocks": Dim(blocks),
            "threads": Int(threads),
            "symbols": Dims(tuple(symbols)),
            "call": Int(call),
            "also": Ints(tuple(also)),
        }
        if checked:
            properties["checked"] = UnitAttr()
        return cls.create(operands=args, properties=properties)

    @property
    def symbol_names(self) -> tuple[str, ...]:
        return _symbol_names(self.symbols)

    @property
    def is_checked(self) -> bool:
        return self.checked is not None

    def verify_(self) -> None:
        *_, program = loop.ancestors(self)
        siblings = program.parent.ops if program.parent else ()
        places = (x.body.ops if isinstance(x, gpu.ModuleOp) else [x] for x in siblings)
        if all(x.get_attr_or_prop("sym_name") != self.callee for ops in places for x in ops):
            raise VerifyException(f"there is no kernel called @{self.callee.data}")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.callee)
        printer.print_operands(self.args)
        printer.print_string(f" blocks [{self.blocks.text}] threads {self.threads.text}")
        printer.print_string(_symbols_text(self.symbols))
        printer.print_string(f" call {self.call.text}")
        printer.print_string(f" also {self.also.text}" * bool(self.also.data))
        printer.print_string(" checked" * self.is_checked)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        callee = parser.parse_symbol_name().data
        args = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: syntax.parse_value(parser)
        )
        parser.parse_keyword("blocks")
        with parser.in_square_brackets():
            blocks = syntax.parse_index(parser)
        parser.parse_keyword("threads")
        threads = parser.parse_integer(allow_negative=False)
        symbols = _parse_symbols(parser)
        parser.parse_keyword("call")
        call = parser.parse_integer(allow_negative=False)
        also = Ints.parse_value(parser) if parser.parse_optional_keyword("also") else ()
        checked = parser.parse_optional_keyword("checked") is not None
        return cls.of(callee, args, blocks, threads, symbols, call, checked, also)


def _symbol_names(symbols: Dims) -> tuple[str, ...]:
    return tuple(name for symbol in symbols.data for name in index.symbols(symbol))


def _symbols_text(symbols: Dims) -> str:
    return f" symbols {symbols.text}" if symbols.data else ""


def _parse_symbols(parser: Parser) -> tuple[Index, ...]:
    return Dims.parse_value(parser) if parser.parse_optional_keyword("symbols") else ()


@dataclass(frozen=True)
class KernelEntry:
    """A `gpu.func`, and what its launches and its code must agree on."""

    function: gpu.FuncOp

    @staticmethod
    def all_in(module: ModuleOp) -> list[KernelEntry]:
        functions = (f for op in module.ops if isinstance(op, gpu.ModuleOp) for f in op.body.ops)
        return [KernelEntry(function) for function in functions if isinstance(function, gpu.FuncOp)]

    @property
    def name(self) -> str:
        return self.function.sym_name.data

    @property
    def buffers(self) -> Sequence[SSAValue]:
        return self.function.body.block.args

    @property
    def ids(self) -> IdsOp:
        for op in self.function.body.ops:
            if isinstance(op, IdsOp):
                return op
        raise ModelError(f"@{self.name} has no gpux.ids")

    @property
    def threads(self) -> int:
        return index.static_size(self.ids.axes.data[1].extent)

    @property
    def symbol_names(self) -> tuple[str, ...]:
        return _symbol_names(self.ids.symbols)

    @cached_property
    def is_checked(self) -> bool:
        return any(isinstance(op, loop.CheckOp) for op in self.function.walk())

    @cached_property
    def written(self) -> set[SSAValue]:
        return {op.buffer for op in self.function.walk() if isinstance(op, loop.StoreOp)}

    def launch(self, buffers: Sequence[SSAValue], blocks: Index, call: int) -> LaunchOp:
        symbols = self.ids.symbols.data
        return LaunchOp.of(self.name, buffers, blocks, self.threads, symbols, call, self.is_checked)

    def may_restrict(self, buffer: SSAValue) -> bool:
        """Whether `restrict` is safe. It lets an access cross a barrier, so not for shared data."""
        if buffer.has_one_use() or buffer not in self.written:
            return True
        return not any(isinstance(op, gpu.BarrierOp) for op in self.function.walk())


def space_of(buffer: SSAValue) -> str:
    """Returns the memory space of a kernel's buffer: `global`, `shared` or `registers`."""
    if not isinstance(alloc := buffer.owner, loop.AllocOp):
        return "global"
    return "registers" if alloc.space is None else alloc.space.data


def aligned_bytes(array: SSAValue) -> int:
    """Returns the shared memory that an array takes, up to where the next one can start."""
    return -(-index.static_size(loop.buffer_type(array).bytes) // VECTOR_BYTES) * VECTOR_BYTES


GPUX = Dialect("gpux", [IdsOp, LetOp, GuardOp, ShuffleOp, LaunchOp], [])
