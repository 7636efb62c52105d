"""TensorFlow's elementwise ops, reductions and random numbers."""

import inspect
import math

import numpy as np
import pytest
from engines import ENGINES, every_engine
from ir_text import normal
from tensorflow_graph import built, tf
from tensorflow_tables import row, table_test

from nnopt.abi.entropy import fixed_entropy

ops = tf.raw_ops
SPECIAL = np.float32([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -7.25, 30, np.inf, -np.inf, np.nan])
FINITE = SPECIAL[:-3]
INTEGERS = np.int32([11, -11, 12, -12, 1, -1, 3, -4])
X = normal(3, 4, 5)


def each(names):
    """The raw ops, each applied to the same inputs."""

    def apply(*inputs):
        def one(name):
            op = getattr(ops, name)
            return op(**dict(zip(inspect.signature(op).parameters, inputs, strict=False)))

        return [one(name) for name in names.split()]

    return apply


def segments(data, ids):
    sorted_ops = [
        getattr(tf.math, f"segment_{kind}") for kind in ("sum", "mean", "prod", "max", "min")
    ]
    unsorted = [
        getattr(tf.math, f"unsorted_segment_{kind}") for kind in ("sum", "prod", "max", "min")
    ]
    return [op(data, ids) for op in sorted_ops] + [op(data, ids[::-1] - 1, 4) for op in unsorted]


def stateless(seed):
    floats = [
        tf.random.stateless_uniform([3, 3], seed, dtype=t)
        for t in (tf.float16, tf.float32, tf.float64)
    ]
    integers = [tf.random.stateless_uniform([7], seed, -5, 900, t) for t in (tf.int32, tf.int64)]
    normals = [tf.random.stateless_normal([7], seed, dtype=t) for t in (tf.float32, tf.float64)]
    return [*floats, *integers, *normals, ops.StatelessRandomUniform(shape=[5], seed=seed)]


