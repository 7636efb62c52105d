"""Execution providers, which are onnxruntime's names for what nnopt calls targets."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from nnopt.compat.onnxruntime.unhonoured import warn_caller, warn_once
from nnopt.errors import DeviceError, UsageError
from nnopt.runtime.gpu.cuda_driver import device_count
from nnopt.support.api_calls import api_call
from nnopt.targets.target import find_target

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"

_REMOTE_PROVIDER = "AzureExecutionProvider"
"""onnxruntime's CPU build lists this first, so libraries pick it. It runs no standard operator."""

_CUDA_SETTINGS = (
    *("device_id", "use_tf32"),
    # The rest tune onnxruntime's memory and its choice of kernels, and cannot affect results.
    *("arena_", "cudnn_", "do_copy_", "enable_cuda_graph", "gpu_", "prefer_nhwc", "tunable_op_"),
)


@api_call()
def get_available_providers() -> list[str]:
    return [CUDA_PROVIDER, CPU_PROVIDER] if device_count() else [CPU_PROVIDER]


@api_call()
def get_device() -> str:
    return "GPU" if device_count() else "CPU"


def chosen_target(
    providers: Sequence[Any] | None, options: Sequence[Any] | None, may_use_cpu: bool
) -> str:
    """Pick the first provider that works here. Each is a name, or a name and its settings."""
    if isinstance(providers, str):
        raise UsageError(f"providers is a list, as in providers=['{providers}']")
    for provider, listed in itertools.zip_longest(providers or (), options or ()):
        name, settings = provider if isinstance(provider, tuple | list) else (provider, listed)
        if name == CPU_PROVIDER:
            break
        if name == CUDA_PROVIDER:
            try:
                return _cuda_target(settings or {})
            except DeviceError as error:
                if not may_use_cpu:
                    raise
                warn_caller(f"the model runs on the CPU: {error}")
        elif name not in (_REMOTE_PROVIDER, None):
            warn_once(f"nnopt has no {name}, and uses the next provider, or else the CPU")
    return "cpu"


def provider_options_of(target: str) -> dict[str, dict[str, str]]:
    """Give the providers of a target from `chosen_target`, with the settings that are in effect."""
    if target == "cpu":
        return {CPU_PROVIDER: {}}
    _, device, *tf32 = target.split(":")
    return {CUDA_PROVIDER: {"device_id": device, "use_tf32": str(len(tf32))}, CPU_PROVIDER: {}}


def _cuda_target(settings: Mapping[str, object]) -> str:
    """Unlike onnxruntime's, TF32 is off unless it is asked for."""
    tf32 = str(settings.get("use_tf32")).lower() in ("1", "true")
    target = f"cuda:{settings.get('device_id', 0)}" + ":tf32" * tf32
    find_target(target).check_runs_here()
    for name in settings:
        if not name.startswith(_CUDA_SETTINGS):
            warn_once(f"nnopt ignores the option '{name}' of {CUDA_PROVIDER}")
    return target
