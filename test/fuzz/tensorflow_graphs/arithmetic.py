"""Steps that add elementwise ops and reductions."""

import numpy as np
from draft import BOOL, F32, I64

I32 = np.dtype("int32")
NUMBERS = (F32, F32, I32, I64)

_BOUNDED = ("Tanh", "Sigmoid", "Softsign", "Erf", "Erfc", "Sin", "Cos", "Atan", "Relu6")
_UNBOUNDED = ("Relu", "Elu", "Selu", "Softplus", "LeakyRelu", "Neg", "Abs", "Square", "Asinh")
_TAKE_FEATURES = ("Softsign", "Relu6", "Relu", "Elu", "Selu", "Softplus", "LeakyRelu")


def unary(g, x=None):
    x = x or g.pick(dtypes=[F32])
    op = g.choose.one_of(_BOUNDED + _UNBOUNDED + ("Floor", "Ceil", "Round", "Sign"))
    return g.op(op, **{"features" if op in _TAKE_FEATURES else "x": x})


def positive(g, x):
    return g.op("AddV2", x=g.exact("Abs", x=x), y=g.constant(0.5, F32))


def of_positive(g):
    op = g.choose.one_of(["Sqrt", "Rsqrt", "Log", "Log1p", "Reciprocal"])
    return g.op(op, x=positive(g, g.pick(dtypes=[F32])))


def binary(g, x=None):
    x = x or g.pick(dtypes=NUMBERS)
    op = g.choose.one_of(["AddV2", "Sub", "Mul", "Maximum", "Minimum", "SquaredDifference"])
    first, second = g.choose.shuffled([x, g.partner(x)])
    return g.op(op, x=first, y=second)


def divide(g):
    x = g.pick(dtypes=NUMBERS)
    if x.dtype == F32:
        op = g.choose.one_of(["RealDiv", "DivNoNan"])
        return g.op(op, x=x, y=positive(g, g.partner(x)))
    op = g.choose.one_of(["FloorDiv", "FloorMod", "TruncateDiv", "TruncateMod"])
    return g.op(op, x=x, y=g.constant(g.choose.one_of([2, 3, -3, 7, -8]), x.dtype))


def compare(g, x=None):
    x = x or g.pick(dtypes=NUMBERS)
    op = g.choose.one_of(["Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"])
    return g.op(op, x=x, y=g.partner(x))


def select(g, x=None):
    x = x or g.pick(dtypes=NUMBERS)
    condition = compare(g, x) if g.choose.one_in(2) else g.partner(x, BOOL)
    return g.exact("SelectV2", condition=condition, t=x, e=g.partner(x))


def cast(g):
    x = g.pick(dtypes=[I32, I64, BOOL])
    return g.op("Cast", x=x, DstT=g.choose.one_of([F32, I32, I64, BOOL]))


def reduce(g):
    x = g.pick(range(1, 6), NUMBERS, filled=True)
    op = g.choose.one_of(["Sum", "Max", "Min", *["Mean"] * (x.dtype == F32)])
    axes = [axis - x.rank * g.choose.one_in(3) for axis in g.choose.some_of(range(x.rank))]
    return g.op(op, input=x, axis=g.constant(axes, I32), keep_dims=g.choose.one_in(2))


def locate(g):
    x = g.pick(range(1, 5), [F32], filled=True)
    op, kind = g.choose.one_of(["ArgMax", "ArgMin"]), g.choose.one_of([I64, I32])
    return g.op(op, input=x, dimension=g.axis(x), output_type=kind)


def cumulate(g):
    x = g.pick(range(1, 5), NUMBERS, filled=True)
    return g.op(
        "Cumsum", x=x, axis=g.axis(x), exclusive=g.choose.one_in(2), reverse=g.choose.one_in(2)
    )


def softmax(g):
    x = g.pick(range(1, 5), [F32], filled=True)
    return g.op(g.choose.one_of(["Softmax", "LogSoftmax"]), logits=x)


STEPS = {unary: 4, of_positive: 1, binary: 5, divide: 2, compare: 1, select: 2, cast: 1}
STEPS |= {reduce: 3, locate: 1, cumulate: 1, softmax: 1}
