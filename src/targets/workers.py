"""Generating object code in worker processes, while this one goes on emitting kernels.

Each job is appended to a file, and a ticket for it goes into a pipe. Whoever is idle reads the next
ticket, as make's jobs do, and this process joins in once it has emitted them all. So there are no
threads to wait for the GIL, and a worker that is slow to start, or cannot start, delays nothing.

A worker is a new Python that runs `llvm_backend.py`. It is not forked and never imports the user's
script, so threads, notebooks and daemonic processes make no difference.
"""

from __future__ import annotations

import fcntl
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
        self._order: list[int] = []
        """A job is known by its position in the file, or by a negative number if it has none."""
        self._done: dict[int, bytes] = {}
        self._resources, self._is_open, self._size = ExitStack(), False, 0
        self._expected = 0
        if self._spare:
            with suppress(OSError):  # This process then does it all.
                self._open()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._resources.close()

    def expect(self, size: int) -> None:
        """If this many bytes of assembly are enough, the first worker starts with the first job."""
        self._expected = size

    def prepare(self) -> None:
        """Start the first worker now, for a caller that has other work to do before its jobs."""
        if self._is_open and self._spare and not self._workers:
            self._add_worker()

    def submit(self, generator: CodeGenerator, text: str) -> None:
        let_forks_pass()
        text = for_installed_llvm(text)
        if self._is_open and self._enqueue(marshal.dumps((tuple(generator), text))):
            size = self._size if self._workers else max(self._size, self._expected)
            if self._spare and size > BYTES_PER_WORKER * 4 ** len(self._workers):
                self._add_worker()
            return
        self._order.append(~len(self._order))
        with reporting_rejection():
            self._done[self._order[-1]] = generator.object_code(text)

    def results(self) -> list[bytes]:
        """Finish all the jobs. Their objects come in the order of submission."""
        if self._is_open:
            for _ in range(1 + len(self._workers)):
                self._issue(TICKET.pack(0, 0))
            while self._take_job():
                let_forks_pass()
        complaints = []
        for worker, messages in self._workers:
            if len(self._done) < len(self._order):
                try:  # The exit status is no guide, as it is lost where SIGCHLD is ignored.
                    self._done |= marshal.loads(worker.communicate()[0])
                except EOFError:
                    complaints.append(_cause_of_death(worker, messages))
        if len(self._done) < len(self._order):
            raise Error(
                f"a process that generates machine code {' and another '.join(complaints)}; "
                "NNOPT_COMPILE_JOBS=1 does without such processes"
            )
        return [self._done[job] for job in self._order]

    def _open(self) -> None:
        with ExitStack() as kept, ExitStack() as originals:
            opened = [originals.enter_context(anonymous_file()).fileno(), *os.pipe()]
            for end in opened[1:]:
                originals.callback(os.close, end)
            copies = []
            for descriptor in opened:
                # This process may have closed 0, 1 or 2. In a worker they would be other files.
                copies.append(fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3))
                kept.callback(os.close, copies[-1])
            self._jobs, self._tickets, self._ticket_inlet = copies
            os.set_blocking(self._ticket_inlet, False)
            self._resources, self._is_open = kept.pop_all(), True

    def _enqueue(self, job: bytes) -> bool:
        """Return whether the file had room, which `ulimit -f` limits even in memory."""
        try:
            if os.pwrite(self._jobs, job, self._size) < len(job):
                return False
        except OSError:
            return False
        self._order.append(self._size)
        self._issue(TICKET.pack(self._size, len(job)))
        self._size += len(job)
        return True

    def _issue(self, ticket: bytes) -> None:
        while True:
            try:
                os.write(self._ticket_inlet, ticket)
                return
            except BlockingIOError:  # The pipe is full.
                self._take_job()

    def _take_job(self) -> bool:
        with reporting_rejection():
            done = llvm_backend.take_job(self._tickets, self._jobs)
        self._done.update([done] if done else [])
        return done is not None

    def _add_worker(self) -> None:
        self._spare -= 1
        with suppress(OSError):  # This process then does that share too.
            self._start_worker()

    def _start_worker(self) -> None:
        descriptors = self._tickets, self._jobs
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
