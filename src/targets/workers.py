"""Generating object code in worker processes, while this one goes on emitting kernels.

Each job is appended to a file, and a ticket for it goes into a pipe. Whoever is idle reads the next
ticket, as make's jobs do, and this process joins in once it has emitted them all. So there are no
threads to wait for the GIL, and a worker that is slow to start, or cannot start, delays nothing.

A worker is a new Python that runs `llvm_backend.py`. It is not forked and never imports the user's
script, so threads, notebooks and daemonic processes make no difference.
"""

from __future__ import annotations

import marshal
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import IO

import llvmlite

from nnopt.errors import Error, UsageError
from nnopt.support.forks import let_forks_pass
from nnopt.support.system import anonymous_file, usable_cores
from nnopt.targets import llvm_backend
from nnopt.targets.cpu import reporting_rejection
from nnopt.targets.llvm_backend import TICKET, CodeGenerator
from nnopt.targets.older_llvm import for_installed_llvm

BYTES_PER_WORKER = 48 << 10
"""LLVM compiles this much assembly in the time that a worker takes to start."""

MAX_PROCESSES = 4
"""One process emits assembly about as fast as three compile it."""


def compile_processes() -> int:
    """Count the processes that may generate code at once, this one included."""
    if not (text := os.environ.get("NNOPT_COMPILE_JOBS")):
        return min(usable_cores(), MAX_PROCESSES)
    if not text.isdecimal() or int(text) < 1:
        raise UsageError(f"NNOPT_COMPILE_JOBS must be a number from 1 up, not '{text}'")
    return int(text)


class CodeQueue:
    """Collects LLVM assembly, and gives its object code. No worker outlives the `with` block."""

    def __enter__(self) -> CodeQueue:
        self._spare = compile_processes() - 1 if _is_plain_python() else 0
        self._workers: list[tuple[subprocess.Popen[bytes], IO[bytes]]] = []
        self._positions: list[int] = []
        self._done: dict[int, bytes] = {}
        with ExitStack() as resources:
            self._jobs = resources.enter_context(anonymous_file())
            self._tickets, self._ticket_inlet = os.pipe()
            resources.callback(os.close, self._tickets)
            resources.callback(os.close, self._ticket_inlet)
            os.set_blocking(self._ticket_inlet, False)
            self._resources = resources.pop_all()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._resources.close()

    def submit(self, generator: CodeGenerator, text: str) -> None:
        let_forks_pass()
        job = marshal.dumps((tuple(generator), for_installed_llvm(text)))
        position = self._jobs.tell()
        self._jobs.write(job)
        self._jobs.flush()
        self._positions.append(position)
        self._issue(TICKET.pack(position, len(job)))
        if self._spare and self._jobs.tell() > BYTES_PER_WORKER * 4 ** len(self._workers):
            self._spare -= 1
            with suppress(OSError):  # This process then does that share too.
                self._start_worker()

    def results(self) -> list[bytes]:
        """Finish all the jobs. Their objects come in the order of submission."""
        for _ in range(1 + len(self._workers)):
            self._issue(TICKET.pack(0, 0))
        while self._take_job():
            let_forks_pass()
        complaints = []
        for worker, messages in self._workers:
            if len(self._done) < len(self._positions):
                objects, _ = worker.communicate()
                if worker.returncode == 0 and objects:
                    self._done |= marshal.loads(objects)
                else:
                    complaints.append(_cause_of_death(worker, messages))
        if len(self._done) < len(self._positions):
            raise Error(
                f"a process that generates machine code {' and another '.join(complaints)}; "
                "NNOPT_COMPILE_JOBS=1 does without such processes"
            )
        return [self._done[position] for position in self._positions]

    def _issue(self, ticket: bytes) -> None:
        while True:
            try:
                os.write(self._ticket_inlet, ticket)
                return
            except BlockingIOError:  # The pipe is full.
                self._take_job()

    def _take_job(self) -> bool:
        with reporting_rejection():
            done = llvm_backend.take_job(self._tickets, self._jobs.fileno())
        self._done.update([done] if done else [])
        return done is not None

    def _start_worker(self) -> None:
        descriptors = self._tickets, self._jobs.fileno()
        messages = self._resources.enter_context(anonymous_file())
        worker = subprocess.Popen(
            [
                sys.executable,
                "-S",
                "-P",
                llvm_backend.__file__,
                *map(str, [os.getpid(), *descriptors]),
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=messages,
            pass_fds=descriptors,
            env=os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parents[1])},
            process_group=0,  # Ctrl-C is for this process to handle.
        )
        self._resources.enter_context(worker)
        self._resources.callback(worker.kill)
        self._workers.append((worker, messages))


def _is_plain_python() -> bool:
    """In a frozen or embedding program, `sys.executable` would start that program again."""
    return Path(sys.executable or "").name.startswith("python") and not hasattr(sys, "frozen")


def _cause_of_death(worker: subprocess.Popen[bytes], messages: IO[bytes]) -> str:
    messages.seek(0)
    said = [
        x for x in messages.read().decode(errors="replace").splitlines() if "error" in x.lower()
    ]
    if worker.returncode == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    cause = signal.strsignal(-worker.returncode) if worker.returncode < 0 else "an error"
    return f"ended with {': '.join([str(cause).lower(), *said[-1:]])}"
