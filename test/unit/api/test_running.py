"""What a caller may give a model and what comes back, compiled or through `evaluate`."""

from functools import partial

import numpy as np
import pytest
from onnx_graph import Graph, f32, i64, lookup, small_cnn
from oracles import assert_same

import nnopt

A, K = f32([[1, -2, 3], [-4, 5, 6]]), np.int32([1, -2, 3])


def two_by_two():
    """Neither the inputs nor the outputs are in alphabetical order."""
    g = Graph()
    k, a = g.input("k", K), g.input("a", A)
    g.output("z", "Neg", a)
    g.output("b", "Add", k, k)
    return g.model()


@pytest.fixture(scope="module", params=["compile", "evaluate"])
def runner(request):
    if request.param == "compile":
        return lambda proto: nnopt.compile(proto).run
    return lambda proto: partial(nnopt.evaluate, nnopt.load(proto))


@pytest.fixture(scope="module")
def run(runner):
    return runner(two_by_two())


@pytest.fixture(scope="module")
def model():
    return nnopt.compile(two_by_two())


class OnlyDlpack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


SPELLINGS = {
    "list": lambda x: x.tolist(),
    "64 bits": lambda x: x.astype(f"{x.dtype.kind}8"),
    "int8": lambda x: x.astype(np.int8),
    "column-major": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "backwards": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "misaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "memoryview": memoryview,
    "dlpack": OnlyDlpack,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_array_like_will_do(run, spelling):
    spell = SPELLINGS[spelling]
    assert_same(run({"a": spell(A), "k": spell(K)}), {"z": -A, "b": 2 * K})


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"a": A, "k": f32(K)}, "'k' takes int32.*float32"),
        ({"a": A, "k": [1, 2, 2**31]}, "'k'.*do not fit"),
        ({"a": A, "k": np.uint32([1, 2, 2**32 - 1])}, "'k'.*do not fit"),
        ({"a": A * 1j, "k": K}, "'a'.*complex"),
        ({"a": "cat.jpg", "k": K}, "'a'"),
        ({"a": None, "k": K}, "'a'"),
        ({"a": [[1, 2, 3], [4]], "k": K}, "'a' is not an array"),
        ({"a": A.T, "k": K}, r"'a'.*\[2, 3\].*\[3, 2\]"),
        ({"a": A.ravel(), "k": K}, r"'a'.*\[2, 3\].*\[6\]"),
        ({"a": A}, "'k' is missing"),
        ({"a": A, "k": K, "extra": K}, "no input 'extra'"),
        ([K, A], "dict"),
    ],
)
def test_wrong_inputs(run, given, cause):
    with pytest.raises(nnopt.InputError, match=cause):
        run(given)


@pytest.mark.parametrize(("shape", "hint"), [((1, 6, 5, 3), "NHWC"), ((3, 6, 5), "batch axis")])
def test_a_familiar_wrong_shape_gets_a_hint(runner, shape, hint):
    with pytest.raises(nnopt.InputError, match=hint):
        runner(small_cnn(batch=1).model())({"x": np.zeros(shape)})


def test_results_belong_to_the_caller(runner):
    g = Graph()
    x = g.input("x", A.copy())
    g.output("computed", "Neg", x)
    g.output("twin", "Neg", x)
    g.output("view", "Flatten", x, axis=0)
    g.outputs += [x, g.constant(f32(np.arange(40)), "weights")]
    expected = {"computed": -A, "twin": -A, "view": A.reshape(1, 6), "x": A}
    expected["weights"] = f32(np.arange(40))
    run = runner(g.model())

    first = run(g.feeds)
    run({"x": A * 7})
    assert_same(first, expected)
    for name, array in first.items():
        assert_same({name: array}, {name: expected[name]})
        array[...] = 99
    assert_same(g.feeds, {"x": A})
    assert_same(run(g.feeds), expected)


@pytest.mark.parametrize("index", [10, -11, 2**40])
def test_an_index_out_of_range_names_its_node(runner, index):
    with pytest.raises(nnopt.InputError, match=rf"'embed'.*{index}.*10"):
        runner(lookup().model())({"ids": i64([1, index])})


def test_signature(model):
    def listed(specs):
        return [(spec.name, spec.shape, spec.dtype) for spec in specs]

    assert listed(model.inputs) == [("k", (3,), np.int32), ("a", (2, 3), np.float32)]
    assert listed(model.outputs) == [("z", (2, 3), np.float32), ("b", (3,), np.int32)]


def test_calling_gives_a_tuple_in_the_graphs_order(model):
    for results in (model(K, A), model(K, a=A), model(a=A, k=K)):
        assert isinstance(results, tuple)
        assert_same(dict(zip("zb", results, strict=True)), {"z": -A, "b": 2 * K})


def test_an_input_may_be_called_self():
    g = Graph()
    g.output("y", "Neg", g.input("self", A))
    assert_same({"y": nnopt.compile(g.model())(**g.feeds)}, {"y": -A})


def test_calling_gives_a_single_output_bare():
    g = Graph()
    g.output("y", "Neg", g.input("x", f32(2)))
    assert_same({"y": nnopt.compile(g.model())(3.0)}, {"y": f32(-3)})


@pytest.mark.parametrize(
    ("inputs", "named", "cause"),
    [((K,), {}, "'a' is missing"), ((K, A, A), {}, "2 inputs.*3"), ((K, A), {"k": K}, "twice")],
)
def test_wrong_calls(model, inputs, named, cause):
    with pytest.raises(nnopt.InputError, match=cause):
        model(*inputs, **named)
