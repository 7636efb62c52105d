"""`IOBinding` and `OrtValue` behave as onnxruntime's do, and are safe where buffers overlap."""

import numpy as np
import onnx
import pytest
from onnx_graph import Graph
from oracles import ort

import nnopt
from nnopt.compat.onnxruntime.values import type_name
from nnopt.dialects import dtypes
from nnopt.runtime.cpu.outputs import OutputPool

X = np.arange(-40, 41, dtype=np.float32).reshape(9, 9)
either_runtime = pytest.mark.parametrize("runtime", [nnopt, ort], ids=["nnopt", "onnxruntime"])


def three_outputs():
    g = Graph()
    x = g.input("x", X, ["n", "m"])
    g.output("turned", "Transpose", x)
    g.output("square", "MatMul", x, "turned")
    g.output("places", "NonZero", x)
    return g.model().SerializeToString()


@pytest.fixture(scope="module")
def sessions():
    return {x: x.InferenceSession(three_outputs()) for x in (nnopt, ort)}


def bind(method, name, array):
    method(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)


@either_runtime
def test_raw_pointers_follow_changes_of_the_input(sessions, runtime):
    session, x = sessions[runtime], X.copy()
    memory = np.full(83, 7, np.float32)  # The buffer is not aligned for vectors.
    square, places = memory[1:-1].reshape(9, 9), np.zeros((2, 80), np.int64)
    binding = runtime.IOBinding(session)
    bind(binding.bind_input, "x", x)
    bind(binding.bind_output, "square", square)
    binding.bind_output("places", "cpu", 0, onnx.TensorProto.INT64, [2, 80], places.ctypes.data)
    for _ in range(2):
        x *= 2
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(square, x @ x.T)
        np.testing.assert_array_equal(places, np.nonzero(x))
    assert memory[0] == memory[-1] == 7
    assert binding.get_outputs()[0].data_ptr() == square.ctypes.data
    assert not np.shares_memory(binding.copy_outputs_to_cpu()[0], square)


@either_runtime
def test_outputs_without_buffers_come_in_the_order_of_binding(sessions, runtime):
    binding = sessions[runtime].io_binding()
    binding.bind_cpu_input("x", X[:2])
    binding.bind_output("square")
    binding.bind_output("turned", "cpu")
    assert not any(value.has_value() for value in binding.get_outputs())
    sessions[runtime].run_with_iobinding(binding)
    assert [value.shape() for value in binding.get_outputs()] == [[2, 2], [9, 2]]
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[1], X[:2].T)
    binding.clear_binding_outputs()
    assert binding.get_outputs() == []


def test_kernels_write_straight_into_a_buffer(monkeypatch):
    allocated = []

    def allocator(pool, shape, dtype):
        return lambda: allocated.append(shape) or np.empty(shape, dtype)

    monkeypatch.setattr(OutputPool, "allocator", allocator)
    session = nnopt.InferenceSession(three_outputs())
    binding, turned = session.io_binding(), np.empty((9, 4), np.float32)
    binding.bind_cpu_input("x", X[:4])
    bind(binding.bind_output, "turned", turned)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(turned, X[:4].T)
    assert (4, 4) in allocated
    assert (9, 4) not in allocated


def test_a_specialized_model_uses_the_buffer_that_it_is_offered():
    g = Graph()
    g.output("y", "ReduceSum", g.input("x", X), g.input("axes", np.array([1])), keepdims=0)
    model, buffer = nnopt.compile(g.model()), np.empty(9, np.float32)
    assert model.why_specialized
    assert model.run_reusing(g.feeds, {"y": buffer})["y"] is buffer
    np.testing.assert_array_equal(buffer, X.sum(1))


