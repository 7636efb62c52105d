"""Every form of a TensorFlow model gives what TensorFlow gives, under the source's own names."""

import pickle
import shutil

import keras
import numpy as np
import pytest
import tensorflow_sources as forms
from keras import layers
from tensorflow_graph import built, tf

import nnopt

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.normal(size=(2, 6, 5, 3)).astype(np.float32)
ROWS = RANDOM.normal(size=(2, 3)).astype(np.float32)

OUTPUT_NAMES = {
    forms.binary_graph: "Identity",
    forms.text_graph: "Identity",
    forms.graph_def: "Identity",
    forms.saved_model: "output_0",
    forms.saved_model_file: "output_0",
    forms.concrete_function: "output_0",
}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=1e-4, atol=1e-5, strict=True)


def names_of(specs):
    return [spec.name for spec in specs]


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    image = keras.Input(IMAGE.shape[1:], name="image")
    features = layers.Conv2D(4, 3, activation="relu", name="features")(image)
    return keras.Model(image, layers.Dense(2, name="scores")(layers.Dropout(0.5)(features)))


@pytest.mark.parametrize("form", forms.FORMS)
def test_every_form(model, form, tmp_path):
    source, name = form(model, tmp_path), OUTPUT_NAMES.get(form, "scores")
    compiled = nnopt.compile(source, opt_level=1)
    assert (names_of(compiled.inputs), names_of(compiled.outputs)) == (["image"], [name])
    assert_close(compiled(IMAGE), model(IMAGE))
    assert_close(nnopt.evaluate(source, {"image:0": IMAGE})[f"{name}:0"], model(IMAGE))


@pytest.mark.parametrize(
    "form", [forms.binary_graph, forms.text_graph, forms.keras_file, forms.hdf5_file]
)
@pytest.mark.parametrize("name", ["model", "model.onnx"])
def test_the_content_tells_the_format(model, form, name, tmp_path):
    path = form(model, tmp_path).rename(tmp_path / name)
    (result,) = nnopt.evaluate(path, {"image": IMAGE}).values()
    assert_close(result, model(IMAGE))


def test_a_frozen_graph_called_saved_model(model, tmp_path):
    forms.binary_graph(model, tmp_path).rename(tmp_path / "saved_model.pb")
    assert_close(nnopt.evaluate(tmp_path, {"image": IMAGE})["Identity"], model(IMAGE))


@pytest.mark.parametrize("form", [forms.graph_def, forms.live_model])
@pytest.mark.parametrize("ending", ["", ":0"])
def test_names_with_and_without_the_port(model, form, ending):
    output = OUTPUT_NAMES.get(form, "scores")
    shapes = {f"image{ending}": IMAGE.shape}
    compiled = nnopt.compile(form(model), 0, shapes=shapes, outputs=[f"{output}{ending}"])
    assert compiled.inputs[0].shape == IMAGE.shape
    results = compiled.run({f"image{ending}": IMAGE})
    assert_close(results[output], model(IMAGE))
    assert results[output] is results[f"{output}:0"]
    with pytest.raises(KeyError):
        results[f"{output}:1"]
    with pytest.raises(nnopt.InputError, match="'image' was given twice"):
        compiled.run({"image": IMAGE, "image:0": IMAGE})


def test_a_layer_as_an_output(model):
    module = nnopt.load(model, outputs=["scores", "features"])
    results = nnopt.evaluate(module, {"image": IMAGE})
    assert list(results) == ["scores", "features"]
    assert_close(results["features"], model.get_layer("features")(IMAGE))
    assert_close(results["scores"], model(IMAGE))


def test_keras_lists_keep_their_order_and_dicts_their_keys():
    z, a = keras.Input([3], name="Z"), keras.Input([3], name="a")
    outputs = [layers.Subtract(name="minus")([z, a]), layers.Add(name="both")([z, a])]
    listed = nnopt.compile(keras.Model([z, a], outputs), 0)
    assert (names_of(listed.inputs), names_of(listed.outputs)) == (["Z", "a"], ["minus", "both"])
    assert_close(listed(ROWS, 3 * ROWS)[0], -2 * ROWS)

    keyed = keras.Model({"Z": z, "a": a}, {"y": outputs[0], "x": outputs[1]})
    results = nnopt.evaluate(keyed, {"Z": ROWS, "a": 3 * ROWS})
    assert_close(results["y"], -2 * ROWS)
    assert_close(results["x"], 4 * ROWS)


