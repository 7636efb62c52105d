"""Tree ensembles against onnxruntime, on features that are often equal to the thresholds."""

import itertools

import numpy as np
import pytest
from engines import ENGINES, every_engine
from ml_models import GRID, MODES, assert_like, expected_of, one_node, random_trees, rows_on_grid

import nnopt

X = rows_on_grid(150, 5).astype(np.float32)
evaluate, optimized = ENGINES["evaluate"], ENGINES["O3"]


def check(engine, model, feeds, *row_counts):
    run = engine(model)
    for count in (None, *row_counts):
        rows = {name: x[:count] for name, x in feeds.items()}
        assert_like(run(rows), expected_of(model, rows))


def regressor(trees, x=X, targets=1, **attributes):
    return one_node("TreeEnsembleRegressor", x, n_targets=targets, **trees | attributes)


def one_target(rng, tree):
    return {0: rng.normal()}


@every_engine
def test_every_mode_treats_ties_zeros_infinities_and_missing_values_as_onnxruntime_does(engine):
    check(engine, *regressor(random_trees("target", 23, 5, one_target, modes=MODES)), 1, 65)


@pytest.mark.parametrize("mode", MODES)
def test_each_threshold_with_each_feature(mode):
    values = [*GRID.tolist(), float("nan")]
    tests = list(itertools.product(values, [0, 1]))
    trees = random_trees("target", len(tests), 1, lambda rng, tree: {tree: rng.normal()}, 1, [mode])
    trees["nodes_values"][::3], trees["nodes_missing_value_tracks_true"][::3] = zip(
        *tests, strict=True
    )
    check(evaluate, *regressor(trees, np.array(values, np.float32)[:, None], len(tests)))


@pytest.mark.parametrize(
    ("trees", "depth", "rows"), [(1, 9, "dynamic"), (1, 0, "dynamic"), (12, 1, 1), (7, 7, 70)]
)
def test_forests_and_batches_of_any_shape(trees, depth, rows):
    model, feeds = regressor(random_trees("target", trees, depth, one_target))
    if rows == "dynamic":
        check(optimized, model, feeds, 1, 8, 67)
        assert nnopt.compile(model)(X[:0]).shape == (0, 1)
    else:
        compiled = nnopt.compile(model, shapes={"x0": (rows, 5)}, threads=2)
        assert_like([compiled(X[:rows])], expected_of(model, {"x0": X[:rows]}))


VOTES = {
    "each tree has one target": lambda rng, tree: {tree % 3: rng.normal()},
    "each leaf has all targets": lambda rng, tree: dict(enumerate(rng.normal(size=3))),
    "each leaf has one target": lambda rng, tree: {int(rng.integers(3)): -rng.random()},
}


@pytest.mark.parametrize("votes", VOTES.values(), ids=VOTES)
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_aggregates_over_several_targets(votes, aggregate):
    trees = random_trees("target", 4, 3, votes)
    case = regressor(trees, targets=3, aggregate_function=aggregate, base_values=[0.5, -1.0, 2.0])
    check(optimized if aggregate == "MIN" else evaluate, *case)


@pytest.mark.parametrize("votes", VOTES.values(), ids=VOTES)
@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "SOFTMAX_ZERO", "LOGISTIC"])
def test_three_classes(votes, transform):
    trees = random_trees("class", 4, 3, votes)
    attributes = {"classlabels_int64s": [9, -4, 2], "post_transform": transform}
    check(evaluate, *one_node("TreeEnsembleClassifier", X, **trees, **attributes))


def test_many_classes_take_several_vectors():
    trees = random_trees("class", 12, 4, lambda rng, tree: dict(enumerate(rng.random(43))))
    labels = list(range(43))
    check(optimized, *one_node("TreeEnsembleClassifier", X, classlabels_int64s=labels, **trees))


