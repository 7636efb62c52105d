"""Plugins hold for a whole process, so each test here gets a registry of its own."""

import sys
from pathlib import Path

import pytest

from nnopt.importers.onnx import registry
from nnopt.support import plugins

EXAMPLE = Path(__file__).parents[3] / "examples" / "plugin" / "swish.py"


@pytest.fixture(autouse=True)
def _no_plugins(monkeypatch):
    monkeypatch.setattr(plugins, "_registry", plugins.Registry())
    monkeypatch.setattr(registry, "CONVERTERS", {k: [*v] for k, v in registry.CONVERTERS.items()})
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture
def example():
    return EXAMPLE
