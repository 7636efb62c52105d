"""The model as a whole: a `func.func @main` whose inputs and outputs keep their source names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, FunctionType, ModuleOp, StringAttr
from xdsl.ir import Block, Operation, Region, SSAValue

from nnopt.dialects.nn.base import TensorOp
from nnopt.dialects.nn.fused import FusedOp
from nnopt.errors import ModelError

_NAME = "nn.name"


@dataclass(frozen=True)
class Graph:
    function: func.FuncOp

    @staticmethod
    def of(module: ModuleOp) -> Graph:
        functions = [op for op in module.ops if isinstance(op, func.FuncOp)]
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
        self.terminator.operands = list(outputs.values())
        self.function.res_attrs = _name_attributes(list(outputs))
        self.update_type()

    def update_type(self) -> None:
        self.function.function_type = FunctionType.from_lists(
            self.block.arg_types, self.terminator.operand_types
        )

    def tensor_ops(self) -> Iterator[TensorOp]:
        """Every op in order, members of groups too."""
        for op in self.block.ops:
            if isinstance(op, FusedOp):
                yield from op.members
            elif isinstance(op, TensorOp):
                yield op
            elif op is not self.terminator:
                raise ModelError(f"{op.name} cannot be part of a model")

    def remove_unused(self) -> None:
        for op in reversed(list(self.block.ops)):
            if isinstance(op, TensorOp | FusedOp) and op.result.first_use is None:
                self.block.erase_op(op)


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