COMPARISONS = "Equal NotEqual Less LessEqual Greater GreaterEqual"
test_matches_tensorflow = table_test(
    {
        "unary": row(
            each(
                "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Erfc Exp Expm1 Floor "
                "Log Log1p Neg Sigmoid Sin Sinh Sqrt Tan Tanh Square Reciprocal Rsqrt Round "
                "Rint Sign IsNan IsInf IsFinite"
            ),
            SPECIAL,
        ),
        "activations": row(
            each("Relu Relu6 LeakyRelu Elu Selu Softsign Softplus Softmax LogSoftmax"), FINITE
        ),
        "binary": row(
            each(
                "AddV2 Sub Mul RealDiv Maximum Minimum SquaredDifference MulNoNan Atan2 Pow "
                f"{COMPARISONS}"
            ),
            SPECIAL[:-1, None],
            SPECIAL[:-1],
        ),
        "guarded": row(
            each("DivNoNan Xdivy Xlogy Xlog1py ApproximateEqual"), *np.meshgrid(FINITE, FINITE)
        ),
        "float division": row(
            each("FloorDiv FloorMod Mod TruncateDiv"), FINITE[:, None], FINITE[2:]
        ),
        "integers": row(
            each(
                "FloorDiv FloorMod Div Mod TruncateDiv BitwiseAnd BitwiseOr BitwiseXor "
                "LeftShift RightShift"
            ),
            INTEGERS[:, None],
            INTEGERS,
        ),
        "integer power": row(
            lambda x: [x ** tf.abs(x), x**2, tf.sign(x), ops.Invert(x=x)], INTEGERS
        ),
        "logic": row(
            lambda a, b: [a & b, a | b, ~a, tf.reduce_any(a, 1), tf.reduce_all(b)], X > 0, X < 1
        ),
        "half": row(
            lambda x: [x * x, tf.reduce_max(x), tf.cast(x, tf.int32)], X.astype(np.float16)
        ),
        "clip and sum": row(
            lambda x: [
                ops.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=1.0),
                tf.add_n([x, x, -x]),
                tf.nn.l2_loss(x),
            ],
            X,
        ),
        "select": row(
            lambda c, x: [tf.compat.v1.where(c, x, -x), tf.where(c, x, 0)],
            X[0, :, 0] > 0,
            normal(4, 4),
        ),
        "casts": row(
            lambda x: [tf.cast(x, t) for t in (tf.bool, tf.int64, tf.float16, tf.float64)], FINITE
        ),
        "bitcasts": row(
            lambda x: [tf.bitcast(x, t) for t in (tf.int32, tf.uint8, tf.int64)], normal(3, 2)
        ),
        "reductions": row(
            lambda x: [
                tf.reduce_sum(x, [0, -1]),
                tf.reduce_mean(x, 1, True),
                tf.reduce_prod(x, 0),
                tf.reduce_max(x),
                tf.reduce_min(x, []),
                tf.math.reduce_euclidean_norm(x, 2),
                tf.reduce_logsumexp(x, 1),
                tf.math.reduce_std(x),
            ],
            X,
            shapes=[(None, 4, None)],
            again=[[normal(1, 4, 2)]],
        ),
        "integer mean": row(
            lambda x: tf.reduce_mean(x, 1), np.int32([[-3, -4], [2**31 - 1, 2**31 - 3]])
        ),
        "empty reductions": row(
            lambda x: [tf.reduce_sum(x, 0), tf.reduce_max(x, 0), tf.reduce_mean(x, 0)], normal(0, 2)
        ),
        "running": row(
            lambda x: [tf.cumsum(x, 1), tf.cumsum(x, -1, True, True), tf.math.cumprod(x, 0, True)],
            X,
        ),
        "segments": row(segments, normal(5, 2), np.int32([0, 0, 2, 2, 3])),
        "sparse segments": row(
            lambda x, at, ids: [
                op(x, at, ids)
                for op in (tf.sparse.segment_sum, tf.sparse.segment_mean, tf.sparse.segment_sqrt_n)
            ],
            X,
            np.int32([2, 0, 1]),
            np.int32([0, 2, 2]),
        ),
        "counts": row(
            lambda x: [
                tf.math.bincount(x, maxlength=3),
                tf.math.bincount(x, axis=-1),
                tf.math.bincount(x, axis=-1, binary_output=True),
                tf.math.bincount(x, tf.cast(x, tf.float32)),
            ],
            np.int32([[1, 1, 4], [0, 2, 2]]),
        ),
        "fake quantisation": row(
            lambda x: [
                tf.quantization.fake_quant_with_min_max_args(x, -1.1, 2),
                tf.quantization.fake_quant_with_min_max_vars(x, 0.2, 1.0, 4, True),
                tf.quantization.fake_quant_with_min_max_vars(x, 0.0, 0.0),
                tf.quantization.fake_quant_with_min_max_vars_per_channel(
                    x, -abs(X[0, 0]), abs(X[0, 1])
                ),
            ],
            X,
        ),
        "symmetric quantisation": row(
            lambda x: [
                tf.quantization.quantize_and_dequantize_v2(x, -1.0, 0.5, range_given=True),
                tf.quantization.quantize_and_dequantize_v2(x, 0.0, 1.5, False, 3, True, "HALF_UP"),
                tf.quantization.quantize_and_dequantize_v2(
                    x, [0.0] * 4, [0.0] * 4, narrow_range=True, axis=1
                ),
            ],
            X,
        ),
        "stateless random": row(stateless, np.int32([7, -3]), again=[[np.int32([0, 1])]]),
    }
)


@every_engine
@pytest.mark.parametrize(("dtype", "end", "rtol"), [(np.float32, 9, 1e-5), (np.float64, 26, 1e-12)])
def test_erfc_is_accurate_in_its_tail(engine, dtype, end, rtol):
    x = np.linspace(-6, end, 500, dtype=dtype)
    result = engine(built(tf.math.erfc, x).module())({"x0": x})["y0"]
    np.testing.assert_allclose(result, [math.erfc(value) for value in x], rtol)


@fixed_entropy()
def test_random_ops_draw_from_their_distributions():
    def draw(logits):
        shape = [20_000]
        continuous = [
            tf.random.uniform(shape),
            tf.random.normal(shape),
            tf.random.truncated_normal(shape),
        ]
        return [
            *continuous,
            tf.random.uniform(shape, -2, 3, tf.int32),
            tf.random.categorical(logits, 20_000),
            tf.random.shuffle(tf.range(50)),
        ]

    logits = np.log(np.float32([[0.25, 0.75]]))
    run = ENGINES["O0"](built(draw, logits).module())
    uniform, gaussian, truncated, integers, classes, order = run({"x0": logits}).values()
    means = [x.mean() for x in (uniform, gaussian, truncated, integers, classes)]
    np.testing.assert_allclose(means, [0.5, 0, 0, 0, 0.75], atol=0.04)
    np.testing.assert_allclose([gaussian.std(), truncated.std()], [1, 0.88], atol=0.02)
    assert abs(truncated).max() < 2
    assert set(integers) == {-2, -1, 0, 1, 2}
    assert sorted(order) == list(range(50)) != list(order)
    assert not np.array_equal(run({"x0": logits})["y0"], uniform)
