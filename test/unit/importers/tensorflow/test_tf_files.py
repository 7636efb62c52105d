"""TensorFlow's files on the command line: faults, noise and the compile cache."""

import json
import re
import shutil
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow_sources as forms
from processes import run_python
from tensorflow_graph import built, tf

import nnopt
from nnopt.cache import compiler_version

ROWS = np.random.default_rng(0).normal(size=(2, 3)).astype(np.float32)
RUN = "import sys; from nnopt.cli.main import main; status = main(sys.argv[1:])"


def ending_in(layer):
    return keras.Sequential([keras.Input([3], name="x"), layer])


@pytest.fixture(scope="module")
def model():
    return ending_in(keras.layers.Dense(16, name="y"))


@pytest.fixture
def fails(cli):
    def check(source, cause):
        (error,) = cli(Path(source).absolute().relative_to(Path.cwd()), status=1).err.splitlines()
        assert re.match(f"error: .*{cause}", error), error
        assert len(error) < 320

    return check


@pytest.mark.parametrize("part", ["", "step-1", "step-1.index", "checkpoint", "step-1.data*"])
def test_a_checkpoint(fails, tmp_path, part):
    tf.train.Checkpoint(weight=tf.Variable(1.0)).save(tmp_path / "training/step")
    source = next(tmp_path.glob(f"training/{part}"), f"training/{part}")
    fails(source, "checkpoint, which holds weights but no graph.*export")


def test_weights_without_a_model(fails, model):
    model.save_weights("only.weights.h5")
    fails("only.weights.h5", "weights but no model.*load_weights")


@pytest.mark.parametrize("form", [forms.saved_model, forms.saved_model_1])
def test_a_saved_model_with_parts_missing(fails, model, form, tmp_path):
    folder = form(model, tmp_path)
    (data,) = folder.glob("variables/*.data*")
    data.write_bytes(data.read_bytes()[:20])
    fails(folder, "incomplete or damaged")
    shutil.rmtree(folder / "variables")
    fails(folder, "lacks its weights.*copy the whole folder")
    fails((folder / "saved_model.pb").rename("renamed.pb"), "graph of a SavedModel")


def test_a_saved_model_with_no_signature(fails):
    tf.saved_model.save(tf.Module(), "bare")
    fails("bare", "no signatures; save it again")


