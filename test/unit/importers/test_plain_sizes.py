"""Deep chains with a dynamic length: their sizes stay short, and their cost grows with depth."""

import cProfile
import pstats
import random

import numpy as np
import pytest
from onnx_graph import INT64_MAX, Graph, i64
from oracles import assert_same, run_onnxruntime

import nnopt
from nnopt.dialects import index, nn
from nnopt.importers.plain_sizes import MAX_LENGTH


def weights(g, window):
    return g.normal(2, 2, window) / np.float32(np.sqrt(2 * window))


def crop(g, x, start, end=INT64_MAX, step=1):
    return g.op("Slice", x, i64([start]), i64([end]), i64([2]), i64([step]))


def cropped_skip(g, x, n):
    return g.op("Add", g.op("Conv", x, weights(g, 2), dilations=[n]), crop(g, x, n))


def trimmed_to_skip(g, x, n):
    """A U-Net's level: down, up, and cut to the length of what it is added to."""
    down = g.op("Conv", x, weights(g, 3), strides=[2], pads=[1, 1])
    up = g.op("ConvTranspose", down, weights(g, n + 1), strides=[2])
    return g.op("Add", x, g.op("Slice", up, i64([0]), g.op("Shape", x, start=2), i64([2])))


def up_and_down(g, x, n):
    up = g.op("ConvTranspose", x, weights(g, n + 2), strides=[n + 1])
    return g.op("Conv", crop(g, up, 1, -1), weights(g, 3), strides=[n + 1], pads=[2, 2])


LAYERS = [
    cropped_skip,
    trimmed_to_skip,
    up_and_down,
    lambda g, x, n: crop(g, x, n, -n),
    lambda g, x, n: crop(g, x, -300 - n),
    lambda g, x, n: g.op("Pad", x, i64([0, 0, n, 0, 0, 2])),
    lambda g, x, n: g.op("Add", crop(g, x, n), crop(g, x, 0, -n)),
    lambda g, x, n: crop(g, g.op("Concat", x, x, axis=2), 1, step=2),
]


def chain(layers, seed, depth, name="t"):
    """It repeats a seeded block of four layers."""
    g, rng = Graph(), random.Random(seed)
    block = [(rng.choice(layers), rng.randint(1, 3)) for _ in range(4)]
    x = g.input("x", g.normal(1, 2, 301), [1, 2, name])
    for layer, n in block * (depth // 4):
        x = layer(g, x, n)
    g.output("y", "Identity", x)
    return g


def calls_to_compile(g):
    with cProfile.Profile() as profile:
        nnopt.compile(g.model(), threads=1)
    return pstats.Stats(profile).total_calls


def sizes_in(g):
    ops = (op for op in nnopt.load(g.model()).walk() if isinstance(op, nn.TensorOp))
    return {size for op in ops for size in op.type.shape if index.symbols(size)}


CHAINS = [
    ([cropped_skip], 0),
    ([trimmed_to_skip], 0),
    (LAYERS, 0),
    pytest.param([up_and_down], 0, marks=pytest.mark.slow),
    *(pytest.param(LAYERS, seed, marks=pytest.mark.slow) for seed in range(1, 12)),
]


@pytest.mark.parametrize(("layers", "seed"), CHAINS)
def test_work_grows_with_depth_and_no_faster(layers, seed):
    # Each has a symbol of its own, so that neither gains from what the other left in a cache.
    nnopt.compile(chain(layers, seed, 4, "first").model())
    short, deep = (calls_to_compile(chain(layers, seed, n, f"t{seed}_{n}")) for n in (8, 24))
    assert deep < 1.5 * 3 * short


@pytest.mark.parametrize(("layers", "seed"), CHAINS)
def test_a_deep_chain_keeps_its_values(layers, seed):
    g = chain(layers, seed, 16)
    model = nnopt.compile(g.model())
    for length in (301, 420):
        feeds = {"x": g.normal(1, 2, length)}
        assert_same(model.run(feeds), run_onnxruntime(g.model(), feeds), atol=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_sizes_stay_short(seed):
    assert max(len(str(size)) for size in sizes_in(chain(LAYERS, seed, 40))) < 12 * MAX_LENGTH


def test_cropped_skips_need_no_symbol_of_their_own():
    assert index.symbols(*sizes_in(chain([cropped_skip], 0, 60))) == {"t"}


def test_a_slice_from_the_end_by_the_length_is_the_whole():
    g = Graph()
    x = g.input("x", g.normal(1, 2, 5), [1, 2, "t"])
    start = g.op("Neg", g.op("Shape", x, start=2))
    g.output("y", "Add", x, g.op("Slice", x, start, i64([INT64_MAX]), i64([2])))
    assert sizes_in(g) == {index.symbol("t")}
    model = nnopt.compile(g.model())
    for length in (0, 1, 5):
        feeds = {"x": g.normal(1, 2, length)}
        assert_same(model.run(feeds), {"y": 2 * feeds["x"]})
