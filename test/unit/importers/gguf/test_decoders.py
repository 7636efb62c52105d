"""Decoders from GGUF files give the logits that NumPy does."""

import numpy as np
import pytest
from gguf_models import Decoder

import nnopt

IDS = np.random.default_rng(1).integers(0, 50, 23)
WIDE = {"width": 256, "feed_forward": 256, "head_size": 64, "layers": 1}


def check(decoder, folder, steps=(17, 1, 1, 4), **options):
    """Feed the text in steps. One value that rounds the other way moves the logits a little."""
    model = nnopt.compile(decoder.write(folder / "model.gguf"), **options)
    expected = decoder.logits(IDS)
    rounds = any(format.startswith("Q") for _, format in decoder.tensors.values())
    for end, step in zip(np.cumsum(steps), steps, strict=True):
        logits = model(IDS[None, end - step : end])
        assert logits.shape == (1, 1, decoder.vocabulary)
        error = np.abs(logits.ravel() - expected[end - 1]).max() / expected.std()
        assert error < (3e-2 if rounds else 1e-3)
    return model


@pytest.mark.parametrize(
    "decoder",
    [
        Decoder(format="F16", settings={"rope.freq_base": 500.0, "rope.scaling.factor": 4.0}),
        Decoder("qwen2", "BF16", kv_heads=1, tied=False, biased=("attn_q", "attn_k", "attn_v")),
        Decoder("qwen3", kv_heads=4, head_size=24),
        Decoder("smollm3", layers=4),
        Decoder(format="Q4_0", formats={"token_embd": "Q8_0"}),
    ],
    ids=lambda x: f"{x.architecture}-{x.format}",
)
def test_a_model_continues_its_text(decoder, tmp_path):
    check(decoder, tmp_path)
