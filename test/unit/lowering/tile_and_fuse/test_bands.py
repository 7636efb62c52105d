"""Winograd's kernels on bands of an image, with caches so small that small images need them."""

from dataclasses import replace

import numpy as np
import pytest
from ir_text import conv, normal, numpy_conv, on_machine, relu, tensor, traced
from oracles import assert_near_in_norm

import nnopt
from nnopt.targets.cpu import AVX2

TINY = replace(AVX2, l1_bytes=2048, l2_bytes=16 << 10, threads=2)
WEIGHTS = normal(40, 40, 3, 3)


def layer(*shape):
    return traced(lambda x: relu(conv(x, WEIGHTS, pad=1) + x), tensor(*shape))


def check(model, *shape):
    x = normal(*shape)
    expected = np.maximum(numpy_conv(x, WEIGHTS, pad=1) + x, 0).astype(np.float32)
    assert_near_in_norm({"y": model(x)}, {"y": expected}, relative_l2=2e-6)


@pytest.mark.parametrize("shape", [(1, 40, 53, 18), (2, 40, 44, 20), (23, 40, 7, 6)], ids=str)
def test_fixed_sizes(shape):
    model = nnopt.compile(on_machine(layer(*shape), TINY), threads=2)
    assert any("bands" in kernel["within"] for kernel in nnopt.inspect(model)["kernels"])
    check(model, *shape)


def test_dynamic_sizes():
    model = nnopt.compile(on_machine(layer("n", 40, "h", "w"), TINY), threads=2, profile=True)
    for shape in [(1, 40, 1, 1), (1, 40, 53, 18), (3, 40, 21, 70), (23, 40, 7, 6)]:
        check(model, *shape)
    assert model(normal(0, 40, 9, 9)).shape == (0, 40, 9, 9)

    report = nnopt.profile(model, {"x0": normal(3, 40, 21, 70)})
    assert max(kernel["calls"] for kernel in report["kernels"]) == 3 * 6
    whole = nnopt.inspect(layer(3, 40, 21, 70))["operations"]
    assert report["operations"] == whole


@pytest.mark.parametrize("shape", [(1, 32, 720, 1280), (1, 32, 719, 1277), (64, 32, 90, 90)])
def test_large_images_take_little_more_memory_than_the_direct_convolution(shape):
    def three_layers(x):
        for seed in range(3):
            x = relu(conv(x, normal(32, 32, 3, 3, seed=seed), pad=1))
        return x

    module = traced(three_layers, tensor(*shape))
    direct, winograd = (nnopt.inspect(module, opt_level=level, threads=2) for level in (2, 3))
    assert any("winograd" in kernel["name"] for kernel in winograd["kernels"])
    assert winograd["peak_activation_bytes"] < 1.15 * direct["peak_activation_bytes"]


def test_one_kernel_holds_the_transforms_where_a_dynamic_row_of_tiles_fits_the_cache():
    module = traced(
        lambda x: conv(x, WEIGHTS, pad=1).transpose([0, 2, 3, 1]), tensor("n", 40, "h", "w")
    )
    module = on_machine(module, replace(TINY, l2_bytes=1 << 20))
    model = nnopt.compile(module, threads=2, typical={"h": 512, "w": 64})
    assert not any("bands" in kernel["within"] for kernel in nnopt.inspect(model)["kernels"])
    for shape in [(1, 40, 1, 1), (1, 40, 53, 18), (3, 40, 22, 71)]:
        x = normal(*shape)
        expected = numpy_conv(x, WEIGHTS, pad=1).transpose(0, 2, 3, 1).astype(np.float32)
        assert_near_in_norm({"y": model(x)}, {"y": expected}, relative_l2=2e-6)
