"""A PyTorch that lacks what nnopt relies on is named as the cause."""

import sys
from types import SimpleNamespace

import pytest

import nnopt
from nnopt.importers.pytorch.library import require


def test_an_old_release_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=object, __version__="2.11.0"))
    with pytest.raises(nnopt.UnsupportedError, match=r"PyTorch 2\.11\.0 is too old"):
        require("torch")
