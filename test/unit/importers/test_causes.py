"""A model that is refused gets one error with all of its causes, and with no false one."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_graph import Graph, f32
from tflite_models import Graph as LiteGraph
from tflite_models import Op, given, model_of, options, packed, result

import nnopt
from nnopt.sources import Serialized
from nnopt.support import onnx_release

X = np.ones((1, 2, 4, 4), np.float32)


def causes(source):
    with pytest.raises(nnopt.ModelError) as caught:
        nnopt.compile(source)
    heading, *listed = str(caught.value).split("\n  - ")
    assert not listed or heading.endswith(f"for {len(listed)} reasons:")
    return listed or [heading]


def assert_causes(source, *expected):
    found = causes(source)
    assert len(found) == len(expected), found
    for cause, part in zip(found, expected, strict=True):
        assert part in cause, found


def test_faults_of_every_kind_in_one_chain():
    g = Graph(opset=99)
    x = g.op("Mystery", g.input("x", X), name="first")
    x = g.op("Relu", x, name="second", slope=1.0)
    x = g.op("Cast", x, name="third", to=TensorProto.COMPLEX64)
    g.output("y", "Riddle", x, g.input("z", X.astype(np.complex128)))
    g.ir_version = 8
    assert_causes(
        g.model(),
        "opset 99",
        "Mystery (node 'first'); Riddle (node 'y')",
        "input 'z': the element type complex128",
        "node 'second' (Relu): there is no attribute 'slope'",
        "node 'third' (Cast): the element type complex64",
    )


def test_nodes_with_the_same_fault_make_one_cause():
    g = Graph()
    x = g.input("x", X)
    for name in "abc":
        x = g.op("DepthToSpace", x, name=name, blocksize=1, mode="RCD")
    g.outputs = [x]
    (cause,) = causes(g.model())
    assert cause.startswith("node 'a' (DepthToSpace)") and cause.endswith("(also nodes 'b', 'c')")


def test_a_guessed_shape_is_not_held_against_the_model():
    g = Graph()
    features = g.op("Relu", g.op("Mystery", g.input("x", X)))
    g.output("y", "Gemm", features, g.normal(7, 3))
    assert_causes(g.model(), "unsupported operator: Mystery")


def test_a_declared_shape_is():
    g = Graph()
    g.output("y", "Gemm", g.op("Mystery", g.input("x", X), name="rows"), g.normal(7, 3))
    model = g.model()
    model.graph.value_info.append(helper.make_tensor_value_info("rows", TensorProto.FLOAT, [1, 5]))
    assert_causes(model, "Mystery", "node 'y' (Gemm)")


def test_faults_in_both_branches_and_in_a_function():
    g = Graph()
    x, left, right = g.input("x", X), g.inner("left"), g.inner("right")
    arms = {
        "then_branch": left.giving(left.op("Cast", x, name="l", to=TensorProto.COMPLEX64)),
        "else_branch": right.giving(right.op("Relu", x, name="r", slope=1.0)),
    }
    body = [helper.make_node("Neg", ["a"], ["b"], "inner", sign=1)]
    g.functions = [helper.make_function("mine", "F", ["a"], ["b"], body, g.model().opset_import)]
    chosen = g.op("If", g.op("Greater", g.op("ReduceSum", x, keepdims=0), f32(0)), **arms)
    g.output("y", "F", chosen, domain="mine")
    found = "\n".join(causes(g.model()))
    assert all(part in found for part in ("'l'", "'r'", "'y/inner'"))


def test_text_operators_are_listed_with_the_rest():
    g = Graph(opset=20)
    words = g.input("words", np.array(["a"], object))
    g.output("joined", "StringConcat", words, words)
    g.output("y", "Pad", g.input("x", X), np.zeros(8, np.int64), mode="mirror")
    assert_causes(g.model(), "StringConcat", "'mirror' is not a mode")


def test_an_operator_from_a_later_opset_says_so():
    g = Graph(opset=13)
    g.output("y", "Mish", g.input("x", X))
    assert_causes(g.model(), "Mish in opset 13, as it exists only from 18 on")


def test_an_old_onnx_package_is_named_where_it_is_the_cause(monkeypatch):
    g = Graph()
    g.output("y", "Cast", g.input("x", f32([1])), to=TensorProto.BFLOAT16)
    monkeypatch.setattr(onnx_release, "KNOWN_OPSET", 22)
    assert_causes(g.model(), f"bfloat16 needs a newer onnx than {onnx.__version__}")


def test_tflite():
    x, middle, last = given(X), result(shape=X.shape), result(shape=X.shape, name="y")
    words, spectrum = result(name="words", type=5), result(np.complex64, name="spectrum")
    ops = [
        Op("FlexStringLower", [words], [lower := result(name="lower", type=5)]),
        Op("Mine", [x, lower], [middle]),
        Op("ADD", [middle, middle], [last], options("Add", fusedActivationFunction=5)),
        Op("CAST", [last], [spectrum]),
    ]
    assert_causes(
        Serialized(packed(model_of(LiteGraph(ops, inputs=[x, words])))),
        "nnopt lacks StringLower there too",
        "'words' has the type string",
        "node 'y' (ADD): the activation SIGN_BIT",
        "complex numbers cannot be an output",
    )


def test_linalg(tmp_path):
    (path := tmp_path / "model.mlir").write_text(
        """func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
          %0 = "tosa.abs"(%x) : (tensor<2xf32>) -> tensor<2xf32>
          %1 = "stablehlo.negate"(%0) : (tensor<2xf32>) -> tensor<2xf32>
          %2 = arith.constant dense_resource<__elided__> : tensor<2xf32>
          %3 = arith.addf %1, %2 : tensor<2xf32>
          return %3 : tensor<2xf32>
        }"""
    )
    assert_causes(path, "tosa-to-linalg passes; convert it with stablehlo-opt", "--mlir-elide")


@pytest.mark.parametrize(("size", "advice"), [(3, "while the model runs$"), ("n", "--shape")])
def test_fixing_shapes_is_advised_only_where_it_helps(size, advice):
    g = Graph()
    x = g.input("x", f32([1, 2, 3]), [size])
    drawn = g.op("Cast", g.op("RandomUniform", shape=[1]), to=TensorProto.INT64)
    g.output("y", "Unsqueeze", x, drawn if size == 3 else g.op("Shape", x))
    with pytest.raises(nnopt.UnsupportedError, match=advice):
        nnopt.load(g.model())
