"""The model's part of a key: the content of its file, and of the files that hold its weights."""

from __future__ import annotations

import os
import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from nnopt.sources.companions import lies_beside
from nnopt.support.chunks import map_chunks

_READ_BYTES = 1 << 20
"""A read stays in cache, yet threads seldom need the GIL."""

_GLANCE_BYTES = 1 << 16


def digest_of(data: bytes | memoryview, threads: int) -> str:
    view = memoryview(data)
    return _digest(lambda start, end: view[start:end], len(data), threads)


def _digest(read: Callable[[int, int], bytes | memoryview], size: int, threads: int) -> str:
    import hashlib  # `load_compiled` hashes nothing, and starts 3 ms sooner without it.

    def digest_chunk(start: int, end: int) -> bytes:
        digest = hashlib.sha256()
        for offset in range(start, end, _READ_BYTES):
            digest.update(read(offset, min(offset + _READ_BYTES, end)))
        return digest.digest()

    return hashlib.sha256(b"".join(map_chunks(digest_chunk, size, threads))).hexdigest()


class WatchedFile:
    """A regular file. Its times never name it; they only show that it has changed."""

    def __init__(self, path: Path, threads: int) -> None:
        self.path, self._threads = path.absolute(), threads
        self._status = path.stat()
        if not stat.S_ISREG(self._status.st_mode):
            raise OSError(f"{path} is not a regular file")
        self._digest: str | None = None
        self._hashing: threading.Thread | None = None

    @property
    def size(self) -> int:
        return self._status.st_size

    @property
    def digest(self) -> str:
        if self._hashing is not None:
            self._hashing.join()
        self._digest = self._digest or self._hash(self._threads)
        return self._digest

    def hash_ahead(self) -> None:
        """Start to hash the file on a spare core, for a caller that has other work to do first."""

        def work() -> None:
            with suppress(OSError):  # `digest` will try again, and raise it.
                self._digest = self._hash(1)

        if self._threads > 1 and not (self._digest or self._hashing):
            with suppress(RuntimeError):  # There is no thread to be had.
                (thread := threading.Thread(target=work, daemon=True)).start()
                self._hashing = thread

    def _hash(self, threads: int) -> str:
        with self.path.open("rb") as file:
            return _digest(lambda a, b: os.pread(file.fileno(), b - a, a), self.size, threads)

    @cached_property
    def glance(self) -> str:
        """Hash the size and the two ends. That shows only that two files differ."""
        with self.path.open("rb") as file:
            ends = (0, max(self.size - _GLANCE_BYTES, 0))
            parts = [os.pread(file.fileno(), _GLANCE_BYTES, start) for start in ends]
        return digest_of(b"".join([b"%d " % self.size, *parts]), 1)

    @cached_property
    def sha256(self) -> str | None:
        """Compute the standard SHA-256 on one thread, or return None if the file has changed."""
        import hashlib

        try:
            with self.path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
            self.check_unchanged()
        except OSError:
            return None
        return digest.hexdigest()

    def check_unchanged(self) -> None:
        if _stamp(self.path.stat()) != _stamp(self._status):
            raise OSError(f"{self.path} has changed")


class ModelFiles:
    """A model's file, and its companions: the files beside it that the compiler has asked for."""

    def __init__(self, path: Path, threads: int) -> None:
        self.main, self._threads = WatchedFile(path, threads), threads
        self.companions: dict[str, WatchedFile | None] = {}

    def watch(self, name: str) -> None:
        """Start watching a companion. Call this before it is read."""
        if name not in self.companions:
            try:
                self.companions[name] = WatchedFile(self.main.path.parent / name, self._threads)
            except (OSError, ValueError):
                self.companions[name] = None

    def check_unchanged(self) -> None:
        for file in filter(None, [self.main, *self.companions.values()]):
            file.check_unchanged()

    def content(self, with_companions: bool) -> object:
        """Describe the files' content. Raise OSError if it may not be what the compiler read."""
        # The suffix can decide the format, and the importer refuses links that lead elsewhere.
        content: list[object] = [self.main.path.suffix.lower(), self.main.digest]
        self.main.check_unchanged()
        for name in sorted(self.companions) if with_companions else ():
            if (file := self.companions[name]) is None:
                raise FileNotFoundError(name)
            content.append((name, file.digest, lies_beside(file.path, self.main.path)))
            file.check_unchanged()
        return content


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
