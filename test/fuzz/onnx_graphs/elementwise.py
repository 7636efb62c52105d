"""Steps that work element by element. A step adds a few nodes to a draft, and gives a result."""

import math

import numpy as np
from draft import BOOL, F32, I64
from onnx import helper

FLOATS = (F32, F32, F32, F32, F32, np.dtype("float64"))
WIDE_INTEGERS = (I64, np.dtype("int32"))
INTEGERS = (*WIDE_INTEGERS, *map(np.dtype, ("int8", "uint8", "int16", "uint32", "uint64")))
NUMBERS = (*FLOATS, *WIDE_INTEGERS)

_UNARY = (
    *("Relu", "Neg", "Abs", "Sigmoid", "Tanh", "Exp", "Erf", "Sqrt", "Log", "Reciprocal", "Sin"),
    *("Floor", "Ceil", "Round", "Sign", "Softplus", "LeakyRelu", "Elu", "HardSigmoid", "HardSwish"),
)
_BINARY = ("Add", "Mul", "Sub", "Div", "Max", "Min")


def cast_to(g, x, dtype):
    return g.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


def unary(g, x=None):
    return g.op(g.choose.one_of(_UNARY), x or g.pick(dtypes=FLOATS))


def binary(g, x=None):
    x = x or g.pick(dtypes=FLOATS)
    return g.op(g.choose.one_of(_BINARY), *g.choose.shuffled([x, g.partner(x)]))


def outer_broadcast(g):
    """Each operand is stretched along an axis of the other."""
    x = g.pick(range(4), FLOATS)
    shape = [g.dimension(5) if size == 1 else g.choose.one_of([1, size]) for size in x.shape]
    return g.op(g.choose.one_of(_BINARY), x, g.operand([g.dimension(5), *shape], x.dtype))


def with_scalar(g, x=None):
    """The constants are those that rewrites look for."""
    x = x or g.pick(dtypes=FLOATS)
    kind = g.choose.one_of(("Mul", "Add", "Sub", "Div", "Pow"))
    number = g.constant(g.choose.one_of((1, 0, 2, 3, 0.5, -1)), x.dtype)
    return g.op(kind, *([x, number] if kind == "Pow" else g.choose.shuffled([x, number])))


def clip(g):
    x = g.pick(dtypes=NUMBERS)
    low, high = (g.constant(bound, x.dtype) for bound in g.choose.one_of([(0, 6), (-1, 1)]))
    return g.op("Clip", x, *g.choose.one_of([(low, high), (low,), (None, high)]))


def gelu(g):
    x = g.pick(dtypes=FLOATS)
    if g.choose.one_in(2):
        return g.op("Gelu", x, approximate=g.choose.one_of(("none", "tanh")))
    root, one, half = (g.constant(number, x.dtype) for number in (math.sqrt(2), 1, 0.5))
    gate = g.op("Add", g.op("Erf", g.op("Div", x, root)), one)
    first, second, third = g.choose.shuffled([x, gate, half])
    return g.op("Mul", g.op("Mul", first, second), third)


def select(g, x=None):
    x = x or g.pick(dtypes=NUMBERS)
    kind = g.choose.one_of(("Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal"))
    condition = g.offer(g.op(kind, x, g.partner(x)))
    if g.choose.one_in(3):
        condition = g.op(g.choose.one_of(("And", "Or", "Xor")), condition, g.partner(x, BOOL))
    return g.op("Where", condition, *g.choose.shuffled([x, g.partner(x)]))


def classify(g):
    return g.op(g.choose.one_of(("IsNaN", "IsInf")), g.pick(dtypes=FLOATS))


def cast(g):
    return cast_to(g, g.pick(), g.choose.one_of((*FLOATS, *INTEGERS, BOOL)))


def integer_arithmetic(g):
    """Divisors include zero, and -1 under the lowest integer."""
    x = g.pick(dtypes=INTEGERS)
    kind = g.choose.one_of((*_BINARY, "Div", "Mod", "Mod", "BitwiseAnd", "BitwiseXor"))
    attributes = {"fmod": g.choose.integer(0, 1)} if kind == "Mod" else {}
    return g.op(kind, *g.choose.shuffled([x, g.partner(x)]), **attributes)


def folded_operand(g):
    x = g.pick(dtypes=FLOATS)
    shape = [size if isinstance(size, int) else 1 for size in g.broadcastable(x.shape)]
    flipped = g.op("Transpose", g.new_constant(shape[::-1], x.dtype))
    return g.op(g.choose.one_of(_BINARY), x, g.choose.one_of((unary, with_scalar))(g, flipped))


STEPS = {
    unary: 8,
    binary: 10,
    outer_broadcast: 2,
    with_scalar: 3,
    clip: 1,
    gelu: 1,
    select: 2,
    classify: 1,
    cast: 3,
    integer_arithmetic: 4,
    folded_operand: 2,
}
"""How often each is taken."""
