"""The index algebra against plain Python integers, on seeded random expressions."""

import copy
import itertools
import pickle
import random
import re

import numpy as np
import pytest
from xdsl.context import Context
from xdsl.parser import Parser

from nnopt.dialects import index, syntax
from nnopt.dialects.index.cases import simplest

VARIABLES, SYMBOLS = "ijk", "nm"
IN_ALGEBRA = {"min": index.minimum, "max": index.maximum}
IN_ALGEBRA |= {name: index.variable(name) for name in VARIABLES}
IN_ALGEBRA |= {name: index.symbol(name) for name in SYMBOLS}

seeds = pytest.mark.parametrize("seed", range(4))


def random_source(rng, depth=4):
    """Python source, so that the same text can be run on integers and on expressions."""
    if depth == 0 or rng.random() < 0.15:
        return rng.choice([*VARIABLES, *VARIABLES, *SYMBOLS, f"({rng.randint(-9, 9)})"])
    a, b = random_source(rng, depth - 1), random_source(rng, depth - 1)
    step = rng.choice([1, 2, 3, 4, 6, 8, 12, 16])
    divisor = rng.choice([step, step, step, "(n + 1)", "m", "(2 * m)"])
    forms = [f"{a} + {b}", f"{a} - {b}", f"{step} * {a} + {b}", f"{a} * {random_source(rng, 0)}"]
    forms += [f"{a} // {divisor}", f"{a} % {divisor}", f"min({a}, {b})", f"max({a}, {b})"]
    return f"({rng.choice(forms)})"


def cases(seed, count=300):
    """An expression, its source, extents for its variables, and points within those."""
    rng = random.Random(seed)
    for _ in range(count):
        source = random_source(rng)
        extents = {name: rng.choice([1, 2, 3, 4, 8, 13]) for name in VARIABLES}
        points = [
            {name: rng.choice([0, size - 1, rng.randrange(size)]) for name, size in extents.items()}
            | {"n": rng.randrange(20), "m": rng.randrange(1, 20)}
            for _ in range(6)
        ]
        yield eval(source, dict(IN_ALGEBRA)), source, extents, points


def value_at(expression, point):
    """Add up the polynomial with Python's own operators."""

    def atom_value(atom):
        if not atom.args:
            return point[atom.name]
        args = [value_at(arg, point) for arg in atom.args]
        functions = {"floordiv": int.__floordiv__, "mod": int.__mod__, "min": min, "max": max}
        return functions[atom.kind](*args)

    return index.interpret(expression, atom_value)


@seeds
def test_building_keeps_the_value(seed):
    for expression, source, _, points in cases(seed):
        for point in points:
            assert value_at(expression, point) == eval(source, dict(point)), source


@seeds
def test_simplifying_with_extents_keeps_the_value(seed):
    for expression, source, extents, points in cases(seed):
        simple = index.rejoin(index.substitute(expression, {}, extents))
        for point in points:
            assert value_at(simple, point) == eval(source, dict(point)), (source, extents)


@seeds
def test_substituting_a_split_axis(seed):
    j, k = index.variable("j"), index.variable("k")
    for expression, source, extents, points in cases(seed):
        split = index.substitute(expression, {"i": extents["k"] * j + k}, extents)
        for point in points:
            whole = point | {"i": extents["k"] * point["j"] + point["k"]}
            assert value_at(split, point) == eval(source, whole), (source, extents)


@seeds
def test_binding_everything_gives_an_integer(seed):
    for expression, source, _, points in cases(seed):
        bound = index.substitute(index.bind_symbols(expression, points[0]), points[0])
        assert type(bound) is int
        assert bound == eval(source, dict(points[0])), source


@seeds
def test_bounds_hold(seed):
    for expression, source, extents, points in cases(seed):
        span = index.bounds(expression, extents)
        for point in points:
            assert span.low <= eval(source, dict(point)) <= span.high, (source, extents)


@seeds
def test_a_proved_order_holds(seed):
    proofs = 0
    for (a, a_source, extents, points), (b, b_source, *_) in itertools.pairwise(cases(seed)):
        if index.at_most(a, b, extents):
            proofs += 1
            assert all(eval(f"{a_source} <= {b_source}", dict(point)) for point in points)
    assert proofs > 10


