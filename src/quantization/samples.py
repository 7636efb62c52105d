"""Streaming calibration samples from files in chunks, with checks, and never all at once."""

from __future__ import annotations

import itertools
import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.lib import format as npy

from nnopt.abi import TensorSpec
from nnopt.errors import InputError, UsageError
from nnopt.names import respelled
from nnopt.runtime.inputs import Array, bind_inputs, checked_names, convert, is_float
from nnopt.support.forks import allowing_forks

Samples: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | Array | Iterable[Any]"

CHUNK = 1 << 14
"""A run takes this many input elements if the batch size is dynamic, and at least one row."""

_SUFFIXES = (".npy", ".npz")


@dataclass(frozen=True)
class Sample:
    """A sample holds the inputs of one run, in the model's order."""

    arrays: list[Array]
    sizes: dict[str, int]
    rows: int
    """This is its batch size: the number of samples that it counts as."""
    place: str
    """An error names the sample by this text."""


@dataclass(frozen=True)
class _Place:
    """A place is some items of an iterable, or rows of stacked samples. They count from 1."""

    first: int
    count: int
    file: Path | None

    def __str__(self) -> str:
        last = self.first + self.count - 1
        which = f"sample {last}" if self.count == 1 else f"samples {self.first} to {last}"
        return f"calibration {which}" + (f" in {self.file}" if self.file else "")


_Chunk: TypeAlias = tuple[int, dict[str, Array]]
"""A chunk is a number of rows of the stack, and the inputs of one run that hold them."""


def stream(
    samples: Samples, specs: Sequence[TensorSpec], are_frames: bool = False
) -> Iterator[Sample]:
    """If the samples `are_frames` of one stream, stacked rows are not joined into batches."""

    def one_row(spec: TensorSpec) -> TensorSpec:
        is_dynamic = are_frames and spec.shape and isinstance(spec.shape[0], str)
        return replace(spec, shape=(1, *spec.shape[1:])) if is_dynamic else spec

    count = 0
    for place, given in _unchecked(samples, list(map(one_row, specs))):
        try:
            arrays, sizes = bind_inputs(specs, _named(given, specs))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        for spec, array in zip(specs, arrays, strict=True):
            _require_finite(spec.name, array, place)
        if any(array.size for array in arrays):
            rows = len(arrays[0]) if arrays[0].ndim > 1 else 1
            count += rows
            yield Sample(arrays, sizes, rows, str(place))
    if not count:
        where = f" in {os.fspath(samples)}" if isinstance(samples, str | os.PathLike) else ""
        raise InputError(
            f"the calibration data is empty: there are no samples{where}; "
            "give some inputs like those that the model will meet"
        )


def _named(given: Any, specs: Sequence[TensorSpec]) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    if len(specs) != 1:
        names = ", ".join(repr(spec.name) for spec in specs)
        raise InputError(f"it is one array, but the model takes {names}; give each by its name")
    return {specs[0].name: given}


def _require_finite(name: str, array: Array, place: _Place) -> None:
    if is_float(array.dtype) and not (finite := np.isfinite(array)).all():
        first = int(finite.argmin())
        row = place.first + first * place.count // array.size
        found = "NaN" if np.isnan(array.flat[first]) else "an infinity"
        raise InputError(
            f"{_Place(row, 1, place.file)}: input '{name}' holds {found}; leave that sample out"
        )


def _unchecked(samples: Samples, specs: Sequence[TensorSpec]) -> Iterator[tuple[_Place, Any]]:
    if isinstance(samples, str | os.PathLike):
        for path in _files(Path(samples)):
            yield from _placed(_from_file(path, specs), path)
    elif isinstance(samples, Mapping | np.ndarray):
        given = _inputs_among(_named(samples, specs), [spec.name for spec in specs])
        rows = {spec.name: _Rows.held(convert(spec, given[spec.name])) for spec in specs}
        yield from _placed(_chunks(rows, specs), None)
    elif isinstance(samples, Iterable):
        numbered = enumerate(_allowing_forks(samples), start=1)
        yield from ((_Place(number, 1, None), x) for number, x in numbered)
    else:
        kind = type(samples).__name__
        raise UsageError(f"samples are an iterable of input dicts, or a path, not {kind}")


def _allowing_forks(samples: Iterable[Any]) -> Iterator[Any]:
    """The next sample may come from a worker that another thread has yet to start."""
    iterator = iter(samples)
    while True:
        with allowing_forks():
            taken = list(itertools.islice(iterator, 1))
        if not taken:
            return
        yield taken.pop()


