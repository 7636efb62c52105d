"""What `profile` measures, and what it says of that which it cannot."""

import json
import platform
import time
from itertools import cycle, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from onnx_graph import Graph, i64, small_cnn

import nnopt
from nnopt.reports.profiling import measure, profile, summarize
from nnopt.reports.tables import profile_text
from nnopt.reports.trace import trace_events
from nnopt.runtime.measurement import HardwareCounter, Measurement

ROWS, DEPTH = 256, 256
UNREACHABLE_FLOPS = 1e12
"""No core computes this fast, so a busy machine cannot break a bound that comes from it."""


def unequal_layers():
    """The first product has sixteen times the work of the second."""
    g = Graph()
    x = g.input("x", g.normal(ROWS, DEPTH), ["rows", DEPTH])
    wide = g.op("MatMul", x, g.normal(DEPTH, 384), name="large")
    g.output("small", "MatMul", wide, g.normal(384, 16))
    return g


@pytest.fixture(scope="module")
def model():
    passes = "fuse,schedule,apply-schedules"
    return nnopt.compile(unequal_layers().model(), passes=passes, threads=1, profile=True)


@pytest.fixture(scope="module")
def report(model):
    return profile(model, unequal_layers().feeds)


def test_the_kernels_times_lie_within_the_run(model):
    feeds, started = unequal_layers().feeds, time.perf_counter()
    run = model.measure(feeds)
    assert 0 < sum(run.seconds) <= run.total_seconds <= time.perf_counter() - started


def test_each_kernel_has_a_possible_time_and_its_share(report):
    for kernel in report["kernels"]:
        assert kernel["seconds"] > kernel["operations"] / UNREACHABLE_FLOPS
        assert kernel["share"] == pytest.approx(kernel["seconds"] / report["kernel_seconds"])


def test_runs_that_waited_for_another_process_are_left_out():
    times = cycle([1.0, 9.0, 1.2, 20.0, 7.0, 8.0])
    busy = SimpleNamespace(measure=lambda inputs: Measurement(total_seconds=next(times)))
    assert {run.total_seconds for run in measure(busy, {})} == {1.0, 1.2}


def test_operations_and_bytes_are_those_of_the_sizes_that_ran(report):
    large, small = report["kernels"]
    assert (large["sources"], report["sizes"]) == (["large"], {"rows": ROWS})
    assert large["operations"] == 2 * ROWS * DEPTH * 384 == 16 * small["operations"]
    assert large["bytes"] == 4 * (ROWS * DEPTH + DEPTH * 384 + ROWS * 384)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has a counter for users")
def test_cycles_come_from_a_named_counter(report):
    assert report["counter"] == "time-stamp counter"
    for kernel in report["kernels"]:
        assert 0 < kernel["operations_per_cycle"] < 512  # Eight times the peak of AVX-512.
        assert kernel["operations_per_cycle"] == kernel["operations"] / kernel["cycles"]


def test_the_trace_lays_the_kernels_end_to_end(report):
    events = [x for x in trace_events("net", report)["traceEvents"] if x["ph"] == "X"]
    assert [x["name"] for x in events] == [x["name"] for x in report["kernels"]]
    assert all(a["ts"] + a["dur"] == pytest.approx(b["ts"]) for a, b in pairwise(events))
    assert sum(x["dur"] for x in events) == pytest.approx(1e6 * report["kernel_seconds"], rel=1e-3)


def test_what_a_target_cannot_measure_is_not_available(model):
    counted = Measurement(
        counts=[300, 100], counter=HardwareCounter("rdinstret", "instructions"), sizes={"rows": 1}
    )
    report = summarize(model.manifest, [counted])
    first = report["kernels"][0]
    assert first["seconds"] is first["cycles"] is first["operations_per_cycle"] is None
    assert (first["instructions"], first["share"]) == (300, 0.75)
    heading, row, *rest = profile_text(report).splitlines()
    assert heading.split()[1:3] == ["time", "instructions"]
    assert row.split()[1:3] == ["n/a", "300"]
    assert first["operations_per_instruction"] == 2 * DEPTH * 384 / 300
    assert (heading.split()[4], row.split()[4]) == ("ops/instr", "655")
    assert "rdinstret" in "".join(rest)


