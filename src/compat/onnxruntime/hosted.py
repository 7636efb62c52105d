"""The session behind a patched `onnxruntime.InferenceSession`, which has onnxruntime at hand."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from nnopt.compat.onnxruntime.binding import Buffers
from nnopt.compat.onnxruntime.session import InferenceSession
from nnopt.compat.onnxruntime.unhonoured import warn_caller
from nnopt.errors import UnsupportedError

with_adapters: weakref.WeakSet[object] = weakref.WeakSet()
"""The patch notes here each of onnxruntime's `RunOptions` that was given a LoRA adapter."""


def warn_of_fallback(source: object, error: Exception) -> None:
    name = "a model" if isinstance(source, bytes) else source
    warn_caller(f"{name} runs on onnxruntime, because nnopt refuses it: {error}")


class HostedSession(InferenceSession):
    """A model that is specialized on its inputs can be refused by a run, so runs fall back too."""

    def __init__(
        self, make_real: Callable[[], Any], fallback: bool, /, *arguments: Any, **named: Any
    ) -> None:
        self._make_real, self._fallback = make_real, fallback
        self._real: Any = None
        self._falling_back = threading.Lock()
        super().__init__(*arguments, **named)

    def _write_optimized_model(self) -> None:
        """onnxruntime's quantizers and optimizers read this file, which only it can write."""
        self._make_real()

    def _infer(
        self, feed: Mapping[str, object], buffers: Buffers, run_options: object
    ) -> Mapping[str, Any]:
        if self.runs_on_nnopt:
            try:
                if run_options is not None and run_options in with_adapters:
                    raise UnsupportedError("LoRA adapters in RunOptions are not supported")
                return super()._infer(feed, buffers, run_options)
            except UnsupportedError as error:
                if not self._fallback:
                    raise
                self._fall_back(error)
        results = self._real.run(self._output_names, feed, run_options)
        return dict(zip(self._output_names, results, strict=True))

    def _fall_back(self, error: UnsupportedError) -> None:
        with self._falling_back:
            if self.runs_on_nnopt:
                self._real = self._make_real()
                warn_of_fallback(self._model_path or b"", error)
                self.runs_on_nnopt = False
