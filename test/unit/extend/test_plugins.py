"""Loading plugins, their place in the cache's key, and watching or steering the passes."""

import sys

import numpy as np
import pytest
from onnx_graph import Graph
from oracles import assert_same, run_onnxruntime

import nnopt
from nnopt.extend import GraphPass, insert_pass
from nnopt.support import plugins

PLAIN = '''
from dataclasses import dataclass
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from nnopt.dialects import nn
{imports}

@dataclass(frozen=True)
class Swap(ModulePass):
    """Put another function in each ReLU's place."""
    name = "swap"
    enabled: bool = True

    def apply(self, ctx, op):
        for relu in [x for x in op.walk() if isinstance(x, nn.ReluOp) and self.enabled]:
            Rewriter.replace_op(relu, {kind}.of(relu.input))
'''
X = np.array([-2, 3], np.float32)


@pytest.fixture
def relu(tmp_path, monkeypatch):
    monkeypatch.setenv("NNOPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NNOPT_CACHE_SIZE", "1G")
    g = Graph()
    g.output("y", "Relu", g.input("x", X))
    np.savez(tmp_path / "in.npz", x=X)
    return g.save(tmp_path / "relu.onnx")


@pytest.fixture
def run(cli, relu, monkeypatch):
    """As a new process would."""

    def run(*options):
        monkeypatch.setattr(plugins, "_registry", plugins.Registry())
        for name in ("beside", "swapper"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        cli("run", relu, "-i", "in.npz", "-o", "out.npz", *options)
        return np.load("out.npz")["y"].tolist()

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return run


def test_a_plain_xdsl_pass_is_found_and_counts_in_the_key(cli, run, tmp_path):
    (plugin := tmp_path / "p.py").write_text(PLAIN.format(imports="", kind="nn.NegOp"))
    assert run("--plugin", plugin, "-p", "swap") == [2, -3]
    assert run("--plugin", plugin, "-p", "swap{enabled=false}") == [0, 3]
    entries = set(tmp_path.rglob("*.entry"))
    assert run("--plugin", plugin, "-p", "swap") == [2, -3]
    assert entries and set(tmp_path.rglob("*.entry")) == entries
    plugin.write_text(PLAIN.format(imports="", kind="nn.AbsOp"))
    assert run("--plugin", plugin, "-p", "swap") == [2, 3]
    assert "Put another function" in cli("passes", "--plugin", plugin).out


def test_a_file_that_the_plugin_imports_counts_too(run, tmp_path):
    (plugin := tmp_path / "p.py").write_text(
        PLAIN.format(imports="import beside", kind="beside.Op")
    )
    for kind, expected in (("NegOp", [2, -3]), ("AbsOp", [2, 3])):
        (tmp_path / "beside.py").write_text(f"from nnopt.dialects.nn import {kind} as Op")
        assert run("--plugin", plugin, "-p", "swap") == expected


@pytest.mark.parametrize(
    ("top", "kind"),
    [("KIND = open('kind.txt').read()", "KIND"), ("", "open('kind.txt').read()")],
    ids=["as it loads", "as it runs"],
)
def test_a_data_file_that_the_plugin_reads_is_never_stale(run, tmp_path, top, kind):
    (plugin := tmp_path / "p.py").write_text(PLAIN.format(imports=top, kind=f"getattr(nn, {kind})"))
    for name, expected in (("NegOp", [2, -3]), ("AbsOp", [2, 3])):
        (tmp_path / "kind.txt").write_text(name)
        assert run("--plugin", plugin, "-p", "swap") == expected


def test_an_installed_package_registers_through_its_entry_point(run, tmp_path):
    assert run() == [0, 3]
    (record := tmp_path / "site" / "swapper-1.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: swapper\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[nnopt.plugins]\nswapper = swapper\n")
    sys.path.append(str(record.parent))
    inserting = (
        "\nfrom nnopt.extend import insert_pass\ninsert_pass(Swap, before='fuse', levels=[3])"
    )
    for kind, expected in (("nn.NegOp", [2, -3]), ("nn.AbsOp", [2, 3])):
        (record.parent / "swapper.py").write_text(PLAIN.format(imports="", kind=kind) + inserting)
        assert run() == expected
    assert run("-O2") == [0, 3]


def test_a_pass_from_the_callers_own_code_is_never_answered_from_the_cache(relu):
    seen = []

    class Look(GraphPass):
        name = "look"

        def transform(self, graph):
            seen.append(graph)

    for _ in range(2):
        nnopt.compile(relu, passes=["fold", Look])
    nnopt.compile(relu)
    insert_pass(Look, after="fold")
    for _ in range(2):
        nnopt.compile(relu)
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("def broken(:", 2, "SyntaxError"),
        ("\nraise KeyError('x')", 2, "KeyError: 'x' (p.py:2)"),
        (PLAIN.format(imports="", kind="nn.NegOp").replace('"swap"', '"fold"'), 2, "built in"),
        (PLAIN.format(imports="", kind="nn.Nothing"), 1, "the pass 'swap' failed: AttributeError"),
        (
            PLAIN.format(imports="", kind="nn.NegOp").replace("relu.input", "relu.result"),
            1,
            "the pass 'swap' left invalid IR",
        ),
    ],
)
def test_a_faulty_plugin_is_named(cli, relu, tmp_path, text, status, message):
    (tmp_path / "p.py").write_text(text)
    assert message in cli(relu, "--plugin", "p.py", "-p", "swap", status=status).err


