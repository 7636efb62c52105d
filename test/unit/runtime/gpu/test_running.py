"""What the shared GPU runtime does with shapes, control flow, faults, threads and files."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu_target import gpu_target
from onnx_graph import Graph, f32, i64, lookup, small_cnn
from oracles import assert_same, run_onnxruntime
from wild_cases.registry import branch

import nnopt
from nnopt.runtime.gpu import execution


@pytest.fixture(scope="module")
def compiled():
    return lambda g, level=1: nnopt.compile(g.model(), level, gpu_target())


@pytest.fixture(scope="module")
def embedding(compiled):
    return compiled(lookup())


def check(model, g, *changes):
    """Three times each: launches are prepared, then recorded, then replayed."""
    for feeds in [g.feeds | change for change in ({}, *changes)]:
        expected = run_onnxruntime(g.model(), feeds)
        for _ in range(3):
            assert_same(model.run(feeds), expected)


def test_one_compilation_serves_batches_that_grow_shrink_and_vanish(compiled):
    g = small_cnn("batch")
    model = compiled(g, 3)
    check(model, g, *({"x": g.normal(n, 3, 6, 5)} for n in (1, 9, 2, 10)))
    assert model(g.normal(0, 3, 6, 5)).shape == (0, 4)


def test_a_replay_reads_new_inputs_and_leaves_earlier_results_alone(embedding):
    feeds = [{"ids": i64([n, -n, 3])} for n in range(5)]
    results = [embedding.run(x) for x in feeds]
    for got, x in zip(results, feeds, strict=True):
        assert_same(got, run_onnxruntime(lookup().model(), x))


def test_more_shapes_than_are_remembered(embedding, monkeypatch):
    monkeypatch.setattr(execution, "MAX_SHAPES", 2)
    check(embedding, lookup(), *({"ids": i64(range(n))} for n in (9, 4, 5, 6, 9, 4)))


def test_a_bad_index_names_its_node_and_leaves_the_model_intact(embedding):
    for _ in range(3):
        with pytest.raises(nnopt.InputError, match=r"'embed': index 12 is out .* of size 10"):
            embedding(i64([0, 12, 1]))
    check(embedding, lookup())


def test_inputs_are_converted_and_checked_as_on_the_cpu(embedding):
    strided = np.arange(8, dtype=np.int32)[::-2]
    np.testing.assert_array_equal(embedding(strided), embedding(i64([7, 5, 3, 1])))
    with pytest.raises(nnopt.InputError, match=r"takes the shape \[n\], but was given \[1, 1\]"):
        embedding([[1]])


def test_a_branch_that_is_not_taken_asks_for_no_negative_memory(compiled, monkeypatch):
    """CUDA lays buffers end to end, so a negative size would make the later ones overlap."""
    asked, allocate = [], execution.Executor._allocate
    monkeypatch.setattr(
        execution.Executor, "_allocate", lambda self, x: asked.extend(x) or allocate(self, x)
    )
    g = Graph()
    x, arm = g.input("x", f32([[[-1, -2]]]), [1, 1, "length"]), g.inner("arm")
    total = g.op("ReduceSum", x, keepdims=0)
    peak = arm.op("ReduceMax", arm.op("Conv", x, g.normal(64, 1, 5)), keepdims=0)
    arms = {"then_branch": arm.giving(peak), "else_branch": branch(g, "Identity", total)}
    g.output("y", "If", g.op("Greater", total, f32(0)), **arms)
    check(compiled(g), g)
    assert min(asked) >= 0


def test_conditions_on_sizes_are_checked_before_anything_runs(compiled):
    g = Graph()
    g.output("y", "Sub", g.input("a", g.normal(3), ["n"]), g.input("b", g.normal(1), ["m"]))
    model = compiled(g)
    with pytest.raises(nnopt.InputError, match=r"do not broadcast.*n = 3, m = 4"):
        model(g.normal(3), g.normal(4))
    check(model, g, {"b": g.normal(3)})


def test_sizes_that_come_from_data(compiled):
    g = Graph()
    places = g.output("places", "NonZero", g.input("x", f32([0, 2, 0, -1]), ["n"]))
    g.output("y", "Neg", places)
    check(compiled(g), g, {"x": f32([0] * 4)}, {"x": g.normal(70)}, {"x": f32([1, 0, 0, 0])})


def test_a_size_from_data_that_is_too_large_is_an_error(compiled):
    g = Graph()
    g.output("y", "Range", i64(0), g.input("n", i64(3)), i64(1))
    model = compiled(g)
    for size in (1 << 36, 1 << 39):
        with pytest.raises(nnopt.InputError, match="memory"):
            model(size)
    check(model, g, {"n": i64(0)})


def test_a_branch_follows_each_runs_data(compiled):
    g = Graph()
    x, flag = g.input("x", g.normal(5)), g.input("flag", np.array(True))
    yes, no = g.inner("yes"), g.inner("no")
    branches = {
        "then_branch": yes.giving(yes.op("Neg", x)),
        "else_branch": no.giving(no.op("Abs", x)),
    }
    g.output("y", "If", flag, **branches)
    check(compiled(g), g, {"flag": np.array(False)})


def test_a_loop_ends_when_its_data_says(compiled):
    g = Graph()
    body = g.inner("body", i=(np.int64, []), go=(bool, []), v=(np.float32, []))
    doubled = body.op("Add", "v", "v")
    going_on = body.giving(body.op("Less", doubled, f32(100)), doubled)
    g.output("y", "Loop", "", np.array(True), g.input("x", f32(3)), body=going_on)
    check(compiled(g), g, {"x": f32(0.01)})


@pytest.mark.parametrize("longest_recording", [10_000, 5])
def test_a_counted_loop_stacks_its_rows(compiled, monkeypatch, longest_recording):
    monkeypatch.setattr(execution, "MAX_RECORDED_COMMANDS", longest_recording)
    g = Graph()
    body = g.inner("body", total=(np.float32, [3]), row=(np.float32, [3]))
    added = body.op("Add", "total", "row")
    rows = g.input("x", g.normal(4, 3), ["n", 3])
    scan = {"body": body.giving(added, added), "num_scan_inputs": 1}
    g.outputs += g.ops("last sums", "Scan", g.normal(3), rows, **scan)
    check(compiled(g), g, {"x": g.normal(7, 3)})


def test_random_numbers_are_new_in_every_run(compiled):
    g = Graph()
    g.output("y", "RandomUniformLike", g.input("x", g.normal(8)))
    model = compiled(g)
    assert len({model.run(g.feeds)["y"].tobytes() for _ in range(4)}) == 4


def test_a_model_without_kernels(compiled):
    g = Graph()
    g.output("y", "Identity", g.input("x", g.normal(2, 3), ["n", 3]))
    check(compiled(g), g, {"x": g.normal(0, 3)})


def test_tensors_larger_than_any_staging_memory(compiled):
    g = Graph()
    g.output("y", "Identity", g.input("x", np.arange(9_000_001, dtype=np.int32)))
    np.testing.assert_array_equal(compiled(g)(g.feeds["x"]), g.feeds["x"])


def test_any_thread_may_run_and_drop_a_model(compiled):
    g = lookup()
    table = run_onnxruntime(g.model(), {"ids": i64(range(10))})["y"]

    def serve(n):
        ids = i64(range(n % 10))
        np.testing.assert_array_equal(models[0](ids), table[ids])

    with ThreadPoolExecutor(1) as loader:
        models = [loader.submit(compiled, g).result()]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(60)))
        pool.submit(models.clear).result()
        pool.submit(gc.collect).result()


def test_each_kernel_is_timed(embedding):
    measured = embedding.measure({"ids": i64([1, 2])})
    assert len(measured.seconds) == len(embedding.kernels)
    assert min(measured.seconds) > 0
    assert sum(measured.seconds) <= measured.total_seconds + 1e-5  # Each event's time is rounded.
    assert (measured.calls, measured.sizes) == ([1] * len(embedding.kernels), {"n": 2})


def test_a_saved_or_pickled_model_runs_on_the_device(embedding, tmp_path):
    embedding.save(tmp_path / "model.nnx")
    for model in nnopt.load_compiled(tmp_path / "model.nnx"), pickle.loads(pickle.dumps(embedding)):
        assert model.device is embedding.device
        check(model, lookup())


def test_a_hit_in_the_cache_runs_the_stored_plan(tmp_path, monkeypatch):
    monkeypatch.delenv("NNOPT_CACHE_SIZE")
    monkeypatch.setenv("NNOPT_CACHE_DIR", str(tmp_path / "cache"))
    path = lookup().save(tmp_path / "model.onnx")
    nnopt.compile(path, 1, gpu_target())
    monkeypatch.setattr("nnopt.compilation.steps.Steps", None)
    check(nnopt.compile(path, 1, gpu_target()), lookup())
