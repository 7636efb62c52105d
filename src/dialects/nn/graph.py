"""The model as a whole: a `func.func @main` whose inputs and outputs keep their source names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import TypeVar, overload

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    ArrayAttr,
    DictionaryAttr,
    FunctionType,
    ModuleOp,
    StringAttr,
    UnregisteredOp,
)
from xdsl.ir import Block, Operation, Region, SSAValue

from nnopt.dialects import index
from nnopt.dialects.nn.base import TensorOp, TensorType
from nnopt.dialects.nn.control import AssertOp, BindOp, Check, ControlOp, symbols_bound
from nnopt.dialects.nn.fused import FusedOp
from nnopt.dialects.nn.generic import GenericOp
from nnopt.dialects.nn.sources import ConstantOp
from nnopt.dialects.operation import ops_of, walk_block
from nnopt.dialects.parameters import Dim, Dims
from nnopt.errors import ModelError, UsageError

Op = TypeVar("Op", bound=Operation)

_NAME = "nn.name"
_OPAQUE_OPS = func.CallOp | UnregisteredOp
"""Graph passes work around these, and take them to have side effects."""
_VALUE_OPS = TensorOp | FusedOp
_PLAIN_OPS = _VALUE_OPS | BindOp | Check | _OPAQUE_OPS


@dataclass(frozen=True)
class Graph:
    function: func.FuncOp

    @staticmethod
    def of(module: ModuleOp) -> Graph:
        functions = [op for op in module.ops if isinstance(op, func.FuncOp) and op.body.blocks]
        if len(functions) != 1 or len(functions[0].body.blocks) != 1:
            raise ModelError("the module must hold one func.func in the nn dialect, with one block")
        return Graph(functions[0])

    @staticmethod
    def around(block: Block, inputs: Sequence[str], outputs: dict[str, SSAValue]) -> Graph:
        """Finish `block`, whose arguments are the inputs."""
        block.add_op(func.ReturnOp())
        graph = Graph(func.FuncOp("main", (block.arg_types, ()), Region(block)))
        graph.function.arg_attrs = _name_attributes(inputs)
        graph.set_outputs(outputs)
        return graph

    @property
    def block(self) -> Block:
        return self.function.body.block

    @property
    def terminator(self) -> Operation:
        assert self.block.last_op is not None
        return self.block.last_op

    @property
    def inputs(self) -> dict[str, SSAValue]:
        return _named(self.block.args, self.function.arg_attrs, "input")

    @property
    def outputs(self) -> dict[str, SSAValue]:
        return _named(self.terminator.operands, self.function.res_attrs, "output")

    def set_outputs(self, outputs: dict[str, SSAValue]) -> None:
        if not all(isinstance(value, SSAValue) for value in outputs.values()):
            raise UsageError("set_outputs takes values by name, as in {'y': tensor.value}")
        self.terminator.operands = list(outputs.values())
        self.function.res_attrs = _name_attributes(list(outputs))
        self.update_type()

    def update_type(self) -> None:
        self.function.function_type = FunctionType.from_lists(
            self.block.arg_types, self.terminator.operand_types
        )

    def blocks(self) -> Iterator[Block]:
        """The function's own block, and those of its loops and branches."""
        pending = [self.block]
        while pending:
            yield (block := pending.pop())
            for op in ops_of(block):
                if isinstance(op, ControlOp):
                    pending += [region.block for region in op.regions]
                elif not isinstance(op, _PLAIN_OPS) and op is not block.last_op:
                    raise ModelError(f"{op.name} cannot be part of a model")

    def walk(self) -> Iterator[Operation]:
        """Every op in program order, with those inside loops, branches and groups."""
        return walk_block(self.block)

    @overload
    def ops(self) -> list[TensorOp]: ...
    @overload
    def ops(self, kind: type[Op]) -> list[Op]: ...
    def ops(self, kind: type[Operation] = TensorOp) -> Sequence[Operation]:
        """The ops of a class in program order, with those inside loops and branches."""
        if not isinstance(kind, type | UnionType | tuple):
            raise UsageError(f"ops takes a class of ops, such as nn.ConvOp, not {kind!r}")
        return [op for op in self.walk() if isinstance(op, kind)]

    def dce(self) -> None:
        _dce(self.block, _NeededSymbols())


def symbols_used(op: Operation) -> frozenset[str]:
    """The symbols in an op's own parameters, formula and result types."""
    sizes = [*op.indices] if isinstance(op, GenericOp) else []
    for result in op.results:
        if isinstance(tensor := result.type, TensorType):
            sizes += tensor.data.shape
    for parameter in op.properties.values():
        if isinstance(parameter, Dim | Dims):
            sizes += parameter.data if isinstance(parameter, Dims) else [parameter.data]
    return index.symbols(*sizes)


class _NeededSymbols:
    """The symbols that some ops use. Few graphs bind a size, so they are collected on demand."""

    def __init__(self) -> None:
        self.users: list[Operation] = []
        self._symbols: set[str] = set()

    def __contains__(self, symbol: str) -> bool:
        self._symbols.update(*map(symbols_used, self.users))
        self.users.clear()
        return symbol in self._symbols


def _dce(block: Block, needed_symbols: _NeededSymbols) -> None:
    for op in reversed(ops_of(block)):
        if isinstance(op, _VALUE_OPS):
            unused = op.result.first_use is None
        elif isinstance(op, BindOp):
            unused = op.symbol not in needed_symbols
        elif isinstance(op, AssertOp):
            unused = _always_holds(op)
        else:
            unused = isinstance(op, ControlOp) and all(x.first_use is None for x in op.results)
            if unused:
                is_sizing = any(symbol in needed_symbols for symbol in symbols_bound(op))
                unused = not is_sizing and not _may_fail(op)
        if unused:
            block.erase_op(op)
        elif op.regions and isinstance(op, UnregisteredOp | GenericOp):
            needed_symbols.users += op.walk()
        else:
            needed_symbols.users.append(op)
            for region in op.regions:
                _dce(region.block, needed_symbols)


def _always_holds(op: Operation) -> bool:
    condition = op.condition.owner if isinstance(op, AssertOp) else None
    return isinstance(condition, ConstantOp) and bool(condition.value.data.array)


def _may_fail(op: Operation) -> bool:
    return any(isinstance(x, Check | _OPAQUE_OPS) and not _always_holds(x) for x in op.walk())


def _name_attributes(names: Sequence[str]) -> ArrayAttr[DictionaryAttr]:
    return ArrayAttr(DictionaryAttr({_NAME: StringAttr(name)}) for name in names)


def _named(
    values: Sequence[SSAValue], attributes: ArrayAttr[DictionaryAttr] | None, stem: str
) -> dict[str, SSAValue]:
    given = [entry.data.get(_NAME) for entry in attributes or ()]
    named: dict[str, SSAValue] = {}
    for position, value in enumerate(values):
        name = given[position] if position < len(given) else None
        named[name.data if isinstance(name, StringAttr) else f"{stem}{position}"] = value
    if len(named) != len(values):
        raise ModelError(f"two {stem}s have the same name")
    return named
