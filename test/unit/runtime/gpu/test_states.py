"""State stays on the device, and a KV cache grows there in place."""

import copy
import gc

import numpy as np
import onnx
import onnxruntime
import pytest
from gguf_models import Decoder
from gpu_target import gpu_target
from ir_text import assert_close, normal

import nnopt

HEADER = '<ir_version: 9, opset_import: ["" : 18]>'

DECODER = """
decoder (float[batch, 3, length, 16] x, int64[1] at, float[batch, 3, past, 16] past_0, float[4] h)
     => (float[batch, 3, length, 16] y, float[batch, 3, total, 16] present_0, float[4] hn) {
    new = Tanh(x)
    present_0 = Concat <axis = 2> (past_0, new)
    turned = Transpose <perm = [0, 1, 3, 2]> (present_0)
    scores = MatMul(x, turned)
    weights = Softmax <axis = -1> (scores)
    mixed = MatMul(weights, present_0)
    hn = Cos(h)
    bias = Gather(hn, at)
    y = Add(mixed, bias)
}"""

SOURCE = onnx.parser.parse_model(HEADER + DECODER)
AT = np.array([1])


class Peer:
    """Carries the state by hand, on onnxruntime."""

    def __init__(self, batch):
        self.session = onnxruntime.InferenceSession(SOURCE.SerializeToString())
        self.past, self.h = np.zeros((batch, 3, 0, 16), np.float32), np.zeros(4, np.float32)

    def __call__(self, x):
        feeds = {"x": x, "at": AT, "past_0": self.past, "h": self.h}
        y, self.past, self.h = self.session.run(None, feeds)
        return y


@pytest.fixture(scope="module")
def model():
    return nnopt.compile(SOURCE, state="auto", target=gpu_target())


@pytest.fixture
def moved_bytes(model, monkeypatch):
    """Counts what crosses to the host or from it, and what is copied on the device."""
    counts, device = dict.fromkeys(("upload", "download", "copy"), 0), model.step.device

    def count(name, size):
        def counted(*args, method=getattr(device, name)):  # noqa: B008
            counts[name] += size(*args)
            return method(*args)

        monkeypatch.setattr(device, name, counted)

    count("upload", lambda memory, data: data.size)
    count("download", lambda data, memory: data.size)
    count("copy", lambda destination, source, size, offset=0: size)
    return counts


def test_a_step_moves_none_of_the_cache(model, moved_bytes):
    stream, peer = model.stream(), Peer(2)
    assert_close(stream(x := normal(2, 3, 40, 16), AT), peer(x))
    for seed, length in enumerate((1, 0, 1, 9)):
        moved_bytes.update(upload=0, download=0, copy=0)
        assert_close(stream(x := normal(2, 3, length, 16, seed=seed), AT), peer(x))
        # Besides those, there are the index, the fault record, and `h` in and out of the arena.
        assert moved_bytes == {"upload": x.nbytes + 8, "download": x.nbytes + 24, "copy": 32}
    assert_close(np.asarray(stream._state["past_0"]), peer.past)


def test_a_cache_outgrows_its_memory_and_the_old_is_freed(model, monkeypatch):
    monkeypatch.setattr("nnopt.runtime.gpu.states.LEAST_BYTES", 0)
    gc.collect()
    for _ in range(3):  # The later streams meet launches that were recorded at other addresses.
        stream, peer = model.stream(), Peer(1)
        for seed in range(9):
            assert_close(stream(x := normal(1, 3, 1, 16, seed=seed), AT), peer(x))
    assert len(model.step._states.pool._blocks) <= 6


def test_launches_that_are_kept_hold_no_freed_cache(model, monkeypatch):
    monkeypatch.setattr("nnopt.runtime.gpu.states.LEAST_BYTES", 0)
    model.stream()(normal(1, 3, 30, 16), AT)  # The arena is then large enough for the rest.
    for length in (1, 3, 9):
        model.stream()(normal(1, 3, length, 16), AT)
    prepared = model.step._executor._prepared.values()
    assert sum(x.has_run for x in prepared) == 1


def test_copies_go_their_own_ways_and_a_failed_call_changes_nothing(model):
    stream, peer = model.stream(), Peer(1)
    stream(first := normal(1, 3, 4, 16), AT), peer(first)
    pairs = [(stream, peer), (copy.copy(stream), copy.copy(peer))]
    for seed in range(5):
        (ours, theirs), x = pairs[seed % 2], normal(1, 3, 1, 16, seed=seed)
        if seed == 2:
            with pytest.raises(nnopt.InputError, match="9"):
                ours(-x, np.array([9]))
        assert_close(ours(x, AT), theirs(x))


def test_the_step_takes_and_gives_the_models_own_layout(model):
    peer, x = Peer(2), normal(2, 3, 2, 16)
    peer.past = normal(2, 3, 5, 16, seed=1)
    results = model.step.run({"x": x, "at": AT, "past_0": peer.past, "h": peer.h})
    assert_close(results["y"], peer(x))
    assert_close(np.asarray(results["present_0"]), peer.past)


def test_verify(tmp_path):
    onnx.save(SOURCE, source := tmp_path / "model.onnx")
    inputs = {"x": normal(2, 3, 2, 16), "at": AT}
    assert nnopt.verify(source, inputs, "onnxruntime", state="auto", target=gpu_target())["ok"]


def test_a_language_model(tmp_path):
    decoder = Decoder(layers=1)
    llm = nnopt.LanguageModel(decoder.write(tmp_path / "model.gguf"), target=gpu_target())
    tokens = []
    for more in ([3, 1, 4, 1, 5, 9, 2, 6, 5], [3], [5]):
        tokens += more
        np.testing.assert_allclose(llm.eval(more), decoder.logits(tokens)[-1], atol=5e-3)
