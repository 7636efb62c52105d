"""`typical=`, and the guesses that stand in for it."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import onnx.parser
import pytest

import nnopt
from nnopt.dialects import index
from nnopt.dialects.nn.typical_sizes import typical_sizes
from nnopt.lowering.schedules.ample_hints import AMPLE_ON_CPU
from nnopt.lowering.schedules.outside_rules import ScheduleRule


def model_of(inputs, body):
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {{ {body} }}")


POOL = "y = MaxPool<kernel_shape = [2, 2]>(x)"
PRODUCT = model_of("float[n, m, 8] x, float[8, 24] w", "y = MatMul(x, w)")


@pytest.mark.parametrize(
    ("inputs", "body", "expected"),
    [
        ("float[n, 3, h, w] x", POOL, {"n": 1, "h": 256, "w": 256}),
        ("float[n, 256, h, w] x", POOL, {"n": 1, "h": 32, "w": 32}),
        ("float[1, 1, t] x", "y = MaxPool<kernel_shape = [2]>(x)", {"t": 65536}),
        ("int64[n, t] i, float[9, 8] x", "y = Gather(x, i)", {"n": 1, "t": 128}),
        ("float[t, n, 8] x", "y = Softmax<axis = 0>(x)", {"n": 1, "t": 128}),
        ("float[n, 8] x, float[8, 8] w", "y = MatMul(x, w)", {}),
    ],
)
def test_guesses_follow_from_the_use_of_an_axis(inputs, body, expected):
    module = nnopt.load(model_of(inputs, body))
    nnopt.optimize(module, "fold")
    assert typical_sizes(module) == expected


def test_stored_ir_keeps_the_hints_and_new_ones_override_them(tmp_path):
    nnopt.save(nnopt.load(PRODUCT, typical={"n": 5, "m": 7}), tmp_path / "a.mlir")
    assert typical_sizes(nnopt.load(tmp_path / "a.mlir", typical={"n": 2})) == {"n": 2, "m": 7}


@pytest.mark.parametrize("typical", [{"n": 1, "m": 1}, {"n": 0, "m": 10**30}])
def test_a_hint_is_no_limit(typical):
    model, random = nnopt.compile(PRODUCT, typical=typical), np.random.default_rng(0)
    for n, m in [(1, 1), (0, 3), (3, 101)]:
        x, w = (random.normal(size=shape).astype(np.float32) for shape in [(n, m, 8), (8, 24)])
        np.testing.assert_allclose(model.run({"x": x, "w": w})["y"], x @ w, atol=1e-5)


def test_a_wrong_hint_is_an_error_but_one_for_a_fixed_size_is_not():
    with pytest.raises(nnopt.InputError, match="no dimension 'batch'"):
        nnopt.InferenceSession(PRODUCT.SerializeToString(), typical={"batch": 1})
    with pytest.raises(nnopt.UsageError, match="whole number"):
        nnopt.load(PRODUCT, typical={"n": 1.5})
    nnopt.load(PRODUCT, dims={"n": 2}, typical={"n": 1})


@pytest.mark.parametrize("source", [lambda: PRODUCT, lambda: nnopt.load(PRODUCT)])
def test_a_wrong_hint_is_an_error_beside_fixed_shapes_too(source):
    nnopt.load(source(), shapes={"x": (2, 3, 8)}, typical={"n": 1})
    with pytest.raises(nnopt.InputError, match=r"no dimension 'batch'; it has 'm'.*'n'"):
        nnopt.load(source(), shapes={"x": (2, 3, 8)}, typical={"batch": 1})


def test_a_c_library_takes_hints(tmp_path):
    with pytest.raises(nnopt.InputError, match="no dimension 'batch'"):
        nnopt.build_c(PRODUCT, tmp_path, typical={"batch": 1})


def test_a_rule_of_the_users_sees_small_hints_raised_as_the_built_in_rules_do():
    sizes = []

    class Watch(ScheduleRule):
        name = "watch"

        def schedule(self, plan, nest):
            sizes.append(plan.size(*nest.names[:-1]))
            return False

    nnopt.optimize(nnopt.load(PRODUCT, typical={"n": 1, "m": 1}), [Watch()])
    assert min(sizes) >= AMPLE_ON_CPU


def test_each_thread_has_its_own_hints():
    both_inside = Barrier(2)

    def hinted(value):
        with index.using_hints({"n": value}):
            both_inside.wait(10)
            return index.size_hint(2 * index.symbol("n"))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(hinted, [3, 500])) == [6, 1000]
    assert index.size_hint(index.symbol("n")) == index.DEFAULT_SIZE_HINT
