"""The cache turned on in a folder of the test's own, and a model to put in it."""

from unittest import mock

import pytest
from onnx_graph import Graph

import nnopt.compilation.steps


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Where the entries go."""
    monkeypatch.setenv("NNOPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("NNOPT_CACHE_SIZE")
    return tmp_path / "cache" / "compiled"


@pytest.fixture
def compilations():
    """Its `call_count` is the number of times that code was made in this process."""
    with mock.patch(
        "nnopt.compilation.steps.make_program", wraps=nnopt.compilation.steps.make_program
    ) as counter:
        yield counter


@pytest.fixture
def layer():
    """Makes graphs that differ only in the values of their weights."""

    def make(scale=1.0, width=48):
        g = Graph()
        x = g.input("x", g.normal(2, 32), ["batch", 32])
        weights = g.constant(scale * g.normal(32, width), "w")
        g.output("y", "Relu", g.output("product", "MatMul", x, weights))
        return g

    return make


@pytest.fixture
def path(tmp_path, layer):
    return layer().save(tmp_path / "layer.onnx")
