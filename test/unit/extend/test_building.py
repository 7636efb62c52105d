"""Building tensors and whole models, and the mistakes made in doing so."""

import numpy as np
import pytest
from oracles import assert_same

import nnopt
from nnopt.extend import Tensor, build, build_model, concat, constant, named, nn, where

X = np.random.default_rng(0).normal(size=(4, 5, 6)).astype(np.float32)
S = np.s_
KEYS = [
    *(S[1], S[-1], S[:, 2], S[..., -2], S[None], S[1:, None, ..., 0], S[...], S[0, 1, 2]),
    *(S[1:3], S[-3:], S[:-1], S[:99], S[-99:2], S[3:1], S[::2], S[:, 1::3], S[np.int64(2)]),
    *(S[::-1], S[:, 3:0:-2], S[:, -2::-1], S[:, :-99:-1], S[-99::-1], S[99:1:-1]),
]


@pytest.mark.parametrize("shape", [X.shape, ("a", "b", 6)], ids=["static", "dynamic"])
def test_subscripts_are_numpys(shape):
    module = build_model(lambda x: {str(k): x[k] for k in KEYS}, {"x": (X.dtype, shape)})
    model = nnopt.compile(module, 0)
    for x in [X] if shape == X.shape else [X, X[:3, :3].copy()]:
        assert_same(model.run({"x": x}), {str(k): np.asarray(x[k]) for k in KEYS})


def test_a_position_past_a_dynamic_size_stops_the_run():
    module = build_model(lambda x: {"y": x[2], "z": x[-4]}, {"x": ("float32", ["n"])})
    for size in (2, 3):
        with pytest.raises(nnopt.InputError, match="outside the shape"):
            nnopt.compile(module, 0)(np.zeros(size, np.float32))


def test_splitting_joining_and_reducing():
    def forward(x):
        a, b, c = x.split([1, 2, 3], -1)
        n = x.shape[0]
        head, tail = concat([x, -x], 0).split(np.int64(2), 0)
        return {
            "joined": concat([c, a, b], 2).reshape([-1, 3]),
            "peak": x.reduce("max", [0, -1]),
            "halves": head - tail,
            "rows": x[n // 2 :].reduce("sum", 1).cast("float64"),
            "scaled": X[0, 0] * x + np.float32(2),
        }

    expected = {
        "joined": np.roll(X, 3, 2).reshape(-1, 3),
        "peak": X.max((0, 2), keepdims=True),
        "halves": 2 * X,
        "rows": X[2:].sum(1, keepdims=True).astype(np.float64),
        "scaled": X[0, 0] * X + 2,
    }
    module = build_model(forward, {"x": (np.float32, ["n", 5, 6])})
    assert_same(nnopt.compile(module).run({"x": X}), expected)


def test_powers_are_numpys():
    def forward(x):
        return {"square": x**2, "cube": x**3, "base": 2**x, "both": abs(x) ** x}

    module = build_model(forward, {"x": (np.float32, X.shape)})
    assert_same(nnopt.compile(module).run({"x": X}), forward(X))


def test_outputs_may_be_inputs_and_constants_under_any_name():
    def forward(x, unused):
        return {'a "b"': x, "again": x, "é": constant([1, 2], "int32")}

    module = build_model(forward, {"in put": ("float32", ["rows 1"]), "unused": (bool, [])})
    feeds = {"in put": X[0, 0], "unused": np.array(True)}
    expected = {'a "b"': X[0, 0], "again": X[0, 0], "é": np.array([1, 2], np.int32)}
    assert_same(nnopt.compile(module).run(feeds), expected)
    assert nnopt.verify(module, feeds)["ok"]


def test_a_named_node_takes_a_schedule():
    def forward(x):
        with named("layer"):
            return {"y": x @ X[0]}

    module = build_model(forward, {"x": ("float32", [4, 5])})
    model = nnopt.compile(module, schedules={"layer": "vectorize(n, 4)"})
    np.testing.assert_allclose(model(X[:, :, 0]), X[:, :, 0] @ X[0], 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: build(nn.SoftmaxOp, x, dim=1), "no parameter 'dim'; it has axis"),
        (lambda x: build(nn.SoftmaxOp, x), "needs the parameter 'axis'"),
        (lambda x: build(nn.MaxPoolOp, x, window=[2]), "parameters 'strides', 'pads', 'dilations'"),
        (lambda x: build(nn.SoftmaxOp, x, axis=-1), "counts its axes from 0"),
        (lambda x: build(nn.SoftmaxOp, x, axis="1"), "'axis' of nn.softmax: expected a whole"),
        (lambda x: build(nn.MatmulOp, x), r"operands \(input, weights, bias\?\), but got 1"),
        (lambda x: build("relu", x), "a class of ops first"),
        (lambda x: build(nn.UnaryOp, x), "a family of ops"),
        (lambda x: build(nn.AddOp, 1, 2), "one operand must be a tensor"),
        (lambda x: build(nn.ReluOp, (-x).producer), "an op's result is op.result"),
        (lambda x: x.cast("int32") * 0.5, "is i32, which cannot hold 0.5"),
        (lambda x: x.cast("int32") < np.inf, "cannot hold inf"),
        (lambda x: x.cast("uint8") + 256, "cannot hold 256"),
        (lambda x: x.cast("int8") + np.arange(6) * 100, "cannot hold the values of the array"),
        (lambda x: where(x > 0, 1.0, 0.0), "one of where's choices must be a tensor"),
        (lambda x: Tensor(None), "not None"),
        (lambda x: x.reshape(4), "a list of sizes, not 4"),
        (lambda x: x.cast("float"[:-1]), "an element type"),
        (lambda x: x.split(2, 0), "@n does not split into 2 equal parts"),
        (lambda x: x.split([1, 2], 1), r"6 does not split into parts of sizes \[1, 2\]"),
        (lambda x: x.reduce("add", 0), "must be one of sum, mean"),
        (lambda x: x[0, 0, 0], "too many entries"),
        (lambda x: x[:, 6], "outside the shape"),
        (lambda x: x[[0, 1]], "`take` gathers"),
        (lambda x: x[::0], "other than 0"),
        (lambda x: constant(["a"]), "holds numbers"),
        (lambda x: concat([], 0), "no tensors"),
        (lambda x: x.shape[0] > 4, "index.at_most"),
        (lambda x: 3, "a dict of tensors"),
    ],
)
def test_a_mistake_in_building_is_explained(mistake, message):
    with pytest.raises(nnopt.Error, match=message):
        build_model(lambda x: {"y": mistake(x)}, {"x": ("float32", ["n", 6])})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1, 2], "needs a type and a shape"),
        (("float32", [None]), "name of a dynamic size, not None"),
        (("float32", [-1]), "not -1"),
        (("complex64", [1]), "an element type"),
    ],
)
def test_a_wrong_input_is_explained(given, message):
    with pytest.raises(nnopt.UsageError, match=message):
        build_model(lambda x: {"y": x}, {"x": given})


def test_a_tensor_stays_with_its_model():
    kept = []
    build_model(lambda x: kept.append(x) or {"y": x}, {"x": ("float32", [2])})
    with pytest.raises(nnopt.UsageError, match="ops can be built only in a pass"):
        kept[0] + 1
    with pytest.raises(nnopt.UsageError, match="a tensor of another model"):
        build_model(lambda x: {"y": x + kept[0]}, {"x": ("float32", [2])})