@seeds
def test_a_stride_is_the_step_between_neighbours(seed):
    for expression, source, _, points in cases(seed):
        if (stride := index.stride_along(expression, "i")) is not None:
            for point in points:
                step = eval(source, point | {"i": point["i"] + 1}) - eval(source, dict(point))
                assert value_at(stride, point) == step, source


@seeds
def test_printed_text_parses_back_to_the_same_expression(seed):
    for expression, source, _, points in cases(seed):
        parsed = syntax.parse_index(Parser(Context(), str(expression)))
        assert value_at(parsed, points[0]) == eval(source, dict(points[0])), source
        assert parsed == expression, source


@pytest.mark.parametrize("shape", [(7,), (2, 3, 4), (1, 5, 1, 3), (4, 4, 4)])
def test_delinearize_agrees_with_numpy_and_linearize_undoes_it(shape):
    offset = index.variable("i")
    parts = index.delinearize(offset, shape)
    for i in range(np.prod(shape)):
        assert tuple(value_at(part, {"i": i}) for part in parts) == np.unravel_index(i, shape)
    assert index.linearize(parts, shape) == offset


@pytest.mark.parametrize(
    ("source", "simple"),
    [
        ("(i + n) - (n + i)", "0"),
        ("(8 * i + j) // 8", "i"),
        ("(8 * i + j) % 8", "j"),
        ("(8 * i + j) // 16", "i floordiv 2"),
        ("(8 * i + j + 1) // 8", "i + (j + 1) floordiv 8"),
        ("(i // 2) // 3", "i floordiv 6"),
        ("(i * n) // n", "i"),
        ("min(j, 7) + max(i, -1)", "i + j"),
    ],
)
def test_simplifications_that_schedules_rely_on(source, simple):
    simplified = index.substitute(eval(source, dict(IN_ALGEBRA)), {}, {"j": 8})
    assert simplified == syntax.parse_index(Parser(Context(), simple))


def test_merged_axes_join_up_again_after_a_split_that_simplified_one_quotient():
    extents = {"i": 5, "j": 132}
    flat = 132 * index.variable("i") + index.variable("j")
    parts = index.delinearize(index.variable("k"), (50, 4, 4))
    a, b, c = (index.substitute(part, {"k": flat}, extents) for part in parts)
    assert index.rejoin_within(16 * a + 4 * b + c, extents) == flat


@seeds
def test_the_simplest_spelling_keeps_the_value_of_tiny_sizes_too(seed):
    rng, shortened = random.Random(seed), 0
    for _ in range(400):
        source = random_source(rng).translate(str.maketrans({"j": "n", "k": "1"}))
        source = re.sub(r"\bi\b", "min(1, n)", source)
        simple = simplest(size := eval(source, dict(IN_ALGEBRA)))
        shortened += simple != size
        for n, m in itertools.product([0, 1, 2, 3, 17], [1, 2, 9]):
            assert value_at(simple, {"n": n, "m": m}) == eval(source, {"n": n, "m": m}), source
    assert shortened > 0


def test_a_minimum_that_matters_only_for_zero_is_dropped_only_if_it_cancels():
    n = index.symbol("n")
    assert simplest(n * index.minimum(1, n)) == n
    assert simplest(kept := (n + 1) * index.minimum(1, n)) == kept


def test_an_expression_is_the_same_after_a_copy():
    size = index.maximum(index.symbol("n") - 3, 0) // 2 + index.variable("i")
    assert pickle.loads(pickle.dumps(size)) is copy.deepcopy(size) is size


def test_other_kinds_of_integer_do_not_spoil_what_is_remembered():
    n = index.symbol("asked_once")
    assert str(n // np.int64(2)) == str(n // 2) == "@asked_once floordiv 2"
    assert str(index.minimum(n, True)) == str(index.minimum(n, 1)) == "min(1, @asked_once)"
    index.row_major_strides((np.int64(977), np.int64(983)))
    assert [*map(type, index.row_major_strides((977, 983)))] == [int, int]
