"""A sample of all that depends on the release of llvmlite or onnx. `make test-oldest` runs it too.

The other tests build their models with the newest onnx, so these use only what every release has.
"""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_graph import Graph, f32, i64, small_cnn
from oracles import assert_same, run_onnxruntime

import nnopt

KNOWN_OPSET = onnx.defs.onnx_opset_version()


def integer_product():
    g = Graph()
    x = g.input("x", g.integers(0, 255, np.uint8, 5, 32))
    g.output("y", "MatMulInteger", x, g.integers(-64, 63, np.int8, 32, 19))
    return g


def gathers_and_function_bodies():
    g = Graph(opset=21)
    x = g.op(
        "GatherElements", g.input("x", g.normal(3, 21)), g.integers(0, 20, np.int64, 3, 21), axis=1
    )
    g.output("y", "SoftmaxCrossEntropyLoss", x, i64([1, 20, 0]))
    g.output("z", "Cast", g.op("Mul", x, g.op("HannWindow", i64(21))), to=TensorProto.FLOAT16)
    return g


@pytest.mark.parametrize("build", [small_cnn, integer_product, gathers_and_function_bodies])
def test_a_model_runs_and_is_exported(build, tmp_path):
    g = build()
    expected = run_onnxruntime(g.model(), g.feeds)
    assert_same(nnopt.compile(g.model(), threads=2).run(g.feeds), expected, rtol=1e-3)
    nnopt.save(nnopt.load(g.model()), path := tmp_path / "exported.onnx")
    assert_same(run_onnxruntime(path, g.feeds), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("target", "form", "instruction"),
    [
        ("x86-64-v3-vnni", "asm", "vpdpbusd"),
        ("aarch64-dotprod", "asm", "dot"),
        ("riscv32", "asm", "mul"),
        ("cortex-m4", "asm", "uxtb16"),
        ("cuda:sm_120", "ptx", ".reqntid"),
    ],
)
def test_other_targets(cli, tmp_path, target, form, instruction):
    source = integer_product().save(tmp_path / "model.onnx")
    assert instruction in cli(source, "-O3", "--target", target, "--emit", form).out


@pytest.mark.parametrize(
    ("element", "data", "values"),
    [
        (TensorProto.BFLOAT16, b"\xc0\x3f\x00\xc0", [1.5, -2]),
        (TensorProto.FLOAT8E4M3FN, b"\x3c\xc0", [1.5, -2]),
        (TensorProto.INT4, b"\xe3", [3, -2]),
    ],
)
def test_narrow_types_are_read_or_refused(element, data, values):
    g = Graph(opset=21)
    g.constants.append(TensorProto(name="w", data_type=element, dims=[2], raw_data=data))
    g.output("y", "Mul", g.input("x", f32([1, 1])), g.op("Cast", "w", to=TensorProto.FLOAT))
    if KNOWN_OPSET >= 24:
        assert_same(nnopt.evaluate(g.model(), g.feeds), {"y": f32(values)})
    else:
        with pytest.raises(nnopt.UnsupportedError, match="pip install --upgrade onnx"):
            nnopt.load(g.model())


def test_an_opset_that_onnx_does_not_know_is_refused():
    model = small_cnn().model()
    model.opset_import[0].CopyFrom(helper.make_opsetid("", KNOWN_OPSET + 1))
    advice = "upgrade onnx" if KNOWN_OPSET < 29 else "export it again"
    with pytest.raises(nnopt.UnsupportedError, match=advice):
        nnopt.load(model)
