"""Linear models and support vector machines against onnxruntime."""

import numpy as np
import pytest
from engines import ENGINES
from ml_models import assert_like, expected_of, model_of, one_node
from onnx import helper

import nnopt

X = np.random.default_rng(1).normal(size=(40, 4)).astype(np.float32)
LABELS = [4, -7, 9, 1]
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]


def numbers(count, scale=1.0):
    return (scale * np.random.default_rng(count).normal(size=count)).tolist()


def check(model, feeds, engine=ENGINES["evaluate"]):
    assert_like(engine(model)(feeds), expected_of(model, feeds), 1e-4)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("rows", "classes"), [(1, 2), (2, 2), (3, 3)])
def test_linear_classifier(rows, classes, transform):
    attributes = {"coefficients": numbers(4 * rows), "intercepts": numbers(rows)}
    attributes |= {"classlabels_ints": LABELS[:classes], "post_transform": transform}
    check(*one_node("LinearClassifier", X, **attributes))


@pytest.mark.parametrize("transform", [*TRANSFORMS, "PROBIT"])
@pytest.mark.parametrize("targets", [1, 3])
def test_linear_regressor(targets, transform):
    attributes = {"coefficients": numbers(4 * targets, 0.05), "intercepts": [0.3] * targets}
    check(*one_node("LinearRegressor", X, targets=targets, post_transform=transform, **attributes))


def svc(classes, kernel="RBF", probabilities=False, **attributes):
    counts, pairs = [3, 2, 4, 1][:classes], classes * (classes - 1) // 2
    return one_node(
        "SVMClassifier",
        X,
        classlabels_ints=LABELS[:classes],
        vectors_per_class=counts,
        support_vectors=numbers(4 * sum(counts)),
        coefficients=numbers((classes - 1) * sum(counts)),
        rho=numbers(pairs, 0.1),
        prob_a=numbers(pairs, 3) * probabilities,
        prob_b=numbers(pairs + 1)[1:] * probabilities,
        kernel_type=kernel,
        kernel_params=[0.2, 0.5, 3.0],
        **attributes,
    )


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("classes", [2, 4])
def test_svm_classifier(classes, kernel):
    check(*svc(classes, kernel))


@pytest.mark.parametrize("classes", [2, 3, 4])
def test_probabilities_stop_after_the_same_sweep_as_libsvm_s(classes):
    check(*svc(classes, probabilities=True))


@pytest.mark.parametrize("transform", TRANSFORMS[1:3])
def test_the_transform_of_a_two_class_svm(transform):
    check(*svc(2, post_transform=transform))


@pytest.mark.parametrize("classes", [2, 3])
def test_svm_classifier_without_support_vectors(classes):
    attributes = {"coefficients": numbers(4 * classes), "rho": [0.1], "kernel_params": [0.0] * 3}
    check(*one_node("SVMClassifier", X, classlabels_ints=LABELS[:classes], **attributes))


@pytest.mark.parametrize("supports", [0, 5])
@pytest.mark.parametrize("one_class", [0, 1])
def test_svm_regressor(supports, one_class):
    attributes = {"coefficients": numbers(supports or 4), "support_vectors": numbers(4 * supports)}
    attributes |= {"kernel_type": "RBF", "kernel_params": [0.2, 0.0, 0.0], "rho": [0.1]}
    check(*one_node("SVMRegressor", X, n_supports=supports, one_class=one_class, **attributes))


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_distances_between_near_rows_far_from_the_origin_do_not_cancel(metric):
    feeds = {"a": X + 1000, "b": X[:7] + np.float32(1000.01)}
    node = helper.make_node("CDist", ["a", "b"], ["y"], domain="com.microsoft", metric=metric)
    squares = np.square(feeds["a"][:, None].astype(np.float64) - feeds["b"]).sum(-1)
    actual = nnopt.compile(model_of([node], feeds, ["y"]))(**feeds)
    np.testing.assert_allclose(actual, squares ** (0.5 if metric == "euclidean" else 1), 1e-5)


def test_coefficients_that_do_not_suit_the_input_are_refused():
    model, _ = one_node("LinearRegressor", X, coefficients=numbers(5))
    with pytest.raises(nnopt.ModelError, match=r"features must have the shape \[@x0_0, 5\]"):
        nnopt.load(model)
