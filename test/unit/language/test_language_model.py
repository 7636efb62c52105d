"""`LanguageModel` and `nnopt generate`, on small seeded decoders."""

import itertools
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
from gguf_models import Decoder
from ir_text import normal

import nnopt
from nnopt.language.sampling import Sampler

ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
TEXTS = ["<s>", "</s>", *ALPHABET, "ab", "Ġab", "12"]
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ bos_token + m.content }}{% endfor %}:"
)


def seeded(template=TEMPLATE, **changes):
    decoder = Decoder(vocabulary=len(TEXTS), layers=1)
    settings = {"model": "gpt2", "pre": "smollm", "tokens": TEXTS, "bos_token_id": 0}
    settings |= {"merges": ["a b", "Ġ ab", "1 2"], "token_type": [3, 3] + [1] * (len(TEXTS) - 2)}
    settings |= {"eos_token_id": 1, "add_bos_token": True, **changes}
    decoder.metadata |= {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    decoder.metadata["tokenizer.chat_template"] = template
    return decoder


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return seeded().write(tmp_path_factory.mktemp("language") / "model.gguf")


@pytest.fixture(scope="module")
def llm(path):
    return nnopt.LanguageModel(path, context=40)


def greedy(prompt, count):
    decoder, tokens = seeded(), list(prompt)
    for _ in range(count):
        tokens.append(int(decoder.logits(tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def test_eval_appends_in_chunks(llm, monkeypatch):
    monkeypatch.setattr("nnopt.language.model.CHUNK", 4)
    tokens = list(range(5, 20))
    expected = seeded().logits(tokens)
    llm.reset()
    np.testing.assert_allclose(llm.eval(tokens[:14]), expected[13], atol=5e-3)
    np.testing.assert_allclose(llm.eval(tokens[14:]), expected[14], atol=5e-3)
    assert llm.tokens == tokens


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([], "must not be empty"),
        ([3, -1], "no token -1"),
        ([len(TEXTS)], "no token 261"),
        ([1.5], "whole numbers"),
        ("text", "whole numbers"),
        ([[1], [2, 3]], "flat list"),
        ([5] * 39, "context is full: it holds 40 tokens, and the text would have 41"),
    ],
)
def test_bad_tokens_append_nothing(llm, tokens, message):
    llm.reset()
    llm.eval([5, 6])
    with pytest.raises(nnopt.InputError, match=message):
        llm.eval(tokens)
    assert llm.tokens == [5, 6]


def test_the_tokenizer_follows_the_file(llm):
    texts = [TEXTS[token] for token in llm.tokenize("ab ab12</s>")]
    assert texts == ["<s>", "ab", "Ġab", "1", "2", "</s>"]
    assert llm.detokenize(llm.tokenize("é 👩‍👧\n")) == "é 👩‍👧\n"
    tokens = llm.tokenize("a👧b")
    assert list(llm._vocabulary.pieces(tokens[2:], tokens[:2])) == ["👧", "b"]


def test_sentence_pieces_merge_by_score(tmp_path):
    texts = ["<s>", "</s>", *(f"<0x{n:02X}>" for n in range(253)), "▁", "a", "b", "▁a", "ab", "bb"]
    scores = [0.0] * 258 + [-2.0, -1.0, -3.0]
    decoder = seeded(model="llama", tokens=texts, scores=scores)
    model = nnopt.LanguageModel(decoder.write(tmp_path / "model.gguf"))
    found = [texts[token] for token in model.tokenize("abb aé")]
    assert found == ["<s>", "▁", "ab", "b", "▁a", "<0xC3>", "<0xA9>"]

    def pieces(prompt, *following):
        return list(model._vocabulary.pieces(map(texts.index, following), model.tokenize(prompt)))

    assert pieces("a😀\n", "▁a", "<0xC3>", "<0xA9>") == [" a", "é"]
    assert pieces("a😀é", "b") == pieces("a\N{REPLACEMENT CHARACTER}", "b") == ["b"]
    assert pieces("a", "<0x0A>", "<0xF0>", "b") == ["\n", "\N{REPLACEMENT CHARACTER}b"]


def test_generate_and_chat_are_greedy_at_temperature_0(llm):
    prompt = llm.tokenize("ab c")
    for _ in range(2):
        list(llm.generate("ab c", max_tokens=6, temperature=0))
        assert llm.tokens == prompt + greedy(prompt, 5)
    list(llm.chat([{"role": "user", "content": "ab"}], max_tokens=4, temperature=0))
    prompt = [0, TEXTS.index("ab"), TEXTS.index(":")]
    assert llm.tokens == prompt + greedy(prompt, 3)


def test_only_chat_goes_on_from_what_has_been_read(llm):
    messages = [{"role": "user", "content": "ab"}]
    for start, resumes in (
        (lambda: llm.generate("ab:", 1), False),
        (lambda: llm.chat(messages, 1), True),
    ):
        llm.reset()
        llm.eval(llm.tokenize("ab"))
        stream = llm._stream
        list(start())
        assert (llm._stream is stream) == resumes


def test_an_end_token_stops_the_text(tmp_path):
    (first,) = greedy([0, TEXTS.index("ab")], 1)
    model = nnopt.LanguageModel(seeded(eos_token_id=first).write(tmp_path / "model.gguf"))
    assert list(model.generate("ab", temperature=0)) == []


def test_a_seed_repeats_its_text(llm):
    texts = ["".join(llm.generate("ab", 20, temperature=9, seed=seed)) for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


def test_a_full_context_and_an_overtaken_text_are_errors(llm):
    with pytest.raises(nnopt.InputError, match="context is full"):
        list(llm.generate("ab", temperature=0))
    first = llm.generate("ab", temperature=9, seed=0)
    next(first)
    llm.eval([5])
    with pytest.raises(nnopt.UsageError, match="another text"):
        list(first)


def test_sampling_follows_the_truncated_distribution():
    logits = np.log(np.array([0.1, 0.4, 0.05, 0.3, 0.15], np.float32))
    for settings, shares in [
        ((1, None, 1), [0.1, 0.4, 0.05, 0.3, 0.15]),
        ((0.5, 2, 1), [0, 0.64, 0, 0.36, 0]),
        ((1, 0, 0.8), [0, 0.4 / 0.85, 0, 0.3 / 0.85, 0.15 / 0.85]),
    ]:
        sampler = Sampler(*settings, seed=0)
        counts = np.bincount([sampler.pick(logits) for _ in range(4000)], minlength=5)
        np.testing.assert_allclose(counts / 4000, shares, atol=0.025)
        assert not counts[np.equal(shares, 0)].any()


@pytest.mark.parametrize(
    ("decoder", "role", "message"),
    [
        (seeded(), "tool", "refuses these messages: no tools"),
        (seeded("{{ ''.__class__.__mro__ }}"), "user", "template fails: .* unsafe"),
        (seeded(pre="novel"), "user", "pre-tokenizer 'novel' is not supported"),
        (seeded(merges=["a x"]), "user", "tokenizer is damaged"),
    ],
)
def test_a_bad_template_or_tokenizer_is_named(decoder, role, message, tmp_path):
    model = nnopt.LanguageModel(decoder.write(tmp_path / "model.gguf"))
    with pytest.raises(nnopt.Error, match=message):
        model.chat([{"role": role, "content": "ab"}])


def test_the_command(cli, llm, path):
    expected = "".join(llm.generate("ab", 12, seed=3))
    assert cli("generate", path, "ab", "--max-tokens", 12, "--seed", 3).out == f"{expected}\n"
    assert "temperature" in cli("generate", path, "ab", "--temperature=-1", status=2).err


ONNX_DECODER = """
<ir_version: 9, opset_import: ["" : 18]>
decoder (int64[batch, length] input_ids, int64[batch, total] attention_mask,
         int64[batch, length] position_ids, float[batch, 1, past, size] "past_key_values.0.key")
     => (float[batch, length, 261] logits, float[batch, 1, total, size] "present.0.key")
<int64[1] one = {1}> {
    words = Gather(table, input_ids)
    places = Gather(table, position_ids)
    x = Add(words, places)
    new = Unsqueeze(x, one)
    "present.0.key" = Concat <axis = 2> ("past_key_values.0.key", new)
    mean = ReduceMean <keepdims = 0> ("present.0.key", axes)
    spread = Unsqueeze(mean, one)
    mixed = Mul(x, spread)
    normed = LayerNormalization(mixed, gain)
    logits = MatMul(normed, head)
}"""


def test_an_onnx_folder(tmp_path):
    model = onnx.parser.parse_model(ONNX_DECODER)
    weights = {"table": normal(261, 8), "head": normal(8, 261), "gain": normal(8)}
    weights["axes"] = np.array([1, 2])
    model.graph.initializer.extend(
        itertools.starmap(onnx.numpy_helper.from_array, map(reversed, weights.items()))
    )
    (tmp_path / "onnx").mkdir()
    onnx.save(model, tmp_path / "onnx" / "model.onnx")
    with pytest.raises(nnopt.ModelError, match=r"size of its heads open.* no config\.json"):
        nnopt.LanguageModel(tmp_path)
    config = {"head_dim": 8, "n_positions": 9, "eos_token_id": 0}
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    llm, session = (
        nnopt.LanguageModel(tmp_path),
        onnxruntime.InferenceSession(model.SerializeToString()),
    )
    assert (llm.context, llm.model.outputs[0].shape) == (9, (1, 1, 261))
    past = np.zeros((1, 1, 0, 8), np.float32)
    for tokens in [7, 8, 9], [200]:
        held, total = past.shape[2], past.shape[2] + len(tokens)
        inputs = {"input_ids": [tokens], "position_ids": [list(range(held, total))]}
        inputs |= {"attention_mask": [[1] * total], "past_key_values.0.key": past}
        logits, past = session.run(None, inputs)
        np.testing.assert_allclose(llm.eval(tokens), logits[0, -1], atol=1e-4)
    with pytest.raises(nnopt.ModelError, match=r"no tokenizer\.json"):
        llm.generate("ab")
    words = tokenizers.models.WordLevel({text: n for n, text in enumerate(TEXTS)}, "<s>")
    tokenizers.Tokenizer(words).save(str(tmp_path / "tokenizer.json"))
    assert len(list(llm.generate("ab", max_tokens=3, temperature=0))) == 3
    assert llm._vocabulary.ends == {0}
