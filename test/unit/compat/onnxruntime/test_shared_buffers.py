"""An output that is bound to an input's memory updates it in place, with onnxruntime's results."""

import numpy as np
import onnx
import pytest
from ir_text import assert_close, normal
from oracles import ort

import nnopt

HEADER = '<ir_version: 10, opset_import: ["" : 24, "com.microsoft" : 1]>'

GROUPED = """
grouped (float[batch, length, 64] x, int32[batch] last, int64[batch, total] mask,
         float[batch, 2, past, 8] keys, float[batch, 2, past, 8] values)
     => (float[batch, length, 32] y, float[batch, 2, ?, 8] new_keys,
         float[batch, 2, ?, 8] new_values) {
    size = Shape <start = 1> (mask)
    wide = Squeeze(size)
    total = Cast <to = 6> (wide)
    y, new_keys, new_values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
        (x, , , keys, values, last, total)
}"""

STATIC_CACHE = """
static (float[2, 3, length, 4] x, int64[2] at, float[2, 3, 9, 4] cache)
    => (float[2, 3, 9, 4] new_cache, float[2, 3, 4] y) <int64[1] axis = {2}> {
    new_cache = TensorScatter(cache, x, at)
    y = ReduceSum <keepdims = 0> (new_cache, axis)
}"""


def serialized(text):
    return onnx.parser.parse_model(HEADER + text).SerializeToString()


