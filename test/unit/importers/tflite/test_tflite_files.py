"""`.tflite` files as users meet them: names, sizes, storage, commands and faults."""

import functools
import json
import pickle
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from processes import run_python
from tflite_models import (
    Graph,
    Op,
    evaluated,
    fixed,
    given,
    litert,
    model_of,
    options,
    packed,
    result,
)

import nnopt
from nnopt.dialects import nn
from nnopt.importers.tflite import registry
from nnopt.importers.tflite import schema as ours
from nnopt.sources import Serialized

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(-128, 128, (3, 6, 6, 2), np.int8)
X = np.float32([[1, -2, 3, 4]])


def signature(key, subgraph, inputs, outputs):
    def entry(name, tensor):
        made = schema.TensorMapT()
        made.name, made.tensorIndex = name, tensor
        return made

    made = schema.SignatureDefT()
    made.signatureKey, made.subgraphIndex = key, subgraph
    made.inputs, made.outputs = ([entry(*x) for x in side.items()] for side in (inputs, outputs))
    return made


def network():
    """A convolution and a mean on int8, a node that nothing reads, and a second signature."""
    image = given(IMAGES[:1], 0.5, -3, name="serving_default_image:0", shapeSignature=[-1, 6, 6, 2])
    weights = fixed(RNG.integers(-127, 128, (4, 3, 3, 2), np.int8), [0.01] * 4)
    bias = fixed([5, -5, 0, 900], [0.005] * 4)
    features = result(np.int8, 2.0, 1, (1, 3, 3, 4), name="conv")
    ops = [
        Op("CONV_2D", [image, weights, bias], [features], options("Conv2D", strideH=2, strideW=2)),
        Op("RELU", [features], [result(np.int8, 2.0, 1, name="spare")]),
        Op(
            "MEAN",
            [features, fixed([1, 2])],
            [result(np.int8, 1.0, 7, (1, 4), name="mean")],
            options("Reducer"),
        ),
    ]
    model = model_of(Graph(ops), Graph([Op("NEG", [given(X)], [result()])]))
    model.signatureDefs = [
        signature("negate", 1, {"x": 0}, {"y": 1}),
        signature("serving_default", 0, {"image": 0}, {"scores": model.subgraphs[0].outputs[0]}),
    ]
    return model


DATA = packed(network())


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.tflite").write_bytes(DATA)
    return tmp_path / "model.tflite"


def test_the_interface_has_the_signatures_names_an_open_batch_and_scales(path):
    model = nnopt.compile(path)
    (image,), (scores,) = model.inputs, model.outputs
    assert (image.name, image.shape, scores.name) == ("image", ("image_0", 6, 6, 2), "scores")
    assert (image.encoding.scale, image.encoding.zero_point) == (0.5, -3)
    assert image.encoding.layout == "NHWC"
    assert (scores.encoding.scale, scores.encoding.zero_point) == (1, 7)
    with pytest.raises(nnopt.Error, match=r"0\.5.*-3"):
        model(IMAGES.astype(np.float32))
    path.unlink()
    for copy in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy(IMAGES), litert(DATA, [IMAGES])[0], strict=True)


def test_a_signature_or_any_tensor_can_be_chosen(path):
    assert nnopt.evaluate(path, {"x": X}, signature="negate")["y"].tolist() == (-X).tolist()
    assert nnopt.verify(path, signature="negate", against="litert")["ok"]
    assert nnopt.verify(path, outputs=["conv"], against="litert")["ok"]
    with pytest.raises(nnopt.Error, match="no signature 'z'; it has 'negate', 'serving_default'"):
        nnopt.load(path, signature="z")
    with pytest.raises(nnopt.Error, match="no output or tensor 'z'; its outputs are 'scores'"):
        nnopt.load(path, outputs=["z"])


def test_without_a_signature_the_tensors_give_the_names():
    model = network()
    model.signatureDefs = None
    module = nnopt.load(Serialized(packed(model)), shapes={"serving_default_image": (2, 6, 6, 2)})
    graph = nn.Graph.of(module)
    assert [*graph.inputs, *graph.outputs] == ["serving_default_image:0", "mean"]
    assert nn.type_of(graph.outputs["mean"]).shape == (2, 4)


def test_an_axis_that_is_an_input_compiles_for_each_value():
    graph = Graph([Op("SUM", [given(X), given(np.int32([0]))], [result()], options("Reducer"))])
    model = nnopt.compile(Serialized(packed(model_of(graph))))
    assert [model(X, [axis]).tolist() for axis in (0, 1)] == [X[0].tolist(), [6]]


def test_inspect_accounts_for_every_node(cli, path):
    report = json.loads(cli("inspect", path.rename("no-suffix"), "--json").out)
    assert {name for kernel in report["kernels"] for name in kernel["sources"]} == {"conv", "mean"}
    assert {node["name"] for node in report["nodes"]} == {"conv", "spare", "mean"}
    ops = [op for kernel in report["kernels"] for op in kernel["ops"]]
    assert any(op.get("strides") == [2, 2] for op in ops)
    assert any((op.get("scale"), op.get("zero_point")) == (2, 1) for op in ops)


@pytest.mark.parametrize("saved", ["model.mlir", "model.nnx", "model.onnx"])
def test_it_can_be_saved_in_other_forms(cli, path, saved):
    cli(*["build"] * saved.endswith(".nnx"), path, "-o", saved)
    np.testing.assert_array_equal(nnopt.compile(saved)(IMAGES), litert(DATA, [IMAGES])[0])


