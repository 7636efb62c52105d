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
from nnopt.support.garbage_collection import making_long_lived

if TYPE_CHECKING:
    from nnopt.api import build_c, compile, evaluate, load, load_compiled, optimize, save
    from nnopt.compat.onnxruntime.interface import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        InferenceSession,
        IOBinding,
        ModelMetadata,
        NodeArg,
        OrtValue,
        RunOptions,
        SessionOptions,
        disable_telemetry_events,
        get_available_providers,
        get_device,
        set_default_logger_severity,
        set_default_logger_verbosity,
        set_seed,
    )
    from nnopt.compat.onnxruntime.patch import patch_onnxruntime
    from nnopt.language.model import LanguageModel
    from nnopt.quantization.api import quantization_report, quantize
    from nnopt.reports.inspection import inspect
    from nnopt.reports.profiling import profile
    from nnopt.support.plugins import load_plugin
    from nnopt.verification.api import verify

__version__ = "0.1.0"

__all__ = [
    "DeviceError",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "LanguageModel",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "OutOfMemoryError",
    "OutputError",
    "RunOptions",
    "SessionOptions",
    "TerminatedError",
    "UnsupportedError",
    "UsageError",
    "build_c",
    "compile",
    "disable_telemetry_events",
    "evaluate",
    "get_available_providers",
    "get_device",
    "inspect",
    "load",
    "load_compiled",
    "load_plugin",
    "optimize",
    "patch_onnxruntime",
    "profile",
    "quantization_report",
    "quantize",
    "save",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
    "verify",
]

_HOMES = {
    "api": ("build_c", "compile", "evaluate", "load", "load_compiled", "optimize", "save"),
    "compat.onnxruntime.patch": ("patch_onnxruntime",),
    "language.model": ("LanguageModel",),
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
    homes = (home for home, names in _HOMES.items() if name in names)
    home = next(homes, "compat.onnxruntime.interface")
    with making_long_lived():
        return getattr(importlib.import_module(f"nnopt.{home}"), name)


def __dir__() -> list[str]:
    return __all__
