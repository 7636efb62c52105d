"""Tracks the outside functions and constant globals that some functions share."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from nnopt.dialects.dots import DotFunction, PairFunction
from nnopt.dialects.dtypes import Number
from nnopt.dialects.microkernels import Microkernel
from nnopt.lowering.llvm.code import Definition, Function, Global
from nnopt.lowering.llvm.microkernel_calls import define_microkernel, define_pairwise
from nnopt.lowering.llvm.select_dots import define_dot
from nnopt.lowering.llvm.types import VOID, Type, array_type, i64

PADDING_PREFIX = "padding."


@dataclass
class Linkage:
    size_type: Type = i64
    """C's `size_t`."""
    _imports: dict[str, Function] = field(default_factory=dict)
    _fills: dict[Hashable, Global] = field(default_factory=dict)
    _dots: dict[Hashable, Function] = field(default_factory=dict)

    @property
    def is_board(self) -> bool:
        return self.size_type.bits == 32

    def imported(self, name: str, parameters: Sequence[Type], result: Type | None) -> str:
        if name not in self._imports:
            self._imports[name] = Function(name, parameters, result or VOID)
        return name

    def filled(self, value: Number, kind: Type, count: int) -> str:
        """The name of a global that holds at least `count` copies of `value`."""
        known = self._fills.get(key := (repr(value), kind))
        if known is None or count > (known.type.length or 0):
            name = known.name if known else f"{PADDING_PREFIX}{len(self._fills)}"
            contents, alignment = array_type(kind, count), 8 if self.is_board else 64
            self._fills[key] = Global(name, contents, alignment, (value,), is_constant=True)
        return self._fills[key].name

    def dot(self, dot: DotFunction, parameters: Sequence[Type]) -> str:
        """The name of the function that computes `dot` on operands of these types."""
        if (key := (dot, *parameters)) not in self._dots:
            self._dots[key] = define_dot(dot, parameters)
        return self._dots[key].name

    def pairwise(self, function: PairFunction) -> str:
        if function not in self._dots:
            self._dots[function] = define_pairwise(function)
        return function.symbol

    def microkernel(self, kernel: Microkernel) -> str:
        if kernel not in self._dots:
            self._dots[kernel] = define_microkernel(kernel)
        return kernel.symbol

    def completed(self, functions: Sequence[Function]) -> list[Definition]:
        """List the functions with all that they need and do not define themselves."""
        defined = {function.name for function in functions}
        imports = (function for name, function in self._imports.items() if name not in defined)
        return [*functions, *imports, *self._dots.values(), *self._fills.values()]
