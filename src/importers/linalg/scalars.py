"""The ops of `arith`, `math` and `affine` as formulas.

MLIR's integers have no sign, and are held here as signed ones. Where upstream leaves a result
undefined, as for a division by zero, it is that of our primitive.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import BOOL, BY_NAME, I64, NAMES, U8, WIDER, DType, Number, widened
from nnopt.dialects.formula import Apply, Literal, Scalar, apply, index_value
from nnopt.dialects.index import Index
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.linalg.sizes import as_index
from nnopt.importers.linalg.tree import Op

Convert = Callable[[Op, Sequence[Scalar]], Sequence[Scalar]]

SCALAR_OPS: dict[str, Convert] = {}


@dataclass(frozen=True, eq=False)
class _Narrowed(Apply):
    """The result of arithmetic on a narrow float. Further arithmetic reads it unrounded."""


def literal(value: Number, dtype: DType) -> Scalar:
    wide = Literal(widened(dtype), value)
    return wide if dtype == wide.dtype else _Narrowed(dtype, "cast", (wide,))


def signed(x: Scalar) -> Scalar:
    """Give a value in a type that has arithmetic. An i1 that is set is -1."""
    if x.dtype == BOOL:
        return -x.cast(BY_NAME["i8"])
    return x.args[0] if isinstance(x, _Narrowed) else x.cast(widened(x.dtype))


def unsigned(x: Scalar) -> Scalar:
    if x.dtype == BOOL:
        return x.cast(U8)
    if widened(x.dtype).kind != "i":
        return signed(x)
    return signed(x.cast(BY_NAME[f"u{NAMES[x.dtype]}"]))


def narrowed(x: Scalar, dtype: DType) -> Scalar:
    """Give a result its type. Integers keep their low bits."""
    if dtype == BOOL != x.dtype:
        whole = x.cast(I64) if x.dtype.kind == "f" else x
        return apply("and", whole, 1).cast(BOOL)
    is_rounded = dtype in WIDER and x.dtype == widened(dtype) and x.dtype.kind == "f"
    return _Narrowed(dtype, "cast", (x,)) if is_rounded else x.cast(dtype)


def convert(x: Scalar, dtype: DType, is_signed: bool = True) -> Scalar:
    """Convert a value as any of arith's casts does. A narrow float is rounded first."""
    if x.dtype == dtype:
        return x
    if isinstance(x, _Narrowed) and not isinstance(x.args[0], Literal):
        x = x.args[0].cast(x.dtype)
    wide = signed(x) if is_signed else unsigned(x)
    if wide.dtype.kind == "f" and widened(dtype).kind == "i" and not is_signed:
        wide = wide.cast(BY_NAME[f"u{NAMES[dtype]}"])
    return narrowed(wide, dtype) if dtype == BOOL else wide.cast(dtype)


def compute(name: str, *args: Scalar) -> Scalar:
    """Apply an op that has no attributes."""
    return SCALAR_OPS[name](Op(name, 0), args)[0]


def _arithmetic(
    name: str,
    arity: int,
    function: Callable[..., Scalar],
    view: Callable[[Scalar], Scalar] = signed,
) -> None:
    def convert_op(op: Op, args: Sequence[Scalar]) -> list[Scalar]:
        _require_count(args, arity)
        result = function(*map(view, args))
        return [result if result.dtype == BOOL else narrowed(result, args[0].dtype)]

    SCALAR_OPS[name] = convert_op


def _special(arity: int | None, *names: str) -> Callable[[Callable[..., object]], None]:
    """Register a function of the op and its operands as they are."""

    def register(function: Callable[..., object]) -> None:
        def convert_op(op: Op, args: Sequence[Scalar]) -> Sequence[Scalar]:
            _require_count(args, len(args) if arity is None else arity)
            results = function(op, *args)
            assert isinstance(results, Scalar | tuple)
            return results if isinstance(results, tuple) else [results]

        SCALAR_OPS.update(dict.fromkeys(names, convert_op))

    return register


def _require_count(args: Sequence[Scalar], count: int) -> None:
    if len(args) != count:
        raise ModelError(f"it takes {count} operands, not {len(args)}")


def _not(x: Scalar) -> Scalar:
    return apply("xor", x, True)


