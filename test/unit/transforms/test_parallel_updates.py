"""Scans, scatters and tree ensembles that a GPU's threads share."""

import numpy as np
import pytest
from gpu_engines import through_nvptx, through_opencl
from gpu_host import lowered
from ml_models import expected_of, one_node, random_trees, rows_on_grid
from onnx_graph import Graph, f32, i64
from serial_kernels import serial_kernels

import nnopt
from nnopt.dialects.stages import Stage


def shared(g, sizes=None, engine=through_nvptx):
    """The model, once it is known to leave no large kernel to one thread."""
    module = nnopt.load(g.model())
    assert not serial_kernels(lowered(module, 3, stage=Stage.GPU), sizes)
    return engine(module, 3)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "attributes"),
    [
        ((100_000,), 0, np.float32, {}),
        ((3, 20_001), 1, np.int64, {"reverse": 1}),
        ((2, 9_001, 3), 1, np.int32, {"exclusive": 1}),
        ((30_011, 1), 0, np.float64, {"reverse": 1, "exclusive": 1}),
        ((20_000,), 0, np.float16, {}),
    ],
)
def test_sums(shape, axis, dtype, attributes):
    g = Graph("sums")
    x = g.integers(-3, 3, dtype, *shape)  # Every order of addition gives these exactly.
    g.output("y", "CumSum", g.input("x", x), i64(axis), **attributes)
    turned = np.flip if attributes.get("reverse") else lambda x, _: x
    expected = turned(np.cumsum(turned(x, axis), axis, np.float64), axis)
    expected -= attributes.get("exclusive", 0) * x
    np.testing.assert_array_equal(shared(g)(x), expected.astype(dtype))


