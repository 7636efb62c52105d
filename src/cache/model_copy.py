"""A copy of a model's files, for a compiled model that may have to import them again."""

from __future__ import annotations

import copy
import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, NoReturn

from nnopt.cache.entries import ModelCache
from nnopt.errors import ModelError
from nnopt.sources import Serialized, Source, is_graph_def, is_proto
from nnopt.sources.companions import companions_of
from nnopt.sources.files import ModelFiles
from nnopt.sources.sniff import Format
from nnopt.support.atomic import writing
from nnopt.support.chunks import map_chunks

_SERIALIZABLE = (Format.ONNX, Format.GRAPH_DEF, Format.TFLITE)

_SMALL = 1 << 20
"""A source of up to this many bytes is simply kept in memory."""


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
    beside = (name for name in companions_of(model) if (model.parent / name).is_file())
    names = [model.name, *beside]
    try:
        read = _cached_copy(cache, names) or _private_copy(
            [partial(_reader, model.parent / name) for name in names]
        )
        files.check_unchanged()
    except (OSError, ModelError):
        return partial(_changed, model)
    return _as_source(read, names, found)


def keep_open(files: ModelFiles, found: Format) -> Callable[[], Serialized | Bundle]:
    """Do as `keep_copy` does, with no copy. Open files outlive all but being written over."""
    model, names = files.main.path, [files.main.path.name, *files.companions]
    try:
        readers = [_opened(model.parent / name) for name in names]
        files.check_unchanged()
    except OSError:
        return partial(_changed, model)
    return _as_source(lambda: [read() for read in readers], names, found)


def keep_message(given: Source, found: Format) -> Callable[[], Source]:
    """Keep a model that is in memory. A large message goes to a temporary file."""
    if not (is_proto(given) or is_graph_def(given)):
        return lambda: given
    with suppress(Exception):  # Past 2 GiB; the type varies with protobuf's build.
        if len(data := given.SerializeToString()) > _SMALL:
            read = _private_copy([partial(io.BytesIO, data)])
            return lambda: Serialized(read()[0], found == Format.GRAPH_DEF)
    kept = copy.deepcopy(given)
    return lambda: kept


def _reader(path: Path) -> BinaryIO:
    return path.open("rb")


def _changed(path: Path) -> NoReturn:
    raise ModelError(f"{path} changed while it was being compiled or used; compile it again")


def _opened(path: Path) -> Callable[[], bytes]:
    with path.open("rb") as file:
        if (status := os.fstat(file.fileno())).st_size <= _SMALL:
            contents = file.read()
            return lambda: contents
        descriptor = os.dup(file.fileno())

    def read() -> bytes:
        data, now = _read_span(descriptor, 0, status.st_size), os.fstat(descriptor)
        if (now.st_size, now.st_mtime_ns) != (status.st_size, status.st_mtime_ns):
            _changed(path)
        return data

    weakref.finalize(read, os.close, descriptor)
    return read


def _read_span(descriptor: int, start: int, size: int) -> bytes:
    return b"".join(map_chunks(lambda a, b: os.pread(descriptor, b - a, start + a), size, 1))


def _as_source(
    read: Callable[[], list[bytes]], names: list[str], found: Format
) -> Callable[[], Serialized | Bundle]:
    if len(names) == 1 and found in _SERIALIZABLE:
        return lambda: Serialized(read()[0], found == Format.GRAPH_DEF)
    return lambda: Bundle(dict(zip(names, read(), strict=True)))


def _cached_copy(cache: ModelCache, names: list[str]) -> Callable[[], list[bytes]] | None:
    """A cache entry never changes, and stays readable after it is evicted."""
    if (entry := cache.source_copy(names)) is None:
        return None
    return lambda: [entry.read_aligned(str(n)).tobytes() for n in range(len(names))]


def _private_copy(openers: Sequence[Callable[[], BinaryIO]]) -> Callable[[], list[bytes]]:
    """The copy is a temporary file with no name. It takes memory only if no such file fits."""
    with suppress(OSError), tempfile.TemporaryFile() as spare:
        spans = []
        for opener in openers:
            with opener() as file:
                start = spare.tell()
                shutil.copyfileobj(file, spare, 1 << 20)
                spans.append((start, spare.tell() - start))
        spare.flush()
        descriptor = os.dup(spare.fileno())

        def read() -> list[bytes]:
            return [_read_span(descriptor, *span) for span in spans]

        weakref.finalize(read, os.close, descriptor)
        return read
    contents = []
    for opener in openers:
        with opener() as file:
            contents.append(file.read())
    return lambda: contents
