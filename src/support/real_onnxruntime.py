"""Reaching the installed onnxruntime, whether or not `patch_onnxruntime` has been called."""

from __future__ import annotations

import os
from contextvars import ContextVar
from typing import Any

_wants_real = ContextVar("wants_real_onnxruntime", default=False)


def import_onnxruntime() -> Any:
    """Import it with its telemetry off. The module that stands in for a missing one is refused."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    if getattr(onnxruntime, "is_stand_in", False):
        raise ModuleNotFoundError("No module named 'onnxruntime'", name="onnxruntime")
    return onnxruntime


def real_session(*arguments: Any, **named: Any) -> Any:
    """Make an `onnxruntime.InferenceSession` that runs on onnxruntime."""
    token = _wants_real.set(True)
    try:
        return import_onnxruntime().InferenceSession(*arguments, **named)
    finally:
        _wants_real.reset(token)


def wants_real_session() -> bool:
    """Tell the patch whether this thread is inside `real_session`."""
    return _wants_real.get()
