"""`.h5` files as Keras 2 wrote them. The tests write that format, and compute with NumPy."""

import json
import zipfile

import h5py
import numpy as np
import pytest
from oracles import assert_same
from tensorflow_graph import tf

import nnopt

RNG = np.random.default_rng(2)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def layer(kind, name, *calls, **settings):
    """A call is the name of the layer that it reads, or a node as the file has it."""
    nodes = [[[x, 0, 0, {}]] if isinstance(x, str) else x for x in calls]
    config = {"name": name, "trainable": True, "dtype": "float32", **settings}
    return {"class_name": kind, "name": name, "config": config, "inbound_nodes": nodes}


def given(name, *shape):
    return layer("InputLayer", name, batch_input_shape=[None, *shape], sparse=False, ragged=False)


def functional(*layers, name="model", calls=(), outputs=None):
    inputs = [[x["name"], 0, 0] for x in layers if x["class_name"] == "InputLayer"]
    ends = {"input_layers": inputs, "output_layers": outputs or [[layers[-1]["name"], 0, 0]]}
    return layer("Functional", name, *calls, layers=list(layers), **ends)


def sequential(*layers):
    return {"class_name": "Sequential", "config": {"name": "stack", "layers": list(layers)}}


@pytest.fixture
def saved(tmp_path):
    def save(config, weights=None):
        with h5py.File(path := tmp_path / "model.h5", "w") as file:
            file.attrs.update(model_config=json.dumps(config), keras_version="2.12.0")
            for name, arrays in (weights or {}).items():
                group = file.create_group(f"model_weights/{name}")
                group.attrs["weight_names"] = [f"{name}/w{n}:0" for n in range(len(arrays))]
                group.update(dict(zip(group.attrs["weight_names"], arrays, strict=True)))
        return path

    return save


def test_a_mobilenet_block(saved):
    x, taps, norm = normal(2, 4, 4, 3), normal(1, 1, 3, 1), abs(normal(4, 3))
    initializer = {"class_name": "VarianceScaling", "config": {"dtype": "float32"}}
    config = sequential(
        layer(
            "DepthwiseConv2D",
            "block/conv",
            batch_input_shape=[None, 4, 4, 3],
            kernel_size=[1, 1],
            use_bias=False,
            groups=1,
            kernel_initializer=initializer,
        ),
        layer("BatchNormalization", "norm", axis=[3], epsilon=0.5),
        layer("ReLU", "y", max_value={"type": "ndarray", "value": 1.0}),
    )
    path = saved(config, {"block/conv": [taps], "norm": norm})
    normed = (x * taps[..., 0] - norm[2]) / np.sqrt(norm[3] + 0.5) * norm[0] + norm[1]
    assert_same(nnopt.evaluate(path, {"block/conv_input": x}), {"y": normed.clip(0, 1)})
    chosen = nnopt.load(path, outputs=["norm"])
    assert_same(nnopt.evaluate(chosen, {"block/conv_input": x}), {"norm": normed})


def test_settings_keep_the_meaning_that_they_had(saved):
    x = normal(2, 3, 4) * 3
    curve = layer("Activation", "curve", "x", activation="hard_sigmoid")
    path = saved(functional(given("x", 3, 4), curve, layer("Softmax", "y", "curve", axis=[1, 2])))
    powers = np.exp((x * 0.2 + 0.5).clip(0, 1))
    assert_same(nnopt.evaluate(path, {"x": x}), {"y": powers / powers.sum((1, 2), keepdims=True)})


def test_a_nested_model_used_twice_stores_its_frozen_weights_last(saved):
    x, frozen, trained = normal(2, 3), normal(3, 3), normal(3, 3)
    base = functional(
        given("inner", 3),
        layer("Dense", "first", "inner", units=3, use_bias=False, trainable=False),
        layer("Dense", "second", "first", units=3, use_bias=False),
        name="base",
        calls=["x", [["base", 1, 0, {"training": False}]]],
    )
    config = functional(given("x", 3), base, outputs=[["base", 2, 0]])
    got = nnopt.evaluate(saved(config, {"base": [trained, frozen]}), {"x": x})
    assert_same(got, {"base": x @ frozen @ trained @ frozen @ trained})


