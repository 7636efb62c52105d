"""Plugins hold for a whole process, so each test here gets a registry of its own."""

import sys
from pathlib import Path

import pytest

import nnopt
from nnopt.importers.onnx.registry import CONVERTERS, load_converters
from nnopt.support import plugins

EXAMPLE = Path(__file__).parents[3] / "examples" / "plugin" / "swish.py"


@pytest.fixture(autouse=True)
def _no_plugins(monkeypatch):
    load_converters()
    monkeypatch.setattr(plugins, "_registry", plugins.Registry())
    monkeypatch.setattr(CONVERTERS, "versions", {k: {**v} for k, v in CONVERTERS.versions.items()})
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture
def example():
    return EXAMPLE


@pytest.fixture
def load_example():
    return lambda name: nnopt.load_plugin(EXAMPLE.with_name(name))


@pytest.fixture
def forget_plugins(monkeypatch):
    """What follows runs as in a new process that loads no plugin."""
    return lambda: monkeypatch.setattr(plugins, "_registry", plugins.Registry())
