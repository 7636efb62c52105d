"""nnopt compiles neural networks to fast native code.

The compiler loads on first use, so that importing the runtime alone does not bring in xDSL.
"""

from __future__ import annotations

import importlib
import time
from typing import TYPE_CHECKING, Any

from nnopt.errors import (
    DeviceError,
    Error,
    InputError,
    ModelError,
    OutOfMemoryError,
    OutputError,
    TerminatedError,
    UnsupportedError,
    UsageError,
)
from nnopt.support.forks import delaying_forks

if TYPE_CHECKING:
    from nnopt.api import build_c, compile, evaluate, load, load_compiled, optimize, save
    from nnopt.quantization.api import quantization_report, quantize
    from nnopt.reports.inspection import inspect
    from nnopt.reports.profiling import profile
    from nnopt.session import (
        ExecutionMode,
        GraphOptimizationLevel,
        InferenceSession,
        RunOptions,
        SessionOptions,
        get_available_providers,
        get_device,
        set_default_logger_severity,
    )
    from nnopt.support.plugins import load_plugin
    from nnopt.verification.api import verify

__all__ = [
    "DeviceError",
    "Error",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "ModelError",
    "OutOfMemoryError",
    "OutputError",
    "RunOptions",
    "SessionOptions",
    "TerminatedError",
    "UnsupportedError",
    "UsageError",
    "build_c",
    "compile",
    "evaluate",
    "get_available_providers",
    "get_device",
    "inspect",
    "load",
    "load_compiled",
    "load_plugin",
    "optimize",
    "profile",
    "quantization_report",
    "quantize",
    "save",
    "set_default_logger_severity",
    "verify",
]

_HOMES = {
    "api": ("build_c", "compile", "evaluate", "load", "load_compiled", "optimize", "save"),
    "support.plugins": ("load_plugin",),
    "quantization.api": ("quantization_report", "quantize"),
    "reports.inspection": ("inspect",),
    "reports.profiling": ("profile",),
    "verification.api": ("verify",),
}

_IMPORTED_AT = time.time_ns()
"""The compile cache must know whether the source has been edited since."""


@delaying_forks()
def __getattr__(name: str) -> Any:
    if name in ("backend", "extend", "testing"):
        return importlib.import_module(f"nnopt.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'nnopt' has no attribute '{name}'")
    home = next((home for home, names in _HOMES.items() if name in names), "session")
    return getattr(importlib.import_module(f"nnopt.{home}"), name)


def __dir__() -> list[str]:
    return __all__
