"""The names that `import nnopt as ort` offers, as does the stand-in for a missing onnxruntime."""

from __future__ import annotations

from nnopt.compat.onnxruntime.binding import IOBinding
from nnopt.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from nnopt.compat.onnxruntime.providers import get_available_providers, get_device
from nnopt.compat.onnxruntime.session import InferenceSession
from nnopt.compat.onnxruntime.signature import ModelMetadata, NodeArg
from nnopt.compat.onnxruntime.unhonoured import warn_once
from nnopt.compat.onnxruntime.values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def disable_telemetry_events() -> None:
    """nnopt has no telemetry, so it is off already."""


def set_default_logger_severity(severity: int) -> None:
    """nnopt writes no log, at any severity."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """nnopt writes no log, at any verbosity."""


def set_seed(seed: int) -> None:
    warn_once("nnopt ignores set_seed; a random operator repeats only if it has a seed attribute")
