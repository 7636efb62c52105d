"""Einsum, Det and GroupedMatMul."""

import numpy as np
import pytest
from engines import check, every_engine
from onnx_graph import Graph, f32, i64
from oracles import assert_same, run_reference

import nnopt

EQUATIONS = {
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "...ij, ...jk": [(2, 1, 3, 4), (1, 5, 4, 2)],
    "i...j,j->...": [(2, 3, 4, 5), (5,)],
    "iji->j": [(3, 2, 3)],
    "iii,jj,ij->ji": [(3, 3, 3), (2, 2), (3, 2)],
    "aB": [(2, 3)],
    "ij,kl,jk,lm->mi": [(2, 3), (4, 5), (3, 4), (5, 6)],
    "ij,ij,ij->i": [(2, 3), (2, 1), (1, 3)],
    "i,j,->ij": [(2,), (3,), ()],
    "ix,jy->": [(2, 3), (4, 5)],
    "ij,jk->ik": [(2, 0), (0, 3)],
    ",".join("i" * 12): [(3,)] * 12,
}


@every_engine
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_einsum(engine, dtype):
    g, expected = Graph(), {}
    for equation, shapes in EQUATIONS.items():
        operands = [g.integers(-3, 3, dtype, *shape) for shape in shapes]
        names = [g.input(f"x{len(g.inputs)}", operand) for operand in operands]
        expected[g.output(equation, "Einsum", *names, equation=equation)] = np.asarray(
            np.einsum(equation, *operands)
        )
    assert_same(engine(g.model())(g.feeds), expected)


@every_engine
def test_einsum_with_symbolic_sizes(engine):
    g = Graph()
    a = g.input("a", g.normal(2, 3, 3), ["batch", "n", "n"])
    g.output("y", "Einsum", a, g.input("b", g.normal(3, 4), ["k", 4]), equation="bii,ij->jb")
    run = check(engine, g, {"a": g.normal(1, 5, 5), "b": g.normal(5, 4)})
    with pytest.raises(nnopt.InputError):
        run(g.feeds | {"b": g.normal(2, 4)})


def test_einsum_multiplies_the_cheapest_pair_first():
    g = Graph()
    shapes = {"a": (50, 60), "b": (60, 70), "c": (70,)}
    names = [g.input(name, g.normal(*shape)) for name, shape in shapes.items()]
    g.output("y", "Einsum", *names, equation="ij,jk,k->i")
    text = str(nnopt.load(g.model()))
    assert text.count("nn.matmul") == 2
    assert "[50, 70]" not in text


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,jk", "has 2 operands"),
        ("ijk", "does not suit"),
        ("i1", "must consist of letters"),
        ("ij->k", "must differ, and be in the inputs"),
        ("ij->ii", "must differ, and be in the inputs"),
        ("ii", "repeats 'i'"),
    ],
)
def test_wrong_equations(equation, message):
    g = Graph()
    g.output("y", "Einsum", g.input("x", g.normal(2, 3)), equation=equation)
    with pytest.raises(nnopt.ModelError, match=message):
        nnopt.evaluate(g.model(), g.feeds)


@every_engine
def test_determinants_of_any_size(engine):
    g = Graph()
    g.output("y", "Det", g.input("x", g.normal(3, 9, 9), ["batch", "n", "n"]))
    run = engine(g.model())
    needs_swaps, singular = np.eye(3)[[1, 2, 0]], [[0, 1, 2], [0, 3, 4], [0, 5, 7]]
    awkward = f32([needs_swaps, singular, np.diag([1e30, 1e30, -1e-35])])
    for x in (g.feeds["x"], awkward, g.normal(2, 1, 1), g.normal(0, 2, 2), g.normal(2, 0, 0)):
        assert_same(run({"x": x}), {"y": np.linalg.det(x)})


@every_engine
def test_grouped_matmul_for_any_number_of_tokens(engine):
    g = Graph(opset=29)
    x = g.input("x", g.normal(3, 5), ["m", 5])
    experts = g.input("experts", i64([[0, 3], [2, 2], [1, 0]]), ["m", 2])
    g.output("y", "GroupedMatMul", x, g.normal(4, 6, 5), experts, g.normal(4, 6), transB=1)
    check(engine, g, {"x": g.normal(1, 5), "experts": i64([[3, 1]])}, oracle=run_reference)
