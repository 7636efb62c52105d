"""The cache's entries for one model under one set of options, and their keys.

A program's key covers the files that hold the weights, but only an importer can tell which those
are. So each model also has a small entry, its outline, whose key covers the model's own file alone
and which names the others. Models that differ only in their weights share an outline.

Hashing a large file takes a while. So the cache also keeps a mark for each such file, under a
glance at it. A file with no mark has no entries, and is hashed while the compiler works.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nnopt.abi import TensorSpec
from nnopt.artifacts.artifact import Artifact
from nnopt.cache import shared_weights
from nnopt.cache.compiler_version import compiler_version, source_is_as_imported
from nnopt.cache.folder import CacheFolder
from nnopt.options import Options
from nnopt.runtime.container import Container, FileContents
from nnopt.sources.files import WatchedFile
from nnopt.sources.resolved import ResolvedSource
from nnopt.support import plugins
from nnopt.support.serialization import from_json, to_json
from nnopt.targets.cpu import host

_WORTH_SHARING = 16 << 20
"""A source of this many bytes is shared. Each process copies a smaller one in milliseconds."""

_WORTH_MARKING = 16 << 20
"""A smaller file is hashed in milliseconds."""


@dataclass(frozen=True)
class Outline:
    """Holds what importing reveals about a model that has one program for its usual calls."""

    inputs: tuple[TensorSpec, ...]
    overridable: tuple[str, ...] = ()
    """These initializers are inputs too."""
    assumes_shapes: bool = False
    """Whether the model allows shapes of its inputs that the program does not."""
    assumes_data: bool = False
    """Whether the program has a guard that depends on data."""
    is_resizable: bool = False
    """Whether the model allows other sizes on the fixed axes of its inputs."""


class ModelCache:
    """With the cache off, or a source that has no key, it finds nothing and keeps nothing.

    A `variant` tells apart the programs of one model. It is plain data, known by its repr.
    """

    def __init__(self, source: ResolvedSource, options: Options) -> None:
        self._options = options
        self._folder = CacheFolder.from_environment(options.threads) if options.has_key else None
        self.files, self._digest = source.files, source.digest if self._folder else None

    def watch(self, name: str | None) -> None:
        """Hear that the model has weights in the file `name`, before they are read."""
        if name is None:  # No key can cover what the model rests on.
            self._folder = None
        elif self.files:
            self.files.watch(name)

    def outline(self) -> Outline | None:
        if (plain := self._load_plain("outline")) is None:
            return None
        for name in plain["companions"]:
            self.watch(name)
        return from_json(Outline, plain)

    def store_outline(self, outline: Outline) -> None:
        companions = list(self.files.companions) if self.files else []
        self._store_plain("outline", {"companions": companions, **to_json(outline)})

    def tuning(self, variant: object) -> Mapping[str, Any] | None:
        """Return what the last search found, unless the options ask for a longer one."""
        untuned: Any = {"seconds": 0, "found": self._options.tuned}
        plain = self._load_plain(f"tuning {variant!a}") or untuned
        return plain["found"] if plain["seconds"] >= self._options.tune else None

    def store_tuning(self, variant: object, found: Mapping[str, Any]) -> None:
        self._store_plain(f"tuning {variant!a}", {"seconds": self._options.tune, "found": found})

    def artifact(self, variant: object) -> Artifact | None:
        if self.hash_ahead():
            return None
        key = self._program_key(variant)
        return shared_weights.load_artifact(self._folder, key) if self._folder and key else None

    def hash_ahead(self) -> bool:
        """Start to hash the large files that no entry rests on, and tell whether there are any."""
        for file in (unmarked := self._unmarked_files(with_weights=True)):
            file.hash_ahead()
        return bool(unmarked)

    def store_artifact(self, variant: object, artifact: Artifact) -> None:
        if self._folder and (key := self._program_key(variant)):
            self._mark_files(with_weights=True)
            shared_weights.store_artifact(self._folder, key, artifact)

    def remember(self, topic: str, work_out: Callable[[], Any]) -> Any:
        """Cache any other fact that follows from the model's own file, as JSON data."""
        if (plain := self._load_plain(topic)) is None:
            self._store_plain(topic, plain := work_out())
        return plain

    def source_copy(self, names: Sequence[str]) -> Container | None:
        """Return a copy of the model's files that processes share, in sections numbered from 0.

        There is none if the source is small, or so large that it would crowd programs out.
        """
        if not (self._folder and self.files and set(names[1:]) <= self.files.companions.keys()):
            return None
        paths = {str(n): self.files.main.path.parent / name for n, name in enumerate(names)}
        size = sum(path.stat().st_size for path in paths.values())
        if not _WORTH_SHARING <= size <= self._folder.max_bytes // 4:
            return None
        content = ("source", names, self.files.content(with_companions=True))
        key = hashlib.sha256(ascii(content).encode()).hexdigest()
        if found := self._folder.load(key, Container.kept_open):
            return found
        sections = {name: FileContents(path) for name, path in paths.items()}
        self._folder.store(key, sections, before_keeping=self.files.check_unchanged)
        return self._folder.load(key, Container.kept_open)

    def _program_key(self, variant: object) -> str | None:
        """Return the program's key, or None while a search is due."""
        found = self.tuning(variant)
        return None if found is None else self._key(("program", variant, found), with_weights=True)

    def _unmarked_files(self, with_weights: bool) -> list[WatchedFile]:
        """List the large files that no entry rests on."""
        if not (self._folder and self.files):
            return []
        unmarked, companions = [], self.files.companions.values() if with_weights else ()
        for file in filter(None, [self.files.main, *companions]):
            with suppress(OSError):
                if file.size >= _WORTH_MARKING and not self._folder.load(file.glance, bool):
                    unmarked.append(file)
        return unmarked

    def _mark_files(self, with_weights: bool) -> None:
        for file in self._unmarked_files(with_weights):
            assert self._folder is not None
            self._folder.store(file.glance, {})

    def _load_plain(self, topic: str) -> Any:
        if self._unmarked_files(with_weights=False):
            return None
        if self._folder and (key := self._key(topic, with_weights=False)):
            return self._folder.load(key, lambda container: json.loads(container.read("json")))
        return None

    def _store_plain(self, topic: str, plain: object) -> None:
        if self._folder and (key := self._key(topic, with_weights=False)):
            self._mark_files(with_weights=False)
            self._folder.store(key, {"json": json.dumps(plain).encode()})

    def _key(self, subject: object, with_weights: bool) -> str | None:
        """Return a key only if it is sure to describe what this process reads and runs."""
        if self._folder is None:
            return None
        try:
            content = self.files.content(with_weights) if self.files else self._digest
            extensions = plugins.fingerprint()
            if content is None or extensions is None or not source_is_as_imported():
                return None
            parts = (compiler_version(), extensions, host(), self._options, content, subject)
        except OSError:
            return None
        return hashlib.sha256(ascii(parts).encode()).hexdigest()
