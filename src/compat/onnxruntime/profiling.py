"""The trace that `SessionOptions.enable_profiling` asks for, with an event for each run."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnopt.errors import OutputError

_MAX_EVENTS = 1_000_000
"""A server may never end its profile. onnxruntime stops recording at this count too."""


class Trace:
    """Collects events in Chrome's trace format. `nnopt profile` is what times single kernels."""

    def __init__(self, prefix: str) -> None:
        self.started = time.time_ns()
        self._stem = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}"
        self._events: list[tuple[str, int, int, int]] = []

    @contextmanager
    def event(self, name: str) -> Iterator[None]:
        start, counter = time.time_ns() - self.started, time.perf_counter_ns()
        yield
        if len(self._events) < _MAX_EVENTS:
            duration = time.perf_counter_ns() - counter
            self._events.append((name, threading.get_native_id(), start // 1000, duration // 1000))

    def save(self) -> str:
        """Write a new file, and return its name."""
        common = {"cat": "Session", "ph": "X", "pid": os.getpid(), "args": {}}
        keys = ("name", "tid", "ts", "dur")
        events = [common | dict(zip(keys, event, strict=True)) for event in self._events]
        path = Path(f"{self._stem}_{self.started % 10**9:09}.json")
        try:
            path.write_text(json.dumps(events))
        except OSError as error:
            raise OutputError(f"cannot write the profile {path}: {error.strerror}") from error
        return str(path)
