"""Keras models quantize as ONNX ones do, with their images channels last."""

import keras
import numpy as np
import pytest
from photographs import snr
from quantized import assert_compiles_exactly, float_ops, products

import nnopt


@pytest.mark.parametrize("options", [{"equalize": True}, {"integer_only": True, "io": "int8"}])
def test_a_mobile_network(tmp_path, options):
    keras.utils.set_random_seed(0)
    layers, image = keras.layers, keras.Input((12, 12, 3), name="image")
    x = layers.Conv2D(8, 3, strides=2, padding="same")(layers.Rescaling(2.0, -1.0)(image))
    x = layers.ReLU(6.0)(layers.BatchNormalization()(x))
    y = layers.DepthwiseConv2D(3, activation="swish")(layers.ZeroPadding2D()(x))
    x = layers.GlobalAveragePooling2D()(layers.MaxPooling2D()(x + layers.Conv2D(8, 1)(y)))
    network = keras.Model(image, layers.Dense(5)(x))
    samples = np.random.default_rng(0).random((32, 12, 12, 3), np.float32)

    small = nnopt.quantize(network, [{"image:0": samples}], **options)
    model = nnopt.compile(small)
    (given,), (result,) = model.inputs, model.outputs
    assert products(small) == [True] * 4
    if "io" in options:
        assert not float_ops(small)
        assert given.encoding.layout == "NHWC"
        got = result.dequantize(model(given.quantize(samples)))
    else:
        got = model(samples)
        nnopt.save(small, tmp_path / "small.onnx")
        assert products(nnopt.load(tmp_path / "small.onnx")) == [True] * 4
        assert_compiles_exactly(tmp_path / "small.onnx", {"image": samples}, levels=[0])
    assert snr(np.asarray(network(samples)), got) > 33
