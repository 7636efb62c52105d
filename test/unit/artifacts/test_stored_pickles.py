"""Pickles that an earlier release wrote still open, and give onnxruntime's results."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from oracles import assert_same

import nnopt

FIXTURES = Path(__file__).parents[2] / "fixtures" / "pickles"


def stored(name):
    """The unpickled model, its inputs and its expected outputs."""
    arrays = (dict(np.load(FIXTURES / f"{name}_{part}.npz")) for part in ("inputs", "expected"))
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes()), *arrays


@pytest.mark.parametrize("name", ["artifact", "named_target", "specialized", "overridable"])
def test_a_model_runs_and_pickles_again(name):
    model, feeds, expected = stored(name)
    assert_same(model.run(feeds), expected)
    assert_same(pickle.loads(pickle.dumps(model)).run(feeds), expected)


def test_a_session_runs():
    session, feeds, expected = stored("session")
    assert isinstance(session, nnopt.InferenceSession)
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("x", [2, 3, 6, 5])]
    assert_same({"y": session.run(None, feeds)[0]}, expected)


def test_the_results_of_a_run_open():
    assert pickle.loads((FIXTURES / "results.pickle").read_bytes())["y:0"].tolist() == [0, 1, 2]
