"""Quantized operators, with random scales, against LiteRT's reference kernels."""

import numpy as np
import pytest
from quantized_operators import (
    CURVES,
    L2,
    MOVES,
    SOFTMAX,
    SUMS,
    Maker,
    batch_matmul,
    binary,
    comparison,
    concatenation,
    conv,
    deep_dense,
    dense,
    dense_of_four_bits,
    dense_of_sixteen_bits,
    dense_with_halves,
    dense_with_one_scale,
    depthwise,
    dequantize,
    division,
    keeping_the_grid,
    log_softmax,
    lstm,
    maximum,
    pool,
    prelu,
    quantize,
    reciprocal_root,
    reduction,
    resize,
    sharp,
    transposed,
    unary,
    widening_softmax,
    with_bias,
)
from tflite_models import (
    Graph,
    Op,
    compiled,
    evaluated,
    given,
    litert,
    model_of,
    options,
    packed,
    result,
)

import nnopt
from nnopt.dialects import nn
from nnopt.sources import Serialized

FOR_BYTES = [
    *(conv, depthwise, transposed, dense_with_one_scale, comparison, maximum, quantize, dequantize),
    *(*SUMS, SOFTMAX, *CURVES, *MOVES, pool("AVERAGE_POOL_2D"), binary("PRELU")),
    *map(unary, ("RELU", "RELU6", "RELU_N1_TO_1", "QUANTIZE", "HARD_SWISH")),
    unary("LEAKY_RELU", "LeakyRelu", alpha=0.2),
    keeping_the_grid("SPACE_TO_BATCH_ND", [2, 2], [[1, 0], [2, 2]]),
    reduction("MEAN", 2),
    reduction("SUM", 150),
]
FOR_SIGNED_BYTES = [
    *(
        dense,
        dense_with_halves,
        dense_of_four_bits,
        batch_matmul,
        binary("SQUARED_DIFFERENCE", span=50),
    ),
    *(resize(), resize(alignCorners=True), resize(halfPixelCenters=True)),
    *(unary("GELU", "Gelu"), unary("ELU"), unary("EXP"), reciprocal_root),
]
FOR_SIGNED_BYTES += [log_softmax, L2, unary("ABS"), division, sharp(SOFTMAX), sharp(log_softmax)]
FOR_INT16 = [
    *(conv, depthwise, transposed, with_bias(conv, np.int32), with_bias(dense, np.int32), dense),
    *(deep_dense, batch_matmul, *SUMS, *MOVES, SOFTMAX, *CURVES, pool("AVERAGE_POOL_2D"), prelu),
    *(unary("RELU"), unary("ABS"), unary("LEAKY_RELU", "LeakyRelu", alpha=0.2), division),
    *(reduction("MEAN", 2), reduction("SUM", 150), resize(halfPixelCenters=True)),
]
EXACT = [(x, np.uint8) for x in FOR_BYTES] + [(x, np.int8) for x in FOR_BYTES + FOR_SIGNED_BYTES]
EXACT += [(x, np.int16) for x in (*FOR_INT16, dense_of_sixteen_bits)]
EXACT += [(lstm, np.int8), (widening_softmax, np.int8), (division, np.uint8)]
WITHIN_A_STEP = [(x, np.uint8) for x in (concatenation, resize(), log_softmax, L2)]


def name_of(value):
    return value.__name__


def steps_apart(make, dtype, seed, run=evaluated):
    graph = Graph([make(Maker(dtype, seed))])
    data = packed(model_of(graph))
    (got,), (wanted,) = run(data, graph.feeds), litert(data, graph.feeds)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    assert np.unique(wanted).size > (1 if wanted.dtype == bool else 4)
    return np.abs(got.astype(np.float64) - wanted).max()


@pytest.mark.parametrize(("make", "dtype"), EXACT, ids=name_of)
def test_codes_are_those_of_litert(make, dtype):
    assert [steps_apart(make, dtype, seed) for seed in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("old", "new"),
    [(old, new) for old in ("int8", "uint8") for new in ("int8", "uint8", "int16")]
    + [
        ("int16", "int8"),
        ("int16", "int16"),
        ("int16", "int32"),
        ("int32", "int8"),
        ("int32", "int16"),
    ],
)
def test_quantize_rescales_between_any_integer_types(old, new):
    x = np.random.default_rng(0).integers(-(1 << 15), 1 << 15, 3000).astype(old)
    zero_points = (0, 0) if old == new == "int16" else (3, 7)
    for scale in (0.01 / 256, 0.023, 0.04, 2.7):
        y = result(new, scale, zero_points[1], x.shape)
        data = packed(model_of(Graph([Op("QUANTIZE", [given(x, 0.01, zero_points[0])], [y])])))
        np.testing.assert_array_equal(evaluated(data, [x]), litert(data, [x]), strict=True)


@pytest.mark.parametrize(("make", "dtype"), WITHIN_A_STEP, ids=name_of)
def test_codes_are_within_a_step(make, dtype):
    assert max(steps_apart(make, dtype, seed) for seed in range(2)) <= 1


@pytest.mark.parametrize(
    ("make", "dtype"), [(conv, np.uint8), (transposed, np.int8), (SOFTMAX, np.int8)], ids=name_of
)
def test_compiled_codes_are_those_of_litert(make, dtype):
    assert steps_apart(make, dtype, 0, compiled) == 0


@pytest.mark.parametrize("make", [*FOR_BYTES, *FOR_SIGNED_BYTES], ids=name_of)
def test_no_float_is_left_between_codes(make):
    module = nnopt.load(Serialized(packed(model_of(Graph([make(Maker(np.int8, 0))])))))
    kinds = {op.type.dtype.kind for op in module.walk() if isinstance(op, nn.TensorOp)}
    assert ("f" in kinds) == (make in (quantize, dequantize))


def test_a_last_vector_of_one_byte_leaves_the_next_pixel_alone():
    x = given(np.random.default_rng(0).integers(-128, 128, (1, 2, 16, 17), np.int8), 0.5, 3)
    window = options("Pool2D", filterHeight=1, filterWidth=4, strideH=1, strideW=1)
    data = packed(model_of(Graph([Op("AVERAGE_POOL_2D", [x], [result(np.int8, 0.5, 3)], window)])))
    np.testing.assert_array_equal(compiled(data, [x.data]), litert(data, [x.data]))