def test_sequential_and_subclassed_models():
    class Doubled(keras.Model):
        def call(self, x):
            return {"twice": 2 * x}

    sequential = keras.Sequential([keras.Input([3]), layers.Dense(2, name="last")])
    assert_close(
        nnopt.evaluate(sequential, {sequential.inputs[0].name: ROWS})["last"], sequential(ROWS)
    )
    doubled = Doubled()
    with pytest.raises(nnopt.UnsupportedError, match="does not declare its inputs"):
        nnopt.load(doubled)
    doubled(ROWS[:1])
    assert_close(nnopt.evaluate(doubled, {"input": ROWS})["twice"], 2 * ROWS)


def test_a_function_must_know_its_inputs():
    def scale(x, by):
        return x * by, -x

    spec = tf.TensorSpec([None, 3])
    results = nnopt.evaluate(tf.function(scale, [spec, spec]), {"x": ROWS, "by": ROWS + 1})
    assert_close(results["output_0"], ROWS * (ROWS + 1))
    assert_close(results["output_1"], -ROWS)
    with pytest.raises(nnopt.UsageError, match="get_concrete_function"):
        nnopt.load(tf.function(scale))


def test_a_graph_of_unknown_rank_compiles_for_each_case():
    graph = built(tf.reduce_sum, ROWS, np.int32(0), shapes=[None, ()]).definition
    compiled = nnopt.compile(graph, 0)
    with pytest.raises(nnopt.UnsupportedError, match="no declared rank; give it with --shape"):
        nnopt.load(graph)
    graph.Clear()
    for data, axis in ((ROWS, 0), (ROWS, 1), (IMAGE, 1)):
        assert_close(compiled.run({"x0:0": data, "x1": axis})["Sum:0"], data.sum(axis))


def test_a_variable_may_be_assigned_only_if_no_output_reads_it():
    total, spec = tf.Variable(0.0), [tf.TensorSpec([2, 3])]

    def logged(x):
        total.assign_add(tf.reduce_sum(x))
        return -x

    assert_close(nnopt.evaluate(tf.function(logged, spec), {"x": ROWS})["output_0"], -ROWS)
    with pytest.raises(nnopt.UnsupportedError, match="changes a variable"):
        nnopt.load(tf.function(lambda x: logged(x) + total, spec))


@pytest.mark.parametrize(
    "update",
    [
        lambda v, x: v[0].assign(x[0]),
        lambda v, x: v.scatter_nd_add([[0]], x[:1]),
        lambda v, x: tf.raw_ops.ResourceApplyGradientDescent(var=v.handle, alpha=1.0, delta=x),
    ],
)
def test_no_kind_of_update_to_a_variable_is_dropped(update):
    v = tf.Variable([1.0, 2.0])
    with pytest.raises(nnopt.UnsupportedError, match="changes a variable"):
        nnopt.load(tf.function(lambda x: (v + x, update(v, x))[0], [tf.TensorSpec([2])]))


def frozen_with(update, use_resource, kept=()):
    """`y = x + v` after `update(v, x)`, frozen as TensorFlow 1 does it."""
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, [2], name="x")
        v = v1.Variable([1.0, 2.0], name="v", use_resource=use_resource)
        with tf.control_dependencies(update(v, x)):
            tf.add(x, v, name="y")
        session.run(v.initializer)
        return v1.graph_util.convert_variables_to_constants(
            session, graph.as_graph_def(), ["y", *kept]
        )


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize(
    "update", [lambda v, x: [v.assign(x * 2)], lambda v, x: [v.assign_add([1.0, 1.0])]]
)
def test_a_frozen_graph_that_still_updates_a_variable_is_refused(update, use_resource):
    with pytest.raises(nnopt.UnsupportedError, match="changes a variable"):
        nnopt.load(frozen_with(update, use_resource))


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_frozen_graph_may_hold_its_initializers_and_training_steps(use_resource):
    def train(v, x):
        tf.group(v.assign_sub(x), name="train")
        return []

    graph = frozen_with(train, use_resource, kept=["train", "v/Assign"])
    assert nnopt.evaluate(nnopt.load(graph, outputs=["y"]), {"x": [1, 1]})["y"].tolist() == [2, 3]


def test_a_stateful_keras_layer_is_refused_with_a_way_out():
    layers = [keras.Input((2, 3), batch_size=1), keras.layers.SimpleRNN(4, stateful=True)]
    with pytest.raises(nnopt.UnsupportedError, match="pair them with state="):
        nnopt.load(keras.Sequential(layers))


@pytest.fixture(scope="module")
def two_signatures(tmp_path_factory):
    folder, module, spec = tmp_path_factory.mktemp("saved"), tf.Module(), tf.TensorSpec([None, 3])
    module.weight = tf.Variable([1.0, 2.0, 3.0])
    scale = tf.function(lambda x: {"product": x * module.weight}, [spec])
    shift = tf.function(lambda y, X: {"z": y - X + module.weight, "a": X}, [spec, spec])
    tf.saved_model.save(module, folder, {"scale": scale, "shift": shift})
    return folder