@pytest.mark.parametrize("voted", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("lowest", [0, -0.3], ids=["probabilities", "margins"])
def test_two_classes(voted, lowest):
    trees = random_trees("class", 3, 3, lambda rng, _: {n: rng.uniform(lowest, 0.3) for n in voted})
    for base, transform in itertools.product([[], [0.1], [0.1, 0.2]], ["NONE", "LOGISTIC"]):
        attributes = {
            "classlabels_int64s": [4, 7],
            "base_values": base,
            "post_transform": transform,
        }
        check(evaluate, *one_node("TreeEnsembleClassifier", X, **trees, **attributes))


def test_an_even_vote_goes_the_way_that_onnxruntime_rounds_it():
    trees = random_trees("class", 50, 1, lambda rng, tree: {0: int(rng.integers(2)) / 50})
    model, feeds = one_node("TreeEnsembleClassifier", X, classlabels_int64s=[0, 1], **trees)
    labels, scores = expected_of(model, feeds)
    assert (abs(scores - 0.5) < 1e-6).any()
    np.testing.assert_array_equal(nnopt.compile(model)(X)[0], labels)


@every_engine
def test_doubles_are_compared_as_doubles(engine):
    trees = random_trees("target", 11, 4, one_target, modes=MODES)
    trees["nodes_values_as_tensor"] = np.array(trees.pop("nodes_values")) + 1e-12
    trees["target_weights_as_tensor"] = np.array(trees.pop("target_weights"))
    x = rows_on_grid(100, 5).astype(np.float64) + np.resize([0, 1e-12, 2e-12], (100, 5))
    check(engine, *regressor(trees, x))


def test_integer_features():
    trees, x = random_trees("class", 4, 3, one_target, modes=MODES), np.arange(40).reshape(8, 5)
    check(
        evaluate, *one_node("TreeEnsembleClassifier", x % 7 - 3, classlabels_int64s=[0, 1], **trees)
    )


def test_few_of_many_features_are_gathered():
    trees = random_trees("target", 3, 3, one_target, features=500)
    check(optimized, *regressor(trees, rows_on_grid(20, 500).astype(np.float32)))


def test_links_widen_when_a_column_and_a_slot_need_over_32_bits():
    count, ids = 70_000, np.arange(3)
    leaf_ids = np.tile([1, 2], count)
    trees = {
        "nodes_treeids": np.repeat(np.arange(count), 3),
        "nodes_nodeids": np.tile(ids, count),
        "nodes_modes": np.tile(["BRANCH_LEQ", "LEAF", "LEAF"], count),
        "nodes_featureids": np.repeat(np.arange(count) % 20_000, 3),
        "nodes_values": np.zeros(3 * count),
        "nodes_truenodeids": np.tile([1, 0, 0], count),
        "nodes_falsenodeids": np.tile([2, 0, 0], count),
        "target_treeids": np.repeat(np.arange(count), 2),
        "target_nodeids": leaf_ids,
        "target_ids": 0 * leaf_ids,
        "target_weights": leaf_ids * 1.0,
    }
    x = rows_on_grid(2, 20_000).astype(np.float32)
    model, feeds = regressor({name: values.tolist() for name, values in trees.items()}, x)
    module = nnopt.load(model)
    assert "ui64[262145, 2]" in str(module)
    assert_like(nnopt.compile(module).run(feeds), expected_of(model, feeds))


def chain(depth):
    """One tree, in which each branch has a leaf for the numbers up to its own."""
    branches, leaves = list(range(depth)), list(range(depth, 2 * depth + 1))
    return {
        "nodes_treeids": [0] * (2 * depth + 1),
        "nodes_nodeids": branches + leaves,
        "nodes_modes": ["BRANCH_LEQ"] * depth + ["LEAF"] * (depth + 1),
        "nodes_featureids": [0] * (2 * depth + 1),
        "nodes_values": [*map(float, branches + leaves)],
        "nodes_truenodeids": leaves[:-1] + [0] * (depth + 1),
        "nodes_falsenodeids": [*branches[1:], leaves[-1]] + [0] * (depth + 1),
        "target_treeids": [0] * (depth + 1),
        "target_nodeids": leaves,
        "target_ids": [0] * (depth + 1),
        "target_weights": [*map(float, range(depth + 1))],
    }


def test_a_very_deep_tree_is_walked_to_its_end():
    x = np.array([[-5], [0.5], [1234], [2999.5], [2999]], np.float32)
    compiled = nnopt.compile(regressor(chain(3000), x)[0])
    assert compiled(x).ravel().tolist() == [0, 1, 1234, 3000, 2999]


@pytest.mark.parametrize(("period", "depth"), [(1, 8), (2, 64)], ids=["a set", "no set"])
def test_a_chain_of_equalities_becomes_a_set_if_its_subtrees_are_equal(period, depth):
    trees = chain(30) | {"target_weights": [1.0 + n % period for n in range(30)] + [9.0]}
    trees["nodes_modes"][:30] = ["BRANCH_EQ"] * 30
    trees["nodes_values"][:30] = [n * 7 % 45 - 5.0 for n in range(30)]
    trees["nodes_missing_value_tracks_true"] = [int(n == 11) for n in range(61)]
    x = np.append(np.arange(-8, 45, 0.5), np.nan).astype(np.float32)[:, None]
    model = regressor(trees, x)[0]
    assert f"depth = {depth}}}" in str(nnopt.load(model))
    weights = dict(zip(trees["nodes_values"][:30], trees["target_weights"], strict=False))
    expected = [weights.get(value, 9) for value in x[:-1, 0].tolist()] + [1 + 11 % period]
    assert nnopt.evaluate(model, {"x0": x})["y"].ravel().tolist() == expected


def sets_and_modes(dtype, **attributes):
    """Two trees of opset 5, which share a leaf and a whole subtree."""
    members = [-1, 0, 1, 3, np.nan, 2, np.nan]
    return one_node(
        "TreeEnsemble",
        rows_on_grid(200, 3).round().astype(dtype),  # onnxruntime truncates before a set's test.
        ml_opset=5,
        n_targets=2,
        tree_roots=[0, 3],
        nodes_modes=np.array([6, 2, 6, 5, 1], np.uint8),
        nodes_featureids=[0, 1, 2, 1, 0],
        nodes_splits=np.array([0, 0.5, 0, 1, 2], dtype),
        nodes_missing_value_tracks_true=[0, 1, 1, 0, 1],
        membership_values=np.array(members, np.float32).astype(dtype),
        nodes_truenodeids=[1, 0, 2, 4, 4],
        nodes_trueleafs=[0, 1, 1, 0, 1],
        nodes_falsenodeids=[2, 1, 3, 2, 0],
        nodes_falseleafs=[0, 1, 1, 0, 1],
        leaf_targetids=[0, 1, 0, 1, 1],
        leaf_weights=np.array([0.1, 0.2, 0.4, 0.8, 0.05], dtype),
        **attributes,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("aggregate", "transform"), [(1, 0), (0, 4), (2, 3), (3, 0)])
def test_opset_5(dtype, aggregate, transform):
    case = sets_and_modes(dtype, aggregate_function=aggregate, post_transform=transform)
    check(optimized if aggregate == 1 else evaluate, *case)


def test_opset_5_numbers_its_transforms_as_specified():
    """onnxruntime has SOFTMAX and LOGISTIC the other way round."""
    powers = np.exp(expected_of(*sets_and_modes(np.float32))[0])
    for number, expected in {
        1: powers / powers.sum(1, keepdims=True),
        2: powers / (1 + powers),
    }.items():
        assert_like(nnopt.evaluate(*sets_and_modes(np.float32, post_transform=number)), [expected])


@pytest.mark.parametrize(
    ("attribute", "position", "value", "message"),
    [
        ("nodes_falsenodeids", 2, 0, "a node of a tree is its own descendant"),
        ("nodes_truenodeids", 1, 99, "tree 0 has no node 99"),
        ("nodes_nodeids", 1, 0, "tree 0 has two nodes of id 0"),
        ("nodes_featureids", 0, 5, "a tree tests feature 5, but the input has 5"),
        ("nodes_modes", 0, "BRANCH_NEAR", "a node's mode is one of LEAF, .*, not 'BRANCH_NEAR'"),
        ("target_ids", 0, 1, "it refers to class or target 1, but has only 1"),
        ("nodes_values", slice(1), [], r"the nodes_ attributes differ in length: \[6, 7\]"),
    ],
)
def test_a_damaged_tree_is_refused(attribute, position, value, message):
    trees = chain(3)
    trees[attribute][position] = value
    with pytest.raises(nnopt.ModelError, match=f"node 'TreeEnsembleRegressor'.*{message}"):
        nnopt.load(regressor(trees)[0])
