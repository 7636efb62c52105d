"""A call with shapes that were seen before skips work, but is checked and computed like a first."""

import collections

import numpy as np
import pytest
from onnx_graph import Graph

import nnopt
from nnopt.runtime.cpu.workspace import REMEMBERED_SHAPES

X = np.arange(-8, 8, dtype=np.float32).reshape(4, 4)


@pytest.fixture(scope="module")
def compiled():
    """Has an arena whose size is dynamic, and an output whose size depends on the data."""
    g = Graph()
    x, y = g.input("x", X, ["n", 4]), g.input("y", X, ["m", 4])
    g.output("product", "MatMul", g.op("MatMul", x, g.op("Transpose", y)), y)
    g.output("places", "NonZero", x)
    return nnopt.compile(g.model())


@pytest.fixture
def model(compiled):
    compiled.run({"x": X, "y": X})
    return compiled


def check(model, feed):
    results = model.run(feed)
    x, y = np.asarray(feed["x"], np.float32), np.asarray(feed["y"], np.float32)
    np.testing.assert_array_equal(results["product"], x @ y.T @ y, strict=True)
    np.testing.assert_array_equal(results["places"], np.nonzero(x))


def test_shapes_may_alternate_and_be_forgotten(model):
    rng = np.random.default_rng(0)
    sizes = [(1, 300), (300, 1), (0, 2), (1, 300), (300, 300), (300, 1), (0, 2)]
    for n, m in [*sizes, *((n, 3) for n in range(REMEMBERED_SHAPES + 1)), *sizes]:
        x, y = (rng.integers(-2, 3, (rows, 4)).astype(np.float32) for rows in (n, m))
        check(model, {"y": y, "x": x})
    assert len(model._idle[0].known) == REMEMBERED_SHAPES


def unaligned():
    array = np.zeros(X.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(X.shape)
    array[...] = X
    return array


@pytest.mark.parametrize(
    "x",
    [X.T, X[::-1], X.astype(">f4"), X.astype(np.int32), X.tolist(), np.ma.array(X), unaligned()],
    ids=["transposed", "reversed", "big-endian", "integers", "list", "subclass", "unaligned"],
)
def test_other_data_of_a_known_shape_is_converted(model, x):
    check(model, {"x": x, "y": X})


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"x": X}, "input 'y' is missing"),
        (collections.defaultdict(lambda: X, x=X, z=X), "input 'y' is missing"),
        ({"x": X, "z": X}, "the model has no input 'z'"),
        ({"x": X, "y": X, "z": X}, "the model has no input 'z'"),
        ({"x": X, "y": X.astype(np.complex64)}, "takes float32, but was given complex64"),
        ({"x": X, "y": X.reshape(2, 8)}, r"takes the shape \[m, 4\], but was given \[2, 8\]"),
        ([X, X], "must be a dict"),
    ],
)
def test_a_bad_call_fails_every_time(model, feed, message):
    for _ in range(2):
        with pytest.raises(nnopt.InputError, match=message):
            model.run(feed)
    check(model, {"x": X, "y": X})


def test_a_failed_condition_leaves_known_shapes_intact():
    g = Graph()
    g.output("y", "Reshape", g.op("Neg", g.input("x", X.ravel(), ["n"])), np.array([-1, 4]))
    model = nnopt.compile(g.model())
    for _ in range(2):
        np.testing.assert_array_equal(model(X.ravel()), -X)
        with pytest.raises(nnopt.InputError):
            model(X.ravel()[:7])
