"""Tracks the symbols, outside functions and constant globals that a module's functions share."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import llvm
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, IntegerType, i64
from xdsl.ir import Attribute, Operation

from nnopt.dialects import llvmx
from nnopt.dialects.dtypes import Number
from nnopt.lowering.llvm.function import number_attribute
from nnopt.lowering.llvm.select_dots import define_dot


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
    _fills: dict[Hashable, tuple[str, IntegerAttr | FloatAttr, int]] = field(default_factory=dict)
    _dots: dict[Hashable, llvm.FuncOp] = field(default_factory=dict)

    def imported(self, name: str, parameters: Sequence[Attribute], result: Attribute | None) -> str:
        if name not in self._imports:
            signature = llvm.LLVMFunctionType(parameters, result)
            self._imports[name] = llvm.FuncOp(name, signature, llvm.LinkageAttr("external"))
        return name

    def filled(self, value: Number, kind: Attribute, count: int) -> str:
        """The name of a global that holds at least `count` copies of `value`."""
        key = (repr(value), kind)
        first = (f"padding.{len(self._fills)}", number_attribute(value, kind), 0)
        name, number, longest = self._fills.get(key, first)
        self._fills[key] = name, number, max(longest, count)
        return name

    def dot(self, dot: llvmx.Dot, parameters: Sequence[Attribute]) -> str:
        """The name of the function that computes `dot` on operands of these types."""
        if (key := (dot, *parameters)) not in self._dots:
            self._dots[key] = define_dot(dot, parameters)
        return self._dots[key].sym_name.data

    @property
    def declarations(self) -> list[Operation]:
        fills = (llvmx.filled_array(*fill) for fill in self._fills.values())
        return [*self._imports.values(), *self._dots.values(), *fills]
