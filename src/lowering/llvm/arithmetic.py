"""Each scalar primitive as LLVM instructions, on scalars or on vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnopt.dialects.dtypes import WIDER, DType, Number
from nnopt.lowering.llvm.code import Value, lanes_of
from nnopt.lowering.llvm.function import IrBuilder
from nnopt.lowering.llvm.linkage import Linkage
from nnopt.lowering.llvm.types import f16, integer_type, scalar_type, vector_type

_FLOAT_INSTRUCTIONS: dict[str, str] = {
    "add": "fadd",
    "sub": "fsub",
    "mul": "fmul",
    "div": "fdiv",
    "rem": "frem",
}
_INTEGER_INSTRUCTIONS: dict[str, str] = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "and": "and",
    "or": "or",
    "xor": "xor",
}
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "ceil": "ceil",
    "copysign": "copysign",
    "floor": "floor",
    "fma": "fmuladd",
    "round": "roundeven",
    "sqrt": "sqrt",
}


@dataclass(frozen=True)
class Arithmetic:
    function: IrBuilder
    linkage: Linkage

    def literal(self, value: Number, dtype: DType) -> Value:
        return self.function.constant(value, scalar_type(dtype))

    def apply(self, name: str, args: Sequence[Value], dtype: DType, result: DType) -> Value:
        """`dtype` is that of the last argument. Scalars mix freely with vectors."""
        if name == "select":
            return self.function.select(*args)
        if name == "cast":
            return self._cast(args[0], dtype, result)
        if name == "bitcast":
            return self.function.convert("bitcast", args[0], scalar_type(result))
        if name in ("eq", "lt", "le"):
            prefix = "o" if dtype.kind == "f" else "" if name == "eq" else _signedness(dtype)
            return self.function.compare(prefix + name, *args)
        return (
            self._float(name, args, dtype)
            if dtype.kind == "f"
            else self._integer(name, args, dtype)
        )

    def join(self, parts: Sequence[Value], dtype: DType) -> Value:
        """Packs integers side by side in one word, with the first in the lowest bits."""
        function, bits = self.function, 8 * dtype.itemsize
        kind = integer_type(bits * len(parts))
        word, *others = (function.convert("zext", part, kind) for part in parts)
        for number, part in enumerate(others, start=1):
            shifted = function.binary("shl", part, function.constant(number * bits, kind))
            word = function.binary("or", word, shifted)
        return word

    def _float(self, name: str, args: Sequence[Value], dtype: DType) -> Value:
        if name in _FLOAT_INSTRUCTIONS:
            return self.function.binary(_FLOAT_INSTRUCTIONS[name], *args)
        if name in _FLOAT_INTRINSICS:
            return self.function.uniform_intrinsic(_FLOAT_INTRINSICS[name], *args)
        if name == "neg":
            return self.function.emit("fneg", args, args[0].type)
        if name in ("max", "min"):
            return self._extreme("ogt" if name == "max" else "olt", *args)
        if name == "fmax":
            if (number := self.function.number_of(args[1])) is not None and not math.isnan(number):
                return self.greater(*args)
            lacks = self.function.compare("uno", args[1], args[1])
            return self.function.select(lacks, args[0], self.greater(*args))
        # The other primitives are named after their functions in the C library.
        return self._lane_by_lane(name + "f" * (dtype.itemsize == 4), args, dtype)

    def greater(self, a: Value, b: Value) -> Value:
        """`fmax` in one instruction, for a `b` that is not NaN."""
        return self.function.select(self.function.compare("ogt", a, b), a, b)

    def _extreme(self, predicate: str, a: Value, b: Value) -> Value:
        """`a > b ? a : b` is one instruction and keeps a NaN in `b`. One in `a` costs two more."""
        function = self.function
        if function.number_of(b) is not None:
            a, b = b, a
        picked = function.select(function.compare(predicate, a, b), a, b)
        if (number := function.number_of(a)) is not None and not math.isnan(number):
            return picked
        # In this order, AVX-512 makes the selection a mask of the first instruction.
        return function.select(function.compare("ord", a, a), picked, a)

    def _lane_by_lane(self, name: str, args: Sequence[Value], dtype: DType) -> Value:
        function, kind, lanes = self.function, scalar_type(dtype), lanes_of(*args)
        self.linkage.imported(name, [kind] * len(args), kind)
        if lanes is None:
            return function.call(name, args, kind)
        result = function.undefined(vector_type(kind, lanes))
        for lane in range(lanes):
            scalars = [x if lanes_of(x) is None else function.extract(x, lane) for x in args]
            result = function.insert(result, function.call(name, scalars, kind), lane)
        return result

    def _integer(self, name: str, args: Sequence[Value], dtype: DType) -> Value:
        function, signed = self.function, dtype.kind == "i"
        if name in _INTEGER_INSTRUCTIONS:
            return function.binary(_INTEGER_INSTRUCTIONS[name], *args)
        if name in ("max", "min"):
            return function.uniform_intrinsic(_signedness(dtype) + name, *args)
        if name in ("shl", "shr"):
            count = function.binary("and", args[1], self.literal(8 * dtype.itemsize - 1, dtype))
            shift = "shl" if name == "shl" else "ashr" if signed else "lshr"
            return function.binary(shift, args[0], count)
        if name in ("div", "rem"):
            return self._divide(name, args[0], args[1], dtype)
        negated = function.binary("sub", self.literal(0, dtype), args[0])
        if name == "neg":
            return negated
        return function.uniform_intrinsic("smax", args[0], negated) if signed else args[0]

    def _divide(self, name: str, a: Value, b: Value, dtype: DType) -> Value:
        """The processor traps on a divisor of 0, and of -1 under the lowest integer."""
        function, zero, one = self.function, self.literal(0, dtype), self.literal(1, dtype)
        by_zero = function.compare("eq", b, zero)
        divisor = function.select(by_zero, one, b)
        if dtype.kind == "i":
            by_minus_one = function.compare("eq", b, self.literal(-1, dtype))
            divisor = function.select(by_minus_one, one, divisor)
            a = function.select(by_minus_one, function.binary("sub", zero, a), a)
            instruction: str = "sdiv" if name == "div" else "srem"
        else:
            instruction = "udiv" if name == "div" else "urem"
        return function.select(by_zero, zero, function.binary(instruction, a, divisor))

    def _cast(self, value: Value, source: DType, target: DType) -> Value:
        function, kind = self.function, scalar_type(target)
        # Of the narrow types, `expand-math` leaves only f16, which registers hold as its bits.
        if source in WIDER:
            return function.convert("fpext", function.convert("bitcast", value, f16), kind)
        if target in WIDER:
            return function.convert("bitcast", function.convert("fptrunc", value, f16), kind)
        if scalar_type(source) == kind:
            return value
        if target.kind == "b":
            return function.compare(
                "une" if source.kind == "f" else "ne", value, self.literal(0, source)
            )
        number = function.number_of(value)
        if number is not None and source.kind == "u" and target.kind in "iu":
            # A constant needs no register to wait in while a loop runs.
            return self.literal(int(number) % 256**source.itemsize, target)
        if source.kind == "f" and target.kind != "f":
            result = vector_type(kind, lanes_of(value))
            name = f"fpto{_signedness(target)}i.sat"
            return function.intrinsic(name, [value], result, result, value.type)
        instruction: str
        if source.kind == "f":
            instruction = "fpext" if target.itemsize > source.itemsize else "fptrunc"
        elif target.kind == "f":
            instruction = "sitofp" if source.kind == "i" else "uitofp"
        elif target.itemsize < source.itemsize:
            instruction = "trunc"
        else:
            instruction = "sext" if source.kind == "i" else "zext"
        return function.convert(instruction, value, kind)


def _signedness(dtype: DType) -> str:
    return "s" if dtype.kind == "i" else "u"