def test_verify_names_the_node_that_litert_computes_differently(cli, path, monkeypatch):
    right = registry.INTEGER_FORMS["MEAN"]

    @functools.wraps(right.function)
    def wrong(node, *inputs, **settings):
        return right.function(node, *inputs, **settings) + 9

    monkeypatch.setitem(registry.INTEGER_FORMS.versions["MEAN"], 1, replace(right, function=wrong))
    verdict = json.loads(cli("verify", path, "--against", "litert", "--json", status=1).out)
    assert (verdict["stage"], verdict["nodes"]) == ("importer", ["mean"])


def test_bench_times_litert_beside_it(cli, path):
    assert "times litert's speed" in cli("bench", path, "--against", "litert").out


def test_neither_tensorflow_nor_litert_is_loaded(path):
    script = "import sys, nnopt; nnopt.load(sys.argv[1]); print(*sys.modules)"
    loaded = run_python("-c", script, str(path)).stdout.split()
    assert "flatbuffers" in loaded
    assert not {"tensorflow", "ai_edge_litert", "keras"} & set(loaded)


def dense(weights):
    settings = options("FullyConnected")
    return Op("FULLY_CONNECTED", [given(X), weights, None], [result(name="dense")], settings)


def test_weights_may_stand_behind_the_flatbuffer_at_any_offset():
    weights = RNG.normal(size=(5, 4)).astype(np.float32)
    model = model_of(Graph([dense(fixed(weights))]))
    buffer = model.buffers[1]
    buffer.data, buffer.offset, buffer.size = None, 2001, weights.nbytes
    data = packed(model).ljust(2001, b"\0") + weights.tobytes()
    np.testing.assert_allclose(evaluated(data, [X])[0], X @ weights.T, rtol=1e-5)
    with pytest.raises(nnopt.Error, match="truncated or damaged"):
        evaluated(data[:-1], [X])


def test_sparse_weights_are_filled_in():
    def level(size, *rows):
        made = schema.DimensionMetadataT()
        made.format, made.denseSize = bool(rows), size
        for name, values in zip(("arraySegments", "arrayIndices"), rows, strict=False):
            setattr(made, name, schema.Uint8VectorT(np.uint8(values)))
            setattr(made, f"{name}Type", schema.SparseIndexVector.Uint8Vector)
        return made

    sparsity = schema.SparsityParametersT()
    sparsity.traversalOrder, sparsity.blockMap = [0, 1, 2], [1]
    sparsity.dimMetadata = [level(3), level(0, [0, 1, 1, 3], [1, 0, 1]), level(2)]
    stored = replace(fixed(np.arange(1, 7, dtype=np.float32), sparsity=sparsity), shape=(3, 4))
    data = packed(model_of(Graph([Op("DENSIFY", [stored], [result(shape=(3, 4))])])))
    assert evaluated(data, [])[0].tolist() == [[0, 0, 1, 2], [0, 0, 0, 0], [3, 4, 5, 6]]
    np.testing.assert_array_equal(evaluated(data, []), litert(data, []))


def test_unsupported_operators_are_listed_at_once():
    x, ops = given(X), []
    for name in ("Mine", "FlexErf", "SKIP_GRAM"):
        ops.append(Op(name, [x], [x := result(name=name.lower())]))
    with pytest.raises(nnopt.Error) as caught:
        evaluated(packed(model_of(Graph(ops))), [X])
    for part in (
        "custom Mine (node 'mine')",
        "FlexErf",
        "SKIP_GRAM (node 'skip_gram')",
        "the SavedModel",
    ):
        assert part in str(caught.value)


WEIGHTS = np.ones((5, 4), np.float32)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (replace(fixed(WEIGHTS), shape=(6, 4)), "has the data of only 20 elements"),
        (result(shape=(5, 4)), "nothing gives it a value"),
        (None, "the input 'weights' is missing"),
        (fixed(WEIGHTS, type=schema.TensorType.STRING), "has the type string"),
        (fixed(WEIGHTS.astype(np.int8), -1.0), "a scale that is negative"),
        (fixed(WEIGHTS.astype(np.int8), [1.0, 2.0]), "do not suit its shape"),
        (fixed(WEIGHTS.astype(np.int8), 1.0, 300), "zero point .* is no value of its type"),
    ],
)
def test_a_faulty_tensor_is_named_with_its_node(weights, cause):
    with pytest.raises(nnopt.Error, match=rf"node 'dense' \(FULLY_CONNECTED\): .*{cause}"):
        evaluated(packed(model_of(Graph([dense(weights)]))), [X])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (DATA[: len(DATA) // 2], "is truncated or damaged"),
        (b"some text that is no model", "is not a TFLite model"),
        (b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
    ],
)
def test_a_file_that_is_no_model(cli, content, cause):
    Path("bad.tflite").write_bytes(content)
    assert cli("bad.tflite", status=1).err.startswith(f"error: bad.tflite {cause}")


def test_damage_never_gives_another_kind_of_error():
    rng, refused = np.random.default_rng(1), 0
    for _ in range(400):
        damaged = bytearray(DATA)
        for place in rng.integers(8, len(DATA), 2):
            damaged[place] = rng.choice([0, 1, 2, 4, 127, 255, rng.integers(256)])
        try:
            nnopt.load(Serialized(bytes(damaged)))
        except nnopt.Error:
            refused += 1
    assert 100 < refused < 400


def test_the_numbers_are_those_of_litert():
    assert all(getattr(schema.BuiltinOperator, name) == n for n, name in ours.OPERATORS.items())


@pytest.mark.parametrize("table", ours.FIELDS)
def test_the_fields_are_in_the_slots_that_litert_writes(table):
    for slot, name in enumerate(ours.FIELDS[table]):
        if name != "deprecated_tag":  # LiteRT cannot write it.
            builder = Mock()
            getattr(schema, f"{table}Add{name.title().replace('_', '')}")(builder, 0)
            assert builder.method_calls[0].args[0] == slot, name
