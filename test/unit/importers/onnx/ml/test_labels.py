"""Strings and ZipMap, through every way of running, storing and exporting a model."""

import pickle
import subprocess

import numpy as np
import onnx
import pytest
from ml_models import assert_like, expected_of, model_of, node, one_node, random_trees, rows_on_grid
from onnx import helper
from oracles import read_npz

import nnopt

CLASSES = ["pear", 'a "ripe" äpple', "fig"]
X = rows_on_grid(9, 3).astype(np.float32)
COLOURS = np.array([["red"], ["green"], ["mauve"]] * 3, object)


def classifier(with_colours=True):
    """Trees on numbers and on a one-hot colour give a label and a map of probabilities."""
    feeds = {"x": X, "colour": COLOURS} if with_colours else {"x": X}
    trees = random_trees("class", 11, 5, lambda rng, _: dict(enumerate(rng.random(3))))
    nodes = [
        node("OneHotEncoder", ["colour"], ["hot"], cats_strings=["green", "red"]),
        helper.make_node("Flatten", ["hot"], ["flat"]),
    ]
    nodes = nodes if with_colours else [helper.make_node("Neg", ["x"], ["flat"])]
    nodes += [
        helper.make_node("Concat", ["flat", "x"], ["features"], axis=1),
        node(
            "TreeEnsembleClassifier",
            ["features"],
            ["label", "scores"],
            classlabels_strings=CLASSES,
            post_transform="SOFTMAX",
            **trees,
        ),
        node("ZipMap", ["scores"], ["chances"], classlabels_strings=CLASSES),
    ]
    model = model_of(nodes, feeds, ["label", "chances"])
    return model, feeds, expected_of(model, feeds)


MODEL, FEEDS, EXPECTED = classifier()


@pytest.fixture(scope="module")
def compiled():
    return nnopt.compile(MODEL)


@pytest.fixture
def files(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=X, colour=COLOURS.astype(str))


def test_a_compiled_model_and_the_reference_give_what_onnxruntime_gives(compiled):
    assert [x.dtype for x in (*compiled.inputs, *compiled.outputs)] == ["f", object, object, "f"]
    assert_like(compiled.run(FEEDS), EXPECTED)
    assert_like(nnopt.evaluate(MODEL, FEEDS), EXPECTED)
    labels, chances = compiled(X[:0], COLOURS[:0])
    assert (labels.shape, chances) == ((0,), [])


def test_strings_may_come_in_any_container(compiled):
    for colours in (COLOURS.tolist(), COLOURS.astype(str), COLOURS.astype(bytes)):
        assert_like(compiled(X, colours), EXPECTED)
    with pytest.raises(nnopt.InputError, match="input 'colour' takes strings, but was given int64"):
        compiled(X, np.zeros((9, 1), np.int64))


def test_labels_last_through_files_pickles_and_the_cache(compiled, tmp_path, monkeypatch):
    compiled.save(tmp_path / "m.nnx")
    assert_like(nnopt.load_compiled(tmp_path / "m.nnx").run(FEEDS), EXPECTED)
    assert_like(pickle.loads(pickle.dumps(compiled)).run(FEEDS), EXPECTED)
    assert_like(nnopt.compile(tmp_path / "m.nnx", outputs=["chances"]).run(FEEDS), EXPECTED[1:])
    nnopt.save(nnopt.load(MODEL), tmp_path / "m.mlir")
    monkeypatch.setenv("NNOPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NNOPT_CACHE_SIZE", "")
    for _ in range(2):
        assert_like(nnopt.compile(tmp_path / "m.mlir").run(FEEDS), EXPECTED)


def test_the_scores_before_the_zip_map_are_a_matrix():
    scores = nnopt.compile(MODEL, outputs=["scores"]).run(FEEDS)["scores"]
    np.testing.assert_allclose(scores, [[row[x] for x in CLASSES] for row in EXPECTED[1]], 1e-5)


def test_a_session_describes_strings_and_maps():
    session = nnopt.InferenceSession(MODEL.SerializeToString())
    assert [x.type for x in (*session.get_inputs(), *session.get_outputs())] == [
        *("tensor(float)", "tensor(string)"),
        *("tensor(string)", "seq(map(string,tensor(float)))"),
    ]
    assert_like(session.run(["chances"], FEEDS), EXPECTED[1:])


