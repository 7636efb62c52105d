"""The scalar primitives as ops of `arith` and `math`.

Upstream leaves some results undefined where ours are not, so those cases get guards: division by
zero, shifts past the width, and floats that an integer cannot hold.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnopt.dialects.dtypes import BOOL, I32, NAMES, WIDER, DType, highest, lowest, widened
from nnopt.dialects.formula import Apply, Literal, Scalar, apply
from nnopt.errors import UnsupportedError
from nnopt.exporters.linalg.writer import Writer, signless

_OF_FLOATS = {
    **{name: f"arith.{name}f" for name in ("add", "sub", "mul", "div", "rem", "neg")},
    "max": "arith.maximumf",
    "min": "arith.minimumf",
    "fmax": "arith.maxnumf",
    "abs": "math.absf",
    "pow": "math.powf",
    "round": "math.roundeven",
}
"""Every other primitive on floats has its own name in `math`."""

_SIGNLESS = ("add", "sub", "mul", "and", "or", "xor", "shl")


def guarded(node: Apply) -> Scalar | None:
    """Rewrite a primitive that upstream does not define everywhere, in terms of unguarded ones."""
    a, b, dtype = node.args[0], node.args[-1], node.dtype
    if isinstance(node, _Unguarded):
        return None
    if node.function == "cast":
        return _saturating_cast(a, dtype)
    if dtype.kind not in "iu":
        return None
    number = int(b.value) if isinstance(b, Literal) else None
    match node.function:
        case "neg":
            return 0 - a
        case "abs" if dtype.kind == "u":
            return a
        case "shl" | "shr":
            mask = 8 * dtype.itemsize - 1
            count = apply("and", b, mask) if number is None else Literal(dtype, number & mask)
            return _Unguarded(dtype, node.function, (a, count))
        case "div" | "rem" if number in (None, 0, -1):
            is_zero = apply("eq", b, 0)
            is_trap = is_zero if dtype.kind == "u" else apply("or", is_zero, apply("eq", b, -1))
            result = _Unguarded(dtype, node.function, (a, apply("select", is_trap, 1, b)))
            # A remainder by 1 is 0, as it should be. A quotient by 0 or -1 is the product.
            return result if node.function == "rem" else apply("select", is_trap, a * b, result)
    return None


class _Unguarded(Apply):
    """A primitive whose operands are known to be harmless."""


def _saturating_cast(x: Scalar, dtype: DType) -> Scalar | None:
    source = x.dtype
    if source in WIDER and dtype != widened(source):
        return x.cast(widened(source)).cast(dtype)
    if dtype == BOOL:
        return apply("xor", apply("eq", x, 0), True)
    if source.kind != "f" or source in WIDER or widened(dtype).kind == "f":
        return None
    if dtype in WIDER:
        return x.cast(I32).cast(dtype)
    low, high = lowest(dtype), highest(dtype)
    top = source.type(high)
    overflows = int(top) > high
    inside = apply(
        "min", apply("max", x, float(low)), float(np.nextafter(top, 0) if overflows else top)
    )
    whole: Scalar = _Unguarded(dtype, "cast", (apply("select", apply("eq", x, x), inside, 0.0),))
    return apply("select", x >= float(top), high, whole) if overflows else whole


def write_primitive(w: Writer, node: Apply, args: Sequence[str]) -> str:
    function, dtype = node.function, node.args[-1].dtype
    operands = f"{', '.join(args)} : {signless(dtype)}"
    sign = "s" if dtype.kind == "i" else "u"
    if function in ("cast", "bitcast"):
        if signless(dtype) == signless(node.dtype):
            return args[0]
        name = "bitcast" if function == "bitcast" else _cast_name(dtype, node.dtype)
        return w.scalar(f"arith.{name} {operands} to {signless(node.dtype)}")
    if function == "select":
        name = "arith.select"
    elif function in ("eq", "lt", "le") and dtype.kind == "f":
        name = f"arith.cmpf o{function},"
    elif function in ("eq", "lt", "le"):
        name = f"arith.cmpi {function if function == 'eq' else sign + function},"
    elif dtype.kind == "f":
        name = _OF_FLOATS.get(function, f"math.{function}")
    elif dtype == BOOL and function in ("max", "min"):
        name = "arith.ori" if function == "max" else "arith.andi"
    else:
        name = (
            "math.absi"
            if function == "abs"
            else f"arith.{function}{sign * (function not in _SIGNLESS)}i"
        )
    return w.scalar(f"{name} {operands}")


def _cast_name(source: DType, target: DType) -> str:
    if NAMES[target] == "f8E8M0FNU":
        raise UnsupportedError("upstream does not say how a cast to f8E8M0FNU rounds")
    kinds = widened(source).kind + widened(target).kind
    sign = "s" if "i" in kinds[: 1 + (kinds[0] == "f")] else "u"
    if kinds == "ff":
        return "extf" if source.itemsize < target.itemsize else "truncf"
    if "f" in kinds:
        return f"fpto{sign}i" if kinds[0] == "f" else f"{sign}itofp"
    return f"ext{sign}i" if int(signless(source)[1:]) < int(signless(target)[1:]) else "trunci"