def test_calls_of_tensorflow_functions(saved):
    x, rows = normal(2, 3, 4), {"start": 1, "stop": None, "step": None}
    spec = {"class_name": "__tuple__", "items": [{"class_name": "__ellipsis__"}, rows]}
    node = {"name": "half", "op": "Mul", "attr": {"T": {"type": "DT_FLOAT"}}}
    config = functional(
        given("x", 3, 4),
        layer(
            "TFOpLambda", "a", ["_CONSTANT_VALUE", -1, 1.0, {"y": ["x", 0, 0]}], function="subtract"
        ),
        layer(
            "SlicingOpLambda",
            "b",
            ["a", 0, 0, {"slice_spec": spec}],
            function="__operators__.getitem",
        ),
        layer("TensorFlowOpLayer", "y", "b", node_def=node, constants={"1": 0.5}),
    )
    assert_same(nnopt.evaluate(saved(config), {"x": x}), {"y": (1 - x)[..., 1:] / 2})


def test_a_mask_passes_a_recurrent_layer_and_a_sum(saved):
    x, cell = normal(1, 4, 2), [np.eye(2, dtype="f"), np.zeros((2, 2), "f")]
    x[0, 2] = 0
    settings = {"units": 2, "use_bias": False, "return_sequences": True, "time_major": False}
    config = functional(
        given("x", 4, 2),
        layer("Masking", "masked", "x"),
        layer("SimpleRNN", "steps", "masked", **settings),
        layer("Add", "sum", [["steps", 0, 0, {}], ["x", 0, 0, {}]]),
        layer("GlobalAveragePooling1D", "y", "sum"),
    )
    got = nnopt.evaluate(saved(config, {"steps": cell}), {"x": x})
    assert_same(got, {"y": (np.tanh(x) + x)[:, [0, 1, 3]].mean(1)})


def test_every_layer_that_cannot_be_made_is_named(saved):
    config = functional(
        given("x", 3, 4),
        layer("LocallyConnected1D", "local", "x"),
        layer("LSTM", "steps", "local", units=2, time_major=True),
        layer("TFOpLambda", "y", ["steps", 0, 0, {}], function="io.read_file"),
    )
    causes = r"'local'.*no such class.*'steps'.*time_major.*tf\.io\.read_file.*export a SavedModel"
    with pytest.raises(nnopt.UnsupportedError, match=causes):
        nnopt.load(saved(config))


def test_weights_must_fit_their_layer(saved):
    config = functional(given("x", 3), layer("Dense", "y", "x", units=2))
    with pytest.raises(nnopt.ModelError, match="do not fit the layer 'y'"):
        nnopt.load(saved(config, {"y": [normal(3, 2)]}))


@pytest.mark.parametrize("level", range(4))
def test_a_newer_file_may_keep_a_setting_of_keras_2(tmp_path, level):
    layers, x = tf.keras.layers, normal(2, 5, 5, 3)
    model = tf.keras.Sequential(
        [layers.Input((5, 5, 3), name="x"), layers.DepthwiseConv2D(3, name="y")]
    )
    model.save(path := tmp_path / "model.h5")
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][1]["config"]["groups"] = 1
        file.attrs["model_config"] = json.dumps(config)
    before = path.read_bytes()
    assert_same(nnopt.compile(path, level).run({"x": x}), {"y": np.asarray(model(x))})
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([layer("Activation", "y", activation="hard_sigmoid")], "hard_sigmoid"),
        ([layer("Masking", "m"), layer("LSTM", "y", units=2, return_sequences=True)], "a mask"),
    ],
)
def test_an_archive_that_keras_3_would_misread_is_refused(layers, cause, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "model.keras", "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
        archive.writestr("config.json", json.dumps(sequential(given("x", 3, 2), *layers)))
    with pytest.raises(nnopt.UnsupportedError, match=f"another meaning to {cause}"):
        nnopt.load(path)
