"""Calling functions in a worker process, so that a crash or a hang is a result like any other."""

import faulthandler
import multiprocessing
import resource
import signal
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

MEMORY_LIMIT = 4 << 30
"""Beyond the address space that the worker starts with, of which TensorFlow takes much."""
PATIENCE = 10
"""The limit is on CPU time. On the clock, a busy machine may take this many times as long."""


@dataclass(frozen=True)
class Failure:
    kind: str
    """Short, and the same for failures that are likely to have the same cause."""
    detail: str

    @property
    def summary(self):
        return self.detail.strip().rpartition("\n")[2][:200]

    @staticmethod
    def of(error):
        place = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} in {Path(place.filename).name}:{place.name}"
        # Without the error's notes, in which xDSL prints the whole module.
        stack = "".join(traceback.format_tb(error.__traceback__, limit=-12))
        return Failure(kind, f"{stack}{type(error).__name__}: {error}")


class Sandbox:
    """The worker is forked on demand and serves many calls, as starting one takes seconds."""

    def __init__(self):
        self._worker = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._worker is not None:
            self._stop()

    def call(self, seconds, function, *args):
        """What the function returns, or a `Failure` if it raises, crashes or takes too long."""
        if self._worker is None:
            self._start()
        self._pipe.send((seconds, function, args))
        try:
            if self._pipe.poll(PATIENCE * seconds):
                return self._pipe.recv()
        except (EOFError, ConnectionResetError):
            self._worker.join()
        status, last_words = self._stop()
        if status in (-signal.SIGPROF, -signal.SIGKILL):
            return Failure("hang", f"{last_words}no result after {seconds} s of CPU time")
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return Failure(f"crash ({cause})", f"{last_words}the worker process died")

    def _start(self):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115  (It lives as long as the worker.)
        self._worker = context.Process(target=self._serve, args=(theirs,))
        self._worker.start()
        theirs.close()

    def _stop(self):
        worker, self._worker = self._worker, None
        worker.kill()
        worker.join()
        self._pipe.close()
        with self._log as log:
            log.seek(0)
            return worker.exitcode, "".join(log.readlines()[:20])

    def _serve(self, pipe):
        self._pipe.close()
        faulthandler.enable(self._log)
        faulthandler.register(signal.SIGPROF, self._log, chain=True)
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + MEMORY_LIMIT
        if hard == resource.RLIM_INFINITY or hard > limit:
            resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
        while True:
            seconds, function, args = pipe.recv()
            signal.setitimer(signal.ITIMER_PROF, seconds)
            try:
                result = function(*args)
            except Exception as error:
                result = Failure.of(error)
            signal.setitimer(signal.ITIMER_PROF, 0)
            pipe.send(result)
