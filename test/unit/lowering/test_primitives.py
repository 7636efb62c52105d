"""Every scalar primitive, compiled on scalars, on vectors and for GPUs, against NumPy.

The narrow types have no arithmetic, and their conversions are in `test_narrow_types.py`.
"""

import itertools
import math
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from gpu_engines import GPU_ENGINES
from ir_text import parse

import nnopt
from nnopt.dialects.dtypes import NAMES, WIDER
from nnopt.dialects.primitives import PRIMITIVES


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [
            0,
            0.5,
            1,
            1.5,
            2.5,
            7,
            128,
            255.9,
            2**31,
            2**63,
            2**64,
            info.tiny,
            info.max,
            np.inf,
        ]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    info = np.iinfo(dtype)
    values = [0, 1, 2, 7, 100, -1, -2, -7, info.bits, info.min, info.min + 1, info.max]
    return np.array([value for value in values if value >= info.min], dtype)


def exactly(function):
    """A function on Python's unbounded integers, whose result wraps around."""

    def wrapped(a, b):
        bits = 8 * a.itemsize
        results = [
            function(x, y, bits) % 2**bits for x, y in zip(a.tolist(), b.tolist(), strict=True)
        ]
        return np.array(results, f"u{a.itemsize}").view(a.dtype)

    return wrapped


def quotient(a, b):
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def in_float64(function):
    return lambda *args: function(*(x.astype(float) for x in args)).astype(args[0].dtype)


