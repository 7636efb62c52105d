"""A schedule rule that takes an illegal step fails the tests, and costs users only speed."""

import numpy as np
import pytest
from onnx_graph import Graph

import nnopt
from nnopt.lowering.schedules.cpu import rules


def illegal_step(plan, nest):
    plan.split(nest.names[0], 0, "outer", "inner")
    return True


def declined_step(plan, nest):
    plan.step_or_decline("split", nest.names[0], 0, "outer", "inner")
    return True


def run_relu(monkeypatch, rule):
    monkeypatch.setattr(rules, "CPU_RULES", (rule, *rules.CPU_RULES))
    g = Graph()
    g.output("y", "Relu", g.input("x", x := g.normal(40)))
    np.testing.assert_array_equal(nnopt.compile(g.model())(x), np.maximum(x, 0))


def test_it_is_an_error_in_tests(monkeypatch):
    with pytest.raises(RuntimeWarning, match=r"internal error in nnopt's illegal_step.*positive"):
        run_relu(monkeypatch, illegal_step)


def test_users_get_a_warning_and_the_right_result(monkeypatch):
    with pytest.warns(RuntimeWarning, match="internal error"):
        run_relu(monkeypatch, illegal_step)


def test_a_rule_may_decline(monkeypatch):
    run_relu(monkeypatch, declined_step)
