"""`nnopt run` and `nnopt bench`."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_graph import Graph
from oracles import assert_same, read_npz, run_onnxruntime


def test_run_prints_and_saves_the_outputs(cli, expected):
    done = cli("run", "net.onnx", "-i", "in.npz", "-o", "out.npz", "--threads", 2)
    assert done.out.startswith("y: float32[2, 4]")
    assert done.err == ""
    assert_same(read_npz("out.npz"), expected)


def test_run_without_inputs_is_seeded_and_says_so(cli):
    first, second = (cli("run", "net.onnx", "--dim", "batch=3") for _ in range(2))
    assert "seeded" in first.err
    assert "float32[3, 4]" in first.out
    assert first.out == second.out


def test_one_input_may_be_an_npy_file(cli, net, expected):
    np.save("in.npy", net.feeds["x"])
    cli("run", "net.onnx", "-i", "in.npy", "-o", "out.npz")
    assert_same(read_npz("out.npz"), expected)


def test_choosing_outputs(cli, net):
    cli("run", "net.onnx", "--outputs", "pool,act", "-i", "in.npz", "-o", "out.npz")
    net.outputs = ["pool", "act"]
    assert_same(read_npz("out.npz"), run_onnxruntime(net.model(), net.feeds))


def test_outputs_keep_awkward_names(cli):
    g, names = Graph(), ["file", "/head/score:0", "出力"]
    x = g.input("x", g.normal(3))
    for name in names:
        g.output(name, "Neg", x)
    np.savez("in.npz", **g.feeds)
    cli("run", g.save(Path("names.onnx")), "-i", "in.npz", "-o", "out.npz")
    assert_same(read_npz("out.npz"), dict.fromkeys(names, -g.feeds["x"]))


def test_bench(cli):
    report = cli("bench", "net.onnx", "--threads", 1).out
    assert float(re.search(r"^nnopt +([\d.]+) ms", report, re.MULTILINE)[1]) > 0
    assert "onnxruntime" not in report


@pytest.mark.parametrize("options", [["-i", "in.npz"], ["--shape", "x=3x3x6x5"]], ids=" ".join)
def test_bench_against_onnxruntime(cli, options):
    report = cli("bench", "net.onnx", "--threads", 1, "--against", "onnxruntime", *options).out
    assert float(re.search(r"error against onnxruntime: (\S+)", report)[1]) < 1e-4
    assert re.search(r"^onnxruntime +[\d.]+ ms", report, re.MULTILINE)
    assert "times onnxruntime's speed" in report


def test_bench_says_how_to_get_onnxruntime(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    done = cli("bench", "net.onnx", "--against", "onnxruntime", status=2)
    assert "pip install onnxruntime" in done.err