ORDER = {"max": np.maximum, "min": np.minimum, "eq": np.equal}
ORDER["select"] = lambda a, b: np.where(a == b, b, a)
BITS = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
NUMBERS = ORDER | {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}
NUMBERS |= {"abs": np.abs, "lt": np.less, "le": np.less_equal}
INTEGERS = (
    NUMBERS
    | BITS
    | {
        "div": exactly(lambda a, b, bits: quotient(a, b)),
        "rem": exactly(lambda a, b, bits: a - b * quotient(a, b) if b else 0),
        "shl": exactly(lambda a, b, bits: a << b % bits),
        "shr": exactly(lambda a, b, bits: a >> b % bits),
    }
)
ROUNDED = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf)}
ROUNDED |= {"sin": np.sin, "cos": np.cos, "pow": np.power, "tan": np.tan}
ROUNDED |= {"asin": np.arcsin, "acos": np.arccos, "atan": np.arctan}
ROUNDED |= {"sinh": np.sinh, "cosh": np.cosh, "log1p": np.log1p, "expm1": np.expm1}
ROUNDED |= {"asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh}
FLOATS = NUMBERS | {name: in_float64(function) for name, function in ROUNDED.items()}
FLOATS |= {"div": np.divide, "rem": np.fmod, "copysign": np.copysign, "sqrt": np.sqrt}
FLOATS |= {"floor": np.floor, "ceil": np.ceil, "round": np.rint}
FLOATS |= {"fmax": np.fmax}
REFERENCES = {"b": ORDER | BITS, "i": INTEGERS, "u": INTEGERS, "f": FLOATS}
OPERANDS = {"select": "%same, %b, %a"}

WIDE = [dtype for dtype in NAMES if dtype not in WIDER]

FORMS = ["scalar", "vector", *GPU_ENGINES]


def typed_form(dtype, form):
    """A GPU's compiler takes long, so the default suite gives it one type of each kind."""
    quick = form not in GPU_ENGINES or NAMES[dtype] in ("i1", "i8", "ui64", "f32")
    marks = () if quick else pytest.mark.slow
    return pytest.param(dtype, form, id=f"{form}-{NAMES[dtype]}", marks=marks)


every_form = pytest.mark.parametrize("form", FORMS)
every_type_and_form = pytest.mark.parametrize(
    ("dtype", "form"), [typed_form(dtype, form) for dtype in WIDE for form in FORMS]
)


def computed(expressions, a, b, form):
    """The values of `loop.compute` ops, given as pairs of their text and their type."""
    size, name, at = len(a), NAMES[a.dtype], "8 * strip + lane"
    kind = "vector 8" if form == "vector" else ""
    results = [f"%out{n}: {NAMES[dtype]}[{size}]" for n, (_, dtype) in enumerate(expressions)]
    buffers = [f"%x: {name}[{size}]", f"%y: {name}[{size}]", *results]
    body = "\n".join(
        f"%r{n} = loop.compute {text} : {NAMES[dtype]} loop.store %r{n}, %out{n}[{at}]"
        for n, (text, dtype) in enumerate(expressions)
    )
    outputs = ", ".join(f'"{n}"' for n in range(len(results)))
    module = parse(f"""
        loop.kernel @k({", ".join(buffers)}) {{
          %one = loop.literal 1 : {name}
          loop.for [strip < {-(-size // 8)}, lane < min(8, {size} - 8 * strip) {kind}] {{
            %a = loop.load %x[{at}]
            %b = loop.load %y[{at}]
            %same = loop.compute eq %a, %b : i1
            {body}
          }}
        }}
        loop.program @main({", ".join(buffers)}) inputs ["a", "b"] outputs [{outputs}] {{
          loop.call @k({", ".join(buffer.partition(":")[0] for buffer in buffers)})
        }}""")
    engine = GPU_ENGINES.get(form, partial(nnopt.compile, opt_level=0, threads=1))
    return engine(module).run({"a": a, "b": b}).values()


def test_every_primitive_has_a_reference():
    assert {*FLOATS, *INTEGERS, "fma", "cast", "bitcast"} == {*PRIMITIVES}


@every_type_and_form
def test_arithmetic(dtype, form):
    a, b = np.array(list(itertools.product(edge_values(dtype), repeat=2)), dtype).T.copy()
    expected, expressions = {}, []
    for name, reference in REFERENCES[dtype.kind].items():
        unary = PRIMITIVES[name].arity == 1
        with np.errstate(all="ignore"):
            expected[name] = reference(a) if unary else reference(a, b)
        operands = OPERANDS.get(name, "%a" if unary else "%a, %b")
        expressions.append((f"{name} {operands}", expected[name].dtype))
    for (name, wanted), y in zip(expected.items(), computed(expressions, a, b, form), strict=True):
        if name in ROUNDED:
            info = np.finfo(dtype)
            np.testing.assert_allclose(y, wanted, 4 * info.eps, info.tiny, err_msg=name)
        else:
            np.testing.assert_array_equal(y, wanted, name, strict=True)
        # IEEE 754 leaves open which of two zeros is the larger.
        if dtype.kind == "f" and name not in ("max", "min", "fmax"):
            zeros = wanted == 0
            np.testing.assert_array_equal(np.signbit(y[zeros]), np.signbit(wanted[zeros]), name)


@every_form
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma(dtype, form):
    """It may round the product or not, so each result must be one of those two exactly."""
    a, b = np.random.default_rng(0).normal(0, 3, (2, 67)).astype(dtype)
    texts = ["fma %a, %b, %a", "fma %a, %a, %b", "fma %b, %a, %one"]
    results = computed([(text, a.dtype) for text in texts], a, b, form)
    for y, (p, q, r) in zip(results, [(a, b, a), (a, a, b), (b, a, np.ones_like(a))], strict=True):
        terms = [map(Fraction, x.tolist()) for x in (p, q, r)]
        fused = np.array([float(u * v + w) for u, v, w in zip(*terms, strict=True)], dtype)
        assert np.array_equal(y, fused) or np.array_equal(y, p * q + r)


def converted(x, dtype):
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        with np.errstate(over="ignore"):
            return x.astype(dtype)
    info = np.iinfo(dtype)
    clamped = (0 if math.isnan(v) else int(min(max(v, info.min), info.max)) for v in x.tolist())
    return np.array(list(clamped), dtype)


@every_type_and_form
def test_conversions(dtype, form):
    x = edge_values(dtype)
    expected = {("cast %a", to): converted(x, to) for to in WIDE}
    for to in WIDE:
        if to.itemsize == dtype.itemsize and "b" not in (to.kind, dtype.kind):
            expected["bitcast %a", to] = x.view(to)
    for (key, wanted), y in zip(expected.items(), computed([*expected], x, x, form), strict=True):
        np.testing.assert_array_equal(y, wanted, str(key), strict=True)


@every_form
def test_max_and_min_with_a_literal_pass_nan_on(form):
    x = edge_values(np.dtype(np.float32))
    texts = ["max %a, %one", "max %one, %a", "min %a, %one", "min %one, %a"]
    results = computed([(text, x.dtype) for text in texts], x, x, form)
    np.testing.assert_array_equal([*results], [np.maximum(x, 1)] * 2 + [np.minimum(x, 1)] * 2)
