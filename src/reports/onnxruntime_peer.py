"""onnxruntime as a peer to measure against. No compiled model ever calls it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nnopt.errors import ModelError, UsageError
from nnopt.runtime.inputs import Array


def onnxruntime_runner(
    path: str,
    threads: int,
    inputs: Mapping[str, Array],
    sizes: Mapping[str, int],
    outputs: Sequence[str],
) -> Callable[[], list[Array]]:
    """A call that runs the model, given the same threads and fixed sizes as ours."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError as error:
        raise UsageError(
            "--against onnxruntime needs it installed: pip install onnxruntime"
        ) from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        session.run(outputs, inputs)
    except Exception as error:  # Its exceptions share no narrower base.
        raise ModelError(f"onnxruntime cannot run {path}: {error}") from error
    return lambda: session.run(outputs, inputs)


def relative_error(ours: Array, theirs: Array) -> float:
    """The L2 norm of the difference over that of `theirs`. Equal NaNs and infinities agree."""
    if ours.shape != theirs.shape:
        return float("inf")
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    if not differs.any():
        return 0.0
    with np.errstate(all="ignore"):
        error = np.linalg.norm(a[differs] - b[differs]) / np.linalg.norm(b[np.isfinite(b)])
    return float("inf") if np.isnan(error) else float(error)
