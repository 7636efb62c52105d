"""Importing TensorFlow itself, late and quietly."""

from __future__ import annotations

import importlib
import os
from functools import cache
from typing import Any

from nnopt.errors import UnsupportedError


@cache
def tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        return importlib.import_module("tensorflow")
    except ImportError as error:
        raise UnsupportedError(
            "reading a TensorFlow model needs TensorFlow; run: pip install 'nnopt[tensorflow]'"
        ) from error
