"""Pipelines of scikit-learn, LightGBM and XGBoost give what they give in onnxruntime."""

import pytest
from ml_models import assert_like, expected_of
from ml_pipelines import PIPELINES, pipeline

import nnopt


@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline(name):
    model, feeds = pipeline(name)
    session = nnopt.InferenceSession(model.SerializeToString())
    for rows in (slice(None), slice(3, 4)):
        some = {key: x[rows] for key, x in feeds.items()}
        assert_like(session.run(None, some), expected_of(model, some))


@pytest.mark.slow
@pytest.mark.parametrize("level", range(3))
@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline_at_lower_levels(name, level):
    model, feeds = pipeline(name)
    assert_like(nnopt.compile(model, level).run(feeds), expected_of(model, feeds))
