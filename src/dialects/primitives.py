"""The scalar functions that every formula is made of, and what each means in NumPy.

None of them traps or is undefined for any argument: `max` and `min` pass NaN on, integer
division by zero gives zero, and a float that an integer type cannot hold saturates.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nnopt.dialects.dtypes import (
    BOOL,
    F64,
    I32,
    NAMES,
    WIDER,
    Array,
    DType,
    Number,
    highest,
    kind_of,
    lowest,
    widened,
)
from nnopt.errors import ModelError

FLOATS, INTEGERS, NUMBERS, BITS, ANY = "f", "iu", "fiu", "iub", "fiub"
STORABLE = "fiubn"


@dataclass(frozen=True)
class Primitive:
    name: str
    arity: int
    kinds: str
    """The NumPy kind letters of the types that it accepts."""
    numpy: Callable[..., Array]
    compares: bool = False
    converts: bool = False
    """Whether the result's type is chosen by the user, and `numpy` takes it as well."""

    def result_dtype(self, operands: Sequence[DType], wanted: DType | None = None) -> DType:
        if len(operands) != self.arity:
            raise ModelError(f"{self.name} takes {self.arity} operands, not {len(operands)}")
        if self.name == "select":
            if operands[0] != BOOL:
                raise ModelError(f"the condition must be i1, not {NAMES[operands[0]]}")
            operands = operands[1:]
        if len(set(operands)) > 1:
            listed = " and ".join(NAMES[dtype] for dtype in dict.fromkeys(operands))
            raise ModelError(f"the operands must have one element type, but are {listed}")
        if kind_of(operands[0]) not in self.kinds:
            raise ModelError(f"{self.name} is not defined for {NAMES[operands[0]]}")
        if self.converts:
            assert wanted is not None
            if self.name == "bitcast" and (
                wanted.itemsize != operands[0].itemsize or wanted == BOOL
            ):
                raise ModelError("bitcast must keep the number of bits")
            return wanted
        return BOOL if self.compares else operands[0]


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _cast(x: Array, dtype: DType) -> Array:
    x = x.astype(widened(x.dtype), copy=False)
    if dtype in WIDER and widened(dtype).kind != "f":
        return _cast(x, I32).astype(dtype)
    if x.dtype.kind != "f" or dtype.kind not in INTEGERS:
        return x.astype(dtype)
    low, high = dtype.type(lowest(dtype)), dtype.type(highest(dtype))
    inside = np.where(np.isnan(x), 0, x).astype(dtype)
    return np.where(x <= float(low), low, np.where(x >= float(high), high, inside))


def _power(a: Array, b: Array) -> Array:
    """NumPy may take a square root for 0.5, which differs from C's pow at -inf and -0."""
    return np.asarray(np.power(np.where((b == 0.5) & (np.isinf(a) | (a == 0)), np.abs(a), a), b))


def _erf(x: Array) -> Array:
    values = np.fromiter(map(math.erf, x.ravel().tolist()), F64, x.size)
    return values.reshape(x.shape).astype(x.dtype)


def _shift(function: np.ufunc) -> Callable[[Array, Array], Array]:
    """The count wraps at the width of the type, as it does in hardware."""
    return lambda x, count: np.asarray(function(x, count & (8 * x.dtype.itemsize - 1)))


PRIMITIVES = {
    primitive.name: primitive
    for primitive in (
        Primitive("add", 2, NUMBERS, np.add),
        Primitive("sub", 2, NUMBERS, np.subtract),
        Primitive("mul", 2, NUMBERS, np.multiply),
        Primitive("div", 2, NUMBERS, _divide),
        Primitive("rem", 2, NUMBERS, np.fmod),
        Primitive("fma", 3, FLOATS, lambda a, b, c: a * b + c),
        Primitive("max", 2, ANY, np.maximum),
        Primitive("min", 2, ANY, np.minimum),
        Primitive("fmax", 2, FLOATS, np.fmax),
        Primitive("neg", 1, NUMBERS, np.negative),
        Primitive("abs", 1, NUMBERS, np.abs),
        Primitive("copysign", 2, FLOATS, np.copysign),
        Primitive("sqrt", 1, FLOATS, np.sqrt),
        Primitive("floor", 1, FLOATS, np.floor),
        Primitive("ceil", 1, FLOATS, np.ceil),
        Primitive("round", 1, FLOATS, np.rint),
        Primitive("exp", 1, FLOATS, np.exp),
        Primitive("log", 1, FLOATS, np.log),
        Primitive("tanh", 1, FLOATS, np.tanh),
        Primitive("erf", 1, FLOATS, _erf),
        Primitive("sin", 1, FLOATS, np.sin),
        Primitive("cos", 1, FLOATS, np.cos),
        Primitive("tan", 1, FLOATS, np.tan),
        Primitive("asin", 1, FLOATS, np.arcsin),
        Primitive("acos", 1, FLOATS, np.arccos),
        Primitive("atan", 1, FLOATS, np.arctan),
        Primitive("sinh", 1, FLOATS, np.sinh),
        Primitive("cosh", 1, FLOATS, np.cosh),
        Primitive("asinh", 1, FLOATS, np.arcsinh),
        Primitive("acosh", 1, FLOATS, np.arccosh),
        Primitive("atanh", 1, FLOATS, np.arctanh),
        Primitive("log1p", 1, FLOATS, np.log1p),
        Primitive("expm1", 1, FLOATS, np.expm1),
        Primitive("pow", 2, FLOATS, _power),
        Primitive("and", 2, BITS, np.bitwise_and),
        Primitive("or", 2, BITS, np.bitwise_or),
        Primitive("xor", 2, BITS, np.bitwise_xor),
        Primitive("shl", 2, INTEGERS, _shift(np.left_shift)),
        Primitive("shr", 2, INTEGERS, _shift(np.right_shift)),
        Primitive("eq", 2, ANY, np.equal, compares=True),
        Primitive("lt", 2, NUMBERS, np.less, compares=True),
        Primitive("le", 2, NUMBERS, np.less_equal, compares=True),
        Primitive("select", 3, STORABLE, np.where),
        Primitive("cast", 1, STORABLE, _cast, converts=True),
        Primitive("bitcast", 1, "fiun", lambda x, dtype: x.view(dtype), converts=True),
    )
}

TRANSCENDENTALS = frozenset(
    {"exp", "expm1", "log", "log1p", "pow", "erf"}
    | {f"{arc}{name}{h}" for arc in ("", "a") for name in ("sin", "cos", "tan") for h in ("", "h")}
)
"""The primitives that take tens of instructions, and whose results are not rounded exactly."""

REDUCTIONS: dict[str, Callable[[DType], Number]] = {
    "add": lambda dtype: 0,
    "mul": lambda dtype: 1,
    "max": lowest,
    "min": highest,
    "fmax": lowest,
}
"""The primitives that a reduction may combine with, and the value that each starts from."""
