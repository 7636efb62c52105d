"""The small models that compilers get wrong, at every level and through the reference."""

from functools import cache

import pytest
from hard_cases import CASES
from oracles import assert_same

import nnopt


@cache
def expected(name):
    return CASES[name].expected()


@pytest.mark.parametrize("level", range(4), ids="O{}".format)
@pytest.mark.parametrize("name", CASES)
def test_compiled(name, level):
    case, graph = CASES[name], CASES[name].graph()
    got = nnopt.compile(graph.model(), opt_level=level).run(graph.feeds)
    assert_same(got, expected(name), case.rtol, case.atol)


@pytest.mark.parametrize("name", CASES)
def test_evaluated(name):
    case, graph = CASES[name], CASES[name].graph()
    got = nnopt.evaluate(nnopt.load(graph.model()), graph.feeds)
    assert_same(got, expected(name), case.rtol, case.atol)