def _placed(chunks: Iterable[_Chunk], file: Path | None) -> Iterator[tuple[_Place, Any]]:
    first = 1
    for count, inputs in chunks:
        yield _Place(first, count, file), inputs
        first += count


def _files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            return [path]
        found = (x for x in path.iterdir() if not x.name.startswith("."))
        return sorted(x for x in found if x.suffix.lower() in _SUFFIXES)
    except OSError as error:
        raise InputError(f"cannot read {path}: {(error.strerror or '').lower()}") from error


def _from_file(path: Path, specs: Sequence[TensorSpec]) -> Iterator[_Chunk]:
    names = [spec.name for spec in specs]
    try:
        with ExitStack() as opened:
            file = opened.enter_context(path.open("rb"))
            is_single = file.peek(len(npy.MAGIC_PREFIX)).startswith(npy.MAGIC_PREFIX)
            if is_single:
                members = _named(file, specs)
            else:
                archive = opened.enter_context(zipfile.ZipFile(file))
                members = {
                    x.removesuffix(".npy"): opened.enter_context(archive.open(x))
                    for x in archive.namelist()
                }
            members = _inputs_among(members, names)
            yield from _chunks({name: _Rows.read(members[name]) for name in names}, specs)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {(error.strerror or str(error)).lower()}") from error
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is damaged, or is not an .npz or .npy file of plain arrays"
        ) from error


def _inputs_among(members: Mapping[str, Any], names: Sequence[str]) -> Mapping[str, Any]:
    """A file may hold labels as well. `np.savez` calls an array that has no name `arr_0`."""
    if not members:
        raise InputError("the calibration data is empty: it holds no arrays")
    if len(names) == 1 and list(members) == ["arr_0"]:
        return {names[0]: members["arr_0"]}
    members = respelled(members, names)
    if all(name in members for name in names):
        return members
    return checked_names(members, names, names)


@dataclass
class _Rows:
    """An array whose elements are taken in order, from memory or from an open file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    source: IO[bytes] | Array

    @staticmethod
    def held(array: Array) -> _Rows:
        return _Rows(array.shape, array.dtype, array.ravel())

    @staticmethod
    def read(file: IO[bytes]) -> _Rows:
        is_old = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        shape, is_transposed, dtype = header(file)
        if is_transposed:
            return _Rows.held(_Rows(shape, dtype, file).take(shape[::-1]).T)
        return _Rows(shape, dtype, file)

    def take(self, shape: tuple[int, ...]) -> Array:
        count = math.prod(shape)
        if isinstance(self.source, np.ndarray):
            taken, self.source = self.source[:count], self.source[count:]
            return taken.reshape(shape)
        return np.frombuffer(self.source.read(count * self.dtype.itemsize), self.dtype).reshape(
            shape
        )


def _chunks(rows: Mapping[str, _Rows], specs: Sequence[TensorSpec]) -> Iterator[_Chunk]:
    """Samples may be stacked on a new first axis, or joined along the model's batch axis."""
    shapes = [rows[spec.name].shape for spec in specs]
    if not any(map(math.prod, shapes)):
        return
    lengths = {shape[0] if shape else None for shape in shapes}
    length = lengths.pop() if len(lengths) == 1 else None
    extra = {len(shape) - len(spec.shape) for shape, spec in zip(shapes, specs, strict=True)}
    batches = {spec.shape[0] if spec.shape else None for spec in specs}
    fixed = {batch for batch in batches if not isinstance(batch, str)}

    def taken(*leading: int, start: int) -> _Chunk:
        inputs = {name: x.take((*leading, *x.shape[start:])) for name, x in rows.items()}
        return math.prod(leading), inputs

    if length and extra == {1}:
        yield from (taken(start=1) for _ in range(length))
    elif length and extra == {0} and not fixed:
        step = max(CHUNK * length // sum(map(math.prod, shapes)), 1)
        yield from (taken(min(step, length - at), start=1) for at in range(0, length, step))
    elif length and extra == {0} and len(fixed) == 1 and (size := fixed.pop()) and length >= size:
        if length % size:
            raise InputError(f"{length} samples do not make whole batches of {size}")
        yield from (taken(size, start=1) for _ in range(length // size))
    else:
        lacks_batch = extra == {-1} and fixed <= {1}
        yield taken(*[1] * lacks_batch, start=0)
