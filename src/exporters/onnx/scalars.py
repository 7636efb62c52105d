"""The scalar primitives as ONNX nodes, from which any elementwise op follows by its formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nnopt.dialects import dtypes, formula
from nnopt.dialects.dtypes import BOOL, I32, I64, U32, U64, DType, highest, lowest, widened
from nnopt.dialects.formula import Literal, Scalar, apply
from nnopt.errors import UnsupportedError
from nnopt.exporters.onnx.writer import GraphWriter

_NODES = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "max", "min", "neg", "abs")},
    **{name: name.title() for name in ("sqrt", "floor", "ceil", "round", "exp", "log", "pow")},
    **{name: name.title() for name in ("sin", "cos", "tan", "asin", "acos", "atan", "erf")},
    **{name: name.title() for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
}
_LOGICAL = {"and": "And", "or": "Or", "xor": "Xor", "max": "Or", "min": "And"}
_BIT_CAST_OPSET = 26


def roomy(dtype: DType) -> DType:
    """A type that holds every value of `dtype`, and for which runtimes have most operators."""
    wide = widened(dtype)
    if wide.kind == "f" or wide.itemsize == 8:
        return wide
    return I64 if wide == U32 else I32


def write_formula(g: GraphWriter, root: Scalar, given: Mapping[Scalar, str]) -> str:
    """The formula on whole tensors, with each `given` node standing for one."""
    names = dict(given)
    for node in formula.nodes(root):
        if node in names:
            continue
        if isinstance(node, Literal):
            names[node] = g.constant(node.value, node.dtype)
        elif isinstance(node, formula.IndexValue) and not node.variables:
            names[node] = g.size(node.value)
        elif isinstance(node, formula.Apply):
            args = [names[arg] for arg in node.args]
            names[node] = _application(g, node, args)
        else:
            raise UnsupportedError("its formula is not made of primitives alone")
    return names[root]


def _application(g: GraphWriter, node: formula.Apply, args: Sequence[str]) -> str:
    function, dtype = node.function, node.args[-1].dtype
    if function in _FORMULAS:
        stand_ins = [Scalar(arg.dtype) for arg in node.args]
        given = dict(zip(stand_ins, args, strict=True))
        return write_formula(g, _FORMULAS[function](*stand_ins), given)
    if function == "cast":
        return _cast(g, args[0], dtype, node.dtype)
    if function == "bitcast":
        if {dtypes.kind_of(dtype), dtypes.kind_of(node.dtype)} <= {"i", "u"}:
            return g.cast(args[0], dtype, node.dtype)
        g.needs_opset(_BIT_CAST_OPSET)
        return g.node("BitCast", *args, to=g.element_type(node.dtype))
    return primitive(g, function, dtype, *args)


def primitive(g: GraphWriter, function: str, dtype: DType, *args: str) -> str:
    """A primitive on operands of `dtype` that has a node of its own in ONNX, or nearly."""
    if function == "select":
        return _select(g, dtype, *args)
    if function in ("shl", "shr"):
        return _shift(g, function, dtype, *args)
    if dtype == BOOL and function in _LOGICAL:
        return g.node(_LOGICAL[function], *args)
    if function in ("and", "or", "xor"):
        return g.node(f"Bitwise{function.title()}", *args)
    if function == "rem":
        return g.node("Mod", *args, fmod=1) if dtype.kind == "f" else _remainder(g, dtype, *args)
    if function == "neg" and dtype.kind == "u":
        return primitive(g, "sub", dtype, g.constant(0, dtype), *args)
    if function not in _NODES:
        raise UnsupportedError(f"ONNX has no operator for '{function}'")
    wide = roomy(dtype)
    result = g.node(_NODES[function], *(g.cast(arg, dtype, wide) for arg in args))
    return result if function in ("eq", "lt", "le") else g.cast(result, wide, dtype)


def _remainder(g: GraphWriter, dtype: DType, a: str, b: str) -> str:
    """Runtimes compute `Mod` with `fmod` in floats, which loses the low bits of large integers."""
    whole = primitive(g, "mul", dtype, primitive(g, "div", dtype, a, b), b)
    return primitive(g, "sub", dtype, a, whole)


def _select(g: GraphWriter, dtype: DType, condition: str, *options: str) -> str:
    wide = I64 if dtype == U64 else roomy(dtype)
    chosen = g.node("Where", condition, *(g.cast(option, dtype, wide) for option in options))
    return _cast(g, chosen, wide, dtype)


def _shift(g: GraphWriter, function: str, dtype: DType, x: str, count: str) -> str:
    """`BitShift` takes only unsigned types, and its count does not wrap."""
    unsigned = U64 if dtype.itemsize == 8 else U32
    count = g.node("BitwiseAnd", count, g.constant(8 * dtype.itemsize - 1, dtype))

    def shifted(value: str) -> str:
        operands = (g.cast(operand, dtype, unsigned) for operand in (value, count))
        moved = g.node("BitShift", *operands, direction="LEFT" if function == "shl" else "RIGHT")
        return g.cast(moved, unsigned, dtype)

    if function == "shl" or dtype.kind == "u":
        return shifted(x)
    is_negative = primitive(g, "lt", dtype, x, g.constant(0, dtype))
    signs = primitive(g, "neg", dtype, g.cast(is_negative, BOOL, dtype))
    return g.node("BitwiseXor", shifted(g.node("BitwiseXor", x, signs)), signs)


def _cast(g: GraphWriter, x: str, source: DType, target: DType) -> str:
    """Cast as `nn` does: saturating into integers, unlike ONNX, and never into floats."""
    if source != target and target.name.startswith("float8"):
        return g.node("Cast", x, to=g.element_type(target), saturate=0)
    if widened(source).kind != "f" or widened(target).kind not in "iu":
        return g.cast(x, source, target)
    real, whole = widened(source), I32 if target in dtypes.WIDER else target
    x, top = g.cast(x, source, real), real.type(highest(whole))
    overflows = int(top) > highest(whole)
    limits = lowest(whole), np.nextafter(top, real.type(0)) if overflows else top
    number = g.node("Where", g.node("IsNaN", x), g.constant(0, real), x)
    result = g.cast(g.node("Clip", number, *(g.constant(n, real) for n in limits)), real, whole)
    if overflows:
        too_large = g.node("GreaterOrEqual", x, g.constant(top, real))
        result = _select(g, whole, too_large, g.constant(highest(whole), whole), result)
    return g.cast(result, whole, target)


def _log1p(x: Scalar) -> Scalar:
    """Kahan's form: the rounding of 1 + x cancels between the logarithm and the divisor."""
    u = 1 + x
    small = apply("select", apply("eq", u, 1), x, apply("log", u) * x / (u - 1))
    return apply("select", abs(x) < 0.5, small, apply("log", u))


def _expm1(x: Scalar) -> Scalar:
    u = apply("exp", x)
    small = apply("select", apply("eq", u, 1), x, (u - 1) * x / apply("log", u))
    return apply("select", abs(x) < 0.5, small, u - 1)


def _fmax(a: Scalar, b: Scalar) -> Scalar:
    return apply("select", apply("and", apply("eq", a, a), apply("xor", a < b, True)), a, b)


_FORMULAS: dict[str, Callable[..., Scalar]] = {
    "fma": lambda a, b, c: a * b + c,
    "log1p": _log1p,
    "expm1": _expm1,
    "fmax": _fmax,
    "copysign": lambda a, b: apply("select", b + 1 / b < 0, -abs(a), abs(a)),
}
"""The primitives that ONNX lacks, in terms of the others."""
