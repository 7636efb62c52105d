"""The thread pool, and one model shared between threads and processes."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_graph import Graph, i64, lookup
from oracles import assert_near_in_norm, assert_same, run_onnxruntime
from processes import run_python

import nnopt


def busy_net():
    """Large enough for its kernels to be split, in sizes that no thread count divides."""
    g = Graph()
    x = g.input("x", g.normal(1, 19, 37, 41), ["batch", 19, 37, 41])
    conv = g.op("Relu", g.op("Conv", x, g.normal(43, 19, 3, 3) / 13, pads=[1, 1, 1, 1]))
    rows = g.op("Reshape", conv, i64([0, 43, 37 * 41]))
    g.output("y", "Softmax", g.op("MatMul", rows, g.normal(37 * 41, 67) / 39))
    return g


NET = busy_net()


@pytest.mark.parametrize("level", [0, 3], ids="O{}".format)
@pytest.mark.parametrize("threads", range(1, 6))
def test_any_number_of_threads_gives_the_answer_every_time(threads, level):
    model = nnopt.compile(NET.model(), opt_level=level, threads=threads, dims={"batch": 1})
    first = model.run(NET.feeds)
    assert model.threads == threads
    assert_near_in_norm(first, run_onnxruntime(NET.model(), NET.feeds))
    for _ in range(5):
        assert_same(model.run(NET.feeds), first, rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 3])
def test_many_callers_share_a_model(threads):
    model = nnopt.compile(NET.model(), threads=threads)
    feeds = [{"x": NET.normal(batch, 19, 37, 41)} for batch in (1, 2, 1, 3, 2)]
    expected = [run_onnxruntime(NET.model(), given) for given in feeds]
    with ThreadPoolExecutor(8) as callers:
        for got, want in zip(callers.map(model.run, feeds * 20), expected * 20, strict=True):
            assert_near_in_norm(got, want)


def test_threads_may_compile_at_once():
    def compile_and_run(level):
        return nnopt.compile(NET.model(), opt_level=level, threads=2).run(NET.feeds)

    with ThreadPoolExecutor(4) as callers:
        for got in callers.map(compile_and_run, range(4)):
            assert_near_in_norm(got, run_onnxruntime(NET.model(), NET.feeds))


@pytest.mark.parametrize("level", [0, 3], ids="O{}".format)
def test_a_bad_index_on_any_thread_is_reported_and_then_forgotten(level):
    g = lookup()
    model, table = nnopt.compile(g.model(), level, threads=3), numpy_helper.to_array(g.constants[0])
    ids = np.arange(200_000) % 10
    for position in (0, 100_000, -1):
        wrong = ids.copy()
        wrong[position] = 12
        with pytest.raises(nnopt.InputError, match="node 'embed': index 12 is out of range"):
            model(wrong)
        assert_same(model.run({"ids": ids}), {"y": -table[ids]})


def test_an_idle_model_uses_no_cpu():
    model = nnopt.compile(NET.model(), threads=4)
    model.run(NET.feeds)
    time.sleep(0.3)
    started = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - started < 0.02


FORK = """
import os, signal, sys
import numpy as np
import nnopt

model = nnopt.compile(sys.argv[1], threads=2)
x = np.random.default_rng(0).standard_normal((1, 19, 37, 41))
before = model(x)
if (child := os.fork()) == 0:
    signal.alarm(60)
    fresh = nnopt.compile(sys.argv[1], threads=2)
    sys.exit(0 if np.array_equal(model(x), before) and np.array_equal(fresh(x), before) else 1)
print(os.waitpid(child, 0)[1], np.array_equal(model(x), before))
"""


def test_a_forked_child_runs_its_parents_model(tmp_path):
    done = run_python("-c", FORK, NET.save(tmp_path / "net.onnx"))
    assert (done.returncode, done.stdout) == (0, "0 True\n"), done.stderr
