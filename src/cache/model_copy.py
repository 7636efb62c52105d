"""A copy of a model's files, for a compiled model that may have to import them again."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nnopt.cache.entries import ModelCache
from nnopt.errors import ModelError
from nnopt.sources import Serialized, Source
from nnopt.sources.companions import companions_of
from nnopt.sources.files import ModelFiles
from nnopt.sources.sniff import Format
from nnopt.support.atomic import writing
from nnopt.support.chunks import map_chunks

_SERIALIZABLE = (Format.ONNX, Format.GRAPH_DEF, Format.TFLITE)


@dataclass(frozen=True)
class Bundle:
    """The contents of a model's files by their names, its own first. Pickles name this class."""

    files: Mapping[str, bytes]


@contextmanager
def unpacked(source: Source | Bundle) -> Iterator[Source]:
    """A bundle becomes files in a temporary folder, since TensorFlow reads nothing else."""
    if not isinstance(source, Bundle):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="nnopt-") as folder:
        with writing(folder):
            for name, contents in source.files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(contents)
        yield Path(folder, next(iter(source.files)))


def keep_copy(
    files: ModelFiles, found: Format, cache: ModelCache
) -> Callable[[], Serialized | Bundle]:
    """Return a function that gives the model as it is now, whatever becomes of its files."""
    model = files.main.path

    def changed() -> Bundle:
        raise ModelError(f"{model} changed while it was being compiled; compile it again")

    beside = (name for name in companions_of(model) if (model.parent / name).is_file())
    names = [model.name, *beside]
    try:
        read = _cached_copy(cache, names) or _private_copy(model.parent, names)
        files.check_unchanged()
    except (OSError, ModelError):
        return changed
    if len(names) == 1 and found in _SERIALIZABLE:
        return lambda: Serialized(read()[0], found == Format.GRAPH_DEF)
    return lambda: Bundle(dict(zip(names, read(), strict=True)))


def _cached_copy(cache: ModelCache, names: list[str]) -> Callable[[], list[bytes]] | None:
    """A cache entry never changes, and stays readable after it is evicted."""
    if (entry := cache.source_copy(names)) is None:
        return None
    return lambda: [entry.read_aligned(str(n)).tobytes() for n in range(len(names))]


def _private_copy(folder: Path, names: list[str]) -> Callable[[], list[bytes]]:
    """The copy is a temporary file with no name. It takes memory only if no such file fits."""
    with suppress(OSError), tempfile.TemporaryFile() as copy:
        spans = []
        for name in names:
            with open(folder / name, "rb") as file:
                start = copy.tell()
                shutil.copyfileobj(file, copy, 1 << 20)
                spans.append((start, copy.tell() - start))
        copy.flush()
        descriptor = os.dup(copy.fileno())

        def read_span(start: int, size: int) -> bytes:
            chunks = map_chunks(lambda a, b: os.pread(descriptor, b - a, start + a), size, 1)
            return b"".join(chunks)

        weakref.finalize(read_span, os.close, descriptor)
        return lambda: [read_span(*span) for span in spans]
    contents = [(folder / name).read_bytes() for name in names]
    return lambda: contents
