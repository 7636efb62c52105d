"""The cache's entries for single kernels, which serve every model that has an equal kernel."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nnopt.cache.compiler_version import compiler_version, source_is_as_imported
from nnopt.cache.folder import CacheFolder
from nnopt.targets.target import Target


@dataclass(frozen=True)
class ObjectCache:
    """Keeps object code for one target. A kernel's key must cover all else that shapes its code."""

    folder: CacheFolder
    context: str

    @staticmethod
    def of(target: Target) -> ObjectCache | None:
        """Return None if the cache is off, or no key can describe this compiler."""
        with contextlib.suppress(OSError):
            if (folder := CacheFolder.from_environment()) and source_is_as_imported():
                return ObjectCache(folder, ascii((compiler_version(), target.with_threads(1))))
        return None

    def load(self, keys: Iterable[str]) -> dict[str, bytes]:
        found = {key: self.folder.load_object(self._full_key(key)) for key in keys}
        return {key: code for key, code in found.items() if code is not None}

    def store(self, objects: Mapping[str, bytes]) -> None:
        with contextlib.suppress(OSError):
            if objects and source_is_as_imported():
                self.folder.store_objects({self._full_key(k): x for k, x in objects.items()})

    def _full_key(self, key: str) -> str:
        return hashlib.sha256(f"{self.context} {key}".encode()).hexdigest()
