"""float16 and bfloat16 models keep float32 between operators, and round at casts and outputs."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from engines import ENGINES
from gpu_engines import GPU_ENGINES
from onnx import TensorProto, helper
from onnx_graph import Graph, f32, i64
from oracles import assert_same, run_onnxruntime

import nnopt
from nnopt.dialects import nn

H, BF16 = np.float16, ml_dtypes.bfloat16
FLOAT, FLOAT16 = TensorProto.FLOAT, TensorProto.FLOAT16

everywhere = pytest.mark.parametrize("engine", [*ENGINES, *GPU_ENGINES])


def run(engine, model, feeds):
    if engine in GPU_ENGINES:
        return GPU_ENGINES[engine](nnopt.load(model), 2).run(feeds)
    return ENGINES[engine](model)(feeds)


def branch(g, x, dtype):
    taken, other = g.inner("taken"), g.inner("other")
    branches = {"then_branch": taken.giving(x), "else_branch": other.giving("x")}
    return g.op("If", g.input("flag", np.array(True)), **branches)


def loop(g, x, dtype, stops):
    """The value is carried, and stacked too."""
    body = g.inner("body", i=(np.int64, []), go=(bool, []), v=(dtype, [2]))
    again = body.op("Less", "i", i64(1)) if stops else "go"
    body = body.giving(again, body.op("Neg", "v"), "v")
    last, rows = g.ops("last rows", "Loop", i64(2), np.array(True), x, body=body)
    return g.op("Min", last, g.op("Gather", rows, i64(0)))


def loop_that_overflows_inside(g, x, dtype):
    body = g.inner("body", i=(np.int64, []), go=(bool, []), v=(dtype, [2]))
    body = body.giving("go", body.op("Mul", "v", "x"))
    return g.op("Loop", i64(2), np.array(True), np.ones(2, dtype), body=body)


def concat_and_split(g, x, dtype):
    return g.ops("a b", "Split", g.op("Concat", x, "x", axis=0), num_outputs=2)[0]


BOTH = i64([0, 1])
WAYS = {
    "nothing": lambda g, x, dtype: x,
    "views": lambda g, x, dtype: g.op("Squeeze", g.op("Transpose", g.op("Flatten", x))),
    "gather": lambda g, x, dtype: g.op("Gather", x, BOTH),
    "where": lambda g, x, dtype: g.op("Where", np.array([True, True]), x, "x"),
    "scatter": lambda g, x, dtype: g.op("ScatterElements", "x", BOTH, x),
    "scatter_max": lambda g, x, dtype: g.op("ScatterElements", "x", BOTH, x, reduction="max"),
    "top_k": lambda g, x, dtype: g.ops("top at", "TopK", x, i64([2]))[0],
    "sequence": lambda g, x, dtype: g.op("SequenceAt", g.op("SequenceConstruct", x), i64(0)),
    "cast_to_same": lambda g, x, dtype: g.op("CastLike", x, "x"),
    "concat": concat_and_split,
    "branch": branch,
    "for": lambda g, x, dtype: loop(g, x, dtype, stops=False),
    "while": lambda g, x, dtype: loop(g, x, dtype, stops=True),
    "inside_loop": loop_that_overflows_inside,
}


def square_less_its_leading_digits(way, dtype):
    """x * x overflows float16, and has digits that bfloat16 loses."""
    g = Graph(opset=20)
    x = g.input("x", np.array([302, 258], dtype))
    square = WAYS[way](g, g.op("Mul", x, x), dtype)
    g.output("y", "Sub", square, g.op("Mul", x, np.array([304, 256], dtype)))
    return g


@pytest.mark.parametrize(
    ("engine", "dtype"), [("evaluate", H), ("evaluate", BF16), ("O3", H)], ids=str
)
@pytest.mark.parametrize("way", WAYS)
def test_a_result_reaches_its_reader_unrounded(engine, dtype, way):
    g, twin = (square_less_its_leading_digits(way, x) for x in (dtype, np.float32))
    got = run(engine, g.model(), g.feeds)["y"]
    assert got.dtype == dtype
    np.testing.assert_array_equal(f32(got), run_onnxruntime(twin.model(), twin.feeds)["y"])


def roundings():
    g = Graph(opset=20)
    x = g.input("x", H([300, 1.001]))
    g.output("back", "Div", g.output("square", "Mul", x, x), x)
    wide = g.output("wide", "Cast", g.op("Mul", x, x), to=FLOAT)
    g.output("whole", "Cast", g.op("Mul", x, x), to=TensorProto.INT32)
    g.output("overflowed", "IsInf", g.op("Mul", x, x))
    g.output("rounded", "Cast", g.op("Cast", g.op("Abs", wide), to=FLOAT16), to=FLOAT)
    constant = g.constant(H([300, 2]))
    g.output("folded", "Div", g.op("Mul", constant, constant), constant)
    return g


@everywhere
def test_casts_and_outputs_round(engine):
    g = roundings()
    assert_same(run(engine, g.model(), g.feeds), run_onnxruntime(g.model(), g.feeds), 0, 0)


def test_arithmetic_sees_the_rounding_of_an_explicit_cast():
    """onnxruntime drops such a cast, so the values are NumPy's."""
    g, x = Graph(), f32([90_000, 1.0004])
    half = g.op("Cast", g.input("x", x), to=FLOAT16)
    g.output("y", "Sub", half, H(1))
    with np.errstate(over="ignore"):
        assert_same(run("O3", g.model(), g.feeds), {"y": H(x) - H(1)}, 0, 0)