def run_bound(session, inputs, shared):
    """Returns all the results. Those in `shared` are written over their inputs."""
    binding = session.io_binding()
    for name, x in inputs.items():
        binding.bind_input(name, "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)
    for name in (output.name for output in session.get_outputs()):
        if (x := inputs.get(shared.get(name))) is None:
            binding.bind_output(name)
        else:
            binding.bind_output(name, "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(("shorter", "dtype"), [(0, "float32"), (2, "float32"), (2, "float16")])
def test_grouped_attention_writes_and_reads_only_the_rows_in_use(shorter, dtype):
    model = serialized(GROUPED.replace("float[", "float16[") if dtype == "float16" else GROUPED)
    sessions = [x.InferenceSession(model) for x in (nnopt, ort)]
    caches = [np.full((2, 2, 2, 12, 8), np.nan, dtype) for _ in sessions]
    for total, length in (5, 5), (6, 1), (7, 1):
        x = normal(2, length, 64, seed=total).astype(dtype)
        inputs = {"x": x, "mask": np.ones((2, total), np.int64)}
        inputs["last"] = np.array([total - 1, total - 1 - shorter], np.int32)
        ours, theirs = (
            run_bound(
                session,
                {**inputs, "keys": cache[0], "values": cache[1]},
                {"new_keys": "keys", "new_values": "values"},
            )[0]
            for session, cache in zip(sessions, caches, strict=True)
        )
        if dtype == "float16":
            np.testing.assert_allclose(ours[:, :3], theirs[:, :3], atol=4e-3)
        else:
            assert_close(ours[:, :3], theirs[:, :3])
        np.testing.assert_array_equal(*caches)


def test_a_full_cache_is_an_error():
    inputs = {"x": normal(1, 5, 64), "mask": np.ones((1, 5), np.int64), "last": np.int32([4])}
    inputs |= {name: np.zeros((1, 2, 4, 8), np.float32) for name in ("keys", "values")}
    with pytest.raises(ValueError, match="cache is too short"):
        shared = {"new_keys": "keys", "new_values": "values"}
        run_bound(nnopt.InferenceSession(serialized(GROUPED)), inputs, shared)


def test_a_static_cache_takes_its_new_rows():
    session, cache = nnopt.InferenceSession(serialized(STATIC_CACHE)), normal(2, 3, 9, 4)
    expected, x = cache.copy(), normal(2, 3, 2, 4, seed=1)
    expected[0, :, 1:3], expected[1, :, 7:9] = x
    inputs = {"x": x, "at": np.int64([1, 7]), "cache": cache}
    y = run_bound(session, inputs, {"new_cache": "cache"})[1]
    np.testing.assert_array_equal(cache, expected)
    assert_close(y, expected.sum(2))


HAZARDS = {
    "the old value is read afterwards": "c = ScatterND(a, at, rows) d = Add(a, c)",
    "the old value is an output": "c = ScatterND(a, at, rows) d = Identity(a)",
    "two buffers trade places": "c = Identity(b) d = Identity(a)",
    "each is made from both": "c = MatMul(a, b) d = Transpose(a)",
    "a guard fails after the update": """
        c = ScatterND <reduction = "add"> (a, at, rows)
        first = ReduceMax <keepdims = 0> (c)
        large = Greater(first, limit)
        e = If (large) <
            then_branch = g () => (float[4] t) { t = ReduceSum <keepdims = 0> (b, zero) },
            else_branch = g () => (float[4, 4] u) { v = Sin(b) w = Cos(v) u = MatMul(w, w) }>
        d = Add(b, e)""",
    "data decides the sizes": "s = Cast <to = 7> (sizes) c = Reshape(b, s) d = Reshape(a, s)",
    "a wrong guess gives another size": """
        first = ReduceMax <keepdims = 0> (b)
        large = Greater(first, limit)
        c = If (large) <
            then_branch = g () => (float[4, 4] t) { t = Neg(a) },
            else_branch = g () => (float[4] u) {
                v = Sin(a) w = Cos(v) u = ReduceSum <keepdims = 0> (w, zero)
            }>
        d = Neg(b)""",
}


@pytest.mark.parametrize("body", HAZARDS.values(), ids=HAZARDS)
def test_sharing_changes_no_result(body):
    model = serialized(f"""
    g (float[4, 4] a, float[4, 4] b, float[1, 4] rows, float[2] sizes)
    => (float[4, 4] c, float[4, 4] d)
    <int64[1, 1] at = {{2}}, float limit = {{-100}}, int64[1] zero = {{0}}> {{ {body} }}""")
    inputs = {"a": normal(4, 4), "b": normal(4, 4, seed=1), "rows": normal(1, 4, seed=2)}
    inputs["sizes"] = np.float32([4, 4])
    expected = ort.InferenceSession(model).run(None, inputs)
    run_bound(nnopt.InferenceSession(model), inputs, {"c": "a", "d": "b"})
    assert_close(inputs["a"], expected[0])
    assert_close(inputs["b"], expected[1])


def test_an_input_that_became_a_constant_outlasts_a_failed_guard():
    model = serialized("""
    g (float[2, 1, 4] a, int64[1] axes, int64[1] step, float[1] level) => (int64[1] next, y)
    <float[1] limit = {0}> {
        next = Sub(axes, step)
        sums = ReduceSum <keepdims = 0> (a, axes)
        large = Greater(level, limit)
        e = If (large) <
            then_branch = g () => (t) { t = ReduceSum <keepdims = 0> (sums) },
            else_branch = g () => (u) { v = Sin(sums) w = Cos(v) u = Tanh(w) }>
        y = ReduceSum <keepdims = 0> (e)
    }""")
    inputs = {"a": normal(2, 1, 4), "axes": np.int64([2]), "level": np.float32([1])}
    inputs["step"] = np.int64([1])
    assert run_bound(nnopt.InferenceSession(model), inputs, {"next": "axes"})[0] == 1


def test_a_session_outlives_its_file(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(serialized(STATIC_CACHE))
    session, cache = nnopt.InferenceSession(path), np.zeros((2, 3, 9, 4), np.float32)
    path.unlink()
    inputs = {"x": np.ones((2, 3, 1, 4), np.float32), "at": np.int64([0, 0]), "cache": cache}
    run_bound(session, inputs, {"new_cache": "cache"})
    assert cache.sum() == cache[:, :, 0].sum() == 24
