"""What onnxruntime's own quantizers write runs as integer layers, and gives what it gives."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_graph import Graph, f32, i64
from onnxruntime import quantization as ort
from oracles import assert_same, run_onnxruntime
from quantized import float_ops

import nnopt
from nnopt.dialects import nn

TYPES = {"i8": ort.QuantType.QInt8, "ui8": ort.QuantType.QUInt8}


def network():
    g = Graph("network")
    x = g.input("x", g.normal(2, 3, 12, 12))
    stem = g.op("Relu", g.op("Conv", x, g.normal(8, 3, 3, 3) / 4, g.normal(8), pads=[1] * 4))
    pooled = g.op("MaxPool", stem, kernel_shape=[2, 2], strides=[2, 2])
    deep = g.op("Conv", pooled, g.normal(8, 1, 3, 3) / 4, g.normal(8), pads=[1] * 4, group=8)
    total = g.op("Clip", g.op("Add", pooled, deep), f32(0), f32(6))
    parts = total, g.op("Sigmoid", deep), g.op("Mul", pooled, deep), g.op("LeakyRelu", deep)
    smooth = g.op("AveragePool", g.op("Concat", *parts, axis=1), kernel_shape=[3, 3], pads=[1] * 4)
    features = g.op("Flatten", g.op("GlobalAveragePool", smooth))
    hidden = g.op("MatMul", features, g.normal(32, 9) / 4)
    g.output("y", "Gemm", hidden, g.normal(5, 9), g.normal(5), transB=1)
    return g


class Reader(ort.CalibrationDataReader):
    def __init__(self, feeds):
        self.left = [feeds]

    def get_next(self):
        return self.left.pop() if self.left else None


def quantized(g, folder, quantizer, *arguments, **options):
    onnx.save(onnx.shape_inference.infer_shapes(g.model()), folder / "float.onnx")
    quantizer(folder / "float.onnx", folder / "int8.onnx", *arguments, **options)
    return onnx.load(folder / "int8.onnx")


def assert_each_layer_within_a_step(model, feeds):
    """Each node that gives codes starts from onnxruntime's codes, so that no tie can spread."""
    stored = {x.name for x in model.graph.initializer}
    probed = onnx.ModelProto.FromString(model.SerializeToString())
    names = [node.output[0] for node in model.graph.node]
    del probed.graph.output[:]
    probed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    values = feeds | run_onnxruntime(probed, feeds)
    givers = {node.output[0]: node for node in model.graph.node}
    differing = total = 0
    for name in (name for name in names if values[name].dtype.itemsize == 1):
        nodes, starts, pending = [], {}, [name]
        while pending:
            nodes.insert(0, givers[pending.pop()])
            for x in (x for x in nodes[0].input if x and x not in stored):
                if x in feeds or values[x].dtype.itemsize == 1:
                    starts[x] = values[x]
                elif givers[x] not in nodes and x not in pending:
                    pending.append(x)
        layer = Graph()
        for x, value in starts.items():
            layer.input(x, value)
        layer.nodes, layer.constants, layer.outputs = nodes, model.graph.initializer, [name]
        part = layer.model()
        part.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        steps = np.abs(np.int32(nnopt.evaluate(part, starts)[name]) - values[name])
        assert steps.max() <= 1, name
        differing, total = differing + steps.sum(), total + steps.size
    assert differing < total / 100


def assert_compiles_exactly(model, feeds):
    expected = nnopt.evaluate(model, feeds)
    assert_same(nnopt.compile(model).run(feeds), expected, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("codes", "per_channel"), [("i8", True), ("ui8", False)])
def test_static_quantization(tmp_path, form, codes, per_channel):
    g = network()
    options = {"activation_type": TYPES[codes], "weight_type": TYPES[codes]}
    options |= {"quant_format": ort.QuantFormat[form], "per_channel": per_channel}
    model = quantized(g, tmp_path, ort.quantize_static, Reader(g.feeds), **options)
    module = nnopt.load(model)
    if form == "QDQ" or codes == "ui8":  # Otherwise onnxruntime leaves activations in float.
        assert not float_ops(module)
    assert (
        sum(op.widening.data for op in module.walk() if isinstance(op, nn.ConvOp | nn.MatmulOp))
        == 4
    )
    assert_each_layer_within_a_step(model, g.feeds)
    assert_compiles_exactly(model, g.feeds)


