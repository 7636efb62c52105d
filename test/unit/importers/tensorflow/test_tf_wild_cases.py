"""TensorFlow, TFLite and Keras files as real tools write them, at every level.

A case returns a source, and the input and the expected output of each of its calls.
"""

import json

import h5py
import numpy as np
import pytest
import tflite_models as lite
from oracles import assert_same
from tensorflow_graph import built, tf

import nnopt
from nnopt.sources import Serialized

CASES = []


def case(build):
    CASES.append(build)
    return build


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def frozen(function, *calls):
    graph = built(lambda x: tf.identity(function(x), "y"), calls[0])
    return graph.definition, [(x, graph.expected({"x0": x})["y0"]) for x in calls]


def flatbuffer(*ops, calls):
    data = lite.packed(lite.model_of(lite.Graph(list(ops))))
    return Serialized(data), [(x, lite.litert(data, [x])[0]) for x in calls]


def stack_of(shape, *layers):
    model = tf.keras.Sequential([tf.keras.Input(shape), *layers])
    model.set_weights([normal(*weight.shape) / 2 for weight in model.weights])
    return model


@case
def tf_squeeze_after_where(folder):
    """Squeeze without axes turns the column of positions into a vector, or a scalar."""
    one_row = np.eye(80, 5, dtype=np.float32)
    return frozen(lambda x: tf.gather(x, tf.squeeze(tf.where(x[:, 0] > 0))), normal(80, 5), one_row)


@case
def tf_case_of_three_ranks(folder):
    """Each branch of a Case gives a tensor of another rank."""

    def function(x):
        number = tf.cast(tf.reduce_max(x), tf.int32)
        return tf.switch_case(number, [lambda: x[0], lambda: -x, lambda: x[None]])

    return frozen(function, *(np.linspace(0, top, 300, dtype=np.float32) for top in (0.5, 1.5, 9)))


@case
def tf_list_of_unequal_pieces(folder):
    """A loop writes each class's rows to a tensor array, whose elements so differ in length."""

    def function(x):
        def step(i, pieces):
            return i + 1, pieces.write(i, tf.boolean_mask(x, x[:, i] > 0))

        pieces = tf.TensorArray(tf.float32, 3, infer_shape=False, element_shape=[None, 3])
        return tf.while_loop(lambda i, _: i < 3, step, [0, pieces])[1].concat()

    return frozen(function, np.float32([[1, 2, -3], [4, -5, -6], [7, 8, 9], [-1, -2, -3]]))


@case
def tf_power_spectrum(folder):
    """An audio model squares the real and imaginary parts of an RFFT."""

    def function(x):
        spectrum = tf.signal.rfft(x)
        return tf.square(tf.math.real(spectrum)) + tf.square(tf.math.imag(spectrum))

    return frozen(function, normal(3, 16))


@case
def tflite_quantize_int16_to_int32(folder):
    """Requantizing int16 to int32 with a 256 times finer scale multiplies each value by 256."""
    x = np.array([[-32768, -700, -1, 0, 3, 1234, 32767]], np.int16)
    wide = lite.result(np.int32, 2.0**-18, shape=x.shape)
    return flatbuffer(lite.Op("QUANTIZE", [lite.given(x, 2.0**-10)], [wide]), calls=[x])


@case
def tflite_batch_one_given_three(folder):
    """LiteRT runs a file converted for a batch of one on any batch, after resizing its input."""
    operands = [lite.given(normal(1, 5)), lite.fixed(normal(2, 5)), None]
    scores, y = lite.result(shape=(1, 2)), lite.result(shape=(1, 2))
    return flatbuffer(
        lite.Op("FULLY_CONNECTED", operands, [scores], lite.options("FullyConnected")),
        lite.Op("SOFTMAX", [scores], [y], lite.options("Softmax", beta=1.0)),
        calls=[normal(3, 5), normal(1, 5)],
    )


@case
def keras2_depthwise_groups(folder):
    """Keras 2 wrote groups=1 for every depthwise convolution, as in each MobileNet."""
    model, x = stack_of((5, 5, 3), tf.keras.layers.DepthwiseConv2D(3)), normal(2, 5, 5, 3)
    model.save(path := folder / "model.h5")
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][-1]["config"]["groups"] = 1
        file.attrs["model_config"] = json.dumps(config)
    return path, [(x, np.asarray(model(x)))]


@case
def keras_tagger_open_length(folder):
    """Keras traces TimeDistributed wrongly when the time axis is dynamic."""
    layers, x = tf.keras.layers, normal(2, 5, 3)
    tags = layers.TimeDistributed(layers.Dense(2))
    model = stack_of((None, 3), layers.LSTM(4, return_sequences=True), tags)
    model.save(path := folder / "model.keras")
    return path, [(x, np.asarray(model(x)))]


def test_every_case_of_a_live_model_has_the_weights_that_it_was_compiled_with():
    scale = tf.Variable(2.0)

    @tf.function(input_signature=[tf.TensorSpec([3])])
    def positives(x):
        return scale * tf.squeeze(tf.boolean_mask(x, x > 0))

    model = nnopt.compile(positives, 1)
    scale.assign(3.0)
    assert (model([1, -1, 2]).tolist(), model([-1, -1, 2]).tolist()) == ([2, 4], 4)


@pytest.fixture(scope="module", params=CASES, ids=lambda build: build.__name__)
def prepared(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("case"))


@pytest.mark.parametrize("level", range(4), ids="O{}".format)
def test_compiled(prepared, level):
    source, calls = prepared
    model = nnopt.compile(source, level)
    for x, expected in calls:
        assert_same({"y": model(x)}, {"y": expected})
