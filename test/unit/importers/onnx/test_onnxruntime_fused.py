"""The fused operators of onnxruntime, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from contrib_nodes import RNG, case, codes, f32, i32, normal, one_node, scales
from engines import ENGINES
from oracles import assert_near_in_norm, assert_same, run_onnxruntime

import nnopt
from bench.models import MODELS

BATCH, LENGTH, WIDTH, HEADS, CACHED = 2, 5, 12, 3, 4


X, VECTOR = normal(BATCH, LENGTH, WIDTH), normal(WIDTH)
PROJECTION = X, normal(WIDTH, 3 * WIDTH) / 3, normal(3 * WIDTH)
IDS, PADDING = i32(RNG.integers(0, 9, (BATCH, LENGTH))), i32([[1, 1, 1, 0, 0], [1] * 5])
TABLES = normal(9, WIDTH), normal(8, WIDTH)
CACHE = normal(2, BATCH, HEADS, CACHED, WIDTH // HEADS)
MEMORY = normal(2, BATCH, 7, WIDTH)
IMAGE = normal(1, 3, 6, 6), normal(4, 3, 3, 3), normal(4)


def attention(*rest, **options):
    return case("Attention", *PROJECTION, *rest, num_heads=HEADS, **options)


def multi_head(*rest, **options):
    return case("MultiHeadAttention", X, *rest, num_heads=HEADS, **options)


CASES = {
    "gelu": case("Gelu", X),
    "bias gelu": case("BiasGelu", X, VECTOR),
    "fast gelu": case("FastGelu", X, VECTOR),
    "quick gelu": case("QuickGelu", X),
    "rms norm": case("SimplifiedLayerNormalization", X, VECTOR, epsilon=0.1),
    "skip": case("SkipLayerNormalization", X, X[::-1], VECTOR, -VECTOR, VECTOR, outputs="y__s"),
    "shared skip": case("SkipLayerNormalization", X, X[:1], VECTOR, epsilon=0.1),
    "rms skip": case(
        "SkipSimplifiedLayerNormalization", X, X[::-1], VECTOR, VECTOR, outputs="y__s"
    ),
    "embedding": case(
        "EmbedLayerNormalization",
        IDS,
        IDS % 2,
        *TABLES,
        normal(2, WIDTH),
        VECTOR,
        -VECTOR,
        PADDING,
        outputs="yms",
    ),
    "embedding at positions": case(
        "EmbedLayerNormalization",
        IDS,
        None,
        *TABLES,
        None,
        VECTOR,
        -VECTOR,
        None,
        IDS[:1] % 8,
        outputs="ym",
    ),
    "matmul": case("FusedMatMul", X, X, transB=1, alpha=0.5),
    "matmul of batches": case(
        "FusedMatMul", normal(4, 2, 3), normal(4, 2, 5), transA=1, transBatchA=1, transBatchB=1
    ),
    "gemm": case(
        "FusedGemm",
        X[0],
        normal(3, WIDTH),
        normal(3),
        transB=1,
        activation="LeakyRelu",
        activation_alpha=0.3,
    ),
    "conv": case(
        "FusedConv", *IMAGE, activation="Clip", activation_params=[-1.0, 2.0], pads=[1] * 4
    ),
    "conv and relu": case("FusedConv", *IMAGE, activation="Relu"),
    "conv and sum": case(
        "FusedConv",
        *IMAGE,
        normal(1, 4, 4, 4),
        activation="HardSigmoid",
        activation_params=[0.1, 0.4],
    ),
    "triangle": case("Trilu", X, upper=0),
    "new axis": case("ExpandDims", X, i32(-2)),
    "picked rows": case("GatherND", X, np.int64([[1, 4], [0, 2]])),
    "grid": case("GridSample", IMAGE[0], normal(1, 2, 3, 2), mode="bilinear"),
    "attention": attention(scale=0.2),
    "lengths": attention(i32([3, 5])),
    "starts": attention(i32([4, 5, 1, 2])),
    "padding": attention(PADDING, mask_filter_value=-2.0),
    "mask and bias": attention(
        i32(normal(BATCH, LENGTH, LENGTH) > -1), None, normal(1, HEADS, LENGTH, LENGTH)
    ),
    "causal": attention(PADDING, unidirectional=1),
    "cache": attention(None, CACHE, outputs="yp", unidirectional=1),
    "unequal sizes": attention(qkv_hidden_sizes=[15, 15, 6]),
    "cross": multi_head(*MEMORY, PROJECTION[2], i32([3, 7])),
    "causal cross": multi_head(*MEMORY, unidirectional=1),
    "causal with few keys": multi_head(*MEMORY[:, :, :3], unidirectional=1),
    "causal with a bias": attention(None, None, normal(1, 1, LENGTH, LENGTH), unidirectional=1),
    "left padding": attention(PADDING[:, ::-1], unidirectional=1, mask_filter_value=-50.0),
    "no key": attention(i32([0, 9]), mask_filter_value=-50.0),
    "bias and caches": multi_head(-X, X, PROJECTION[2], None, None, *CACHE, outputs="ykv"),
    "keys in heads": multi_head(*CACHE, PROJECTION[2]),
    "buffer of beams": case(
        "MultiHeadAttention",
        *(*normal(3, BATCH, 1, WIDTH), None, None, None, *CACHE, i32([2])),
        i32([[[1, 0, 0, 0], [1, 1, 0, 0]]]),
        outputs="ykv",
        num_heads=HEADS,
    ),
    "one token": case(
        "DecoderMaskedMultiHeadAttention",
        *(*normal(3, BATCH, 1, WIDTH), i32([[0, 1, 1], [1, 1, 1]]), normal(1, HEADS, 1, 3)),
        *(*CACHE, i32([2]), i32([2]), i32([[[1, 0, 0, 0], [1, 1, 0, 0]]])),
        outputs="ykv",
        num_heads=HEADS,
        past_present_share_buffer=1,
    ),
    "two caches": multi_head(-X, X, None, None, None, *CACHE, outputs="ykv", unidirectional=1),
    "quantized attention": case(
        "QAttention",
        *(codes(*X.shape), codes(WIDTH, 3 * WIDTH), PROJECTION[2], f32(0.01), scales(3 * WIDTH)),
        *(i32([7, 9]), codes(), codes(3 * WIDTH), CACHE),
        outputs="yp",
        num_heads=HEADS,
        unidirectional=1,
    ),
    "quantized embedding": case(
        "QEmbedLayerNormalization",
        *(IDS, IDS % 2, codes(9, WIDTH), codes(8, WIDTH), codes(2, WIDTH)),
        *(codes(WIDTH), codes(WIDTH), PADDING),
        *(scales() for _ in range(5)),
        *(codes() for _ in range(5)),
        outputs="ym",
    ),
    "quantized lstm": case(
        "DynamicQuantizeLSTM",
        *(X, codes(2, WIDTH, 12), codes(2, 3, 12), normal(2, 24), None, normal(2, LENGTH, 3)),
        *(None, normal(2, 9), scales(2, 12), np.full((2, 12), 120, np.uint8), scales(2), codes(2)),
        outputs="yhc",
        hidden_size=3,
        direction="bidirectional",
    ),
    **{
        name: case(
            "MatMulBnb4", X, codes(30), scales(4), K=WIDTH, N=5, block_size=16, quant_type=kind
        )
        for kind, name in enumerate(["fp4", "nf4"])
    },
}


@pytest.mark.parametrize("engine", ["evaluate", "O3"])
@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(name, engine):
    model, feeds = one_node(*CASES[name])
    assert_same(ENGINES[engine](model)(feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("name", ["skip", "embedding", "padding"])
def test_float16_gives_float16(name):
    kind, inputs, *rest = CASES[name]
    halves = [x.astype(np.float16) if x is not None and x.dtype.kind == "f" else x for x in inputs]
    model, feeds = one_node(kind, halves, *rest)
    assert_same(nnopt.compile(model).run(feeds), run_onnxruntime(model, feeds), 4e-3, 4e-3)


def test_layer_normalization_before_its_opset():
    model, feeds = one_node("LayerNormalization", [X, VECTOR, VECTOR], "y", {}, opset=12)
    assert_same(nnopt.evaluate(model, feeds), run_onnxruntime(model, feeds))


def test_other_operators_stay_refused_before_their_opset():
    with pytest.raises(nnopt.UnsupportedError, match="Mish"):
        nnopt.load(one_node("Mish", [X], "y", {}, opset=12)[0])


@pytest.mark.parametrize("together", [2, 3])
def test_packed_inputs_match_separate_ones(together):
    """onnxruntime takes them packed only on a GPU."""
    parts = [X, -X, X[::-1]]
    packed = np.stack([x.reshape(BATCH, LENGTH, HEADS, -1) for x in parts[-together:]], 3)
    model, feeds = one_node(
        *case("MultiHeadAttention", *parts[:-together], packed, num_heads=HEADS)
    )
    assert_same(nnopt.evaluate(model, feeds), run_onnxruntime(*one_node(*multi_head(*parts[1:]))))


def test_scores_are_those_before_the_softmax():
    model, feeds = one_node(*multi_head(*MEMORY, None, i32([3, 7]), outputs="ykvs"))
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_same(nnopt.evaluate(model, feeds), run_onnxruntime(model, feeds))


def test_rotary_attention_is_refused_by_name():
    with pytest.raises(nnopt.UnsupportedError, match="do_rotary"):
        nnopt.load(one_node(*attention(do_rotary=1))[0])


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["session", "transformers"])
def test_minilm_after_the_optimizers(tool, tmp_path):
    model, path = MODELS["minilm"], str(tmp_path / "optimized.onnx")
    if tool == "session":
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = path
        ort.InferenceSession(model.path(), options)
    else:
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(model.path()), "bert", 12, 384).save_model_to_file(path)
    assert "com.microsoft" in {node.domain for node in onnx.load(path).graph.node}
    run = nnopt.compile(nnopt.load(path)).run
    for shape in ((1, 128), (3, 17)):
        feeds = model.draw_inputs(dict.fromkeys(model.shapes, shape), RNG)
        assert_near_in_norm(run(feeds), run_onnxruntime(path, feeds))
