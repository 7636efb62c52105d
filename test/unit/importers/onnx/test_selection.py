"""Operators that pick elements by their values, at sizes and on data that ONNX's cases lack."""

import numpy as np
import pytest
from engines import ENGINES, check, every_engine
from onnx_graph import INT64_MAX, Graph, f32, i64
from oracles import assert_same, run_onnxruntime

import nnopt
from nnopt.dialects import nn
from nnopt.exporters.onnx import export_model

AWKWARD = f32([0.0, np.nan, -0.0, np.inf, -1, -np.inf, 1e-45, -np.nan, 0.0, -1e-45, 2, -1])


def top_k(g, x, k, **attributes):
    g.outputs += g.ops("top places", "TopK", x, k, **attributes)
    return g


@every_engine
def test_top_k_serves_every_length_and_k(engine):
    g = Graph()
    x = g.input("x", np.round(g.normal(2, 300) * 9), ["rows", "length"])
    top_k(g, x, g.input("k", i64([40])))
    changes = [{"k": i64([k])} for k in (0, 300)] + [{"x": g.normal(3, 1), "k": i64([1])}]
    check(engine, g, *changes)


@pytest.mark.parametrize(
    ("dtype", "length", "k"), [("f4", 50_000, 300), ("f8", 257, 257), ("i8", 300, 5), ("i4", 9, 1)]
)
def test_top_k_is_stable_on_an_inner_axis(dtype, length, k):
    g = Graph()
    x = g.input("x", g.integers(-length // 4, length // 4, dtype, length, 2))
    check(ENGINES["O3"], top_k(g, x, i64([k]), axis=0, largest=0))


@pytest.mark.parametrize(("k", "largest"), [(1, 1), (3, 0), (16, 1), (17, 1), (300, 0)])
def test_top_k_of_long_rows_finds_the_best_wherever_they_lie(k, largest):
    g = Graph()
    top_k(g, g.input("x", g.normal(2, 999), ["rows", "length"]), i64([k]), largest=largest)
    run = ENGINES["O3"](g.model())
    for length in (k, k + 14, 16 * k + 15, 40 * k + 7, 8192):
        ramp, noise = np.arange(length), g.normal(length)
        with_nan = np.where(noise > 1, np.nan, noise)
        x = f32([noise, np.round(noise), ramp, -ramp, 0 * ramp, with_nan, with_nan + np.nan])
        ranks = np.where(np.isnan(x), np.inf, x)
        places = np.argsort(-ranks if largest else ranks, kind="stable")[:, :k]
        assert_same(run({"x": x}), {"top": np.take_along_axis(x, places, 1), "places": places})


@pytest.mark.parametrize("declared", [12, "length"])
def test_top_k_puts_nan_above_every_number(declared):
    g = Graph()
    top_k(g, g.input("x", AWKWARD, [declared]), i64([11]))
    order = i64([1, 7, 3, 10, 6, 0, 2, 8, 9, 4, 11])
    assert_same(nnopt.compile(g.model()).run(g.feeds), {"top": AWKWARD[order], "places": order})


@pytest.mark.parametrize("dtype", ["i1", "u1", "i8", "u8"])
def test_top_k_orders_the_whole_range_of_integers(dtype):
    g, info = Graph(), np.iinfo(dtype)
    x = np.array([info.max, 1, info.min, info.max - 1, 0, info.max // 2 + 1], dtype)
    top_k(g, g.input("x", x, ["length"]), i64([5]), largest=0)
    order = np.argsort(x, kind="stable")[:5]
    assert_same(nnopt.evaluate(g.model(), g.feeds), {"top": x[order], "places": order})


def test_top_k_with_k_as_an_attribute():
    g = Graph(opset=9)
    g.outputs += g.ops("top places", "TopK", g.input("x", g.normal(3, 5)), k=2)
    check(ENGINES["evaluate"], g)


@pytest.mark.parametrize("engine", ["evaluate", "O3"])
def test_top_k_refuses_a_k_that_the_axis_cannot_give(engine):
    g = Graph()
    run = ENGINES[engine](top_k(g, g.input("x", g.normal(4)), g.input("k", i64([2]))).model())
    for k in (5, -1, 2**39):
        with pytest.raises(nnopt.InputError, match="'top'"):
            run(g.feeds | {"k": i64([k])})
    g = Graph()
    run = ENGINES[engine](top_k(g, g.input("x", g.normal(2), ["n"]), i64([3])).model())
    with pytest.raises(nnopt.InputError, match="'top'"):
        run(g.feeds)


def unique_by_numpy(x, axis, ascending):
    _, firsts, groups, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(firsts)) if ascending else np.argsort(firsts)
    return {
        "y": x.take(firsts[order], axis),
        "firsts": firsts[order],
        "groups": np.argsort(order)[groups.ravel()],
        "counts": counts[order],
    }


@every_engine
def test_unique_serves_every_length(engine):
    g = Graph()
    g.outputs += g.ops("y firsts groups counts", "Unique", g.input("x", AWKWARD, ["n"]))
    run = engine(g.model())
    for x in (AWKWARD, np.round(g.normal(400) * 5), f32([])):
        assert_same(run({"x": x}), unique_by_numpy(x, None, True))


@pytest.mark.parametrize(("dtype", "ascending"), [("?", 1), ("i8", 0)])
def test_unique_slices(dtype, ascending):
    g = Graph()
    x = g.input("x", g.integers(-1, 1, dtype, 2, 300, 2), ["a", "n", 2])
    g.outputs += g.ops("y firsts groups counts", "Unique", x, axis=-2, sorted=ascending)
    got = nnopt.compile(g.model()).run(g.feeds)
    assert_same(got, unique_by_numpy(g.feeds["x"], -2, ascending))


def detections(g, batch, classes, count):
    corners = g.uniform(0, 10, batch, count, 2)
    boxes = np.concatenate([corners, corners + g.uniform(-5, 5, batch, count, 2)], -1)
    return {"boxes": boxes, "scores": np.round(g.normal(batch, classes, count), 1)}


@every_engine
def test_suppression_serves_every_count(engine):
    g = Graph()
    first = detections(g, 2, 3, 60)
    boxes = g.input("boxes", first["boxes"], ["batch", "count", 4])
    scores = g.input("scores", first["scores"], ["batch", "classes", "count"])
    limit, floor = g.input("limit", i64([4])), g.input("floor", f32([0.2]))
    g.output("kept", "NonMaxSuppression", boxes, scores, limit, f32([0.2]), floor)
    changes = [{"limit": i64([limit])} for limit in (INT64_MAX, 0, -3)]
    changes += [{"floor": f32([2])}, {"floor": f32([9])}, detections(g, 1, 1, 200)]
    check(engine, g, *changes, detections(g, 1, 2, 0))


def test_suppression_carries_kept_boxes_from_round_to_round():
    g = Graph()
    first = detections(g, 2, 2, 700)
    boxes = g.input("boxes", first["boxes"], ["batch", "count", 4])
    scores = g.input("scores", first["scores"], ["batch", 2, "count"])
    limit = g.input("limit", i64([INT64_MAX]))
    g.output("kept", "NonMaxSuppression", boxes, scores, limit, f32([0.1]), f32([-1]))
    check(ENGINES["O3"], g, {"limit": i64([70])}, detections(g, 1, 2, 5000))


def test_suppression_of_centred_boxes_without_thresholds():
    g = Graph()
    feeds = detections(g, 1, 2, 40)
    feeds["scores"][0, 0, ::2] = -np.inf
    inputs = [g.input(name, value) for name, value in feeds.items()]
    g.output("kept", "NonMaxSuppression", *inputs, i64([30]), center_point_box=1)
    check(ENGINES["O3"], g)


@every_engine
def test_arg_extremes_take_nan_first(engine):
    g, x = Graph(), AWKWARD.reshape(3, 4)
    g.output("max", "ArgMax", g.input("x", x, ["n", "m"]), axis=1, keepdims=0)
    g.output("min", "ArgMin", "x", axis=0, keepdims=0, select_last_index=1)
    expected = {"max": x.argmax(1), "min": 2 - x[::-1].argmin(0)}
    assert_same(engine(g.model())(g.feeds), expected)


@every_engine
def test_counts_that_depend_on_data(engine):
    g = Graph(opset=11)
    x = g.input("x", g.integers(-1, 1, "f4", 3, 2, 4), ["n", 2, "m"])
    g.output("found", "NonZero", x)
    g.output("rows", "Compress", x, g.input("mask", np.array([True, False, True]), ["k"]), axis=-1)
    g.output("hard", "Hardmax", x)
    check(engine, g, {"x": np.zeros((1, 2, 5), "f4"), "mask": np.array([False])})


@every_engine
def test_suppression_with_no_limit_on_a_dynamic_number_of_boxes(engine):
    g = Graph()
    corners = g.uniform(0, 1, 1, 12, 4)
    boxes = g.input("boxes", corners, [1, "count", 4])
    scores = g.input("scores", g.uniform(0, 1, 1, 2, 12), [1, 2, "count"])
    g.output("kept", "NonMaxSuppression", boxes, scores, i64([2**63 - 1]), f32([0.3]))
    check(engine, g, {"boxes": corners[:, :5], "scores": g.uniform(0, 1, 1, 2, 5)})


def test_exported_suppression_of_no_boxes():
    g = Graph("no_boxes")
    boxes = g.input("boxes", g.normal(1, 0, 4), [1, "n", 4])
    scores = g.input("scores", g.normal(1, 2, 0), [1, 2, "n"])
    g.output("kept", "NonMaxSuppression", boxes, scores, i64([5]), f32([0.3]))
    exported = export_model(nnopt.load(g.model()))
    assert_same(run_onnxruntime(exported, g.feeds), run_onnxruntime(g.model(), g.feeds))


def test_sorting_many_long_rows_makes_no_tensor_of_all_pairs():
    g = Graph("sort")
    top_k(g, g.input("x", g.normal(100, 1000)), i64([1000]))
    sizes = [op.type.size for op in nnopt.load(g.model()).walk() if isinstance(op, nn.TensorOp)]
    assert max(sizes) < 20 * g.feeds["x"].size
    check(ENGINES["O3"], g)
