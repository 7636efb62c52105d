"""Importing TensorFlow and Keras themselves, lazily and quietly."""

from __future__ import annotations

import importlib
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

from nnopt.errors import UnsupportedError

_STANDARD_ERROR = 2

_silence = threading.RLock()
"""`quietly` changes process-wide settings, which must be restored in order."""


@cache
def tensorflow() -> Any:
    # A SavedModel may bring in Keras, which settles on its back end as it is imported.
    with quietly(), _environment(TF_CPP_MIN_LOG_LEVEL="3", KERAS_BACKEND="tensorflow"):
        return _imported("tensorflow")


def keras() -> Any:
    tensorflow()
    with quietly(), _environment(KERAS_BACKEND="tensorflow"):
        module = _imported("keras")
    if (backend := module.backend.backend()) != "tensorflow":
        raise UnsupportedError(
            f"Keras runs on {backend} in this process; set KERAS_BACKEND=tensorflow, "
            "or save the model and compile the file in another process"
        )
    return module


@contextmanager
def quietly() -> Iterator[None]:
    """Drop TensorFlow's logs and warnings. No setting stops all that its C++ code writes."""
    with _silence, warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        with suppress(OSError, AttributeError), open(os.devnull, "wb") as nowhere:  # If it is open.
            sys.stderr.flush()
            kept = os.dup(_STANDARD_ERROR)
            undo.callback(os.close, kept)
            undo.callback(os.dup2, kept, _STANDARD_ERROR)
            os.dup2(nowhere.fileno(), _STANDARD_ERROR)
        yield


@contextmanager
def _environment(**settings: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _imported(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        if error.name != package:
            cause = str(error).strip().partition("\n")[0]
            raise UnsupportedError(f"{package} is installed but does not load: {cause}") from error
        raise UnsupportedError(
            "reading TensorFlow and Keras models needs the extra nnopt[tensorflow]; "
            'in a clone of nnopt, run: pip install ".[tensorflow]"'
        ) from error
