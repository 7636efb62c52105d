"""Tables of small TensorFlow graphs, each of which must give what TensorFlow gives."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
from engines import ENGINES
from tensorflow_graph import built, check


@dataclass(frozen=True)
class Row:
    function: Callable
    cases: list
    shapes: list | None
    tolerances: dict

    def check(self, engine):
        graph = built(self.function, *self.cases[0], shapes=self.shapes)
        check(engine, graph, *self.cases, **self.tolerances)


def row(function, *arrays, shapes=None, again=(), **tolerances):
    """`again` holds further inputs for the same compilation."""
    return Row(function, [arrays, *again], shapes, tolerances)


def table_test(rows):
    """A test of every row, evaluated and compiled at -O3. The slow tests add -O0."""
    engines = [
        pytest.param(engine, id=name, marks=pytest.mark.slow if name == "O0" else [])
        for name, engine in ENGINES.items()
    ]

    @pytest.mark.parametrize("engine", engines)
    @pytest.mark.parametrize("name", rows)
    def test(name, engine):
        rows[name].check(engine)

    return test
