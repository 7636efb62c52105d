"""Reading the dimensions and initializers that onnxruntime's own `SessionOptions` does not show.

The patch sees what is added to options that are made after it. For any others, onnxruntime loads a
*probe*: a model with no nodes, whose inputs have the real model's dimension names, and whose
outputs are empty initializers with the real ones' names. Whatever the options replace then shows.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnopt.compat.onnxruntime.options import SessionOptions, recorded_calls
from nnopt.compat.onnxruntime.values import array_of
from nnopt.errors import UnsupportedError
from nnopt.support.real_onnxruntime import import_onnxruntime, real_session

made_under_patch: weakref.WeakSet[object] = weakref.WeakSet()

SIZE_PREFIX = "the probe's input for "
"""Followed by a dimension's name, this names an input."""

_WRITING_NOTHING = {"optimized_model_filepath": "", "enable_profiling": False}


def may_hide_calls(options: object) -> bool:
    is_native = any(x.__module__.startswith("onnxruntime.") for x in type(options).__mro__)
    return is_native and options not in made_under_patch


def record_hidden_calls(options: Any, probe: bytes) -> None:
    """Add to `recorded_calls` what the options replace in the probe."""
    to_value = import_onnxruntime().OrtValue.ortvalue_from_numpy
    try:
        with _without_files(options):
            session = real_session(probe, options, ["CPUExecutionProvider"], enable_fallback=0)
        sizes = {x.name: x.shape[0] for x in session.get_inputs()}
        dims = {name: size for name, size in sizes.items() if isinstance(size, int)}
        feed = {name: to_value(np.empty((dims.get(name, 0), 0), np.float32)) for name in sizes}
        results = session.run_with_ort_values(None, feed)
    except Exception as error:  # Its exceptions share no narrower base.
        raise UnsupportedError(
            "nnopt cannot read what was added to these options of onnxruntime's, such as external "
            "initializers; make them after patch_onnxruntime(), or use nnopt.SessionOptions"
        ) from error
    calls = recorded_calls.setdefault(options, SessionOptions())
    calls.dims |= {name.removeprefix(SIZE_PREFIX): size for name, size in dims.items()}
    for x, value in zip(session.get_outputs(), results, strict=True):
        if 0 not in value.shape():
            calls.initializers[x.name] = array_of(value)


@contextmanager
def _without_files(options: Any) -> Iterator[None]:
    """The probe must write neither an optimized model nor a profile. Options cannot be copied."""
    chosen = {name: value for name in _WRITING_NOTHING if (value := getattr(options, name))}
    for name in chosen:
        setattr(options, name, _WRITING_NOTHING[name])
    try:
        yield
    finally:
        for name, value in chosen.items():
            setattr(options, name, value)
