"""The operators that prepare features, against onnxruntime."""

import numpy as np
import pytest
from engines import ENGINES
from ml_models import assert_like, expected_of, model_of, node, one_node
from onnx import helper, numpy_helper

import nnopt

X = np.array([[1.5, -2, 0, 7], [0, 0, 0, 0], [-3, -1, -2, -8], [2, 2, 1e10, -0.0]], np.float32)
GAPS = np.where(X == -2, np.nan, X)
INTEGERS = X.astype(np.int64)
WORDS = np.array([["b", "é", "?"], ["", "a", "b"]], object)
SPARSE = [10**10, -8, 2, 7, 2**62, 0]

CASES = {
    "scaler": one_node("Scaler", X, offset=[1.0, 2.0, 3.0, 4.0], scale=[0.5, -1.0, 2.0, 3.0]),
    "scaler of integers": one_node("Scaler", INTEGERS[0], offset=[0.5], scale=[3.0]),
    "scaler of doubles": one_node("Scaler", X.astype(np.float64) + 1e9, offset=[1e9], scale=[2.0]),
    **{f"{norm} norm": one_node("Normalizer", X, norm=norm) for norm in ("MAX", "L1", "L2")},
    "imputer of NaN": one_node(
        "Imputer", GAPS, replaced_value_float=np.nan, imputed_value_floats=[5.0, 6.0, 7.0, 8.0]
    ),
    "imputer of zeros": one_node("Imputer", GAPS, imputed_value_floats=[5.0]),
    "imputer of integers": one_node(
        "Imputer", INTEGERS, replaced_value_int64=2, imputed_value_int64s=[9]
    ),
    "binarizer": one_node("Binarizer", X, threshold=1.5),
    "columns": one_node("ArrayFeatureExtractor", X, np.array([[3, 0], [0, 1]])),
    "entries of a vector": one_node("ArrayFeatureExtractor", X[0], np.array([2, 0])),
    "columns of strings": one_node("ArrayFeatureExtractor", WORDS, np.array([2, 1])),
    "vectorizer": one_node("FeatureVectorizer", X, GAPS, inputdimensions=[2, 6]),
    "one-hot": one_node("OneHotEncoder", X, cats_int64s=[2, -3, 1, 2]),
    "one-hot of NaN": one_node("OneHotEncoder", GAPS, cats_int64s=[0, 1]),
    "one-hot of sparse keys": one_node("OneHotEncoder", INTEGERS, cats_int64s=SPARSE),
    "one-hot of strings": one_node("OneHotEncoder", WORDS, cats_strings=["é", "b", ""]),
    "integers to floats": one_node(
        "LabelEncoder", INTEGERS, keys_int64s=SPARSE, values_floats=[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
    ),
    **{
        f"floats in opset {opset}": one_node(
            "LabelEncoder",
            GAPS,
            ml_opset=opset,
            keys_floats=[7.0, np.nan, 0.0, 1.5],
            values_int64s=[1, 2, 3, 4],
        )
        for opset in (2, 4)
    },
    "tensors": one_node(
        "LabelEncoder",
        INTEGERS,
        ml_opset=4,
        keys_tensor=np.array([2, 7]),
        values_tensor=np.array([0.25, 0.5]),
        default_tensor=np.array([9.0]),
    ),
    "strings to strings": one_node(
        "LabelEncoder", WORDS, keys_strings=["a", "b"], values_strings=["b", "ü"]
    ),
    "strings by position": one_node("LabelEncoder", WORDS, ml_opset=1, classes_strings=["é", "a"]),
    "category mapper": one_node(
        "CategoryMapper", INTEGERS, cats_int64s=[0, 7], cats_strings=["x", "y"], default_string="z"
    ),
}


@pytest.mark.parametrize(("model", "feeds"), CASES.values(), ids=CASES)
def test_operator(model, feeds):
    assert_like(ENGINES["O3"](model)(feeds), expected_of(model, feeds))


@pytest.mark.parametrize("level", range(4))
def test_a_scaler_before_a_dense_layer(level):
    feeds = {"x": np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)}
    scaler = node("Scaler", ["x"], ["scaled"], offset=[1.0, -2.0, 0.5], scale=[0.5, 2.0, 4.0])
    model = model_of([scaler, helper.make_node("MatMul", ["scaled", "w"], ["y"])], feeds, ["y"], 1)
    model.graph.initializer.append(numpy_helper.from_array(X[:3, :2].copy(), "w"))
    assert_like(nnopt.compile(model, level).run(feeds), expected_of(model, feeds))


def test_an_unknown_category_is_an_error_if_the_model_says_so():
    model, _ = one_node("OneHotEncoder", WORDS, cats_strings=["a", "b"], zeros=0)
    compiled = nnopt.compile(model)
    assert compiled([["b", "a", "b"]]).tolist() == [[[0, 1], [1, 0], [0, 1]]]
    with pytest.raises(nnopt.InputError, match=r"OneHotEncoder.*unknown category"):
        compiled(WORDS)