def test_softmax_and_where_as_operators(tmp_path):
    g = Graph("choice")
    x = g.input("x", g.normal(3, 7))
    scores = g.op("MatMul", x, g.normal(7, 7))
    g.output("y", "Softmax", g.op("Where", g.normal(3, 7) > 0, scores, x))
    options = {"quant_format": ort.QuantFormat.QOperator, "activation_type": TYPES["ui8"]}
    options |= {"extra_options": {"ForceQuantizeNoInputCheck": True}, "weight_type": TYPES["ui8"]}
    model = quantized(g, tmp_path, ort.quantize_static, Reader(g.feeds), **options)
    assert {"QLinearSoftmax", "QLinearWhere"} <= {node.op_type for node in model.graph.node}
    expected = run_onnxruntime(model, g.feeds)
    assert_same(nnopt.compile(model).run(g.feeds), expected, rtol=0, atol=1.01 / 256)


@pytest.mark.parametrize("codes", TYPES)
def test_dynamic_quantization(tmp_path, codes):
    g = Graph("dynamic")
    rows = g.op("Gather", g.normal(20, 16), g.input("ids", i64([[3, 19, 0, 7]]), [1, "n"]))
    g.output("y", "Add", g.op("MatMul", rows, g.normal(16, 9)), g.normal(9))
    image = g.input("x", g.normal(1, 3, 6, 6))
    g.output("z", "Conv", image, g.normal(4, 3, 3, 3), g.normal(4), pads=[1] * 4)
    options = {"weight_type": TYPES[codes], "reduce_range": True}  # Or onnxruntime may saturate.
    model = quantized(g, tmp_path, ort.quantize_dynamic, **options)
    layers = [op for op in nnopt.load(model).walk() if isinstance(op, nn.ConvOp | nn.MatmulOp)]
    assert sum(op.widening.data for op in layers) == 2
    assert_same(nnopt.compile(model).run(g.feeds), run_onnxruntime(model, g.feeds))


def contributed(g):
    for node in g.nodes:
        node.domain = "com.microsoft"
    model = g.model()
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def test_products_that_onnxruntime_has_fused():
    g = Graph("fused")
    weights, scales, bias = (
        g.integers(-63, 63, np.int8, 9, 5),
        g.uniform(0.01, 0.02, 5),
        g.normal(5),
    )
    x, codes = g.input("x", g.normal(2, 3, 9)), g.input("q", g.integers(0, 255, np.uint8, 3, 9))
    zeros = np.zeros(5, np.int8)
    g.output("a", "DynamicQuantizeMatMul", x, weights, scales, zeros, bias)
    g.output(
        "b", "MatMulIntegerToFloat", codes, weights, f32(0.1), scales, np.uint8(9), zeros, bias
    )
    g.output("c", "QGemm", codes, f32(0.1), np.uint8(9), weights, scales, zeros, alpha=0.5)
    model = contributed(g)
    assert_same(nnopt.compile(model).run(g.feeds), run_onnxruntime(model, g.feeds))