def _select(condition: Scalar, a: Scalar | Number, b: Scalar) -> Scalar:
    return apply("select", condition, a, b)


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    whole, divisor = as_index(a), as_index(b)
    if whole is not None and divisor is not None and index.at_most(1, divisor):
        return index_value(whole // divisor, a.dtype)
    rest = apply("rem", a, b)
    is_rounded_up = apply("and", _not(apply("eq", rest, 0)), apply("xor", rest < 0, b < 0))
    return a / b - is_rounded_up.cast(a.dtype)


def _ceil_divide(a: Scalar, b: Scalar) -> Scalar:
    whole, divisor = as_index(a), as_index(b)
    if whole is not None and divisor is not None and index.at_most(1, divisor):
        return index_value(index.ceil_div(whole, divisor), a.dtype)
    return _floor_divide(a, b) + _not(apply("eq", apply("rem", a, b), 0)).cast(a.dtype)


def _round_half_away(x: Scalar) -> Scalar:
    whole = apply("floor", abs(x))
    return apply("copysign", _select(abs(x) - whole >= 0.5, whole + 1, whole), x)


def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    """Square and multiply. A negative exponent gives 0, unless the base is 1 or -1."""
    result: Scalar = Literal(base.dtype, 1)
    square = base
    for bit in range(8 * base.dtype.itemsize - 1):
        is_set = apply("and", apply("shr", exponent, bit), 1).cast(BOOL)
        result, square = _select(is_set, result * square, result), square * square
    return _select(apply("and", exponent < 0, _not(apply("eq", abs(base), 1))), 0, result)


def _count_bits(x: Scalar) -> Scalar:
    bits = (apply("and", apply("shr", x, bit), 1) for bit in range(8 * x.dtype.itemsize))
    return reduce(operator.add, bits)


def _logarithm(base: int, x: Scalar) -> Scalar:
    """The result is exact at a power of the base, because models round it to count digits."""
    rough = apply("log", x) / math.log(base)
    whole = apply("round", rough if base == 2 else apply("max", rough, 0))
    return _select(apply("eq", apply("pow", base, whole), x), whole, rough)


def _cube_root(x: Scalar) -> Scalar:
    """The result is exact at the cube of an integer."""
    rough = apply("copysign", apply("pow", abs(x), 1 / 3), x)
    whole = apply("round", rough)
    return _select(apply("eq", whole * whole * whole, x), whole, rough)


_UNARY = {
    **{f"math.{name}": name for name in ("sqrt", "floor", "ceil", "exp", "log", "log1p", "expm1")},
    **{f"math.{name}": name for name in ("sin", "cos", "tan", "asin", "acos", "atan", "erf")},
    **{f"math.{name}": name for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    "arith.negf": "neg",
    "math.absf": "abs",
    "math.absi": "abs",
    "math.roundeven": "round",
}
_BINARY = {
    **{f"arith.{name}{kind}": name for name in ("add", "sub", "mul") for kind in "fi"},
    **{f"arith.{name}{kind}": name for name in ("div", "rem") for kind in ("f", "si")},
    **{f"arith.{name}{kind}": name for name in ("max", "min") for kind in ("imumf", "si")},
    "arith.shli": "shl",
    "arith.shrsi": "shr",
    "arith.maxnumf": "fmax",
    "math.powf": "pow",
    "math.copysign": "copysign",
}
for _name, _primitive in _UNARY.items():
    _arithmetic(_name, 1, partial(apply, _primitive))
for _name, _primitive in _BINARY.items():
    _arithmetic(_name, 2, partial(apply, _primitive))
for _primitive in ("div", "rem", "max", "min", "shr"):
    _arithmetic(f"arith.{_primitive}ui", 2, partial(apply, _primitive), unsigned)
for _primitive in ("and", "or", "xor"):
    _arithmetic(
        f"arith.{_primitive}i",
        2,
        partial(apply, _primitive),
        lambda x: x if x.dtype == BOOL else signed(x),
    )

_arithmetic("arith.minnumf", 2, lambda a, b: -apply("fmax", -a, -b))
_arithmetic("arith.floordivsi", 2, _floor_divide)
_arithmetic("arith.ceildivsi", 2, _ceil_divide)
_arithmetic("arith.ceildivui", 2, _ceil_divide, unsigned)
_arithmetic("math.fma", 3, partial(apply, "fma"))
_arithmetic("math.rsqrt", 1, lambda x: 1 / apply("sqrt", x))
_arithmetic("math.cbrt", 1, _cube_root)
_arithmetic("math.exp2", 1, lambda x: apply("pow", 2.0, x))
_arithmetic("math.log2", 1, partial(_logarithm, 2))
_arithmetic("math.log10", 1, partial(_logarithm, 10))
_arithmetic("math.erfc", 1, nn.erfc)
_arithmetic("math.round", 1, _round_half_away)
_arithmetic("math.trunc", 1, lambda x: _select(x < 0, apply("ceil", x), apply("floor", x)))
_arithmetic("math.clampf", 3, lambda x, low, high: apply("min", apply("max", x, low), high))
_arithmetic("math.fpowi", 2, lambda x, n: apply("pow", x, n.cast(x.dtype)))
_arithmetic("math.ipowi", 2, _integer_power)
_arithmetic("math.ctpop", 1, _count_bits, unsigned)
_arithmetic("math.isnan", 1, lambda x: _not(apply("eq", x, x)))
_arithmetic("math.isinf", 1, lambda x: apply("eq", abs(x), math.inf))
_arithmetic("math.isfinite", 1, lambda x: abs(x) < math.inf)


@_special(1, "math.ctlz", "math.cttz")
def _count_zeros(op: Op, x: Scalar) -> Scalar:
    """Copy each set bit into all those behind it, and count the bits that stay clear."""
    width, bits = int(NAMES[x.dtype].lstrip("ui")), unsigned(x)
    if op.name == "math.cttz":
        bits = unsigned(narrowed(apply("or", bits, -bits), x.dtype))
    else:
        for step in range(int(math.log2(width))):
            bits = apply("or", bits, apply("shr", bits, 1 << step))
    return narrowed(width - _count_bits(bits), x.dtype)


@partial(_arithmetic, "math.atan2", 2)
def _atan2(y: Scalar, x: Scalar) -> Scalar:
    both_infinite = apply("eq", apply("min", abs(x), abs(y)), math.inf)
    slope = _select(apply("eq", y + abs(x) * 0, 0), 0, abs(y / x))
    angle = apply("atan", _select(both_infinite, 1, slope))
    is_left = apply("copysign", 1, x) < 0
    return apply("copysign", _select(is_left, math.pi - angle, angle), y)


@_special(3, "arith.select")
def _select_op(op: Op, condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """A choice between a float and the bound that it was compared with is `max` or `min`.

    Graph passes keep the operands of a comparison exact, which would rule out Winograd.
    """
    test, first, second = condition, a, b
    if isinstance(test, Apply) and test.function == "xor" and _number(test.args[1]) is True:
        test, first, second = test.args[0], b, a
    is_order = isinstance(test, Apply) and test.function in ("lt", "le")
    # A NaN fails the test. It must come out, so the other choice has to be the bound.
    if (
        is_order
        and a.dtype.kind == "f"
        and (bound := _number(first)) is not None
        and bound == bound
    ):
        for function, (limit, x) in (("min", test.children), ("max", test.children[::-1])):
            if x is second and _number(limit) == bound:
                return apply(function, second, first)
    return _select(condition, a, b)


def _number(x: Scalar) -> Number | None:
    return x.value if isinstance(x, Literal) else None


def _result_dtype(op: Op) -> DType:
    if not op.types:
        raise ModelError("the type of its result is missing")
    return op.types[0].dtype


@_special(1, *(f"arith.{x}" for x in ("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi")))
def _signed_cast(op: Op, x: Scalar) -> Scalar:
    if op.integers("roundingmode", [0]) != [0]:
        raise UnsupportedError("only rounding to the nearest even is supported")
    return convert(x, _result_dtype(op))


SCALAR_OPS["arith.index_cast"] = SCALAR_OPS["arith.extsi"]


@_special(1, "arith.extui", "arith.uitofp", "arith.fptoui", "arith.index_castui")
def _unsigned_cast(op: Op, x: Scalar) -> Scalar:
    return convert(x, _result_dtype(op), is_signed=False)


@_special(1, "arith.bitcast", "tensor.bitcast", "builtin.unrealized_conversion_cast")
def _bitcast(op: Op, x: Scalar) -> Scalar:
    dtype = _result_dtype(op)
    is_integer = {widened(x.dtype).kind, widened(dtype).kind} <= {"i", "u"}
    if x.dtype == dtype or (is_integer and NAMES[x.dtype].lstrip("u") == NAMES[dtype].lstrip("u")):
        return x.cast(dtype)
    if op.name.startswith("builtin"):
        raise UnsupportedError("it may only change whether an integer has a sign")
    return apply("bitcast", x, dtype=dtype)


@_special(2, "arith.mulsi_extended", "arith.mului_extended")
def _wide_product(op: Op, a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    if a.dtype.itemsize == 8 or a.dtype in WIDER or a.dtype == BOOL:
        raise UnsupportedError("it is supported for i8, i16 and i32")
    view = signed if "mulsi" in op.name else unsigned
    product = view(a).cast(I64) * view(b).cast(I64)
    return product.cast(a.dtype), apply("shr", product, 8 * a.dtype.itemsize).cast(a.dtype)


@_special(2, "arith.addui_extended")
def _sum_and_carry(op: Op, a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    total = compute("arith.addi", a, b)
    return total, unsigned(total) < unsigned(a)


_ORDERS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "eq": partial(apply, "eq"),
    **{name: getattr(operator, name) for name in ("gt", "ge", "lt", "le")},
}
_INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_ORDERED = ("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord")
_NEGATED = {"ueq": "one", "ugt": "ole", "uge": "olt", "ult": "oge", "ule": "ogt", "une": "oeq"}
_NEGATED |= {"uno": "ord", "true": "false"}


def _predicate(op: Op, names: Sequence[str]) -> str:
    """The generic form gives a predicate's number."""
    given = op["predicate"]
    name = (
        given if isinstance(given, str) else dict(enumerate(names)).get(*op.integers("predicate"))
    )
    if name not in names:
        raise ModelError("its predicate does not exist")
    return str(name)


@_special(2, "arith.cmpi")
def _compare_integers(op: Op, a: Scalar, b: Scalar) -> Scalar:
    name = _predicate(op, _INTEGER_PREDICATES)
    view = unsigned if name[0] == "u" else signed
    holds = _ORDERS[name[-2:].replace("ne", "eq")](view(a), view(b))
    return _not(holds) if name == "ne" else holds


@_special(2, "arith.cmpf")
def _compare_floats(op: Op, a: Scalar, b: Scalar) -> Scalar:
    name = _predicate(op, [*_ORDERED, *_NEGATED])
    a, b = (x.cast(widened(x.dtype)) for x in (a, b))
    match _NEGATED.get(name, name):
        case "false":
            holds: Scalar = Literal(BOOL, False)
        case "one":
            holds = apply("or", a < b, b < a)
        case "ord":
            holds = apply("and", apply("eq", a, a), apply("eq", b, b))
        case ordered:
            holds = _ORDERS[ordered[1:]](a, b)
    return _not(holds) if name in _NEGATED else holds


@_special(None, "affine.apply", "affine.min", "affine.max")
def _affine(op: Op, *args: Scalar) -> Scalar:
    _require_count(args, op["map"].inputs)

    values = (affine_value(result, args) for result in op["map"].results)
    return reduce(partial(apply, op.name[-3:]), values)


def affine_value(expression: Index, args: Sequence[Scalar]) -> Scalar:
    """Evaluate an expression in `d0`, `d1` and so on, whose values may be data."""

    def atom_value(atom: index.Atom) -> Scalar:
        if atom.kind == "symbol":
            return index_value(index.symbol(atom.name))
        if atom.kind == "variable":
            return args[int(atom.name[1:])]
        values = [affine_value(arg, args) for arg in atom.args]
        if atom.kind in ("min", "max"):
            return reduce(partial(apply, atom.kind), values)
        quotient = _floor_divide(*values)
        return quotient if atom.kind == "floordiv" else values[0] - values[1] * quotient

    if (atom := index.as_atom(expression)) is not None:
        return atom_value(atom)
    found: Scalar | int = index.interpret(expression, atom_value)
    return found if isinstance(found, Scalar) else Literal(I64, found)
