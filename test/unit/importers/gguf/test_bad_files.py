"""A GGUF file that nnopt cannot run as it is meant is refused, and the error says why."""

import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest
from gguf_models import Decoder

import nnopt
from nnopt.importers.gguf import import_gguf
from nnopt.sources.gguf_file import read_gguf


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("llama.expert_count", 8, "'llama.expert_count' is 8, which nnopt does not support"),
        ("llama.attention.sliding_window", 16, "'llama.attention.sliding_window' is 16"),
        ("llama.attention.causal", False, "'llama.attention.causal' is False"),
        ("llama.new_idea", [1, 2], "'llama.new_idea' is a list"),
        ("llama.rope.scaling.type", "longrope", "is 'longrope'; nnopt supports linear, yarn"),
        ("llama.rope.dimension_count", 8, "nnopt rotates whole heads"),
        ("llama.feed_forward_length", [96, 64], "all layers must be alike"),
        ("llama.block_count", 1, "no use for the tensor 'blk.1.attn_q.weight'"),
        ("general.type", "adapter", "general.type is 'adapter'"),
        ("split.count", 3, "one of 3 parts of a model; join them"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(key, value, message, tmp_path):
    (decoder := Decoder()).metadata[key] = value
    with pytest.raises(nnopt.UnsupportedError, match=f"model.gguf.*{message}"):
        nnopt.compile(decoder.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("block_count", 4_000_000_000, "'blk.2.attn_norm.weight' is missing"),
        ("block_count", 0, "is 0, and not a positive whole number"),
        ("block_count", "two", "is 'two', and not a positive whole number"),
        ("attention.key_length", 4_000_000_000, r"has the shape \[64, 64\], but the settings"),
        ("attention.head_count_kv", 3, "4 query heads cannot share 3"),
        ("attention.layer_norm_rms_epsilon", float("nan"), "is nan, and not a finite number"),
        ("vocab_size", 51, r"'token_embd.weight' has the shape \[50, 64\]"),
        ("rope.freq_base", 0.0, "is 0.0, and not more than 1"),
    ],
)
def test_inconsistent_settings(key, value, message, tmp_path):
    with pytest.raises(nnopt.ModelError, match=message):
        nnopt.compile(Decoder(settings={key: value}).write(tmp_path / "model.gguf"))


def test_other_architectures_formats_and_byte_orders(tmp_path):
    path, decoder = tmp_path / "model.gguf", Decoder()
    with pytest.raises(nnopt.UnsupportedError, match="the architecture 'gemma3' is not supported"):
        nnopt.compile(Decoder("gemma3").write(path))
    with pytest.raises(nnopt.UnsupportedError, match="is big-endian"):
        nnopt.compile(decoder.write(path, endianess=gguf.GGUFEndian.BIG))
    decoder.tensors["blk.1.ffn_up.weight"] = np.zeros((96, 36), np.uint8), "IQ4_NL"
    with pytest.raises(nnopt.UnsupportedError, match=r"ffn_up.weight' has the format IQ4_NL"):
        nnopt.compile(decoder.write(path))


def test_settings_that_change_nothing_are_accepted(tmp_path):
    settings = {"expert_count": 0, "attention.causal": True, "feed_forward_length": [96, 96]}
    import_gguf(Decoder(settings=settings).write(tmp_path / "model.gguf"))


@pytest.fixture
def path(tmp_path):
    decoder = Decoder(format="Q4_0", layers=1)
    decoder.metadata["tokenizer.ggml.tokens"] = [f"é{n}" for n in range(decoder.vocabulary)]
    decoder.metadata["tokenizer.ggml.scores"] = [n / 2 for n in range(decoder.vocabulary)]
    return decoder.write(tmp_path / "model.gguf")


def test_arrays_read_as_the_package_reads_them(path):
    ours, theirs = read_gguf(path), gguf.GGUFReader(path)
    for key, value in ours.metadata.items():
        assert np.array_equal(value, theirs.fields[key].contents())
    places = {x.name: (x.data_offset, x.n_bytes) for x in theirs.tensors}
    assert {x.name: (x.offset, x.size) for x in ours.tensors.values()} == places


def test_a_file_that_ends_anywhere_is_called_truncated(path):
    whole = path.read_bytes()
    for length in (*range(4, 2200, 13), len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(nnopt.ModelError, match=f"truncated or damaged: it has {length:,} "):
            read_gguf(path)


def test_tensors_may_not_overlap(path):
    data, tensor = bytearray(path.read_bytes()), gguf.GGUFReader(path).tensors[1].field
    struct.pack_into("<Q", data, tensor.offset + sum(x.nbytes for x in tensor.parts[:-1]), 32)
    path.with_name("bad.gguf").write_bytes(data)
    with pytest.raises(nnopt.ModelError, match=r"damaged GGUF file: the tensors .* overlap"):
        read_gguf(path.with_name("bad.gguf"))


def test_damage_to_the_header_gives_one_of_our_errors(path):
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    header = min(x.offset for x in read_gguf(path).tensors.values())
    for position in rng.choice(header, 150, replace=False):
        data = bytearray(whole)
        data[position] = rng.choice([0, 1, 9, 127, 255])
        path.write_bytes(data)
        with suppress(nnopt.ModelError, nnopt.UnsupportedError):
            import_gguf(path)


def test_a_name_that_is_not_text(tmp_path):
    path = Decoder().write(tmp_path / "model.gguf")
    path.write_bytes(path.read_bytes().replace(b"token_embd", b"token\xffembd"))
    with pytest.raises(nnopt.ModelError, match="a name is not UTF-8"):
        read_gguf(path)
