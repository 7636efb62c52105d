"""onnxruntime as a peer to measure against. No compiled model ever calls it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nnopt.errors import ModelError, UsageError
from nnopt.runtime.inputs import Array
from nnopt.support.files import as_utf8, utf8_folder
from nnopt.support.real_onnxruntime import import_onnxruntime, real_session

if TYPE_CHECKING:
    from onnx import ModelProto

_PROVIDERS = ["CPUExecutionProvider"]


def onnxruntime_runner(
    path: str,
    threads: int,
    inputs: Mapping[str, Array],
    sizes: Mapping[str, int],
    outputs: Sequence[str],
) -> Callable[[], list[Array]]:
    """Returns a function that runs the model, with the same threads and fixed sizes as ours."""
    onnxruntime = _library()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    try:
        if path == as_utf8(path):
            session = real_session(path, options, _PROVIDERS)
        else:
            session = _session_of(Path(path).read_bytes(), Path(path).parent, options)
        session.run(outputs, inputs)
    except Exception as error:  # Its exceptions share no narrower base.
        raise ModelError(f"onnxruntime cannot run {path}: {error}") from error
    return lambda: session.run(outputs, inputs)


def relative_error(ours: Array, theirs: Array) -> float:
    """Returns the relative L2 error. Equal NaNs and infinities count as no error.

    For strings, it is the share that differ.
    """
    if ours.shape != theirs.shape:
        return float("inf")
    if theirs.dtype.kind == "U":
        return float(np.count_nonzero(ours != theirs) / max(theirs.size, 1))
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    if not differs.any():
        return 0.0
    with np.errstate(all="ignore"):
        error = np.linalg.norm(a[differs] - b[differs]) / np.linalg.norm(b[np.isfinite(b)])
    return float("inf") if np.isnan(error) else float(error)


def onnxruntime_results(
    model: ModelProto, folder: Path | None, inputs: Mapping[str, object], outputs: Sequence[str]
) -> list[Any]:
    """Computes any of a model's tensors, unoptimized. `folder` holds its external data."""
    onnxruntime = _library()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    # Its rewrites change results: for one, products of bytes may saturate.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    more = type(model)()
    for name in set(outputs) - {output.name for output in model.graph.output}:
        more.graph.output.add(name=name)
    try:
        data = model.SerializeToString() + more.SerializeToString()  # Joined messages merge.
        return list(_session_of(data, folder, options).run(outputs, dict(inputs)))
    except Exception as error:  # Its exceptions share no narrower base.
        raise ModelError(f"onnxruntime cannot run the model: {error}") from error


def _session_of(model: bytes, folder: Path | None, options: Any) -> Any:
    with ExitStack() as stack:
        if folder is not None:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, stack.enter_context(utf8_folder(folder)))
        return real_session(model, options, _PROVIDERS)


def _library() -> Any:
    try:
        return import_onnxruntime()
    except ImportError as error:
        raise UsageError(
            "--against onnxruntime needs it installed: pip install onnxruntime"
        ) from error