def twins():
    g = Graph()
    first = g.op("MatMul", g.input("x", g.normal(8, 16)), g.normal(16, 16), name='a "b" é')
    g.output("second", "MatMul", first, g.normal(16, 16))
    return g


def test_one_layers_schedule_is_overridden_though_it_shares_a_kernel(cli, tmp_path):
    g = twins()
    path = g.save(tmp_path / "twins.onnx")
    text = cli(path, "-O1", "--emit", "loop", "--schedule", "second=vectorize(n, 4)").out
    assert (text.count("loop.kernel"), text.count("schedule [vectorize(n, 4)]")) == (2, 1)
    model = nnopt.compile(path, schedules={'a "b" é': "split(n, 8, o, i), vectorize(i, 4)"})
    assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))
    assert_same(model.with_timers().run(g.feeds), model.run(g.feeds))


@pytest.mark.parametrize(
    ("name", "steps", "message"),
    [
        ("third", "", "no kernel is called 'third'"),
        ("second", "split(n", "cannot read the schedule"),
        ("second", "unroll(nothing)", "nothing"),
    ],
)
def test_a_wrong_schedule_is_explained(name, steps, message):
    with pytest.raises(nnopt.Error, match=message):
        nnopt.compile(twins().model(), 1, schedules={name: steps})


def test_watching_the_passes_bypasses_the_cache(cli, relu):
    cli("run", relu)
    shown = cli("run", relu, "--print-ir-after", "fuse", "--time-passes", "--summarize-passes").err
    assert shown.count("// ----- IR after") == 1 and "nn.relu" in shown
    assert "-1 nn.relu" in shown or "more kinds" in shown
    assert "\ntotal " in shown
    everything = cli(relu, "-O1", "--print-ir-after-all")
    assert everything.err.count("// ----- IR after") == 4
    assert everything.err.endswith(everything.out)
    assert "did not run" in cli(relu, "--print-ir-after", "fuse").err
    assert "did you mean" in cli(relu, "--print-ir-after", "fuze", status=2).err


def test_optimize_tells_what_each_pass_changed():
    g = Graph()
    g.output("y", "Add", g.input("x", X), g.op("Neg", X))
    (record,) = nnopt.optimize(nnopt.load(g.model()), "fold", summary=True)
    assert (record["name"], record["changes"]) == ("fold", {"nn.neg": -1})