@pytest.mark.parametrize(
    ("bits", "zero_points", "groups"),
    [
        (4, None, False),
        (4, "packed", False),
        (4, "float", False),
        (8, "packed", False),
        (4, None, True),
    ],
)
def test_weights_of_few_bits(bits, zero_points, groups):
    g = Graph("nbits")
    depth, columns, blocks = 96 if groups else 80, 11, 3
    x = g.input("x", g.normal(2, 3, depth), ["n", 3, depth])
    codes = g.integers(0, 255, np.uint8, columns, blocks, 32 * bits // 8)
    zeros = {
        None: "",
        "packed": g.integers(0, 255, np.uint8, columns, -(-blocks * bits // 8)),
        "float": g.uniform(6, 9, columns, blocks),
    }[zero_points]
    owners = g.integers(0, blocks - 1, np.int32, depth) if groups else ""
    operands = codes, g.uniform(0.01, 0.03, columns, blocks), zeros, owners, g.normal(columns)
    g.output("y", "MatMulNBits", x, *operands, K=depth, N=columns, bits=bits, block_size=32)
    model = contributed(g)
    assert groups or any(op.name == "nn.packed_matmul" for op in nnopt.load(model).walk())
    assert_same(nnopt.compile(model).run(g.feeds), run_onnxruntime(model, g.feeds), atol=1e-4)


@pytest.mark.parametrize("element", [TensorProto.INT4, TensorProto.UINT4, TensorProto.UINT8])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_embeddings_of_few_bits(element, has_zero_points):
    g = Graph("embedding", opset=21)
    dtype, per_item = helper.tensor_dtype_to_np_dtype(element), 1 + (element == TensorProto.UINT8)
    ids = g.input("ids", i64([[4, 0, 6], [2, 2, 5]]))
    operands = [g.integers(0, 255, dtype, 7, 64 // per_item), ids, g.uniform(0.1, 1, 7, 4)]
    operands += [g.integers(0, 255, dtype, 7, 4 // per_item)] * has_zero_points
    g.output("y", "GatherBlockQuantized", *operands, block_size=16)
    model = contributed(g)
    assert_same(nnopt.evaluate(model, g.feeds), run_onnxruntime(model, g.feeds))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"bits": 3}, "3 bits"), ({"K": 64}, "shape"), ({"block_size": 0}, "blocks of 0")],
)
def test_packed_weights_that_do_not_fit(changes, message):
    g = Graph("nbits")
    operands = g.input("x", g.normal(2, 32)), np.zeros((4, 1, 16), np.uint8), g.normal(4, 1)
    g.output("y", "MatMulNBits", *operands, **{"K": 32, "N": 4, "block_size": 32} | changes)
    with pytest.raises(nnopt.ModelError, match=f"MatMulNBits.*{message}"):
        nnopt.load(contributed(g))


@pytest.mark.parametrize(("window", "groups"), [(2, 1), (3, 1), (4, 2)])
def test_a_transposed_convolution_with_a_scale_for_each_channel(window, groups):
    g = Graph("upsampling")
    x = g.input("x", g.integers(0, 255, np.uint8, 1, 4, 5, 5))
    codes, scales = g.integers(-127, 127, np.int8, 4, 3, window, window), f32([0.001, 0.002, 0.004])
    weights = g.op("DequantizeLinear", codes, scales, np.zeros(3, np.int8), axis=1)
    real = g.op("DequantizeLinear", x, f32(0.02), np.uint8(120))
    bias = g.normal(3 * groups)
    large = g.op("ConvTranspose", real, weights, bias, strides=[2, 2], group=groups)
    g.output("y", "QuantizeLinear", g.op("Relu", large), f32(0.02), np.uint8(9))
    module = nnopt.load(g.model())
    report = nnopt.quantization_report(module)
    assert report.integer_products == report.products > 0
    got = nnopt.evaluate(module, g.feeds)
    assert np.abs(np.int32(got["y"]) - run_onnxruntime(g.model(), g.feeds)["y"]).max() <= 1
    assert_same(nnopt.compile(module, 1).run(g.feeds), got, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "attributes", "cause"),
    [
        ("QLinearSigmoid", {"beta": 2.0}, "the attribute 'beta' is not supported"),
        ("QLinearSoftmax", {"axis": 1}, "missing .*'opset'"),
        ("QLinearAveragePool", {"kernel_shape": [2], "gaps": [1]}, "'gaps' is not supported"),
        ("QLinearAveragePool", {"strides": [2]}, "missing .*'kernel_shape'"),
    ],
)
def test_a_wrong_attribute_is_named_without_a_schema(kind, attributes, cause):
    g, parameters = Graph(), (f32(0.1), np.uint8(128))
    x = g.input("x", g.integers(0, 255, np.uint8, 1, 2, 4))
    g.output("y", kind, x, *parameters, *parameters, **attributes)
    with pytest.raises(nnopt.Error, match=rf"node 'y' \({kind}\): .*{cause}"):
        nnopt.load(contributed(g))