def test_a_kernel_counts_as_often_as_it_ran():
    g = Graph()
    x = g.input("x", g.normal(4, 4))
    body = g.inner("body", i=(np.int64, []), go=(bool, []), v=(np.float32, [4, 4]))
    squared = body.giving("go", body.op("MatMul", "v", "v", name="square"))
    g.output("y", "Loop", g.input("trips", i64(0)), "", x, body=squared)
    model = nnopt.compile(g.model(), opt_level=1, profile=True)
    for trips in (3, 0):
        kernels = profile(model, {"x": np.eye(4), "trips": trips})["kernels"]
        (kernel,) = (kernel for kernel in kernels if "square" in kernel["sources"])
        assert (kernel["calls"], kernel["operations"]) == (trips, trips * 2 * 4**3)
        assert (kernel["seconds"] is None) == (trips == 0)


def test_a_model_compiled_without_timers_has_none_and_can_still_be_profiled(cli, tmp_path):
    path = small_cnn().save(tmp_path / "net.onnx")
    code = cli(path, "-O1", "--emit", "llvm-ir").out
    assert not any(word in code for word in ("timer", "nanoseconds", "cyclecounter"))
    report = profile(nnopt.compile(path, opt_level=1))
    assert all(kernel["seconds"] > 0 for kernel in report["kernels"])
    assert report["operations"] == profile(path, opt_level=1)["operations"]


def test_the_command_profiles_an_artifact(cli, tmp_path):
    cli("build", small_cnn("batch").save(tmp_path / "net.onnx"), "-O1", "-o", "net.nnx")
    report = json.loads(cli("profile", "net.nnx", "--json", "--trace", "t.json").out)
    assert report["kernels"][0]["sources"][:2] == ["stem", "norm"]
    assert all(kernel["seconds"] > 0 and kernel["bytes"] > 0 for kernel in report["kernels"])
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"][0]["dur"] > 0


def test_a_gpu_gives_times_and_no_cycles():
    pytest.importorskip("pyopencl", reason="pip install 'pyopencl[pocl]'")
    report = profile(small_cnn().model(), target="opencl")
    assert "event" in report["clock"]
    assert all(x["seconds"] > 0 and x["cycles"] is None for x in report["kernels"])


def test_kernels_are_sorted_and_cut_but_the_totals_are_whole(model):
    inputs = {"x": np.ones((ROWS, DEPTH), np.float32)}
    report = profile(model, inputs, sort="operations", top=1)
    assert [kernel["sources"] for kernel in report["kernels"]] == [["large"]]
    (total,) = report["by_op"]
    assert (total["op"], total["kernels"], total["share"]) == ("matmul", 2, pytest.approx(1))
    assert total["operations"] == 2 * ROWS * DEPTH * (384 + 24)


@pytest.mark.parametrize("options", [{"sort": "name"}, {"top": 0}, {"top": "3"}])
def test_a_wrong_sort_or_top_is_explained(model, options):
    with pytest.raises(nnopt.Error, match=r"cannot sort by|at least 1"):
        profile(model, **options)


@pytest.mark.parametrize("columns", [72, 100, 200])
def test_the_text_fits_the_terminal_and_has_no_idle_kernels(cli, tmp_path, monkeypatch, columns):
    g, name = Graph(), "/a/very/long/name" * 12
    x = g.input("x", g.normal(1, 64, 28, 28))
    g.output("y", "Relu", g.op("Conv", x, g.normal(64, 64, 3, 3), pads=[1] * 4, name=name))
    path = g.save(tmp_path / "m.onnx")
    monkeypatch.setenv("COLUMNS", str(columns))
    table, listing = (cli(command, path).out for command in ("profile", "inspect"))
    assert max(map(len, (table + listing).splitlines())) <= columns
    assert "_fallback" in listing and "_fallback" not in table
    assert "long/name" in table and ("A wider terminal" in table) == (columns < 200)
    shares = [
        x["share"] for x in json.loads(cli("profile", path, "--top", 2, "--json").out)["kernels"]
    ]
    assert len(shares) == 2 and shares[0] >= shares[1]


def test_the_command_can_leave_shapes_dynamic(cli, tmp_path):
    g = unequal_layers()
    path = g.save(tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **g.feeds)
    arguments = "profile", path, "-i", tmp_path / "x.npz", "--json"
    assert json.loads(cli(*arguments).out)["sizes"] == {}
    assert json.loads(cli(*arguments, "--dynamic").out)["sizes"] == {"rows": ROWS}