def test_an_exported_model_keeps_the_same_precision(tmp_path):
    g = roundings()
    nnopt.save(nnopt.load(g.model()), tmp_path / "m.onnx")
    exported = run_onnxruntime(onnx.load(tmp_path / "m.onnx"), g.feeds)
    assert_same(exported, run_onnxruntime(g.model(), g.feeds), 0, 0)


def decoder(tokens=5, past=3, width=32, heads=2):
    """One layer with 4-bit weights and float16 activations, whose embeddings have an outlier."""
    g, size = Graph("decoder", opset=20), width // heads

    def norm(x):
        mean = g.op("ReduceMean", g.op("Pow", x, H(2)), i64([-1]))
        scaled = g.op("Div", x, g.op("Sqrt", g.op("Add", mean, H(1e-5))))
        return g.op("Mul", scaled, H(g.uniform(0.5, 1.5, width)))

    def dense(x):
        codes, scales = g.integers(0, 255, np.uint8, width, 1, 16), H(g.uniform(0.01, 0.05, width))
        y = g.op("MatMulNBits", x, codes, scales, K=width, N=width, bits=4, block_size=32)
        g.nodes[-1].domain = "com.microsoft"
        return y

    def split(x):
        return g.op("Transpose", g.op("Reshape", x, i64([tokens, heads, size])), perm=[1, 0, 2])

    def rotate(x):
        angles = np.tile(np.outer(past + np.arange(tokens), 0.5 ** np.arange(size // 2)), 2)
        low, high = g.ops(f"{x}.low {x}.high", "Split", x, axis=-1, num_outputs=2)
        turned = g.op("Mul", g.op("Concat", g.op("Neg", high), low, axis=-1), H(np.sin(angles)))
        return g.op("Add", g.op("Mul", x, H(np.cos(angles))), turned)

    def cached(name, x):
        before = g.input(f"past_{name}", H(g.normal(heads, past, size)), [heads, "past", size])
        return g.output(name, "Concat", before, x, axis=1)

    table = 30 * g.normal(200, width)
    table[:, 5] = 400
    x = g.op("Gather", g.constant(H(table), "table"), g.input("ids", i64(range(tokens))))
    hidden = norm(x)
    queries, keys = (rotate(split(dense(hidden))) for _ in range(2))
    keys, values = cached("keys", keys), cached("values", split(dense(hidden)))
    scores = g.op("Mul", g.op("MatMul", queries, g.op("Transpose", keys, perm=[0, 2, 1])), H(0.25))
    mask = H(np.triu(np.full((tokens, past + tokens), -65504), past + 1))
    shares = g.op("Softmax", g.op("Add", scores, g.input("mask", mask, [tokens, "total"])))
    mixed = g.op("Transpose", g.op("MatMul", shares, values), perm=[1, 0, 2])
    x = g.op("Add", x, dense(g.op("Reshape", mixed, i64([tokens, width]))))
    gate = dense(norm(x))
    x = g.op("Add", x, dense(g.op("Mul", gate, g.op("Sigmoid", gate))))
    g.output("logits", "MatMul", norm(x), H(g.normal(width, 64) / 4))
    model = g.model()
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, g.feeds


@everywhere
def test_a_decoder_with_an_outlier(engine):
    model, feeds = decoder()
    expected = run_onnxruntime(model, feeds)
    assert np.abs(expected["logits"]).max() > 1
    got = run(engine, model, feeds)
    assert_same({name: got[name] for name in expected}, expected, rtol=2e-3, atol=4e-3)


def test_verify_accepts_the_decoder():
    model, feeds = decoder()
    assert nnopt.verify(model, feeds, against="onnxruntime")["ok"]


def test_tables_and_the_weights_of_a_gpu_stay_narrow():
    module = nnopt.load(decoder()[0])
    nnopt.optimize(module, "fold,canonicalize,half-products")
    constants = [op.type for op in module.walk() if isinstance(op, nn.ConstantOp)]
    assert [x.dtype for x in constants if x.shape in ((200, 32), (32, 64))] == [H, H]
