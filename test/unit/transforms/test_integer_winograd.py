"""Winograd's method gives the very sums of the direct convolution of bytes."""

import numpy as np
import onnxruntime
import pytest
from dot_emulation import compiled_as
from ir_text import numpy_conv, op_names, optimized, tensor, traced

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.nn.builder import constant
from nnopt.dialects.nn.decompositions.integer_products import integer_conv
from nnopt.exporters.onnx import export_model
from nnopt.targets.cpu import AVX2, AVX512, NEON
from nnopt.transforms import integer_winograd

slow = pytest.mark.slow


def extremes(dtype, *shape):
    info = np.iinfo(dtype)
    return np.random.default_rng(shape).choice([info.min, info.max], shape).astype(dtype)


def layer(w, x, zero=0, pads=(1, 1, 1, 1)):
    window = {"pads": pads, "strides": (1, 1), "dilations": (1, 1)}
    return traced(lambda x: integer_conv(x, zero, constant(w), None, **window), x)


def direct(x, w, zero=0, pads=(1, 1, 1, 1)):
    return numpy_conv(x.astype(np.int64) - zero, w.astype(np.int64), pad=pads)


def tile_of(module):
    transforms = optimized(module, "winograd{family=pmadd}").walk()
    return next((op.tile.data for op in transforms if isinstance(op, nn.WinogradInputOp)), 1)


@pytest.fixture
def prefer(monkeypatch):
    """Small layers are quick to test, but would not pay for the transforms."""

    def choose(*tiles):
        monkeypatch.setattr(integer_winograd, "_cost", lambda _, tile: [*tiles, tile].index(tile))

    return choose


@pytest.mark.parametrize(
    ("tile", "dtype", "zero", "machine"),
    [
        (4, np.uint8, 131, AVX2),
        (2, np.int8, -7, AVX2),
        (4, np.int8, -128, NEON),
        (4, np.uint8, 255, AVX512),
    ],
)
def test_extreme_codes(prefer, tile, dtype, zero, machine):
    prefer(tile)
    x, w, pads = extremes(dtype, 2, 6, 9, 6), extremes(np.int8, 32, 6, 3, 3), (1, 0, 2, 1)
    module, expected = layer(w, x, zero, pads), direct(x, w, zero, pads)
    assert tile_of(module) == tile
    rewritten = optimized(module, "winograd{family=pmadd}")
    np.testing.assert_array_equal(nnopt.evaluate(rewritten, {"x0": x})["y0"], expected)
    np.testing.assert_array_equal(compiled_as(module, machine, level=3)(x), expected)


@slow
def test_open_sizes():
    w = extremes(np.int8, 64, 64, 3, 3)
    module = layer(w, tensor("n", 64, "h", "w", dtype=np.uint8), 9)
    assert tile_of(module) == 4
    model = compiled_as(module, AVX2, level=3)
    for x in (extremes(np.uint8, 1, 64, 1, 1), extremes(np.uint8, 2, 64, 5, 14)):
        np.testing.assert_array_equal(model(x), direct(x, w, 9))


@slow
def test_a_wide_layer_keeps_its_transformed_weights_in_scratch_memory():
    x, w = extremes(np.uint8, 1, 256, 14, 14), extremes(np.int8, 256, 256, 3, 3) // 2
    model = compiled_as(layer(w, x), AVX2, level=3)
    assert any(kernel.name.startswith("conv3x3_winograd_filter_matmul") for kernel in model.kernels)
    np.testing.assert_array_equal(model(x), direct(x, w))


@pytest.mark.parametrize(("channels", "tile"), [(114, 4), (116, 2)])
def test_sums_that_could_lose_their_top_bits_get_the_smaller_tile(prefer, channels, tile):
    """9 * 114 * 255 * 128 is just below 2**25."""
    prefer(4, 2)
    x, w = np.full((1, channels, 4, 4), 255, np.uint8), np.full((16, channels, 3, 3), -128, np.int8)
    assert tile_of(layer(w, x)) == tile
    rewritten = optimized(layer(w, x), "winograd{family=pmadd}")
    np.testing.assert_array_equal(nnopt.evaluate(rewritten, {"x0": x})["y0"], direct(x, w))


@pytest.mark.parametrize("family", ["vnni", "sdot", "dp4a"])
def test_instructions_that_multiply_bytes_keep_the_direct_convolution(family):
    module = layer(extremes(np.int8, 64, 64, 3, 3), tensor(1, 64, 28, 28, dtype=np.uint8))
    assert tile_of(module) == 4
    assert "conv" in op_names(optimized(module, f"winograd{{family={family}}}"))


@pytest.mark.parametrize("tile", [2, 4])
def test_export_to_onnx(prefer, tile):
    prefer(tile)
    x, w = extremes(np.uint8, 1, 4, 5, 6), extremes(np.int8, 16, 4, 3, 3)
    model = export_model(optimized(layer(w, x, 77), "winograd{family=pmadd}"))
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x0": x})
    np.testing.assert_array_equal(y, direct(x, w, 77))
