"""Tracks the symbols, outside functions and constant globals that a module's functions share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.dialects import llvm
from xdsl.dialects.builtin import IntegerAttr, IntegerType, StringAttr, i64
from xdsl.ir import Attribute, Operation

from nnopt.dialects import llvmx
from nnopt.dialects.dtypes import Number
from nnopt.lowering.llvm.function import number_attribute


def kernel_symbol(kernel: str) -> str:
    """The prefix keeps a kernel called `exp` apart from the C library's."""
    return f"kernel.{kernel}"


@dataclass
class Linkage:
    symbols: Sequence[str]
    """The dimension symbols, in the order of their words in the context."""
    size_type: IntegerType = i64
    """C's `size_t`."""
    _imports: dict[str, llvm.FuncOp] = field(default_factory=dict)
    _fills: dict[tuple[str, Attribute], llvmx.FilledOp] = field(default_factory=dict)

    def imported(self, name: str, parameters: Sequence[Attribute], result: Attribute | None) -> str:
        if name not in self._imports:
            signature = llvm.LLVMFunctionType(parameters, result)
            self._imports[name] = llvm.FuncOp(name, signature, llvm.LinkageAttr("external"))
        return name

    def filled(self, value: Number, kind: Attribute, count: int) -> str:
        """The name of a global that holds at least `count` copies of `value`."""
        key = (repr(value), kind)
        if key not in self._fills:
            self._fills[key] = llvmx.FilledOp.create(
                properties={
                    "sym_name": StringAttr(f"padding.{len(self._fills)}"),
                    "count": IntegerAttr(0, i64),
                    "value": number_attribute(value, kind),
                }
            )
        fill = self._fills[key]
        fill.count = IntegerAttr(max(fill.count.value.data, count), i64)
        return fill.sym_name.data

    @property
    def declarations(self) -> list[Operation]:
        return [*self._imports.values(), *self._fills.values()]
