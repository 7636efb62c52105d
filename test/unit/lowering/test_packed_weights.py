"""Products with weights of a few bits: their values, and that the weights stay small."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from dot_emulation import compiled_as
from ir_text import assert_close, normal, op_names, tensor, traced
from onnx import TensorProto, helper, numpy_helper

import nnopt
from nnopt.dialects.nn.builder import constant
from nnopt.dialects.nn.decompositions.packed_products import packed_matmul
from nnopt.dialects.nn.decompositions.quantization import dequantize
from nnopt.dialects.stages import Stage
from nnopt.lowering.manifest import lowered_weights
from nnopt.passes.manager import Pipeline
from nnopt.targets.cpu import AVX512, host


@pytest.mark.parametrize(
    ("bits", "zero_type", "rows", "machine"),
    [
        (4, None, 1, None),
        (4, np.uint8, "m", None),
        (2, np.float32, 7, AVX512),
        (8, np.uint8, 3, None),
        (4, np.uint8, 29, None),
    ],
)
def test_values(bits, zero_type, rows, machine):
    rng = np.random.default_rng(bits)
    codes, scales = rng.integers(0, 2**bits, (21, 3, 16)), normal(21, 3)
    zeros = rng.integers(0, 2**bits, (21, 3)) if zero_type else np.full((21, 3), 8)
    fields = codes.reshape(21, 3, -1, 8 // bits)
    packed = (fields << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)

    def layer(x):
        given = constant(zeros, zero_type) if zero_type else 8
        return packed_matmul(x, constant(packed), constant(scales), given, bits)

    weights = ((codes - zeros[..., None]) * scales[..., None]).reshape(21, 48)[:, :45]
    module = traced(layer, tensor(rows, 45))
    model = compiled_as(module, machine)
    for count in (1, 3, 5, 13, 66, 133) if rows == "m" else (rows,):
        x = normal(count, 45)
        assert_close(model(x), x.astype(float) @ weights.T)
    assert_close(nnopt.evaluate(module, {"x0": x})["y0"], x.astype(float) @ weights.T)


@pytest.mark.parametrize(
    ("bits", "zero_type", "rows", "machine"),
    [(4, None, "m", None), (4, np.uint8, 1, None), (2, np.float32, 11, AVX512)],
)
def test_rounded_inputs_multiply_as_integers(bits, zero_type, rows, machine):
    rng = np.random.default_rng(bits)
    codes, scales = rng.integers(0, 2**bits, (21, 3, 16)), normal(21, 3)
    zeros = rng.integers(0, 2**bits, (21, 3)) if zero_type else np.full((21, 3), 8)
    packed = (codes.reshape(21, 3, -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1)

    def layer(x):
        given = constant(zeros, zero_type) if zero_type else 8
        weights = constant(packed, np.uint8), constant(scales), given
        return packed_matmul(x, *weights, bits, rounds_input=True)

    weights = ((codes - zeros[..., None]) * scales[..., None]).reshape(21, 48)
    model = compiled_as(traced(layer, tensor(rows, 48)), machine)
    assert any(kernel.name.startswith("block_matmul") for kernel in model.kernels)
    for count in (1, 4, 67) if rows == "m" else (rows,):
        x = normal(count, 3, 16)
        x[0, 1] = 0
        steps = abs(x).max(-1, keepdims=True) / np.float32(127)
        rounded = np.rint(x / np.where(steps == 0, 1, steps)) * steps.astype(float)
        assert_close(model(x.reshape(count, 48)), rounded.reshape(count, 48) @ weights.T)


@pytest.mark.parametrize("family", ["vnni", "pmadd", "sdot"])
@pytest.mark.parametrize(
    ("bits", "input_block", "weight_block", "zero_type", "kernel"),
    [
        (8, 32, 96, None, "block_matmul"),
        (8, 96, 16, np.uint8, "block_matmul"),
        (8, 48, 32, np.float32, "block_matmul"),
        (8, 96, 96, None, "matmul"),
        (8, 96, 96, np.uint8, "matmul"),
        (4, 96, 96, None, "block_matmul"),
    ],
)
def test_blocks_of_any_length_are_exact(family, bits, input_block, weight_block, zero_type, kernel):
    """Scales are powers of two, so floats are exact too. The extreme values would saturate i16."""
    rng, blocks = np.random.default_rng(bits), (35, 96 // weight_block)
    codes, scales = (
        rng.integers(0, 2**bits, (*blocks, weight_block)),
        2.0 ** rng.integers(0, 2, blocks),
    )
    codes[0], codes[1] = 0, 2**bits - 1
    zeros = rng.integers(0, 2**bits, blocks) if zero_type else np.full(blocks, 2 ** (bits - 1))
    packed = (codes.reshape(*blocks, -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1)

    def layer(q, steps):
        x = dequantize(q, steps, None).reshape([q.shape[0], 96])
        weights = constant(packed, np.uint8), constant(scales, np.float32)
        return packed_matmul(x, *weights, constant(zeros, zero_type or np.uint8), bits)

    shape = ("m", 96 // input_block)
    module = traced(layer, tensor(*shape, input_block, dtype=np.int8), tensor(*shape, 1))
    model = compiled_as(module, replace(host().machine, dot=family))
    assert any(x.name.startswith(kernel) for x in model.kernels)
    weights = ((codes - zeros[..., None]) * scales[..., None]).reshape(35, 96)
    for count in (1, 11):
        q = rng.integers(-128, 128, (count, shape[1], input_block)).astype(np.int8)
        q[0], q[1:2] = -128, 127
        steps = (2.0 ** rng.integers(0, 2, (count, shape[1], 1))).astype(np.float32)
        np.testing.assert_array_equal(model(q, steps), (q * steps).reshape(count, 96) @ weights.T)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_row_that_is_not_finite_spoils_only_itself(bits):
    packed = np.random.default_rng(0).integers(0, 256, (100, 2, 4 * bits), np.uint8)

    def layer(x):
        weights = constant(packed), constant(normal(100, 2)), 2 ** (bits - 1)
        return packed_matmul(x, *weights, bits, rounds_input=True)

    model, x = compiled_as(traced(layer, tensor("m", 64)), None), normal(21, 64)
    x[3] = 0
    before = model(x)
    x[0, 40], x[1, 3], x[2, 63] = np.nan, -np.nan, -np.inf
    after = model(x)
    assert np.isnan(after[:2]).all() and not np.isfinite(after[2]).any() and not after[3].any()
    np.testing.assert_array_equal(after[3:], before[3:])


def weight_only_model(dtype, shape, axis, block, transposed=False):
    rng, info = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    codes = rng.integers(info.min, info.max + 1, shape).astype(dtype)
    blocks = (
        [-(-n // block) if i == axis else n for i, n in enumerate(shape)]
        if block
        else [shape[axis]]
    )
    zeros = rng.integers(info.min, info.max + 1, blocks).astype(dtype)
    arrays = {"codes": codes, "scales": np.abs(normal(*blocks)), "zeros": zeros}
    nodes = [
        helper.make_node("DequantizeLinear", [*arrays], ["w"], axis=axis, block_size=block),
        helper.make_node("Gemm", ["x", "w"], ["y"], transB=transposed),
    ]
    depth, columns = shape[::-1] if transposed else shape
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [5, size])
        for name, size in (("x", depth), ("y", columns))
    )
    stored = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "weight_only", [x], [y], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def run_plainly(model, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


@pytest.mark.parametrize(
    ("settings", "stays_packed"),
    [
        ((ml_dtypes.int4, (70, 19), 0, 32), True),
        ((ml_dtypes.uint4, (19, 64), 1, 16, True), True),
        ((ml_dtypes.int4, (33, 8), 1, 0), True),
        ((np.int8, (70, 19), 0, 32), True),
        ((ml_dtypes.int4, (12, 8), 0, 3), False),
        ((ml_dtypes.uint4, (12, 8), 0, 0), False),
    ],
)
def test_dequantized_weights_stay_packed_if_their_blocks_are_whole_bytes(settings, stays_packed):
    model = weight_only_model(*settings)
    x = normal(5, model.graph.input[0].type.tensor_type.shape.dim[1].dim_value)
    assert ("packed_matmul" in op_names(nnopt.load(model))) == stays_packed
    assert_close(nnopt.compile(model)(x), run_plainly(model, x))


def test_compiled_weights_take_little_more_than_four_bits():
    module = nnopt.load(weight_only_model(ml_dtypes.int4, (256, 192), 0, 64))
    Pipeline.of(3, host()).run(module, Stage.LLVM)
    size = sum(blob.array.nbytes for blob in lowered_weights(module))
    assert 8 * size / (256 * 192) < 5
