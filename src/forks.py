"""Making it safe to fork while another thread compiles or loads a model.

A child gets only the thread that forked, so a lock that another thread held stays held for ever.
The compiler takes many that are not ours to renew: those of modules that are being imported, of
`cached_property`, and inside LLVM. So a fork waits until every other thread has left the compiler,
or has paused at a point where it holds none, as between two passes. Running a model delays no fork.
"""

from __future__ import annotations

# These two take a lock before a fork, which the thread that we wait for may need. Handlers run in
# the reverse of the order in which they were registered, so ours must be registered after theirs.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

_changed = threading.Condition()
_busy: set[int] = set()
_forking: dict[int, ExitStack] = {}
"""For each thread that is about to fork, what it must release afterwards."""
_locks: list[AbstractContextManager[object]] = []


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Other threads' forks wait for this block."""
    yield from _being_busy(True)


@contextmanager
def allowing_forks() -> Iterator[None]:
    """Lifts `delaying_forks` for a block that holds no lock, or may wait for another thread."""
    yield from _being_busy(False)


def let_forks_pass() -> None:
    with allowing_forks():
        pass


def hold_during_forks(lock: AbstractContextManager[object]) -> None:
    """For a lock that is also taken outside `delaying_forks`, as by a finalizer."""
    _locks.append(lock)


def _being_busy(is_busy: bool) -> Iterator[None]:
    was_busy = threading.get_ident() in _busy
    try:
        _set_busy(is_busy)
        yield
    finally:
        _set_busy(was_busy)


def _set_busy(is_busy: bool) -> None:
    thread = threading.get_ident()
    with _changed:
        if not is_busy:
            _busy.discard(thread)
            _changed.notify_all()
        elif thread not in _busy:
            _changed.wait_for(lambda: _forking.keys() <= {thread})
            _busy.add(thread)


def _before_fork() -> None:
    held = ExitStack()
    held.enter_context(_changed)
    _forking[threading.get_ident()] = held
    _changed.wait_for(lambda: _busy <= _forking.keys())
    for lock in _locks:
        held.enter_context(lock)


def _after_fork() -> None:
    with _forking.pop(threading.get_ident()):
        _changed.notify_all()


def _after_fork_in_child() -> None:
    _after_fork()
    _forking.clear()
    _busy.intersection_update({threading.get_ident()})


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
