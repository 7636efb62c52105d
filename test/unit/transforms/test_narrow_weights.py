"""Weights stay as narrow as the file stores them, and tied ones are held once."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from gpu_host import standing_in
from ir_text import assert_close, normal, numpy_conv, numpy_softmax
from onnx import TensorProto, helper, numpy_helper

import nnopt
from nnopt.artifacts.artifact import read_artifact
from nnopt.dialects import loop
from nnopt.lowering.math.narrow_casts import converts_half

KINDS = ["f16", "bf16", "int8", "uint8", "per-tensor"]


def stored(kind, weights, axis):
    """Gives the nodes and initializers that make `w`, and its exact values."""
    if kind in ("f16", "bf16"):
        narrow = weights.astype(np.float16 if kind == "f16" else ml_dtypes.bfloat16)
        cast = helper.make_node("Cast", ["q"], ["w"], to=TensorProto.FLOAT)
        return [cast], {"q": narrow}, narrow.astype(float)
    others = None if kind == "per-tensor" else tuple({*range(weights.ndim)} - {axis})
    scale = np.abs(weights).max(others, keepdims=True) / 100
    dtype = np.uint8 if kind == "uint8" else np.int8
    zero = np.arange(scale.size).reshape(scale.shape) % 9 + (120 if kind == "uint8" else 0)
    codes = (np.round(weights / scale) + zero).astype(dtype)
    node = helper.make_node("DequantizeLinear", ["q", "s", "z"], ["w"], axis=axis)
    arrays = {"q": codes, "s": scale.squeeze(), "z": zero.astype(dtype).squeeze()}
    return [node], arrays, (codes - zero) * scale.astype(float)


def model_of(nodes, arrays, shape, element=TensorProto.FLOAT):
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info("x", element, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def held_bytes(model, folder):
    model.save(folder / "model.nnx")
    artifact = read_artifact(folder / "model.nnx")
    return artifact.program.weights.block.size + artifact.ir.spare_weights.block.size


@pytest.mark.parametrize("kind", KINDS)
def test_dense_layers(kind, tmp_path):
    """The sum is long enough to be cut into chunks, and the scale must not be folded in."""
    nodes, arrays, weights = stored(kind, normal(128, 2100), axis=0)
    nodes.append(helper.make_node("Gemm", ["x", "w", "b"], ["y"], transB=1, alpha=0.3))
    model = nnopt.compile(
        model_of(nodes, {**arrays, "b": normal(128)}, ["rows", 2100]), typical={"rows": 64}
    )
    for rows in 1, 4, 70:
        x = normal(rows, 2100)
        assert_close(model(x), 0.3 * x @ weights.T + normal(128))
    assert held_bytes(model, tmp_path) < 1.05 * arrays["q"].nbytes


@pytest.mark.parametrize("rows", [1, "rows"])
@pytest.mark.parametrize("kind", ["f16", "bf16", "uint8"])
def test_dense_layers_on_a_gpu(kind, rows, tmp_path):
    nodes, arrays, weights = stored(kind, normal(128, 600), axis=0)
    nodes.append(helper.make_node("Gemm", ["x", "w"], ["y"], transB=1))
    with standing_in():
        model = nnopt.compile(model_of(nodes, arrays, [rows, 600]), target="cuda:sm_80")
    assert_close(model(x := normal(1, 600)), x @ weights.T)
    assert held_bytes(model, tmp_path) < 1.05 * arrays["q"].nbytes


@pytest.mark.parametrize("kind", ["f16", "uint8"])
def test_convolutions(kind, tmp_path):
    nodes, arrays, weights = stored(kind, normal(64, 64, 3, 3), axis=0)
    nodes.append(helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4))
    model, x = nnopt.compile(model_of(nodes, arrays, [1, 64, 14, 14])), normal(1, 64, 14, 14)
    assert_close(model(x), numpy_conv(x, weights, pad=1))
    assert held_bytes(model, tmp_path) < 1.05 * arrays["q"].nbytes


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int8, ml_dtypes.float8_e5m2])
def test_padded_weights(dtype, tmp_path):
    narrow, x = (9 * normal(40, 64)).astype(dtype), normal(3, 42)
    nodes = [
        helper.make_node("Cast", ["q"], ["w"], to=TensorProto.FLOAT),
        helper.make_node("Pad", ["w", "pads"], ["padded"]),
        helper.make_node("MatMul", ["x", "padded"], ["y"]),
    ]
    model = nnopt.compile(model_of(nodes, {"q": narrow, "pads": np.array([2, 0, 0, 0])}, [3, 42]))
    assert_close(model(x), x[:, 2:] @ narrow.astype(float))
    if dtype != ml_dtypes.float8_e5m2:
        assert held_bytes(model, tmp_path) < 1.1 * narrow.nbytes


def test_every_float16_value_is_read_exactly():
    weights = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(1, -1)
    nodes = [helper.make_node("Cast", ["q"], ["w"], to=TensorProto.FLOAT)]
    nodes.append(helper.make_node("MatMul", ["x", "w"], ["y"]))
    model = nnopt.compile(model_of(nodes, {"q": weights}, [1, 1]))
    np.testing.assert_array_equal(model(np.ones((1, 1), np.float32)), weights.astype(np.float32))


def test_loops_for_one_processor_need_no_f16_casts_of_another():
    nodes, arrays, _ = stored("f16", normal(64, 32), axis=1)
    nodes.append(helper.make_node("MatMul", ["x", "w"], ["y"]))
    for target, has_casts in (("x86-64-v3", True), ("riscv32", False)):
        module = nnopt.load(model_of(nodes, arrays, [2, 64]))
        nnopt.optimize(module, "fold,fuse,schedule,apply-schedules", target="x86-64-v3")
        nnopt.optimize(module, "expand-math", target=target)
        casts = (op for op in module.walk() if isinstance(op, loop.ComputeOp))
        assert any(map(converts_half, casts)) == has_casts


@pytest.mark.parametrize("kind", ["f32", "copied", "f16", "int8"])
def test_tied_weights_are_held_once(kind, tmp_path):
    table = normal(1021, 72)
    nodes, arrays = [helper.make_node("Identity", ["q"], ["w"])], {"q": table}
    if kind in KINDS:
        nodes, arrays, table = stored(kind, table, axis=0)
    if kind == "copied":
        arrays["turned"] = table.T.copy()
    else:
        nodes.append(helper.make_node("Transpose", ["w"], ["turned"]))
    nodes.append(helper.make_node("Gather", ["w", "x"], ["rows"]))
    nodes.append(helper.make_node("MatMul", ["rows", "turned"], ["y"]))
    model = nnopt.compile(model_of(nodes, arrays, [1, "length"], TensorProto.INT64))
    tokens = np.array([[0, 1020, -1, 63, 64, 517, -1021]])
    assert_close(model(tokens), table[tokens].astype(float) @ table.T)
    assert held_bytes(model, tmp_path) < 1.25 * arrays["q"].nbytes
    with pytest.raises(nnopt.InputError, match="1021"):
        model(np.array([[1021]]))
    again = nnopt.compile(tmp_path / "model.nnx", opt_level=1)
    assert_close(again(tokens), table[tokens].astype(float) @ table.T)


def test_a_table_that_differs_in_one_element_is_not_tied():
    table = normal(200, 16)
    turned = table.T.copy()
    turned[15, 199] += 1
    nodes = [helper.make_node("Gather", ["w", "x"], ["rows"])]
    nodes.append(helper.make_node("MatMul", ["rows", "turned"], ["y"]))
    model = model_of(nodes, {"w": table, "turned": turned}, [1], TensorProto.INT64)
    assert_close(nnopt.compile(model)(np.array([199])), table[199:] @ turned)


@pytest.mark.parametrize("kind", ["f16", "int8"])
def test_an_export_stays_narrow(kind, tmp_path):
    nodes, arrays, weights = stored(kind, normal(64, 96), axis=1)
    nodes.append(helper.make_node("MatMul", ["x", "w"], ["y"]))
    module = nnopt.load(model_of(nodes, arrays, [3, 64]))
    nnopt.optimize(module, "fold,fuse")
    nnopt.save(module, tmp_path / "out.onnx")
    largest = max(onnx.load(tmp_path / "out.onnx").graph.initializer, key=lambda x: x.ByteSize())
    assert numpy_helper.to_array(largest).dtype == arrays["q"].dtype
    assert_close(nnopt.compile(tmp_path / "out.onnx")(normal(3, 64)), normal(3, 64) @ weights)


@pytest.mark.parametrize(
    ("dtype", "rows", "last", "share"),
    [
        (ml_dtypes.bfloat16, 1, -0.0, 0.5),
        (np.float16, 3, 2.0**-24, 0.5),
        (ml_dtypes.bfloat16, 1, 1.001, 1),
        (np.float16, 1, 65536.0, 1),
        (np.float16, 64, 1.0, 1),
    ],
)
def test_float32_weights_shrink_if_all_fit_and_rows_are_few(dtype, rows, last, share, tmp_path):
    table = normal(1024, 64).astype(dtype).astype(np.float32)
    table[-1, -1] = last
    nodes = [helper.make_node("Gather", ["w", "x"], ["rows"])]
    nodes.append(helper.make_node("Gemm", ["rows", "w"], ["y"], transB=1))
    model = nnopt.compile(model_of(nodes, {"w": table}, [rows], TensorProto.INT64))
    assert_close(model(np.arange(-1, rows - 1)), table[range(-1, rows - 1)].astype(float) @ table.T)
    assert held_bytes(model, tmp_path) == share * table.nbytes


@pytest.mark.parametrize("kind", ["f16", "int8"])
def test_narrow_layers_around_a_softmax_are_not_attention(kind):
    """Attention would decode and pack their weights again in every call."""
    nodes, arrays, weights = stored(kind, normal(128, 128) / 8, 1)
    nodes.append(helper.make_node("MatMul", ["x", "w"], ["scores"]))
    nodes.append(helper.make_node("Softmax", ["scores"], ["p"]))
    nodes.append(helper.make_node("MatMul", ["p", "w"], ["y"]))
    model, x = nnopt.compile(model_of(nodes, arrays, ["n", 128])), normal(50, 128)
    assert "attention" not in [kernel.name for kernel in model.kernels]
    assert_close(model(x), numpy_softmax(x @ weights) @ weights)