@pytest.mark.parametrize(
    "form",
    [
        forms.binary_graph,
        forms.text_graph,
        forms.saved_model_file,
        forms.keras_file,
        forms.hdf5_file,
    ],
)
def test_damaged_files(fails, model, form, tmp_path):
    path = form(model, tmp_path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    fails(path, "truncated or damaged")
    path.write_bytes(np.random.default_rng(0).bytes(500))
    fails(path, "truncated or damaged")


def test_tensorflow_lite(fails):
    Path("model.bin").write_bytes(b"\x1c\0\0\0TFL3" + bytes(8))
    fails("model.bin", "model.bin is truncated or damaged")


@pytest.mark.parametrize("form", [forms.keras_file, forms.hdf5_file])
def test_a_lambda_layer_runs_only_when_it_is_live(fails, form, tmp_path):
    live = ending_in(keras.layers.Lambda(lambda x: -x, output_shape=(3,), name="minus"))
    fails(form(live, tmp_path), "Python code in the Lambda layer 'minus'.*safe mode")
    np.testing.assert_array_equal(nnopt.evaluate(live, {"x": ROWS})["minus"], -ROWS)


def test_a_lambda_layer_as_keras_2_wrote_it(fails):
    layer = {"name": "old", "function": ["", None, None], "function_type": "lambda"}
    with h5py.File("old.h5", "w") as file:
        file.attrs["model_config"] = json.dumps({"class_name": "Lambda", "config": layer})
    fails("old.h5", "Python code in the Lambda layer 'old'")


def test_an_unknown_layer(fails, tmp_path):
    class Mystery(keras.layers.Layer):
        def call(self, x):
            return -x

    fails(forms.keras_file(ending_in(Mystery()), tmp_path), "Mystery.*load it yourself")


def test_without_tensorflow(model, tmp_path):
    script = f"import sys; sys.modules['tensorflow'] = None; {RUN}; sys.exit(status)"
    done = run_python("-c", script, forms.keras_file(model, tmp_path))
    (error,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert "nnopt[tensorflow]" in error
    assert 'pip install ".[tensorflow]"' in error


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line(cli):
    def normalize(x):
        return tf.compat.v1.nn.fused_batch_norm(x, np.ones(3, "f"), np.ones(3, "f"), name="norm")[0]

    graph = built(normalize, ROWS.reshape(2, 1, 1, 3)).definition
    (node,) = [node for node in graph.node if node.name == "norm"]
    node.attr["is_training"].b = False  # Its statistics stay empty.
    (line,) = cli(tf.io.write_graph(graph, ".", "m.pb", as_text=False)).err.splitlines()
    assert re.match("warning: .*'norm'", line)


class TestCache:
    @pytest.fixture(autouse=True)
    def entries(self, tmp_path, monkeypatch):
        monkeypatch.setenv("NNOPT_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.delenv("NNOPT_CACHE_SIZE")

    def test_a_miss_is_quiet_and_a_hit_needs_no_tensorflow(self, model, tmp_path, monkeypatch):
        monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
        monkeypatch.setenv("KERAS_BACKEND", "jax")
        np.save(tmp_path / "x.npy", ROWS)
        script = f"{RUN}; print(status, 'tensorflow' in sys.modules)"
        command = ("-c", script, "run", forms.keras_file(model, tmp_path), "-i", tmp_path / "x.npy")
        cold, warm = run_python(*command), run_python(*command)
        assert (cold.stderr, warm.stderr) == ("", "")
        assert cold.stdout.endswith("\n0 True\n")
        assert warm.stdout == cold.stdout.replace("True", "False")

    def test_the_key_covers_variables_and_the_signature(self, tmp_path, monkeypatch):
        module, spec, folder = tf.Module(), [tf.TensorSpec([2, 3])], tmp_path / "saved"
        module.weight = tf.Variable(2.0)
        signatures = {
            "times": tf.function(lambda x: x * module.weight, spec),
            "plus": tf.function(lambda x: x + module.weight, spec),
        }

        def check(weight):
            for name, expected in (("times", ROWS * weight), ("plus", ROWS + weight)):
                compiled = nnopt.compile(folder, 0, signature=name)
                np.testing.assert_array_equal(compiled(ROWS), expected)

        tf.saved_model.save(module, folder, signatures)
        check(2)
        module.weight.assign(5.0)
        tf.saved_model.save(module, tmp_path / "retrained", signatures)
        shutil.copytree(tmp_path / "retrained/variables", folder / "variables", dirs_exist_ok=True)
        check(5)
        with monkeypatch.context() as patch:
            patch.setattr("nnopt.compilation.steps.read", None)
            check(5)
        shutil.rmtree(folder / "variables")
        with pytest.raises(nnopt.ModelError, match="lacks its weights"):
            check(5)

    def test_the_key_covers_the_versions(self):
        versions = compiler_version._package_versions()
        assert f"keras {keras.__version__}" in versions
        assert any(re.fullmatch(rf"tensorflow\w* {tf.__version__}", x or "") for x in versions)

    def test_a_file_with_a_custom_layer_is_not_cached(self, tmp_path):
        class Scaled(keras.layers.Layer):
            factor = 2

            def call(self, x):
                return x * self.factor

        path = forms.keras_file(ending_in(Scaled()), tmp_path)
        with keras.saving.custom_object_scope({"Scaled": Scaled}):
            for Scaled.factor in (2, 3):
                np.testing.assert_array_equal(nnopt.compile(path, 0)(ROWS), ROWS * Scaled.factor)
