"""ONNX files as real tools write them agree with onnxruntime, at every level and every way in."""

from functools import cache

import numpy as np
import pytest
from oracles import assert_same, read_npz, run_onnxruntime
from wild_cases import CASES

import nnopt

every_case = pytest.mark.parametrize("name", CASES)
loose_cases = pytest.mark.parametrize(
    "name", [name for name, x in CASES.items() if x.build.__module__.endswith(("shapes", "ranks"))]
)


@cache
def prepared(name):
    """Give the model, and the inputs and the expected outputs of each call."""
    model, calls = CASES[name].model_and_calls()
    return model, [(feeds, run_onnxruntime(model, feeds)) for feeds in calls]


def check(name, run, count=None):
    for feeds, expected in prepared(name)[1][:count]:
        assert_same(run(feeds), expected, CASES[name].rtol, CASES[name].atol)


@pytest.mark.parametrize("level", range(4), ids="O{}".format)
@every_case
def test_compiled(name, level, compilations):
    check(name, nnopt.compile(prepared(name)[0], opt_level=level).run)
    assert len(compilations) == CASES[name].programs


@every_case
def test_evaluated(name):
    check(name, lambda feeds: nnopt.evaluate(prepared(name)[0], feeds))


@loose_cases
def test_in_a_session(name):
    session = nnopt.InferenceSession(prepared(name)[0].SerializeToString())
    outputs = [x.name for x in session.get_outputs()]
    check(name, lambda feeds: dict(zip(outputs, session.run(None, feeds), strict=True)))


@loose_cases
def test_on_the_command_line(name, cli, tmp_path):
    (tmp_path / "net.onnx").write_bytes(prepared(name)[0].SerializeToString())

    def run(feeds):
        np.savez("in.npz", **feeds)
        cli("run", "net.onnx", "-i", "in.npz", "-o", "out.npz")
        cli("verify", "net.onnx", "-i", "in.npz")
        return read_npz("out.npz")

    check(name, run, count=1)
