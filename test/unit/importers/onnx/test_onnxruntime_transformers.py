"""Transformers after onnxruntime's optimizer, quantizer and model builder, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx_graph import describe
from oracles import assert_near_in_norm, run_onnxruntime

import nnopt
from bench.onnxruntime_models import WORKLOADS, build_with_genai, decoder_steps, sessions
from nnopt.verification.onnxruntime_peer import relative_error

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 96}
SMALL |= {"intermediate_size": 128, "initializer_range": 0.1}
IDS = np.random.default_rng(0).integers(3, 96, (2, 7))
TEXT = {"input_ids": IDS, "attention_mask": np.int64([[1] * 7, [1] * 5 + [0] * 2])}
PAIR = TEXT | {"decoder_input_ids": IDS[:, :4]}
IMAGE = {"pixel_values": np.random.default_rng(0).standard_normal((2, 3, 16, 16), np.float32)}
BART = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 128}
ARCHITECTURES = {
    "bert": ({}, TEXT),
    "gpt2": ({}, TEXT),
    "vit": ({"image_size": 16, "patch_size": 4}, IMAGE),
    "t5": ({"d_ff": 128, "d_kv": 16, "num_decoder_layers": 1}, PAIR),
    "bart": (BART | {"decoder_ffn_dim": 128}, PAIR),
}


def operators_in(path):
    return {node.op_type for node in onnx.load(path).graph.node if node.domain}


def export(kind, path):
    import torch
    import transformers

    settings, feeds = ARCHITECTURES[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **settings, use_cache=False)

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModel.from_config(config, attn_implementation="eager")

        def forward(self, *inputs):
            return self.model(**dict(zip(feeds, inputs, strict=True))).last_hidden_state

    inputs, axes = tuple(map(torch.from_numpy, feeds.values())), {name: [0] for name in feeds}
    names = {"input_names": list(feeds), "dynamic_axes": axes}
    torch.onnx.export(Positional().eval(), inputs, path, **names, opset_version=17, dynamo=False)
    return feeds


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_optimized_and_then_quantized(kind, tmp_path):
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    plain, optimized, quantized = (str(tmp_path / f"{name}.onnx") for name in "abc")
    feeds = export(kind, plain)
    optimize_model(plain, kind, 4, 64, opt_level=2).save_model_to_file(optimized)
    assert operators_in(optimized)
    assert_near_in_norm(nnopt.evaluate(optimized, feeds), run_onnxruntime(optimized, feeds))
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(optimized, quantized, weight_type=QuantType.QUInt8, extra_options=options)
    results = nnopt.evaluate(quantized, feeds), run_onnxruntime(quantized, feeds)
    assert relative_error(*(next(iter(x.values())) for x in results)) < 0.01


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3", {}),
        ("gemma2", {"sliding_window": 4}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_decoders_from_the_builder(kind, settings, tmp_path):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    settings = SMALL | settings | {"num_key_value_heads": 2, "head_dim": 16, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, **settings, max_position_embeddings=64)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(
        tmp_path / "source"
    )
    build_with_genai(tmp_path / "source", "fp32", path := tmp_path / "model.onnx")
    ours, theirs = sessions(path, 1)
    feeds = {"input_ids": IDS[:1], "attention_mask": np.ones((1, 7), np.int64)}
    for x in theirs.get_inputs()[2:]:
        rows = 6 if "slid" in str(x.shape) else 0
        shape = (1, 2, rows, 16) if len(x.shape) == 4 else (1, *x.shape[1:])
        feeds[x.name] = np.zeros(shape, np.float32)
    assert relative_error(ours.run(None, feeds)[0], theirs.run(None, feeds)[0]) < 1e-5


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("int4", 0.05)])
def test_smollm2_from_the_builder(precision, tolerance):
    """In int4 each product rounds its input to bytes, and one flipped byte flips others."""
    ours, theirs = sessions(WORKLOADS[f"smollm2-genai-{precision}"].model.path(), 2)
    for _, feeds in decoder_steps(theirs, lengths=(3, 37)):
        for got, expected in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
            assert relative_error(got, expected) < tolerance


def test_quantized_kokoro_between_its_roundings():
    """One flipped byte changes the whole sound, even between two runs of onnxruntime whose weights
    differ in the last place. So each node that rounds is given onnxruntime's input, and ours is
    compared with that.
    """
    workload = WORKLOADS["kokoro-quantized"]
    model, (_, feeds) = onnx.load(workload.model.path()), next(workload.cases(None))
    graph, kinds = model.graph, ("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "Round", "STFT")
    cuts = [node for node in graph.node if node.op_type in kinds and node.input[0] not in feeds]
    names = list(dict.fromkeys(node.input[0] for node in cuts))
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    expected = run_onnxruntime(model, feeds)
    for node in cuts:
        node.input[0] += ".given"
    given = {f"{name}.given": expected[name] for name in names}
    graph.input.extend(describe(name, value) for name, value in given.items())
    got = nnopt.compile(model).run(feeds | given)
    # Its later rows are phases, which in a bin near zero are those of onnxruntime's own noise.
    spectrogram = "/decoder/decoder/generator/Concat_3_output_0"
    got[spectrogram], expected[spectrogram] = (x[spectrogram][:, :11] for x in (got, expected))
    errors = {name: relative_error(got[name], value) for name, value in expected.items()}
    assert {name: error for name, error in errors.items() if error > 1e-3} == {}
