"""Keras models, as TensorFlow's own converter writes them in each of its forms."""

import functools
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tflite_models import compiled, evaluated, layers_alone, litert
from toolchains import make, require_tools

import nnopt
from bench import keras_weights

# Inside the converter.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

INTEGER_FORMS = {"int8": tf.int8, "uint8 at the ends": tf.uint8, "floats at the ends": tf.float32}


def randomized(inputs, outputs):
    model = keras.Model(inputs, outputs)
    keras_weights.randomize(model)
    return model


def segmenter():
    image = layers.Input((16, 16, 3))
    skipped = layers.Conv2D(16, 3, padding="same", activation="relu6")(image)
    x = layers.Conv2D(32, 3, padding="same", dilation_rate=2)(layers.MaxPool2D()(skipped))
    x = layers.DepthwiseConv2D(3, padding="same", depth_multiplier=4, activation="hard_swish")(x)
    x = layers.Conv2DTranspose(16, 3, 2, "same", activation="swish")(x)
    x = layers.UpSampling2D(interpolation="bilinear")(layers.Concatenate()([x, x + skipped]))
    samples = np.random.default_rng(0).normal(size=(4, 16, 16, 3)).astype(np.float32)
    return randomized(image, layers.Conv2D(5, 1, activation="softmax")(x)), samples


def transformer():
    tokens = layers.Input((12,), dtype="int32")
    x = layers.Embedding(100, 64)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, "gelu")(x)))
    scores = layers.Dense(5)(layers.GlobalAveragePooling1D()(x))
    return randomized(tokens, scores), np.random.default_rng(0).integers(0, 100, (4, 12), np.int32)


def recurrent():
    steps = layers.Input((7, 32), batch_size=1)
    x = layers.Bidirectional(layers.LSTM(32, return_sequences=True))(steps)
    samples = np.random.default_rng(0).normal(size=(1, 7, 32)).astype(np.float32)
    return randomized(steps, layers.GRU(32)(x)), samples


def mobilenet_v2():
    return keras_weights.classifier("MobileNetV2", 224), keras_weights.random_images(4, 224, 1)


@functools.cache
def converted(build, form):
    """The file's bytes, and a batch of its inputs."""
    model, samples = build()
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [] if form == "float32" else [tf.lite.Optimize.DEFAULT]
    if form == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if form in INTEGER_FORMS:
        converter.representative_dataset = lambda: ([x[None]] for x in samples)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = INTEGER_FORMS[form]
    batch = samples[:2]
    if (ends := INTEGER_FORMS.get(form, tf.float32)) != tf.float32:
        codes = np.interp(batch, (batch.min(), batch.max()), (ends.min, ends.max))
        batch = codes.astype(ends.as_numpy_dtype)
    return converter.convert(), [batch]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def name_of(value):
    return getattr(value, "__name__", value)


@pytest.mark.parametrize(
    ("build", "form"),
    [
        slow(segmenter, "float16"),
        *(slow(build, "float32") for build in (transformer, recurrent)),
    ],
    ids=name_of,
)
def test_float_models_match(build, form):
    data, inputs = converted(build, form)
    (got,), (wanted,) = compiled(data, inputs), litert(data, inputs)
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("build", [segmenter, transformer], ids=name_of)
def test_each_layer_with_a_dynamic_range_matches(build):
    """From end to end, a rounding error would flip a code now and then."""
    for op, alone, inputs, outputs in layers_alone(*converted(build, "dynamic range")):
        for got, wanted in zip(evaluated(alone, inputs), outputs, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5, err_msg=op)


@pytest.mark.parametrize(
    ("build", "form"),
    [
        (segmenter, "uint8 at the ends"),
        slow(transformer, "floats at the ends"),
        slow(mobilenet_v2, "int8"),
    ],
    ids=name_of,
)
def test_integer_models_match_bit_for_bit(build, form):
    data, inputs = converted(build, form)
    (wanted,) = litert(data, inputs)
    assert np.unique(wanted).size > 5
    assert not np.array_equal(wanted[0], wanted[1])
    for run in (evaluated, compiled):
        np.testing.assert_array_equal(run(data, inputs)[0], wanted, strict=True)


@pytest.mark.slow
def test_each_layer_of_mobilenet_v2_matches():
    alone = list(layers_alone(*converted(mobilenet_v2, "int8")))
    assert sum("CONV" in op for op, *_ in alone) == 52
    for op, data, inputs, (wanted,) in alone:
        assert np.unique(wanted).size > 50
        np.testing.assert_array_equal(evaluated(data, inputs)[0], wanted, op, strict=True)


@pytest.mark.parametrize(
    ("build", "form"), [(segmenter, "uint8 at the ends"), slow(mobilenet_v2, "int8")], ids=name_of
)
def test_an_integer_model_runs_on_riscv_with_no_float(tmp_path, build, form):
    require_tools("riscv32")
    (tmp_path / "m.tflite").write_bytes(converted(build, form)[0])
    nnopt.build_c(tmp_path / "m.tflite", tmp_path / "out", target="riscv32", self_test=True)
    assert "self-test passed" in make(tmp_path / "out", "run")
    code = (tmp_path / "out" / "m.o").read_bytes()
    assert not re.search(rb"__(float|fix)\w+\0|__\w+[sd]f[23]\0", code)