def test_the_command_line_saves_plain_arrays_and_verifies_against_them(cli, files):
    assert "fig" in cli("run", "m.onnx", "-i", "in.npz", "-o", "out.npz").out
    saved = read_npz("out.npz")
    assert (saved["label"].tolist(), [*saved["chances.keys"]]) == ([*EXPECTED[0]], sorted(CLASSES))
    np.testing.assert_allclose(saved["chances"][:, 1], [x["fig"] for x in EXPECTED[1]], 1e-5)
    for against in ("onnxruntime", "out.npz"):
        cli("verify", "m.onnx", "-i", "in.npz", "--against", against)


def test_verify_notices_a_wrong_label():
    assert not nnopt.verify(MODEL, FEEDS, against={"label": EXPECTED[0][::-1]})["ok"]


def test_strings_that_the_model_has_never_seen_are_moved_and_compared():
    feeds = {"a": np.array(["x", "y", "known"], object), "b": np.array(["x", "z", "y"], object)}
    nodes = [
        helper.make_node("Constant", [], ["word"], value_strings=["known"]),
        helper.make_node("Equal", ["a", "b"], ["same"]),
        helper.make_node("Where", ["same", "word", "b"], ["chosen"]),
    ]
    same, chosen = nnopt.compile(model_of(nodes, feeds, ["same", "chosen"]))(**feeds)
    assert (same.tolist(), chosen.tolist()) == ([True, False, False], ["known", "z", "y"])


@pytest.mark.parametrize(
    ("kind", "attributes", "message"),
    [("Cast", {"to": 1}, "cannot be parsed"), ("ReduceMax", {}, "ReduceMax cannot work on them")],
)
def test_work_on_text_is_refused_by_name(kind, attributes, message):
    model = model_of(
        [helper.make_node(kind, ["s"], ["y"], "it", **attributes)], {"s": COLOURS}, "y"
    )
    with pytest.raises(nnopt.Error, match=f"node 'it' .*({message}|specification)"):
        nnopt.load(model)


def test_a_category_of_the_wrong_kind_is_refused():
    with pytest.raises(nnopt.ModelError, match="the input holds strings, but the node has no such"):
        nnopt.load(one_node("OneHotEncoder", COLOURS, cats_int64s=[0, 1])[0])


def test_trees_and_labels_are_exported_to_onnx(tmp_path):
    model, feeds, expected = classifier(with_colours=False)
    nnopt.save(nnopt.load(model), tmp_path / "out.onnx")
    assert_like(expected_of(tmp_path / "out.onnx", feeds), expected)
    assert_like(nnopt.compile(tmp_path / "out.onnx").run(feeds), expected)


def test_what_cannot_be_exported_is_named(cli, files):
    assert "input 'colour': it takes strings" in cli("m.onnx", "-o", "o.onnx", status=1).err
    assert "'colour': linalg has no tensors" in cli("m.onnx", "--emit", "linalg", status=1).err
    onnx.save(classifier(with_colours=False)[0], "m.onnx")
    refusal = cli("m.onnx", "--outputs", "scores", "--emit", "linalg", status=1).err
    assert "TreeEnsembleClassifier" in refusal and "a walk down a tree" in refusal


C_PROGRAM = r"""
#include <stdio.h>
#include <string.h>
#include "m.h"

static const char *strings[] = M_STRINGS, *classes[] = M_OUTPUT_CHANCES_KEYS;
static char arena[M_ARENA_BYTES + 1];

int main(void) {
    float x[3] = {1, -1, 0.5f}, chances[3];
    int64_t colour = -1, label;
    for (int n = 0; n < M_STRING_COUNT; n++) if (!strcmp(strings[n], "red")) colour = n;
    if (m_run(arena, x, &colour, &label, chances)) return 1;
    return printf("%s\n%s\n%f\n", strings[label], classes[0], chances[0]) < 0;
}
"""


def test_a_c_library_lists_its_strings_and_its_classes(tmp_path):
    nnopt.build_c(MODEL, tmp_path, name="m", threads=1, shapes={"x": (1, 3), "colour": (1, 1)})
    (tmp_path / "user.c").write_text(C_PROGRAM)
    subprocess.run(["cc", "user.c", "m.o", "-lm", "-o", "user"], cwd=tmp_path, check=True)
    label, first, chance = subprocess.check_output(tmp_path / "user").decode().splitlines()
    labels, (chances,) = expected_of(
        MODEL, {"x": np.float32([[1, -1, 0.5]]), "colour": COLOURS[:1]}
    )
    assert (label, first) == (labels[0], CLASSES[1])
    assert float(chance) == pytest.approx(chances[first], abs=1e-5)
