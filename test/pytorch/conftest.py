"""These tests need PyTorch, so `make test-torch` runs them apart from the others."""

import os

import pytest
import torch

os.environ["NNOPT_CACHE_SIZE"] = "0"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True)
def _fresh_pytorch():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def compilations(monkeypatch):
    """Lists the graphs that reach the compiler, which shows that nnopt really ran."""
    from nnopt.compat.pytorch import executable

    graphs, compile_model = [], executable.compile_model

    def recording(source, options):
        graphs.append(source.given)
        return compile_model(source, options)

    monkeypatch.setattr(executable, "compile_model", recording)
    return graphs
