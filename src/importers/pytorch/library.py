"""Importing PyTorch lazily, and reporting its failures as our own errors."""

from __future__ import annotations

import importlib
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from nnopt.errors import UnsupportedError
from nnopt.support.api_calls import api_call
from nnopt.support.forks import allowing_forks

_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)  # The holder is not copied into a child.


def require(package: str) -> Any:
    try:
        module = importlib.import_module(package)
    except ImportError as error:
        if error.name != package:
            raise UnsupportedError(f"{package} is installed but does not load: {error}") from error
        raise UnsupportedError(
            f"reading PyTorch models needs {package}, from the extra nnopt[torch]; "
            'in a clone of nnopt, run: pip install ".[torch]"'
        ) from error
    if package == "torch" and not hasattr(module.Tensor, "const_data_ptr"):
        raise UnsupportedError(
            f"PyTorch {module.__version__} is too old for nnopt; install the extra nnopt[torch], "
            "or export the model to ONNX"
        )
    return module


@contextmanager
def exclusively() -> Iterator[None]:
    """Admit one thread at a time, as PyTorch's tracers and our marks on weights are global."""
    # AOTAutograd makes a graph's first call under a dispatch mode, which would upset tracing.
    without_modes = require("torch.utils._python_dispatch")._disable_current_modes()
    with allowing_forks(), _lock, api_call(), without_modes:  # The holder may wait for a fork.
        yield


@contextmanager
def tracing() -> Iterator[None]:
    """Trace quietly, and alike whether or not the caller is in inference mode or autocast."""
    torch = require("torch")
    with exclusively(), warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield


def root_cause(error: BaseException) -> str:
    """Give the message at the bottom of PyTorch's chain of exceptions, without its boilerplate."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).partition("\n\nWhile executing")[0].strip() or type(error).__name__
