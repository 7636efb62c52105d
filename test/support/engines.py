"""The ways of running a model that must agree, and comparing one of them with onnxruntime."""

from functools import partial

import pytest
from oracles import assert_same, run_onnxruntime

import nnopt


def _compiled(level, source):
    return nnopt.compile(source, level, threads=2).run


ENGINES = {
    "evaluate": lambda source: partial(nnopt.evaluate, source),
    "O0": partial(_compiled, 0),
    "O3": partial(_compiled, 3),
}
"""Each takes a model, and gives a function from its inputs to its outputs."""

every_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES.keys())


def one_program(engine):
    """Like `engine`, but it refuses a model that would be compiled again for other inputs."""
    return lambda model: engine(nnopt.load(model))


def check(engine, g, *changes, oracle=run_onnxruntime):
    """Run one compilation on the graph's own inputs, then with each of `changes` made to them."""
    model = g.model()
    run = engine(model)
    for feeds in (g.feeds | change for change in ({}, *changes)):
        assert_same(run(feeds), oracle(model, feeds))
    return run
