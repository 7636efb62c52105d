"""int8 convolutions and dense layers on cores without vectors, under QEMU and against LiteRT."""

import numpy as np
import pytest
from int8_layers import VALID, check, conv, dense
from onnx_graph import Graph as OnnxGraph
from tflite_models import Graph, model_of, packed
from toolchains import require_tools

import nnopt
from nnopt.sources import Serialized


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m0plus"])
def test_convolutions(target):
    rng = np.random.default_rng(0)
    layers = [
        conv(rng, (1, 5, 7, 16), 40, (1, 1)),
        conv(rng, (2, 5, 4, 8), 7, (3, 3)),
        conv(rng, (1, 9, 8, 3), 8, (3, 3), stride=2),
        conv(rng, (1, 12, 6, 1), 6, (10, 4), stride=2),
        conv(rng, (1, 7, 7, 13), 5, (3, 3), dilation=2, least=-128),
        conv(rng, (1, 4, 4, 12), 16, (2, 3), padding=VALID, groups=2),
        conv(rng, (1, 2, 2, 96), 3, (3, 3)),
        conv(rng, (1, 3, 3, 4), 9, (3, 3), padding=VALID),
    ]
    check(layers, target)


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m7", "cortex-m33"])
def test_dense_layers(target):
    rng = np.random.default_rng(1)
    sizes = [(1, 128, 128), (1, 257, 11), (1, 4, 1), (2, 36, 9), (5, 1, 4), (4, 1200, 2)]
    check([*(dense(rng, *size) for size in sizes), dense(rng, 1, 64, 12, least=-128)], target)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_layers(seed):
    rng = np.random.default_rng(seed)

    def some(*limits):
        return tuple(int(rng.integers(1, limit + 1)) for limit in limits)

    def channels(limit):
        return some(limit)[0] * int(rng.choice([1, 4]))

    layers = [
        conv(rng, (*some(2, 9, 9), channels(9)), *some(40), some(4, 4), *some(3, 2)) for _ in "abcd"
    ]
    layers += [dense(rng, *some(rows), channels(200), *some(120)) for rows in (1, 1, 9)]
    check(layers, ["cortex-m4", "cortex-m4", "riscv32", "cortex-m3"][seed % 4])


@pytest.mark.parametrize("rows", [1, 7])
def test_the_largest_sums_of_unsigned_bytes(rows):
    require_tools("cortex-m4")
    g = OnnxGraph("extremes")
    x = np.repeat(np.uint8([255, 0, 128, 127, 1, 254, 200][:rows])[:, None], 600, 1)
    w = np.repeat(np.int8([[-127, 127, -1, 50, -50, 0]]), 600, 0)
    g.output("y", "MatMulInteger", g.input("x", x), w)
    got = nnopt.compile(g.model(), target="cortex-m4").run(g.feeds)
    np.testing.assert_array_equal(got["y"], x.astype(np.int32) @ w.astype(np.int32))


def test_a_convolution_takes_about_one_instruction_for_each_product():
    require_tools("cortex-m4")
    graph = Graph([conv(np.random.default_rng(2), (1, 6, 6, 32), 32, (3, 3))])
    model = nnopt.compile(Serialized(packed(model_of(graph))), target="cortex-m4")
    count = model.measure({model.inputs[0].name: graph.feeds[0]}).total_count
    assert count < 6 * 6 * 32 * 32 * 9