@pytest.mark.parametrize("offset", [0, 5, 80, 81])
def test_an_output_may_overlap_an_input(sessions, offset):
    memory = np.zeros(162, np.float32)
    x, turned, square = memory[:81].reshape(9, 9), memory[offset:][:81].reshape(9, 9), X.copy()
    x[:] = X
    binding = sessions[nnopt].io_binding()
    bind(binding.bind_input, "x", x)
    bind(binding.bind_output, "turned", turned)
    bind(binding.bind_output, "square", square)
    sessions[nnopt].run_with_iobinding(binding)
    np.testing.assert_array_equal(turned, X.T)
    np.testing.assert_array_equal(square, X @ X.T)


def test_of_two_outputs_in_one_buffer_the_later_stays(sessions):
    binding, shared = sessions[nnopt].io_binding(), np.empty_like(X)
    binding.bind_cpu_input("x", X)
    for name in ("turned", "square"):
        bind(binding.bind_output, name, shared)
    sessions[nnopt].run_with_iobinding(binding)
    np.testing.assert_array_equal(shared, X @ X.T)


@pytest.mark.parametrize("buffer", [np.zeros((9, 8), "f4"), np.zeros((9, 9), "f2")])
def test_a_buffer_that_does_not_fit_is_left_alone(sessions, buffer):
    binding = sessions[nnopt].io_binding()
    binding.bind_cpu_input("x", X)
    bind(binding.bind_output, "square", buffer)
    with pytest.raises(ValueError, match=r"'square' is float32\[9, 9\], but its buffer is float"):
        sessions[nnopt].run_with_iobinding(binding)
    assert not buffer.any()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda b: b.bind_cpu_input("z", X), "no input 'z'"),
        (lambda b: b.bind_output("z"), "no output 'z'"),
        (lambda b: b.bind_output("square", "dml"), "not on 'dml'"),
        (lambda b: b.bind_input("x", "npu", 0, np.float32, [1, 1], 64), "not on 'npu'"),
        (lambda b: b.bind_input("x", "cpu", 0, np.float32, [1, 1], 0), "address 0"),
        (lambda b: b.bind_input("x", "cpu", 0, np.float32, [-1, 1], 64), "shape"),
        (lambda b: b.bind_input("x", "cpu", 0, object, [1, 1], 64), "element type"),
        (lambda b: b.bind_output("square", buffer_ptr=64), "needs an element_type"),
        (lambda b: b.session.run_with_iobinding(b), "no output is bound"),
        (lambda b: b.session.run_with_iobinding(None), "the session that it was made for"),
    ],
)
def test_wrong_bindings(sessions, call, cause):
    with pytest.raises(nnopt.Error, match=cause):
        call(sessions[nnopt].io_binding())


@pytest.mark.parametrize("maker", [nnopt, ort], ids=["our values", "onnxruntime's"])
def test_ort_values(sessions, maker):
    session, x = sessions[nnopt], X.copy()
    given = maker.OrtValue.ortvalue_from_numpy(x)
    result = maker.OrtValue.ortvalue_from_shape_and_type([9, 9], np.float32)
    facts = (given.shape(), given.data_type(), given.element_type(), given.tensor_size_in_bytes())
    assert facts == ([9, 9], "tensor(float)", onnx.TensorProto.FLOAT, 324)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", given)
    binding.bind_ortvalue_output("turned", result)
    given.update_inplace(-X)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(x, -X)
    np.testing.assert_array_equal(result.numpy(), -X.T)
    (again,) = session.run_with_ort_values(["turned"], {"x": result})
    np.testing.assert_array_equal(np.from_dlpack(again), -X)
    np.testing.assert_array_equal(session.run(["turned"], {"x": given})[0], -X.T)


def test_the_names_of_types_are_those_of_onnx():
    for dtype in dtypes.NAMES:
        code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        assert type_name(dtype) == f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"
        if dtype not in dtypes.WIDER or dtype.name.startswith(("float8", "bfloat")):
            value = nnopt.OrtValue.ortvalue_from_shape_and_type([1], code)
            assert (value.numpy().dtype, value.element_type()) == (dtype, code)
