"""Small pipelines of scikit-learn, LightGBM and XGBoost, converted as users convert them."""

import warnings
from functools import cache

import numpy as np
from skl2onnx import to_onnx
from sklearn import (
    cluster,
    compose,
    decomposition,
    ensemble,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.datasets import make_classification
from sklearn.pipeline import make_pipeline

TRAINING_ROWS = 200
NAMES = np.array(["setosa", "versicolor", "virginica", "höhe"])


@cache
def dataset(classes, missing=False):
    """Return features of very different scales, and classes. 0 classes give a real target."""
    x, y = make_classification(300, 8, n_informative=5, n_classes=classes or 2, random_state=0)
    target = y if classes else x[:, 0] * x[:, 1] + x[:, 2]
    if missing:
        x[np.random.default_rng(0).random(x.shape) < 0.1] = np.nan
    return (x * np.geomspace(0.1, 30, 8) + 5).astype(np.float32), target


def fitted(estimator, x, y):
    seeds = (name for name in estimator.get_params() if name.endswith("random_state"))
    with warnings.catch_warnings(action="ignore"):  # A model need not converge to be a test.
        return estimator.set_params(**dict.fromkeys(seeds, 0)).fit(
            x[:TRAINING_ROWS], y[:TRAINING_ROWS]
        )


def converted(estimator, classes, *, labels=None, missing=False, dtype=np.float32, options=None):
    """Return the model, and inputs that it was not trained on."""
    x, y = dataset(classes, missing)
    x = x.astype(dtype)
    estimator = fitted(estimator, x, y if labels is None else np.asarray(labels)[y])
    with warnings.catch_warnings(action="ignore"):
        return to_onnx(estimator, x[:1], options=options), {"X": x[TRAINING_ROWS:]}


def scaled(*steps):
    return make_pipeline(preprocessing.StandardScaler(), *steps)


def boosted(library, classes, **settings):
    from onnxmltools import convert_lightgbm, convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType

    x, y = dataset(classes, missing=True)
    x, types = x.copy(), [("X", FloatTensorType([None, x.shape[1]]))]
    if library == "xgboost":
        import xgboost

        kind = xgboost.XGBClassifier if classes else xgboost.XGBRegressor
        estimator = fitted(kind(n_estimators=12, n_jobs=1, **settings), x, y)
        return convert_xgboost(estimator, initial_types=types), {"X": x[TRAINING_ROWS:]}
    import lightgbm

    x[:, 0] = (np.digitize(y, [0.5, 1.5]) * 3 + np.arange(len(y))) % 7 * (y > 0)  # A category.
    kind = lightgbm.LGBMClassifier if classes else lightgbm.LGBMRegressor
    estimator = kind(n_estimators=12, n_jobs=1, verbose=-1, min_data_per_group=5, **settings)
    estimator.fit(x[:TRAINING_ROWS], y[:TRAINING_ROWS], categorical_feature=[0])
    return convert_lightgbm(estimator, initial_types=types), {"X": x[TRAINING_ROWS:]}


def table_with_strings():
    """One input holds numbers, and another categories, some of which the model has not seen."""
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType

    x, y = dataset(3, missing=True)
    words = NAMES[(y[:, None] + (x[:, :2] > 5)) % 4].astype(object)
    numbers = scaled(impute.SimpleImputer())
    columns = compose.make_column_transformer(
        (numbers, list(range(8))),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [8]),
        (preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), [9]),
    )
    pipeline = make_pipeline(columns, ensemble.RandomForestClassifier(7))
    estimator = fitted(pipeline, np.hstack([x, words]), NAMES[y])
    types = [("X", FloatTensorType([None, 8])), ("words", StringTensorType([None, 2]))]
    words[::7] = "unseen"
    model = convert_sklearn(estimator, initial_types=types)
    return model, {"X": x[TRAINING_ROWS:], "words": words[TRAINING_ROWS:]}


PIPELINES = {
    "logistic": lambda: converted(scaled(linear_model.LogisticRegression()), 2),
    "logistic with names": lambda: converted(
        scaled(linear_model.LogisticRegression()), 3, labels=NAMES
    ),
    "ridge": lambda: converted(
        make_pipeline(preprocessing.RobustScaler(), linear_model.Ridge()), 0, dtype=np.float64
    ),
    "linear svc": lambda: converted(svm.LinearSVC(), 3),
    "svc": lambda: converted(scaled(svm.SVC()), 4, labels=[7, -1, 30, 2]),
    "svc with probabilities": lambda: converted(scaled(svm.SVC(probability=True)), 3),
    "svr": lambda: converted(scaled(svm.SVR(kernel="poly")), 0),
    "one-class svm": lambda: converted(scaled(svm.OneClassSVM()), 0),
    "tree": lambda: converted(tree.DecisionTreeClassifier(), 3, labels=NAMES),
    "forest": lambda: converted(scaled(ensemble.RandomForestClassifier(14)), 2),
    "forest of many classes": lambda: converted(ensemble.ExtraTreesClassifier(11), 4),
    "forest regression": lambda: converted(
        make_pipeline(preprocessing.MinMaxScaler(), ensemble.RandomForestRegressor(5)), 0
    ),
    "boosting": lambda: converted(ensemble.GradientBoostingClassifier(n_estimators=12), 3),
    "mlp": lambda: converted(
        scaled(neural_network.MLPClassifier(16, max_iter=20)), 3, labels=NAMES
    ),
    "pca": lambda: converted(scaled(decomposition.PCA(3, whiten=True)), 0),
    "k-means": lambda: converted(scaled(cluster.KMeans(4, n_init=1)), 0),
    "neighbours": lambda: converted(scaled(neighbors.KNeighborsClassifier()), 3),
    "neighbours by cdist": lambda: converted(
        neighbors.KNeighborsRegressor(), 0, options={"optim": "cdist"}
    ),
    "bayes": lambda: converted(
        make_pipeline(
            impute.SimpleImputer(),
            preprocessing.Normalizer(),
            preprocessing.Binarizer(threshold=0.2),
            naive_bayes.BernoulliNB(),
        ),
        3,
        missing=True,
    ),
    "table with strings": table_with_strings,
    "lightgbm binary": lambda: boosted("lightgbm", 2),
    "lightgbm multiclass": lambda: boosted("lightgbm", 3),
    "lightgbm regression": lambda: boosted("lightgbm", 0),
    "xgboost binary": lambda: boosted("xgboost", 2),
    "xgboost multiclass": lambda: boosted("xgboost", 3),
    "xgboost regression": lambda: boosted("xgboost", 0),
}


@cache
def pipeline(name):
    return PIPELINES[name]()
