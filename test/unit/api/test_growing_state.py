"""A KV cache grows in place, and every value that it ever had stays whole."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
from ir_text import assert_close, normal

import nnopt

HEADER = '<ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]>'

ATTENTION = """
attention (float[batch, 3, length, 16] x, float[batch, 3, past, 16] past_0)
       => (float[batch, 3, length, 16] y, float[batch, 3, total, 16] present_0) {
    new = Tanh(x)
    present_0 = Concat <axis = 2> (past_0, new)
    turned = Transpose <perm = [0, 1, 3, 2]> (present_0)
    scores = MatMul(x, turned)
    weights = Softmax <axis = -1> (scores)
    y = MatMul(weights, present_0)
}"""

GROUPED = """
grouped (float[batch, length, 64] x, int32[batch] last, int32 total,
         float[batch, 2, past, 8] past_0, float[batch, 2, past, 8] past_1)
     => (float[batch, length, 32] y, float[batch, 2, ?, 8] present_0,
         float[batch, 2, ?, 8] present_1) {
    y, present_0, present_1 = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
        (x, , , past_0, past_1, last, total)
}"""


def parsed(text):
    return onnx.parser.parse_model(HEADER + text)


class Peer:
    """Carries the state by hand, on onnxruntime."""

    def __init__(self, text, *state):
        self.session = onnxruntime.InferenceSession(parsed(text).SerializeToString())
        self.state = [np.zeros(shape, np.float32) for shape in state]

    def __call__(self, **inputs):
        y, *self.state = self.session.run(
            None, {**inputs, **{f"past_{n}": x for n, x in enumerate(self.state)}}
        )
        return y


@pytest.fixture(scope="module")
def model():
    return nnopt.compile(parsed(ATTENTION), state="auto")


def address(stream):
    return stream._state["past_0"].ctypes.data


def test_only_the_new_rows_are_written(model):
    stream, peer, places = model.stream(), Peer(ATTENTION, (2, 3, 0, 16)), set()
    for seed, length in enumerate((7, 1, 0, 1, 30)):
        x = normal(2, 3, length, 16, seed=seed)
        assert_close(stream(x), peer(x=x))
        places.add(address(stream))
    assert len(places) == 1
    assert_close(stream._state["past_0"], peer.state[0])


def test_a_cache_moves_once_it_outgrows_its_memory(model, monkeypatch):
    monkeypatch.setattr("nnopt.runtime.cpu.appending.LEAST_BYTES", 0)
    stream, peer = model.stream(), Peer(ATTENTION, (1, 3, 0, 16))
    for seed in range(12):
        x = normal(1, 3, 1, 16, seed=seed)
        assert_close(stream(x), peer(x=x))


def test_copies_of_a_stream_go_their_own_ways(model):
    stream, peer = model.stream(), Peer(ATTENTION, (1, 3, 0, 16))
    stream(first := normal(1, 3, 4, 16)), peer(x=first)
    pairs = [(stream, peer), (copy.copy(stream), copy.copy(peer))]
    for seed in range(6):
        (ours, theirs), x = pairs[seed % 2], normal(1, 3, 1, 16, seed=seed)
        assert_close(ours(x), theirs(x=x))


def test_the_step_takes_and_gives_the_models_own_layout(model, tmp_path):
    peer, x = Peer(ATTENTION), normal(2, 3, 2, 16)
    peer.state = [past := normal(2, 3, 5, 16, seed=1)]
    model.save(tmp_path / "model.nnx")
    results = nnopt.load_compiled(tmp_path / "model.nnx").step.run({"x": x, "past_0": past})
    assert_close(results["y"], peer(x=x))
    assert_close(results["present_0"], peer.state[0])


def test_verify_and_stored_stages(tmp_path):
    onnx.save(parsed(ATTENTION), source := tmp_path / "model.onnx")
    x = normal(2, 3, 2, 16)
    assert nnopt.verify(source, {"x": x}, "onnxruntime", state="auto")["ok"]
    module = nnopt.load(source, state="auto")
    nnopt.optimize(module, "fuse,nn-to-loop")
    nnopt.save(module, tmp_path / "loops.mlir")
    stored, peer = nnopt.compile(tmp_path / "loops.mlir"), Peer(ATTENTION, (2, 3, 0, 16))
    for _ in range(2):
        assert_close(stored(x), peer(x=x))


@pytest.mark.parametrize("shorter", [0, 2])
def test_grouped_attention_appends_unless_a_text_is_padded(shorter):
    model, peer = nnopt.compile(parsed(GROUPED), state="auto"), Peer(GROUPED, *[(2, 2, 0, 8)] * 2)
    assert [state.axis for state in model.manifest.states] == [2, 2]
    for total, length in (5, 5), (6, 1), (7, 1):
        inputs = {"x": normal(2, length, 64, seed=total), "total": np.array(total, np.int32)}
        inputs["last"] = np.array([total - 1, total - 1 - shorter], np.int32)
        assert_close(model(**inputs)[:, :3], peer(**inputs)[:, :3])


def test_grouped_attention_appends_to_a_float16_cache_in_place():
    model = nnopt.compile(parsed(GROUPED.replace("float[", "float16[")), state="auto")
    peer = Peer(GROUPED, *[(2, 2, 0, 8)] * 2)
    assert [state.axis for state in model.manifest.states] == [2, 2]
    for total, length in (5, 5), (6, 1):
        x = normal(2, length, 64, seed=total).astype(np.float16)
        sizes = {"total": np.array(total, np.int32), "last": np.full(2, total - 1, np.int32)}
        expected = peer(x=x.astype(np.float32), **sizes)
        np.testing.assert_allclose(model(x=x, **sizes), expected, atol=2e-3)


def test_a_module_that_has_left_its_source_takes_padded_texts():
    model = nnopt.compile(nnopt.load(parsed(GROUPED), state="auto"))
    peer = Peer(GROUPED, *[(2, 2, 0, 8)] * 2)
    for total, length in (5, 5), (6, 1):
        inputs = {"x": normal(2, length, 64, seed=total), "total": np.array(total, np.int32)}
        inputs["last"] = np.array([total - 1, total - 3], np.int32)
        assert_close(model(**inputs)[:, :3], peer(**inputs)[:, :3])


def test_spare_room_is_kept_off_huge_pages(model, monkeypatch):
    advice = []
    monkeypatch.setattr(
        "nnopt.runtime.memory.advise_huge_pages", lambda memory, wanted: advice.append(wanted)
    )
    model.stream()(normal(1, 3, 1, 16))
    assert False in advice


def test_inspect_shows_the_models_own_layout(model):
    shapes = {x["name"]: list(x["shape"]) for x in nnopt.inspect(model)["inputs"]}
    assert shapes["past_0"] == ["batch", 3, "past", 16]


MERGED = """
merged (float[batch, 3, length, 16] x, bool[1] cached, float[batch, 3, past, 16] past_0)
    => (float[batch, 3, 16] y, float[batch, 3, total, 16] present_0) <int64[1] axis = {2}> {
    y, present_0 = If (cached) <
        then_branch = g () => (float[batch, 3, 16] a, float[batch, 3, ?, 16] longer) {
            new = Tanh(x)
            longer = Concat <axis = 2> (past_0, new)
            a = ReduceSum <keepdims = 0> (longer, axis)
        },
        else_branch = g () => (float[batch, 3, 16] b, float[batch, 3, ?, 16] first) {
            first = Sin(x)
            b = ReduceSum <keepdims = 0> (first, axis)
        }>
}"""


def test_a_cache_grows_in_place_inside_a_branch_and_can_start_again():
    stream, peer = nnopt.compile(parsed(MERGED), state="auto").stream(), Peer(MERGED, (2, 3, 0, 16))
    places = []
    for seed, cached in enumerate((False, True, True, False, True)):
        inputs = {"x": normal(2, 3, 1 + seed % 3, 16, seed=seed), "cached": np.array([cached])}
        assert_close(stream(**inputs), peer(**inputs))
        assert_close(stream._state["past_0"], peer.state[0])
        places.append(address(stream))
    assert places[0] == places[1] == places[2]


def test_a_float16_cache_grows_in_place_inside_a_branch():
    model = nnopt.compile(parsed(MERGED.replace("float[", "float16[")), state="auto")
    assert [state.axis for state in model.manifest.states] == [2]
    peer = Peer(MERGED, (2, 3, 0, 16))
    for seed, cached in enumerate(np.array([[False], [True], [True]])):
        x = normal(2, 3, 1, 16, seed=seed).astype(np.float16)
        expected = peer(x=x.astype(np.float32), cached=cached)
        np.testing.assert_allclose(model(x, cached), expected, atol=2e-3)


def test_a_saved_model_assumes_nothing_of_an_input_that_is_no_state(tmp_path):
    text = MERGED.replace("past_0", "prefix").replace("present_0", "joined")
    model = parsed(text)
    model.graph.input.append(onnx.helper.make_tensor_value_info("h", 1, [2]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("hn", 1, [2]))
    model.graph.node.append(onnx.helper.make_node("Cos", ["h"], ["hn"]))
    nnopt.compile(model, state="auto").save(tmp_path / "model.nnx")
    x, prefix = normal(2, 3, 1, 16), normal(2, 3, 4, 16, seed=1)
    _, joined = nnopt.load_compiled(tmp_path / "model.nnx")(x, np.array([False]), prefix)
    assert_close(joined, np.sin(x))