def test_sums_of_any_length():
    g = Graph("sums")
    g.output("y", "CumSum", g.input("x", g.normal(2, 5), ["rows", "length"]), i64(1))
    model = shared(g, {"rows": 1, "length": 10_000_000}, through_opencl)
    for shape in [(2, 0), (0, 3), (1, 1), (3, 32), (2, 33), (1, 1025), (2, 70_001)]:
        x = g.integers(-3, 3, np.float32, *shape)
        x[:, 1000:1001] = np.inf
        np.testing.assert_array_equal(model(x), np.cumsum(x, 1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_whose_parts_overflow(dtype):
    g, info = Graph("sums"), np.finfo(dtype)
    x, large = np.zeros((4, 3000), dtype), np.ldexp(dtype(1.5), info.maxexp - 1)
    x[0, 31:34] = -large, large, large
    x[1, [5, 1500, 1600, 2999]] = large, -large, -large, large
    x[2], x[3, 100] = info.smallest_subnormal, np.inf
    g.output("y", "CumSum", g.input("x", x), i64(1))
    np.testing.assert_array_equal(shared(g)(x), np.cumsum(x, 1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_whose_parts_overflow(dtype):
    g = Graph("products", opset=26)
    x = g.uniform(0.99, 1.01, 6, 9000).astype(dtype)
    x[0, 5::7] *= -1
    x[1, :3], x[1, 3:9] = 1e-10, 1e10
    x[2, 7], x[2, 8:] = 0, 2
    x[3], x[4, 50], x[4, 8000] = 0.5, np.inf, 0
    x[5, :4] = [np.finfo(dtype).max / 4, np.finfo(dtype).smallest_normal / 999] * 2
    g.output("y", "CumProd", g.input("x", x), i64(1))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(shared(g)(x), np.cumprod(x, 1), rtol=1e-4, atol=1e-44)


COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def scattered(x, places, updates, reduction):
    result = x.copy()
    if reduction == "none":
        for place, update in zip(places[:, 0], updates, strict=True):
            result[place] = update
    else:
        COMBINE[reduction].at(result, places[:, 0], updates)
    return result


def scatter_feeds(g, rows, count, width):
    return {
        "x": g.integers(-9, 9, np.float32, rows, width),
        "places": g.integers(-rows, max(rows - 1, 0), np.int64, count, 1),
        "updates": f32(g.rng.choice([-1, 1, 2, 0.5], (count, width))),
    }


@pytest.mark.parametrize(
    ("reduction", "rows", "count", "width"),
    [("none", 700, 9000, 1), ("add", 1, 6000, 3), ("mul", 300, 1000, 2), ("max", 5000, 5001, 1)],
)
def test_updates_that_collide(reduction, rows, count, width):
    g = Graph("scatter", opset=18)
    feeds = scatter_feeds(g, rows, count, width)
    g.output("y", "ScatterND", *(g.input(*item) for item in feeds.items()), reduction=reduction)
    model = shared(g)
    np.testing.assert_array_equal(model.run(feeds)["y"], scattered(*feeds.values(), reduction))
    feeds["places"][-1] = rows
    with pytest.raises(nnopt.InputError, match=str(rows)):
        model.run(feeds)


def test_factors_that_would_overflow_without_what_they_multiply():
    g = Graph("scatter", opset=18)
    x, places, factors = f32([0, 1, 1e-37, 5]), np.arange(600)[:, None] % 3, f32([2] * 600)
    factors[4] = 0
    inputs = g.input("x", x), g.input("places", places), g.input("factors", factors)
    g.output("y", "ScatterND", *inputs, reduction="mul")
    expected = scattered(x, places, factors, "mul")
    np.testing.assert_array_equal(shared(g)(x, places, factors), expected)


def test_any_number_of_updates():
    g = Graph("scatter", opset=18)
    feeds = scatter_feeds(g, 3, 2, 2).items()
    shapes = ["rows", 2], ["count", 1], ["count", 2]
    inputs = (g.input(*item, shape) for item, shape in zip(feeds, shapes, strict=True))
    g.output("y", "ScatterND", *inputs, reduction="add")
    model = shared(g, {"rows": 9, "count": 1_000_000})
    for rows, count in [(0, 0), (4, 0), (4, 9), (17, 512), (17, 513), (4097, 3000)]:
        feeds = scatter_feeds(g, rows, count, 2)
        np.testing.assert_array_equal(model.run(feeds)["y"], scattered(*feeds.values(), "add"))


@pytest.mark.parametrize(("mode", "length"), [("linear", "length"), ("circular", 600)])
def test_the_new_rows_of_a_cache_are_not_sorted(mode, length):
    g = Graph("cache", opset=24)
    cache, rows, starts = g.normal(2, 700, 8), g.normal(2, 600, 8), i64([100, 3])
    starts[1] += 500 * (mode == "circular")
    inputs = g.input("cache", cache), g.input("rows", rows, [2, length, 8]), g.input("at", starts)
    g.output("y", "TensorScatter", *inputs, mode=mode)
    model, expected = shared(g, {"length": 600}), cache.copy()
    for batch, start in enumerate(starts):
        expected[batch, (start + np.arange(600)) % 700] = rows[batch]
    np.testing.assert_array_equal(model(cache, rows, starts), expected)
    assert len(model.kernels) <= 4


def test_the_positions_of_what_is_not_zero():
    g = Graph("nonzero")
    x = g.integers(0, 1, np.float32, 300, 101)
    g.output("y", "NonZero", g.input("x", x))
    np.testing.assert_array_equal(shared(g)(x), np.nonzero(x))


def test_a_long_row_is_sorted():
    g = Graph("sort")
    x = g.normal(20_000)
    g.outputs += g.ops("values order", "TopK", g.input("x", x), i64([x.size]))
    np.testing.assert_array_equal(shared(g)(x)[1], np.argsort(-x, kind="stable"))


def test_the_trees_of_a_few_rows():
    trees = random_trees("target", 200, 8, lambda rng, tree: {tree % 2: rng.normal(), 2: 1.0})
    source, _ = one_node("TreeEnsembleRegressor", rows_on_grid(1, 5), n_targets=3, **trees)
    module = lowered(nnopt.load(source), 3, stage=Stage.GPU)
    assert not serial_kernels(module, {"x0_0": 1})
    assert serial_kernels(lowered(nnopt.load(source), 1, stage=Stage.GPU), {"x0_0": 1})
    model = through_nvptx(module)
    for rows in (1, 0, 2048, 2049):
        feeds = {"x0": rows_on_grid(rows, 5)}
        np.testing.assert_array_equal(model.run(feeds)["y"], expected_of(source, feeds)[0])
