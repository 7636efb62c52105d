"""Every architecture and rope scaling gives the logits that transformers and llama.cpp do."""

from importlib.util import find_spec

import numpy as np
import pytest
from gguf_models import Decoder

import nnopt

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(1).integers(0, 50, 100)
QKV = ("attn_q", "attn_k", "attn_v")

YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 64,
}
YARN_CONFIG = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

CASES = {
    "llama": (Decoder(biased=(*QKV, "attn_output")), "llama", {}),
    "mistral": (Decoder(head_size=32, tied=False), "mistral", {}),
    "linear": (
        Decoder(settings={"rope.scaling.type": "linear", "rope.scaling.factor": 3.0}),
        "llama",
        {"rope_type": "linear", "factor": 3.0},
    ),
    "ministral3": (
        Decoder(
            "mistral3",
            settings=YARN
            | {"rope.scaling.yarn_beta_fast": 4.0, "rope.scaling.yarn_beta_slow": 0.5}
            | {"rope.scaling.yarn_log_multiplier": 0.7, "attention.temperature_scale": 0.3},
        ),
        "ministral3",
        YARN_CONFIG
        | {"beta_fast": 4.0, "beta_slow": 0.5, "mscale": 1.0, "mscale_all_dim": 0.7}
        | {"llama_4_scaling_beta": 0.3},
    ),
    "smollm3": (Decoder("smollm3", layers=5), "smollm3", {}),
    "qwen2-yarn": (Decoder("qwen2", biased=QKV, settings=YARN), "qwen2", YARN_CONFIG),
    "qwen3": (Decoder("qwen3", head_size=32), "qwen3", {}),
}
"""Each has a file, the model type in transformers, and the rope parameters there."""

NAMES = {
    "blk": "model.layers",
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}


def check(path, expected, tolerance):
    model = nnopt.compile(path)
    for start, end in ((0, 70), (70, 71), (71, 100)):
        errors = np.abs(model(IDS[None, start:end]).ravel() - expected[end - 1])
        assert errors.max() < tolerance * expected.std()


@pytest.mark.parametrize("case", CASES)
def test_against_transformers(case, tmp_path):
    import torch
    import transformers

    decoder, model_type, rope = CASES[case]
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=decoder.vocabulary,
        hidden_size=decoder.width,
        intermediate_size=decoder.feed_forward,
        num_hidden_layers=decoder.layers,
        num_attention_heads=decoder.heads,
        num_key_value_heads=decoder.kv_heads,
        head_dim=decoder.head_size,
        max_position_embeddings=256,
        rms_norm_eps=1e-5,
        attention_bias="attn_output" in decoder.biased,
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0} | rope,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    )
    weights = {}
    for name in decoder.tensors:
        values, words = decoder.values(name), name.split(".")
        if words[-2] in QKV[:2] and not model_type.startswith("qwen"):  # GGUF interleaves these.
            pairs = values.reshape(-1, decoder.head_size // 2, 2, *values.shape[1:])
            values = pairs.swapaxes(1, 2).reshape(values.shape)
        weights[".".join(NAMES.get(x, x) for x in words)] = torch.tensor(values)
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    config.tie_word_embeddings = decoder.tied
    peer = transformers.AutoModelForCausalLM.from_config(config).eval()
    peer.load_state_dict(weights)
    expected = peer(torch.tensor(IDS[None])).logits[0].detach().numpy()
    check(decoder.write(tmp_path / "model.gguf"), expected, 5e-3)  # Its cache is float32.


WIDE = {"width": 256, "feed_forward": 256, "head_size": 64, "layers": 1}
FORMATS = ("F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", *(f"Q{n}_K" for n in range(2, 7)))


@pytest.mark.skipif(not find_spec("llama_cpp"), reason="llama-cpp-python takes minutes to build")
@pytest.mark.parametrize("case", [*CASES, *FORMATS])
def test_against_llama_cpp(case, tmp_path):
    import llama_cpp

    decoder = CASES[case][0] if case in CASES else Decoder(format=case, **WIDE)
    path = decoder.write(tmp_path / "model.gguf")
    stated = dict.fromkeys(("yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"), -1.0)
    peer = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False, **stated)
    peer.eval(IDS.tolist())
    # It rounds activations to the weights' type, and in blocks of 256 for a K-quant.
    check(path, np.array(peer.scores[: len(IDS)]), 1e-2 if case in CASES else 0.1)
