"""Tree ensembles for the benchmark, trained on seeded data and converted as users convert them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools import convert_lightgbm, convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import (
    GradientBoostingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
)
from xgboost import XGBClassifier

from bench.models import Model

TEST_ROWS = 10_000


@dataclass(frozen=True)
class Ensemble:
    estimator: Any
    features: int
    classes: int
    """0 stands for a regression."""
    training_rows: int
    missing: float = 0.0
    """The share of the features that are NaN."""
    zip_map: bool = False

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """The training rows come first, and the test rows after them."""
        x, y = make_classification(
            self.training_rows + TEST_ROWS,
            self.features,
            n_informative=min(self.features - 2, 20),
            n_classes=self.classes or 2,
            flip_y=0.05,
            random_state=0,
        )
        target = y if self.classes else y + np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 10
        x[np.random.default_rng(0).random(x.shape) < self.missing] = np.nan
        return x.astype(np.float32), target

    def test_rows(self) -> np.ndarray:
        return self.data()[0][self.training_rows :]

    def path(self, name: str) -> Path:
        """Train it, unless the cache of models has it."""
        return Model(f"trees-{name}", {}, self._write, lambda shapes, random: {}).path()

    def _write(self, path: Path) -> None:
        x, y = (values[: self.training_rows] for values in self.data())
        fitted, types = self.estimator.fit(x, y), [("X", FloatTensorType([None, self.features]))]
        if isinstance(fitted, XGBClassifier):
            model = convert_xgboost(fitted, initial_types=types)
        elif isinstance(fitted, LGBMClassifier | LGBMRegressor):
            model = convert_lightgbm(fitted, initial_types=types, zipmap=self.zip_map)
        else:
            model = to_onnx(
                fitted, x[:1], options={"zipmap": self.zip_map} if self.classes else None
            )
        path.write_bytes(model.SerializeToString())


ENSEMBLES = {
    "sklearn-boosting": Ensemble(GradientBoostingClassifier(random_state=0), 20, 2, 2000),
    "xgboost-binary": Ensemble(
        XGBClassifier(n_estimators=500, learning_rate=0.05), 30, 2, 5000, 0.05
    ),
    "xgboost-multiclass": Ensemble(XGBClassifier(n_estimators=100), 30, 10, 4000),
    "lightgbm-binary": Ensemble(LGBMClassifier(verbose=-1), 100, 2, 5000, zip_map=True),
    "lightgbm-regression": Ensemble(LGBMRegressor(n_estimators=1000, verbose=-1), 30, 0, 5000),
    "forest-binary": Ensemble(
        RandomForestClassifier(300, random_state=0), 30, 2, 5000, zip_map=True
    ),
    "forest-multiclass": Ensemble(RandomForestClassifier(100, random_state=0), 50, 10, 4000),
    "forest-regression": Ensemble(
        RandomForestRegressor(100, max_features=0.2, random_state=0), 20, 0, 10_000
    ),
}
