"""Plugins hold for a whole process, so each test here gets a registry of its own."""

import sys
from pathlib import Path

import pytest

from nnopt.importers.onnx.registry import CONVERTERS
from nnopt.support import plugins

EXAMPLE = Path(__file__).parents[3] / "examples" / "plugin" / "swish.py"


@pytest.fixture(autouse=True)
def _no_plugins(monkeypatch):
    monkeypatch.setattr(plugins, "_registry", plugins.Registry())
    monkeypatch.setattr(CONVERTERS, "versions", {k: {**v} for k, v in CONVERTERS.versions.items()})
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture
def example():
    return EXAMPLE
