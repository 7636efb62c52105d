"""The scalar primitives that are not the same instructions on a GPU as on a CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nnopt.dialects import formula
from nnopt.dialects.dtypes import F64, NAMES, DType
from nnopt.dialects.formula import Known, Scalar
from nnopt.lowering.gpu import math_library
from nnopt.lowering.llvm.arithmetic import Arithmetic
from nnopt.lowering.llvm.code import Function, Value
from nnopt.lowering.llvm.function import IrBuilder, State
from nnopt.lowering.llvm.types import i32, i64, scalar_type, vector_type

_EVERY_LANE, _LAST_LANE = -1, 31


@dataclass(frozen=True)
class GpuArithmetic(Arithmetic):
    library: dict[str, Function] = field(default_factory=dict)
    """The math functions that the module's kernels have called so far."""

    def apply(self, name: str, args: Sequence[Value], dtype: DType, result: DType) -> Value:
        function = self.function
        if name == "fma":  # The library counts on one rounding, which `fmuladd` does not promise.
            return function.uniform_intrinsic("fma", *args)
        if dtype.kind == "f" and name in (*math_library.FUNCTIONS, "rem"):
            callee = self._library_function(name, len(args), dtype)
            return function.call(callee, args, scalar_type(dtype))
        return super().apply(name, args, dtype, result)

    def shuffle(self, value: Value, distance: int) -> Value:
        """Swaps a value with the thread `distance` lanes away, in words of 32 bits."""
        function, kind = self.function, value.type
        size = kind.bits

        def word(bits: Value) -> Value:
            mask, *rest = (function.constant(x, i32) for x in (_EVERY_LANE, distance, _LAST_LANE))
            return function.intrinsic("nvvm.shfl.sync.bfly.i32", [mask, bits, *rest], i32)

        if size < 32:
            moved = word(function.convert("zext", value, i32))
            return function.convert("trunc", moved, kind)
        if size == 32:
            moved = word(function.convert("bitcast", value, i32))
        else:
            moved = halves = function.emit("bitcast", [value], vector_type(i32, 2))
            for lane in range(2):
                moved = function.insert(moved, word(function.extract(halves, lane)), lane)
        return function.emit("bitcast", [moved], kind)

    def _library_function(self, name: str, arity: int, dtype: DType) -> str:
        symbol, kind = f"nnopt_{name}_{NAMES[dtype]}", scalar_type(dtype)
        if symbol not in self.library:
            function = IrBuilder(symbol, [kind] * arity, kind, index=i64)
            inner = GpuArithmetic(function, self.linkage, self.library)
            args = [Known(dtype, arg) for arg in function.args]
            if name == "rem":
                result = inner._remainder(*(arg.cast(F64) for arg in args)).cast(dtype)
            else:
                result = math_library.library_formula(name, args)
            self.library[symbol] = function.finish(inner._evaluate(result))
        return symbol

    def _remainder(self, x: Scalar, y: Scalar) -> Scalar:
        """NVPTX's `frem` subtracts a rounded product, which is wrong for large quotients."""

        def step(_: Value, state: State) -> State:
            return [self._evaluate(math_library.remainder_step(Known(F64, state[0]), y))]

        count, start = self._evaluate(math_library.remainder_steps(x, y)), self._evaluate(abs(x))
        (rest,) = self.function.loop(self.function.integer(0), count, [start], step)
        return math_library.remainder_result(Known(F64, rest), x, y)

    def _evaluate(self, root: Scalar, known: Mapping[Scalar, Value] | None = None) -> Value:
        """What depends on a carried value waits for its step, where that value is `known`."""
        values = dict(known or {})
        for node in formula.nodes(root):
            if node not in values and (known or not node.variables):
                values[node] = self._node(node, values)
        return values[root]

    def _rare_step(self, node: formula.Iterate, values: Mapping[Scalar, Value]) -> Value:
        """The library iterates only to take one step that most arguments skip."""
        start = values[node.initial]
        (result,) = self.function.branch(
            values[node.moving],
            lambda: [self._evaluate(node.body, {**values, node.carried: start})],
            lambda: [start],
        )
        return result

    def _node(self, node: Scalar, values: Mapping[Scalar, Value]) -> Value:
        if isinstance(node, Known):
            assert isinstance(node.value, Value)
            return node.value
        if isinstance(node, formula.Literal):
            return self.literal(node.value, node.dtype)
        if isinstance(node, formula.Iterate):
            return self._rare_step(node, values)
        assert isinstance(node, formula.Apply)
        args = [values[arg] for arg in node.args]
        return self.apply(node.function, args, node.args[-1].dtype, node.dtype)
