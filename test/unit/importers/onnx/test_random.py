"""Random operators. No other runtime draws the same numbers, so these check the distributions.

The entropy is fixed, so the tests cannot fail by chance.
"""

import numpy as np
import pytest
from engines import ENGINES
from onnx_graph import Graph, f32
from oracles import assert_same

import nnopt
from nnopt.abi.entropy import fixed_entropy

COUNT = 20_000


def assert_mean(samples, mean, deviation):
    assert samples.mean() == pytest.approx(mean, abs=4 * deviation / np.sqrt(samples.size))


@pytest.fixture(scope="module", autouse=True)
def _fixed_entropy():
    with fixed_entropy():
        yield


@pytest.fixture(scope="module")
def graph():
    g = Graph()
    x = g.input("x", np.full(COUNT, 0.2, np.float32), ["n"])
    g.output("uniform", "RandomUniformLike", x, low=-1.0, high=3.0, seed=5.0)
    g.output("same_seed", "RandomUniform", shape=[COUNT], low=-1.0, high=3.0, seed=5.0)
    g.output("normal", "RandomNormalLike", x, mean=2.0, scale=3.0)
    g.output("other_normal", "RandomNormalLike", x, mean=2.0, scale=3.0)
    g.output("coin", "Bernoulli", x)
    logits = f32([[-np.inf, 1000, 1000 + np.log(3), -np.inf]])
    g.output("class", "Multinomial", logits, sample_size=COUNT)
    training = g.input("training", np.array(True))
    g.outputs += g.ops("dropped mask", "Dropout", x, f32(0.75), training)
    return g


@pytest.fixture(scope="module")
def run(graph):
    return nnopt.compile(graph.model(), threads=2).run


@pytest.fixture(scope="module")
def drawn(graph, run):
    return run(graph.feeds)


def test_uniform(drawn):
    assert drawn["uniform"].min() >= -1 and drawn["uniform"].max() < 3
    for limit in (-0.9, 1, 2.5):
        assert_mean(drawn["uniform"] < limit, (limit + 1) / 4, 0.5)


def test_normal(drawn):
    standard = (drawn["normal"] - 2) / 3
    for power, moment, deviation in [(1, 0, 1), (2, 1, 2**0.5), (4, 3, 96**0.5)]:
        assert_mean(standard**power, moment, deviation)
    assert_mean(standard[1:] * standard[:-1], 0, 1)


def test_only_nodes_with_one_seed_draw_alike(drawn):
    np.testing.assert_array_equal(drawn["uniform"], drawn["same_seed"])
    assert_mean((drawn["normal"] - 2) * (drawn["other_normal"] - 2), 0, 9)


def test_bernoulli_and_multinomial(drawn):
    assert_mean(drawn["coin"], 0.2, 0.4)
    assert set(drawn["class"].ravel()) == {1, 2}
    assert_mean(drawn["class"] == 2, 0.75, 0.44)


def test_dropout_drops_only_in_training(graph, run, drawn):
    assert_mean(drawn["mask"], 0.25, 0.44)
    np.testing.assert_allclose(drawn["dropped"], drawn["mask"] * 0.8)
    inferred = run(graph.feeds | {"training": np.array(False)})
    assert inferred["mask"].all()
    np.testing.assert_array_equal(inferred["dropped"], graph.feeds["x"])


def test_each_run_draws_anew(graph, run, drawn):
    assert_mean((run(graph.feeds)["uniform"] - 1) * (drawn["uniform"] - 1), 0, 4 / 3)


@pytest.mark.parametrize("engine", ["evaluate", "O0"])
def test_the_first_run_is_the_same_at_every_level(engine, graph, drawn):
    assert_same(ENGINES[engine](graph.model())(graph.feeds), drawn)
