"""Making it safe to fork while another thread compiles or loads a model.

A child gets only the thread that forked, so a lock that another thread held stays held for ever.
The compiler takes many that are not ours to renew: those of modules that are being imported, of
`cached_property`, and inside LLVM. So a fork waits until every other thread has left the compiler,
or has paused at a point where it holds none, as between two passes. Running a model delays no fork.

A thread may also be waiting, in a plugin's code for example, for the very thread that forks. So one
that stands still for a while, outside the code that takes those locks, counts as paused too.
"""

from __future__ import annotations

# These two take a lock before a fork, which the thread that we wait for may need. Handlers run in
# the reverse of the order in which they were registered, so ours must be registered after theirs.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

_PATIENCE_SECONDS = 1.0
_LOCKING_PACKAGES = ("importlib", "functools", "tensorflow", "keras")

_changed = threading.Condition()
_busy: set[int] = set()
_forking: dict[int, ExitStack] = {}
"""This maps each thread that is about to fork to what it must release afterwards."""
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
    """Make forks take a lock that is also used outside `delaying_forks`, as by a finalizer."""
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
    earlier = None
    while True:
        with ExitStack() as locks:
            for lock in _locks:
                locks.enter_context(lock)
            places = _places_of(_busy - _forking.keys())
            if not places or (places == earlier and all(places.values())):
                held.push(locks.pop_all())
                return
        earlier = places
        _changed.wait_for(lambda: _busy <= _forking.keys(), _PATIENCE_SECONDS)


def _places_of(threads: set[int]) -> dict[int, object]:
    """Return each thread's frame and instruction, or None if it may hold a lock there."""
    places: dict[int, object] = {}
    for thread, top in sys._current_frames().items():
        if thread in threads:
            modules = (str(x.f_globals.get("__name__")) for x, _ in traceback.walk_stack(top))
            is_locking = any(name.startswith(_LOCKING_PACKAGES) for name in modules)
            places[thread] = None if is_locking else (top, top.f_lasti)
    return places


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
