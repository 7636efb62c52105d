"""`state=`: streams, pairing by name, and state in every stored form."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import nnopt
from nnopt.cli.main import main
from nnopt.importers.state_pairs import chosen_pairs

HEADER = '<ir_version: 9, opset_import: ["" : 18]>'

CELL = """
cell (float[batch, 2] x, int64 row, float[?, 2] h_in) => (float[?, 2] h_out, float[?, 2] y)
<float[2, 2] w = {0.5, -1, 0.75, 0.25}, float[2, 2] table = {1, 2, -3, 4}> {
    recalled = MatMul(h_in, w)
    total = Add(x, recalled)
    h_out = Tanh(total)
    gain = Gather(table, row)
    y = Mul(h_out, gain)
}"""

DECODER = """
decoder (float[batch, length, 2] x, float[batch, total] attention_mask,
         float[batch, past, 2] "past_key_values.0.key")
     => (float[batch, length, 2] y, float[batch, total, 2] "present.0.key") <int64[1] one = {1}> {
    "present.0.key" = Concat <axis = 1> ("past_key_values.0.key", x)
    turned = Transpose <perm = [0, 2, 1]> ("present.0.key")
    scores = MatMul(x, turned)
    mask = Unsqueeze(attention_mask, one)
    masked = Mul(scores, mask)
    y = MatMul(masked, "present.0.key")
}"""

COUNTER = "counter (int64 x, int64 state) => (int64 y, int64 stateN) {\
    stateN = Add(state, x)  y = Identity(stateN) }"

FRAMES = np.random.default_rng(0).normal(size=(5, 3, 2)).astype(np.float32)


def parsed(text):
    return onnx.parser.parse_model(HEADER + text)


@pytest.fixture(scope="module")
def expected():
    session = onnxruntime.InferenceSession(parsed(CELL).SerializeToString())
    state, results = np.zeros((3, 2), np.float32), []
    for x in FRAMES:
        state, y = session.run(None, {"x": x, "row": np.array(1), "h_in": state})
        results.append(y)
    return np.array(results)


@pytest.fixture(scope="module")
def cell():
    return nnopt.compile(parsed(CELL), state="auto")


def check(stream, expected):
    np.testing.assert_allclose([stream(x, 1) for x in FRAMES], expected, atol=1e-5)


def test_streams_are_apart_from_each_other_and_from_the_model(cell, expected):
    first, second = cell.stream(), cell.stream()
    assert [[x.name for x in side] for side in (first.inputs, first.outputs)] == [
        ["x", "row"],
        ["y"],
    ]
    for x, wanted in zip(FRAMES, expected, strict=True):
        np.testing.assert_allclose(first.run({"x": x, "row": 1})["y"], wanted, atol=1e-5)
        np.testing.assert_allclose(second(x[:1], row=1), wanted[:1], atol=1e-5)
        cell(-x, 0)
    for stream in (first, second, cell):
        stream.reset()
        check(stream, expected)


def test_a_failed_call_changes_nothing(cell, expected):
    stream = cell.stream()
    for x, wanted in zip(FRAMES, expected, strict=True):
        for bad in ({"x": x, "row": 7}, {"x": x}, {"x": x, "row": 1, "h_in": x}):
            with pytest.raises(nnopt.InputError):
                stream.run(bad)
        np.testing.assert_allclose(stream(x, 1), wanted, atol=1e-5)


def test_a_copy_of_a_stream_goes_its_own_way(cell, expected):
    stream = cell.stream()
    stream(FRAMES[0], 1)
    for branch in (copy.copy(stream), copy.deepcopy(stream), stream):
        np.testing.assert_allclose(branch(FRAMES[1], 1), expected[1], atol=1e-5)


def test_threads_take_turns_and_results_belong_to_the_caller():
    stream = nnopt.compile(parsed(COUNTER), state="auto").stream()

    def call(_):
        result = stream(1)
        seen, result[...] = int(result), -1
        return seen

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(call, range(400))) == list(range(1, 401))


def test_a_model_without_state_has_streams_too():
    model = nnopt.compile(parsed(COUNTER))
    model.reset()
    assert model.stream()(2, 3) == (5, 5)


@pytest.mark.parametrize("dims", [{}, {"batch": 3}])
def test_a_cache_starts_empty_and_grows(dims):
    stream = nnopt.compile(parsed(DECODER), state="auto", dims=dims).stream()
    tokens = FRAMES.transpose(1, 0, 2)
    for start, end in ((0, 2), (2, 3), (3, 5)):
        x, keys = tokens[:, start:end], tokens[:, :end]
        wanted = x @ keys.transpose(0, 2, 1) @ keys
        np.testing.assert_allclose(stream(x, np.ones((3, end))), wanted, atol=1e-5)


@pytest.mark.parametrize("shape", ["[batch, p]", "[?, ?]"])
def test_a_cache_whose_length_a_branch_hides_starts_empty(shape):
    text = f"""merged (float[batch, n] x, bool cached, float{shape} kv_in)
        => (float[?, 1] y, float[?, ?] kv_out) <int64[1] one = {{1}}> {{
        kv_out = If(cached) <
            then_branch = a () => (float[?, ?] all) {{ all = Concat <axis = 1> (kv_in, x) }},
            else_branch = b () => (float[?, ?] new) {{ new = Identity(x) }}>
        y = ReduceMean(kv_out, one)
    }}"""
    model = nnopt.compile(parsed(text), state="auto")
    got = [model(x, True)[:, 0] for x in FRAMES]
    np.testing.assert_allclose(got, [FRAMES[:n].mean((0, 2)) for n in range(1, 6)], atol=1e-6)


def test_a_placeholder_for_a_cache_leaves_it_alone():
    text = """merged (float[batch, 2] x, bool fresh, float[batch, 2] past)
        => (float[batch, 2] y, float[?, 2] present) {
        y = Add(x, past)
        present = If(fresh) <
            then_branch = a () => (float[?, 2] kept) { kept = Identity(x) },
            else_branch = b () => (float[0, 2] no) { no = Constant <value = float[0, 2] {}> () }>
    }"""
    model = nnopt.compile(parsed(text), state="auto")
    got = [model(x, n == 0) for n, x in enumerate(FRAMES)]
    np.testing.assert_array_equal(got[1:], FRAMES[1:] + FRAMES[0])


def test_a_model_that_compiles_for_each_case_keeps_its_state():
    text = """sums (float[?, 2] x, int64[1] axes, float[?, 2] state)
        => (float[?] y, float[?, 2] stateN) {
        stateN = Add(state, x)  y = ReduceSum <keepdims = 0> (stateN, axes) }"""
    model = nnopt.compile(parsed(text), state="auto")
    for n, x in enumerate(FRAMES):
        np.testing.assert_allclose(model(x, [n % 2]), FRAMES[: n + 1].sum(0).sum(n % 2), atol=1e-5)
    assert nnopt.verify(parsed(text), {"x": FRAMES[0], "axes": [1]}, "onnxruntime", state="auto")[
        "ok"
    ]


@pytest.mark.parametrize(
    ("new", "old"),
    [
        ("present.11.value", "past_key_values.11.value"),
        ("present.0.decoder.key", "past_key_values.0.decoder.key"),
        ("present_key_values.0.key", "past_key_values.0.key"),
        ("present_0", "past_0"),
        ("present_key_self_0", "past_key_self_0"),
        ("stateN", "state"),
        ("hn", "h"),
        ("cn", "c0"),
        ("h_n", "h_0"),
        ("Y_h", "initial_h"),
        ("state_out_1:0", "state_in_1:0"),
        ("new_cache_0", "cache_0"),
        ("output_state", "input_state"),
        ("total.next", "total"),
    ],
)
def test_auto_knows_the_usual_names(new, old):
    inputs = ["input", "x_in", "past_key_values.0.encoder.key", old]
    assert chosen_pairs("auto", inputs, ["output", "x_out", "last_hidden_state", new]) == {new: old}


def test_auto_does_not_take_an_encoder_for_a_recurrence():
    for inputs in (["hidden_state"], ["hidden_states", "input_ids"]):
        assert not chosen_pairs("auto", inputs, ["last_hidden_state"])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"h_in": "h_out"}, "maps outputs to inputs, but the model has no output 'h_in'"),
        ({"y": "row"}, r"'y' cannot feed input 'row': it is float32\[.*and the input int64\[\]"),
        ({"y": "h_in", "h_out": "h_in"}, "part of another state"),
        (True, "state is 'auto', or a dict"),
    ],
)
def test_a_wrong_pair_is_refused(state, message):
    with pytest.raises(nnopt.Error, match=message):
        nnopt.compile(parsed(CELL), state=state)


def test_auto_says_so_if_it_finds_nothing():
    with pytest.raises(nnopt.InputError, match="--state OUTPUT=INPUT"):
        nnopt.load(parsed(CELL.replace("h_in", "z")), state="auto")


def test_choosing_outputs_keeps_the_state(expected):
    check(nnopt.compile(parsed(CELL), state="auto", outputs=["y"]), expected)
    check(nnopt.compile(nnopt.load(parsed(CELL), state="auto"), outputs=["y"]), expected)


@pytest.mark.parametrize("stage", ["nn", "loop", "llvm"])
def test_an_mlir_file_keeps_the_state(stage, expected, tmp_path):
    onnx.save(parsed(CELL), source := tmp_path / "cell.onnx")
    path = tmp_path / "cell.mlir"
    assert main([str(source), "--state", "h_out=h_in", "--emit", stage, "-o", str(path)]) == 0
    assert "nn.format = 2" in path.read_text()
    check(nnopt.compile(path), expected)


def test_artifacts_and_pickles_keep_the_state_but_start_afresh(cell, expected, tmp_path):
    cell.reset()
    cell(FRAMES[0], 1)
    cell.save(path := tmp_path / "cell.nnx")
    assert path.read_bytes()[8] == 2
    check(nnopt.load_compiled(path), expected)
    check(nnopt.compile(path, state="auto"), expected)
    check(nnopt.compile(path, opt_level=1, dims={"batch": 3}), expected)
    check(pickle.loads(pickle.dumps(cell)), expected)


def test_the_cache_tells_the_pairs_apart():
    for _ in range(2):
        for state in (None, {"h_out": "h_in"}, {"y": "h_in"}):
            model = nnopt.compile(parsed(CELL), state=state)
            assert {x.name for x in model.outputs} == {"h_out", "y"} - {*(state or ())}


def test_reports_leave_the_state_alone(cell, expected):
    cell.reset()
    assert nnopt.profile(cell)["kernels"]
    assert nnopt.inspect(cell)["states"] == [{"input": "h_in", "output": "h_out", "fill": 0}]
    check(cell, expected)
    first = nnopt.evaluate(parsed(CELL), {"x": FRAMES[0], "row": 1}, state="auto")
    np.testing.assert_allclose([*first.values()], expected[:1], atol=1e-5)


@pytest.mark.parametrize("text", [CELL, DECODER])
def test_verify_runs_several_frames(text):
    verdict = nnopt.verify(parsed(text), against="onnxruntime", state="auto")
    assert (verdict["ok"], verdict["notes"]) == (True, [])
    assert verdict["outputs"][-1]["name"] == "y in frame 5"


@pytest.mark.parametrize("io", ["float", "int8"])
def test_calibration_follows_the_state(io):
    text = """leaky (float[batch, 2] x, float[batch, 2] h_in)
        => (float[batch, 2] h_out, float[batch, 2] y)
        <float[2, 2] w = {0.9, 0.02, -0.03, 0.8}, float[2, 2] v = {1, 2, -1, 0.5}> {
        recalled = MatMul(h_in, w)  h_out = Add(recalled, x)  y = MatMul(h_out, v) }"""
    frames = np.random.default_rng(0).uniform(0, 1, (40, 2)).astype(np.float32)
    model = nnopt.compile(nnopt.quantize(parsed(text), {"x": frames}, state="auto", io=io))
    state = np.zeros((1, 2))
    for x in frames[:, None]:
        state = state @ [[0.9, 0.02], [-0.03, 0.8]] + x
        got = model(x) if io == "float" else model(model.inputs[0].quantize(x))
        got = got if io == "float" else model.outputs[0].dequantize(got)
        np.testing.assert_allclose(got, state @ [[1, 2], [-1, 0.5]], atol=0.25)
