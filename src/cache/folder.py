"""The cache's folder: one container file for each key, within a bound on their total size.

There are no locks. An entry appears by a rename and never changes, and a reader that has opened
one keeps it even if another process replaces or evicts it. Nothing is synced either: what a crash
leaves half written fails its checksum.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from nnopt.errors import ModelError, OutputError, UsageError
from nnopt.runtime.container import Container, Sections, write_container
from nnopt.support.atomic import DRAFT_PATTERN, replace_files
from nnopt.support.chunks import map_in_threads
from nnopt.support.system import user_cache_folder

T = TypeVar("T")

DEFAULT_SIZE = "4G"

MAX_ENTRIES = 4096
"""Every write looks at every entry, and tiny models would never reach the bound on size."""

MAX_OBJECTS = 8192
"""Kernels' objects are counted apart, since one model may bring hundreds."""

_ABANDONED_SECONDS = 3600
"""A draft that has not grown for this long has lost its writer."""

_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(entry|object|pack)|" + DRAFT_PATTERN)
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


@dataclass(frozen=True)
class CacheFolder:
    """Trouble with the folder or with an entry is a miss, and never an error."""

    path: Path
    max_bytes: int
    threads: int = 1

    @staticmethod
    def from_environment(threads: int = 1) -> CacheFolder | None:
        """Return None if the cache is turned off, or the user has no home."""
        max_bytes = _parse_size(os.environ.get("NNOPT_CACHE_SIZE") or DEFAULT_SIZE)
        try:
            return CacheFolder(_root() / "compiled", max_bytes, threads) if max_bytes else None
        except (OSError, RuntimeError):
            return None

    def load(self, key: str, read: Callable[[Container], T]) -> T | None:
        return self._load(self._entry(key), key, read)

    def load_object(self, key: str) -> bytes | None:
        return self._load(self._entry(key, "object"), key, lambda entry: entry.read("code"))

    def load_pack(self, key: str, read: Callable[[Container], T]) -> T | None:
        return self._load(self._entry(key, "pack"), key, read)

    def list_packs(self) -> Iterator[tuple[str, Mapping[str, tuple[int, ...]]]]:
        """Yield each pack's key and its table of sections. This does not count as a use."""
        for path in self.path.glob("*.pack"):
            if listing := self._load(path, path.stem, Container.listing, is_use=False):
                yield path.stem, listing

    def _load(
        self, path: Path, key: str, read: Callable[[Container], T], is_use: bool = True
    ) -> T | None:
        with contextlib.suppress(OSError, ModelError), open(path, "rb", opener=_open) as file:
            # An entry is executable code, so it must be one that this user wrote under this key.
            if not _is_private(os.fstat(file.fileno())):
                return None
            container = Container(file, self.threads)
            if container.read("key") != key.encode():
                return None
            found = read(container)
            with contextlib.suppress(OSError):  # A read-only cache still serves.
                if is_use:
                    _mark_used(path)
            return found
        return None

    def store(
        self, key: str, sections: Sections, before_keeping: Callable[[], object] = lambda: None
    ) -> None:
        """`before_keeping` is called once the sections have been read, and may raise."""
        if sum(map(len, sections.values())) <= self.max_bytes:
            with contextlib.suppress(OSError):
                self._make_private()
                self._write(self._entry(key), key, sections, before_keeping)
                self._evict()

    def store_objects(self, objects: Mapping[str, bytes]) -> None:
        self._make_private()
        for key, code in objects.items():
            self._write(self._entry(key, "object"), key, {"code": code})
        self._evict()

    def store_packs(self, packs: Mapping[str, Sections]) -> None:
        """Nothing is evicted until the entry that needs them is stored."""

        def store(key: str) -> None:
            self._write(self._entry(key, "pack"), key, packs[key])

        with contextlib.suppress(OSError):
            self._make_private()
            map_in_threads(store, list(packs), self.threads)

    def _write(
        self,
        path: Path,
        key: str,
        sections: Sections,
        before_keeping: Callable[[], object] = lambda: None,
    ) -> None:
        def write(draft: Path) -> None:
            with open(draft, "xb", opener=_open) as file:
                write_container(file, {"key": key.encode(), **sections}, self.threads)
            before_keeping()
            if draft.stat().st_size > self.max_bytes:
                raise OSError("the entry is larger than the cache")
            _mark_used(draft)

        with contextlib.suppress(OutputError):
            replace_files([(path, write)])

    def _entry(self, key: str, kind: str = "entry") -> Path:
        return self.path / f"{key}.{kind}"

    def _make_private(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        status = self.path.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{self.path} belongs to another user")
        if status.st_mode & 0o077:
            self.path.chmod(status.st_mode & 0o700)

    def _evict(self) -> None:
        room = {"entry": MAX_ENTRIES, "object": MAX_OBJECTS, "pack": MAX_ENTRIES}
        total, now = 0, time.time()
        for name, status in sorted(self._own_files(), key=lambda x: -x[1].st_mtime_ns):
            if (kind := name.rpartition(".")[2]) in room:
                room[kind], total = room[kind] - 1, total + status.st_size
                unwanted = room[kind] < 0 or total > self.max_bytes
            else:
                unwanted = now - status.st_mtime > _ABANDONED_SECONDS
            if unwanted:
                (self.path / name).unlink(missing_ok=True)

    def _own_files(self) -> Iterator[tuple[str, os.stat_result]]:
        for name in filter(_OWN_FILE.fullmatch, os.listdir(self.path)):
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISREG((status := os.lstat(f"{self.path}/{name}")).st_mode):
                    yield name, status


def _root() -> Path:
    if chosen := os.environ.get("NNOPT_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return user_cache_folder() / "nnopt"


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([KMGT])I?)?B?", text.strip().upper())
    if match is None:
        raise UsageError(f"NNOPT_CACHE_SIZE must be a size such as 500M or 8G, or 0, not '{text}'")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK, 0o600)  # Opening a pipe would otherwise wait.


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _mark_used(path: Path) -> None:
    now = time.time_ns()  # The kernel's own stamps are too coarse to put quick uses in order.
    os.utime(path, ns=(now, now))
