import pytest

from nnopt.compat.onnxruntime import unhonoured


@pytest.fixture(autouse=True)
def no_warning_given_yet(monkeypatch):
    monkeypatch.setattr(unhonoured, "_given", set())
