"""Fixtures that the unit tests share."""

import os
from dataclasses import dataclass

import pytest

# onnxruntime reports usage over the network unless this is set before it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Every test compiles for itself. Those of the cache turn it on, in a folder of their own.
os.environ["NNOPT_CACHE_SIZE"] = "0"
# Test files run side by side, and NumPy's idle threads would spin on the others' cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# TensorFlow turns oneDNN on by the processor's features. Its other kernels refuse dilated
# transposed convolutions and leave some outputs of batch norm unset, so they are no reference.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
# Reports wrap to the terminal, whose width must not matter to a test.
os.environ["COLUMNS"] = "100"
# A schedule rule that goes wrong only warns users, but fails a test, also in a child process.
os.environ["PYTHONWARNINGS"] = "error:internal error"

pytest.register_assert_rewrite("oracles")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", os.environ["PYTHONWARNINGS"])


@pytest.fixture
def compilations(monkeypatch):
    """Grows by one each time machine code is made."""
    from nnopt.compilation import steps

    made, make = [], steps.make_program
    monkeypatch.setattr(steps, "make_program", lambda *args: made.append(1) or make(*args))
    return made


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the `nnopt` command in this process, in `tmp_path`, and checks its exit status."""
    from nnopt.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        outcome = Outcome(code, *capsys.readouterr())
        assert outcome.status == status, outcome.err
        return outcome

    return run
