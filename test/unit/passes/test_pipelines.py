"""The lists of `passes/pipelines.py` are all that runs, and every step can be watched."""

import re

import numpy as np
import onnx
import pytest
from onnx_graph import Graph

import nnopt
from nnopt.dialects import storage
from nnopt.dialects.stages import Stage
from nnopt.passes.manager import Pipeline, with_required
from nnopt.passes.pipelines import lowering_passes
from nnopt.targets.target import find_target

TARGETS = ["x86-64-v3", "cortex-m4", "cuda:sm_80", "opencl"]


def quantized_conv():
    g = Graph(opset=21)

    def pair(x, scale):
        parameters = np.float32(scale), np.int8(3)
        return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *parameters), *parameters)

    weights = np.random.default_rng(0).integers(-99, 99, (8, 6, 3, 3), dtype=np.int8)
    x = pair(g.input("x", g.normal(1, 6, 8, 8)), 0.03)
    y = g.op("Conv", x, g.op("DequantizeLinear", weights, np.float32(0.01)), name="conv")
    g.output("y", "Identity", pair(y, 0.1))
    return g


def long_sum():
    """A GPU needs two launches for it, and scratch memory between them."""
    g = Graph()
    g.output("y", "ReduceSum", g.op("Exp", g.input("x", g.normal(1 << 18))))
    return g


@pytest.mark.parametrize("name", TARGETS)
def test_the_list_holds_all_that_its_conversions_require(name):
    listed = list(lowering_passes(find_target(name)))
    assert with_required(listed) == listed


def test_a_conversion_alone_brings_what_it_requires():
    steps = Pipeline.of("loop-to-llvm", find_target("cpu")).steps(Stage.LOOP, Stage.LLVM)
    names = [step.name for step in steps]
    assert names == ["apply-schedules", "expand-math", "plan-memory", "loop-to-llvm"]


def test_every_step_is_timed(cli, tmp_path):
    path = quantized_conv().save(tmp_path / "m.onnx")
    table = cli("run", path, "-O1", "--time-passes").err.partition("share\n")[2]
    assert [line[:20].strip() for line in table.splitlines()] == [
        *("import", "integer-layers", "fold", "canonicalize", "recognize", "fuse", "nn-to-loop"),
        *("apply-schedules", "expand-math", "plan-memory", "loop-to-llvm"),
        *("code generation", "total"),
    ]


def test_the_ir_after_each_gpu_step_parses(cli, tmp_path):
    path = long_sum().save(tmp_path / "m.onnx")
    shown = cli(path, "-O2", "--emit", "gpu", "--print-ir-after-all").err
    _, *parts = re.split(r"// ----- IR after (\S+) -----\n", shown)
    texts = dict(zip(parts[::2], parts[1::2], strict=True))
    assert texts["pass-scratch"] != texts["expand-gpu-math"]
    for name in ("bind-threads", "expand-gpu-math", "pass-scratch", "plan-memory"):
        (stored := tmp_path / f"{name}.mlir").write_text(texts[name])
        assert storage.to_text(nnopt.load(stored)) == texts[name]
        assert cli(stored, "--emit", "gpu").out == texts["loop-to-gpu"]


@pytest.mark.parametrize("way", ["level", "list", "save"])
def test_integer_layers_export_after_all_graph_passes(cli, tmp_path, way):
    onnxruntime = pytest.importorskip("onnxruntime")
    g, passes = quantized_conv(), "fold,layout,dot-operands,fuse"
    path, exported = g.save(tmp_path / "m.onnx"), tmp_path / "out.onnx"
    if way == "save":
        nnopt.optimize(module := nnopt.load(path), passes, target="x86-64-v3")
        nnopt.save(module, exported)
    else:
        choice = ["-O3"] if way == "level" else ["-p", passes]
        cli(path, *choice, "--target", "x86-64-v3", "-o", exported)
    options, inputs = onnxruntime.SessionOptions(), {"x": g.normal(1, 6, 8, 8)}
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected, got = (
        onnxruntime.InferenceSession(x, options).run(None, inputs)[0] for x in (path, exported)
    )
    assert np.abs(got - expected).max() < 0.11  # A tie may round to the next step.
    if way == "level":
        assert "Conv" in [node.op_type for node in onnx.load(exported).graph.node]


def test_build_c_takes_schedules(tmp_path):
    model = quantized_conv().model()
    nnopt.build_c(model, tmp_path / "usual")
    nnopt.build_c(model, tmp_path / "plain", schedules={"conv": ""})
    assert (tmp_path / "usual/model.o").read_bytes() != (tmp_path / "plain/model.o").read_bytes()
    with pytest.raises(nnopt.UsageError, match="'missing'"):
        nnopt.build_c(model, tmp_path / "wrong", schedules={"missing": ""})
