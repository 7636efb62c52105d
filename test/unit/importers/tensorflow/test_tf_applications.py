"""Whole Keras models against TensorFlow, with weights under which their outputs vary."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow_sources as forms
from keras import layers

import nnopt
from bench.keras_weights import classifier, random_images, randomize
from nnopt.verification.onnxruntime_peer import relative_error

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
LEAST_VARIATION = 0.05

SIZES = {
    "ConvNeXtTiny": 64,
    "DenseNet121": 64,
    "EfficientNetB0": 96,
    "EfficientNetV2B0": 96,
    "InceptionResNetV2": 139,
    "InceptionV3": 139,
    "MobileNet": 96,
    "MobileNetV2": 96,
    "MobileNetV3Small": 96,
    "NASNetMobile": 96,
    "ResNet50": 96,
    "ResNet50V2": 96,
    "VGG16": 32,
    "VGG19": 32,
    "Xception": 96,
}
"""The smallest of each family, and a side that leaves its last batch norm enough pixels."""


def check(name, compiled, model, pair):
    """`pair` is a batch of two."""
    expected = np.asarray(model(pair, training=False))
    variation, error = relative_error(*expected), relative_error(compiled(pair), expected)
    print(f"{name}: relative L2 error {error:.1e}; two inputs differ by {variation:.2f}")
    assert LEAST_VARIATION < variation < np.inf
    assert error < TOLERANCE


def test_every_family_is_here():
    functions = dict(inspect.getmembers(keras.applications, inspect.isfunction))
    assert {functions[x].__module__ for x in SIZES} == {x.__module__ for x in functions.values()}


@pytest.mark.parametrize("name", SIZES)
def test_applications(name):
    model = classifier(name, SIZES[name])
    check(name, nnopt.compile(model), model, random_images(2, SIZES[name], seed=1))


@pytest.fixture(scope="module")
def mobilenet():
    return classifier("MobileNetV2", SIZES["MobileNetV2"])


@pytest.mark.parametrize("form", forms.FORMS)
def test_mobilenet_from_every_form(mobilenet, form, tmp_path):
    compiled = nnopt.compile(form(mobilenet, tmp_path))
    check(form.__name__, compiled, mobilenet, random_images(2, SIZES["MobileNetV2"], seed=1))


def lstm(tokens):
    x = layers.Embedding(100, 32, mask_zero=True)(tokens)
    x = layers.Bidirectional(layers.LSTM(48, return_sequences=True))(x)
    return layers.Dense(10)(layers.LSTM(64)(x))


def transformer_block(tokens):
    x = layers.Embedding(100, 64)(tokens)
    attended = layers.MultiHeadAttention(4, 16)(x, x, use_causal_mask=True)
    x = layers.LayerNormalization()(x + attended)
    hidden = layers.Dense(256, activation="gelu")(x)
    return layers.LayerNormalization()(x + layers.Dense(64)(hidden))


@pytest.mark.parametrize("form", [forms.live_model, forms.saved_model])
@pytest.mark.parametrize("build", [lstm, transformer_block])
def test_sequence_models_of_any_length(build, form, tmp_path):
    tokens = keras.Input([None], dtype="int32")
    model = keras.Model(tokens, build(tokens))
    randomize(model)
    compiled, rng = nnopt.compile(form(model, tmp_path)), np.random.default_rng(0)
    for length in (7, 20):
        pair = rng.integers(1, 100, (2, length), np.int32)
        pair[1, -2:] = 0  # Padding.
        check(f"{build.__name__} of length {length}", compiled, model, pair)
