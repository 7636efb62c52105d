"""Small `ai.onnx.ml` models: one node of any kind, and the attributes of random forests."""

import numpy as np
from onnx import helper, numpy_helper
from onnx_graph import describe
from oracles import onnxruntime_session

MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
GRID = np.array([-np.inf, -2, -1, -1e-45, -0.0, 0.0, 1e-45, 0.5, 1, 1.0000001, 2, 3, np.inf], "f")
"""Features and thresholds both come from here, so that they often are equal or neighbours."""


def model_of(nodes, feeds, outputs, ml_opset=3):
    """The first axis of each input is dynamic."""
    inputs = [describe(name, x, [None, *x.shape[1:]][: x.ndim]) for name, x in feeds.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    opsets = {"": 21, "ai.onnx.ml": ml_opset, "com.microsoft": 1}
    return helper.make_model(
        helper.make_graph(nodes, "ml", inputs, results),
        opset_imports=[helper.make_opsetid(*item) for item in opsets.items()],
        ir_version=10,
    )


def node(kind, inputs, outputs, **attributes):
    tensors = {
        name: numpy_helper.from_array(x) if isinstance(x, np.ndarray) else x
        for name, x in attributes.items()
        if not isinstance(x, list) or x
    }
    return helper.make_node(kind, inputs, outputs, kind, domain="ai.onnx.ml", **tensors)


def one_node(kind, *inputs, ml_opset=3, **attributes):
    """Return a model and its inputs."""
    feeds = {f"x{n}": np.asarray(x) for n, x in enumerate(inputs)}
    outputs = ["label", "scores"] if kind.endswith("Classifier") else ["y"]
    return model_of(
        [node(kind, list(feeds), outputs, **attributes)], feeds, outputs, ml_opset
    ), feeds


def rows_on_grid(rows, features, seed=0, missing=0.15):
    rng = np.random.default_rng(seed)
    return np.where(
        rng.random((rows, features)) < missing, np.nan, rng.choice(GRID, (rows, features))
    )


def random_trees(prefix, trees, depth, votes, features=5, modes=("LEQ",), missing=True, seed=0):
    """Make the attributes of unbalanced trees. `votes(rng, tree)` gives a leaf's weights."""
    rng, nodes, weights = np.random.default_rng(seed), [], []

    def grow(tree, first, levels):
        number = len(nodes) - first
        nodes.append([tree, number, "LEAF", 0, 0.0, 0, 0, 0])
        if levels and (not number or rng.random() < 0.75):
            mode, feature = f"BRANCH_{rng.choice(modes)}", int(rng.integers(features))
            test = [mode, feature, float(rng.choice(GRID)), int(missing and rng.random() < 0.5)]
            children = [grow(tree, first, levels - 1) for _ in range(2)]
            nodes[first + number][2:] = [*test, *children]
        else:
            weights.extend((tree, number, *vote) for vote in votes(rng, tree).items())
        return number

    for tree in range(trees):
        grow(tree, len(nodes), depth)
    names = "treeids nodeids modes featureids values missing_value_tracks_true"
    names += " truenodeids falsenodeids"
    return {
        **{
            f"nodes_{n}": list(x)
            for n, x in zip(names.split(), zip(*nodes, strict=True), strict=True)
        },
        **{
            f"{prefix}_{n}": list(x)
            for n, x in zip(
                ("treeids", "nodeids", "ids", "weights"), zip(*weights, strict=True), strict=True
            )
        },
    }


def as_matrix(result):
    """ZipMap's list of dicts as its keys and a matrix. Anything else stays as it is."""
    if not isinstance(result, list):
        return None, result
    keys = list(result[0]) if result else []
    return keys, np.array([[row[key] for key in keys] for row in result], np.float32)


def assert_like(actual, expected, tolerance=1e-5):
    """Compare outputs in order. Labels must be equal, and scores near."""
    actual = list(actual.values()) if isinstance(actual, dict) else actual
    expected = list(expected.values()) if isinstance(expected, dict) else expected
    for ours, theirs in zip(actual, expected, strict=True):
        assert type(ours) is type(theirs)
        (our_keys, ours), (their_keys, theirs) = as_matrix(ours), as_matrix(theirs)
        assert (our_keys, ours.dtype, ours.shape) == (their_keys, theirs.dtype, theirs.shape)
        if theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def expected_of(model, feeds):
    return onnxruntime_session(model).run(None, feeds)
