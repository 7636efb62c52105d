"""Decoders from GGUF files give the logits that NumPy does."""

import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from dot_emulation import compiled_as
from gguf_models import Decoder, encode
from ir_text import assert_close, traced

import nnopt
from nnopt.cli.main import main
from nnopt.dialects.nn.builder import iota
from nnopt.dialects.nn.model_builder import build_model
from nnopt.importers.gguf.weights import Weights
from nnopt.sources.gguf_file import read_gguf
from nnopt.targets.cpu import host

IDS = np.random.default_rng(1).integers(0, 50, 23)
BLOCK_FORMATS = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")


def check(decoder, folder, steps=(1, 17, 1, 4), **options):
    """Feed the text in steps. In a long one, some input of a product may round the other way."""
    model = nnopt.compile(decoder.write(folder / "model.gguf"), **options)
    expected = decoder.logits(IDS)
    rounds = any(format.startswith("Q") for _, format in decoder.tensors.values())
    for end, step in zip(np.cumsum(steps), steps, strict=True):
        logits = model(IDS[None, end - step : end])
        assert logits.shape == (1, 1, decoder.vocabulary)
        error = np.abs(logits.ravel() - expected[end - 1]).max() / expected.std()
        assert error < (0.1 if rounds and end > 1 else 1e-3)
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


def test_a_mixture_of_k_quants_with_llama_3s_scaling(tmp_path):
    formats = {"token_embd": "Q6_K", "attn_v": "Q6_K", "attn_q": "Q2_K", "down": "Q5_K"}
    sizes = {"width": 256, "feed_forward": 256, "head_size": 64, "layers": 1}
    decoder = Decoder(format="Q4_K", formats=formats, **sizes)
    decoder.vector("rope_freqs.weight", np.linspace(1, 8, 32))
    check(decoder, tmp_path)


def test_every_block_format_keeps_its_values(tmp_path):
    decoder, rng = Decoder(layers=0), np.random.default_rng(2)
    for format in BLOCK_FORMATS:
        values = rng.normal(0, 1, (9, 512)).astype(np.float32)
        values[1], values[2] = 0, -3  # These rows have blocks with a scale of zero.
        decoder.tensors[format] = encode(values, format, rng), format
    path = decoder.write(tmp_path / "formats.gguf")

    def all_rows():
        with path.open("rb") as file:
            weights = Weights(read_gguf(path), file)
            return {x: weights.matrix(x, 9, 512).rows(iota(9)) for x in BLOCK_FORMATS}

    for format, rows in nnopt.compile(build_model(all_rows, {})).run({}).items():
        np.testing.assert_allclose(rows, decoder.values(format), atol=2e-6, err_msg=format)


@pytest.mark.parametrize("format", ["F16", "Q8_0", "Q4_1"])
def test_tied_embeddings_are_held_once(format, tmp_path):
    decoder = Decoder(format=format, layers=1, vocabulary=16000)
    model = check(decoder, tmp_path)
    model.save(tmp_path / "model.nnx")
    table = decoder.tensors["token_embd.weight"][0].nbytes
    assert (tmp_path / "model.nnx").stat().st_size < 1.7 * table


@pytest.mark.parametrize(("family", "tied"), [("vnni", True), ("pmadd", False), ("sdot", False)])
def test_products_hold_weights_as_narrow_as_the_file_does(family, tied, tmp_path):
    decoder, rng = Decoder(layers=0), np.random.default_rng(2)
    for format in (formats := ("Q4_1", "Q5_0", "Q4_K", "Q5_K", "Q6_K")):
        stored = encode(rng.normal(0, 1, (192, 512)).astype(np.float32), format, rng)
        if format in ("Q4_K", "Q5_K"):
            stored[1, 4:6] = 0  # These blocks have a scale of zero, and an offset.
        decoder.tensors[format] = stored, format
    path = decoder.write(tmp_path / "formats.gguf")

    def products_and_rows(x, ids):
        with path.open("rb") as file:
            weights = Weights(read_gguf(path), file)
            matrices = [weights.matrix(name, 192, 512) for name in formats]
        return [w.apply(x) for w in matrices] + [w.rows(ids) for w in matrices if tied]

    x, ids = rng.integers(-127, 128, (5, 512)).astype(np.float32), np.array([1, 191])
    x[:, ::16] = 127  # So rounding to bytes changes nothing.
    model = compiled_as(traced(products_and_rows, x, ids), replace(host().machine, dot=family))
    assert tied or model.weight_bytes < 1.05 * sum(decoder.tensors[f][0].nbytes for f in formats)
    matrices = [*map(decoder.values, formats)]
    expected = [x @ w.T for w in matrices] + [w[ids] for w in matrices if tied]
    for result, wanted in zip(model(x, ids), expected, strict=True):
        assert_close(result, wanted)


def test_the_cache_is_the_models_own_state(tmp_path):
    model = check(decoder := Decoder(layers=1), tmp_path)
    assert [x.name for x in (*model.inputs, *model.outputs)] == ["input_ids", "logits"]
    model.reset()
    for bad in ([[decoder.vocabulary]], np.zeros((1, 0), np.int64)):
        with pytest.raises(nnopt.InputError):
            model(np.array(bad))
    for fresh in (model, model.stream(), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(fresh(IDS[None]).ravel(), decoder.logits(IDS)[-1], atol=2e-3)


def test_a_start_from_the_cache_needs_no_gguf_package(tmp_path, monkeypatch):
    monkeypatch.setenv("NNOPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("NNOPT_CACHE_SIZE")
    path = Decoder(layers=1).write(tmp_path / "model.gguf")
    compiles = f"import nnopt; nnopt.compile({str(path)!r})"
    without = [sys.executable, "-c", f"import sys; sys.modules['gguf'] = None; {compiles}"]
    assert (
        "pip install 'nnopt[llm]'" in subprocess.run(without, capture_output=True, text=True).stderr
    )
    subprocess.run([sys.executable, "-c", compiles], check=True)
    subprocess.run(without, check=True)


@pytest.mark.parametrize("command", ["inspect", "verify", "profile"])
def test_a_file_is_a_model_for_other_commands(command, tmp_path, capsys):
    path = Decoder(format="Q8_0", layers=1).write(tmp_path / "model.gguf")
    assert main([command, str(path)]) == 0
    assert command == "verify" or "blk.0.ffn_down" in capsys.readouterr().out