def test_signatures(two_signatures):
    results = nnopt.evaluate(two_signatures, {"y": ROWS, "X": 3 * ROWS}, signature="shift")
    assert_close(results["z"], np.float32([1, 2, 3]) - 2 * ROWS)
    assert_close(results["a"], 3 * ROWS)
    for signature, problem in ((None, "several signatures"), ("sift", "no signature 'sift'")):
        with pytest.raises(nnopt.UsageError, match=f"{problem}; choose one of 'scale', 'shift'"):
            nnopt.load(two_signatures, signature=signature)


def test_only_a_saved_model_has_signatures(model):
    with pytest.raises(nnopt.UsageError, match="only a SavedModel"):
        nnopt.load(model, signature="serve")


def test_the_commands(cli, two_signatures):
    chosen = (two_signatures, "--signature", "scale")
    np.savez("in.npz", **{"x:0": ROWS})
    assert cli("run", *chosen, "-i", "in.npz", "-o", "out.npz").err == ""
    assert_close(np.load("out.npz")["product"], ROWS * np.float32([1, 2, 3]))
    cli(*chosen, "--shape", "x:0=2x3", "-o", "saved.mlir")
    cli("run", "saved.mlir", "--outputs", "product:0", "-i", "in.npz", "-o", "again.npz")
    assert_close(np.load("again.npz")["product:0"], ROWS * np.float32([1, 2, 3]))


def test_bench_against_tensorflow(cli, two_signatures, monkeypatch):
    monkeypatch.setattr("nnopt.cli.commands.bench.BENCH_ROUNDS", 2)
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "")  # So that it is put back.
    shown = cli("bench", two_signatures, "--signature", "scale", "--against", "tensorflow").out
    assert "relative L2 error against tensorflow: 0.0e+00" in shown
    assert "times tensorflow's speed" in shown


def test_a_session_takes_a_tensorflow_file(model, tmp_path):
    session = nnopt.InferenceSession(forms.keras_file(model, tmp_path))
    assert names_of(session.get_inputs()) == ["image"]
    assert_close(session.run(["scores:0"], {"image:0": IMAGE})[0], model(IMAGE))


def test_a_training_batch_norm_may_update_its_moving_statistics():
    mean, variance = tf.Variable(tf.zeros(3)), tf.Variable(tf.ones(3))

    @tf.function(input_signature=[tf.TensorSpec([2, 4, 5, 3])])
    def function(x):
        y, *moved = tf.compat.v1.nn.fused_batch_norm(
            x, [1.0, -2, 3], [0.0, 1, 0], mean, variance, exponential_avg_factor=0.1
        )
        mean.assign(moved[0])
        variance.assign(moved[1])
        return y

    x = np.random.default_rng(0).standard_normal((2, 4, 5, 3), np.float32)
    results = nnopt.compile(function).run({"x": x})
    assert "output_0:0" in results and "output_0:1" not in results
    np.testing.assert_allclose(results.get("output_0:0"), function(x), atol=1e-5)


@pytest.mark.parametrize("form", [forms.saved_model, forms.saved_model_1, forms.hdf5_file])
def test_a_folder_whose_name_is_not_utf8(model, form, tmp_path):
    (tmp_path / "plain").mkdir()
    name = form(model, tmp_path / "plain").name
    source = (tmp_path / "plain").rename(tmp_path / "caf\udce9") / name
    assert_close(nnopt.compile(source, 0)(IMAGE), model(IMAGE))


def test_a_saved_model_that_compiles_for_each_case_outlives_its_folder(tmp_path):
    module = tf.Module()
    module.scale = tf.Variable(3.0)
    scaled = tf.function(lambda x: x * module.scale, [tf.TensorSpec(None)], autograph=False)
    tf.saved_model.save(module, tmp_path / "saved", scaled)
    compiled = nnopt.compile(tmp_path / "saved", 0)
    shutil.rmtree(tmp_path / "saved")
    for again in (compiled, compiled.with_timers(), pickle.loads(pickle.dumps(compiled))):
        assert_close(again(ROWS), 3 * ROWS)


def test_only_random_ops_with_a_seed_repeat():
    draw = tf.raw_ops.RandomUniform
    function = tf.function(
        lambda: [draw(shape=[8], dtype=tf.float32, seed=seed) for seed in (0, 7)], autograph=False
    ).get_concrete_function()
    first, second = (nnopt.compile(function, 0)() for _ in range(2))
    assert [np.array_equal(*pair) for pair in zip(first, second, strict=True)] == [False, True]
