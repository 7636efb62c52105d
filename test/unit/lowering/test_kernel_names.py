"""Kernels are named after what they compute, and a name never reaches another kernel."""

import re
from dataclasses import replace

import pytest
from onnx_graph import Graph
from oracles import assert_same, run_onnxruntime

import nnopt
from nnopt.artifacts.artifact import read_artifact, read_build
from nnopt.lowering.kernel_names import unique_name

PADS = [1, 1, 1, 1]


def names(model):
    return [kernel.name for kernel in model.kernels]


def scheduled_by_user(g, schedules, level=3):
    """The names of the kernels whose whole schedule is the empty one given here."""
    report = nnopt.inspect(g.model(), opt_level=level, threads=1, schedules=schedules)
    usual = nnopt.inspect(g.model(), opt_level=level, threads=1)
    pairs = zip(report["kernels"], usual["kernels"], strict=True)
    return [new["name"] for new, old in pairs if new["schedule"] != old["schedule"]]


def test_a_name_is_the_main_op_and_its_epilogue():
    g = Graph()
    x = g.op("Conv", g.input("x", g.normal(1, 16, 8, 8)), g.normal(16, 16, 1, 1), g.normal(16))
    y = g.op("Conv", g.op("Relu", x), g.normal(16, 1, 3, 3), group=16, pads=PADS)
    y = g.op("AveragePool", y, kernel_shape=[2, 2])
    y = g.op("MatMul", g.op("Flatten", y), g.normal(784, 32))
    g.output("y", "Softmax", g.op("MatMul", g.op("Add", y, g.normal(32)), g.normal(32, 24)))
    found = [name for name in names(nnopt.compile(g.model(), 2)) if "transpose" not in name]
    assert found == ["conv1x1_relu", "depthwise3x3", "avg_pool", "matmul", "matmul_v2", "softmax"]


@pytest.fixture(scope="module")
def winograd():
    g = Graph()
    x = g.input("x", g.normal(1, 128, 14, 14))
    g.output("act", "Relu", g.op("Conv", x, g.normal(128, 128, 3, 3), pads=PADS, name="conv"))
    return g


def test_winograds_kernels_say_which_step_they_are(winograd):
    found = " ".join(names(nnopt.compile(winograd.model(), threads=1)))
    assert re.search(r"winograd_guard_check conv3x3_winograd_.* conv3x3_relu_fallback", found)


def test_a_winograd_layers_schedule_goes_to_its_products(winograd):
    (name,) = scheduled_by_user(winograd, {"conv": ""})
    assert re.match(r"conv3x3_winograd_.*(matmul|fused)", name)


def test_a_node_with_several_main_kernels_lists_them():
    g = Graph()
    x = g.input("x", g.normal(8, 16))
    g.output("y", "Einsum", x, g.normal(16, 4), g.normal(4, 32), equation="ab,bc,cd->ad")
    with pytest.raises(nnopt.Error, match="several kernels; name one of @matmul, @matmul_v2"):
        nnopt.compile(g.model(), 1, schedules={"y": ""})


def two_products(second):
    g = Graph()
    first = g.op("MatMul", g.input("x", g.normal(8, 16)), g.normal(16, 32), name="first")
    g.output(second, "MatMul", first, g.normal(32, 16))
    return g


def test_a_nodes_name_comes_before_a_kernels():
    g = two_products("matmul")
    assert scheduled_by_user(g, {"matmul": ""}) == ["matmul_v2"]
    assert scheduled_by_user(g, {"@matmul": ""}) == ["matmul"]


@pytest.mark.parametrize("name", ["matmul_0", "matmul_1", "matmul_2"])
def test_a_numbered_name_of_an_earlier_release_is_an_error(name):
    with pytest.raises(nnopt.Error, match=f"no kernel is called '{name}'"):
        nnopt.compile(two_products("y").model(), 1, schedules={name: ""})


@pytest.mark.parametrize("stem", ["relu_0", "op_1_2", "op.3", "3", "é", "main", "A b", "x__7"])
def test_every_name_is_an_identifier_that_ends_in_no_bare_number(stem):
    first = unique_name(stem, set())
    for name in (first, unique_name(stem, {first})):
        assert re.fullmatch(r"[a-z][a-z0-9_]*", name) and name != "main"
        assert not re.search(r"_\d+$", name)


def test_a_stored_schedule_for_a_numbered_kernel_is_dropped(tmp_path):
    g, path = two_products("node_1"), tmp_path / "m.nnx"
    nnopt.compile(g.model(), schedules={"node_1": ""}).save(path)
    artifact = read_artifact(path)
    stored = {"node_1": "", "matmul_0": "unroll(nothing)"}
    replace(artifact, build=replace(artifact.build, schedules=stored)).save(path)
    assert read_build(path).schedules == {"node_1": ""}
    model = nnopt.compile(path, schedules={"first": ""})
    assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))
