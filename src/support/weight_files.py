"""Saving a model whose weights go in a second file, without harm to any other model's weights.

A weights file belongs to the models that name it. It is replaced or removed only together with the
last of them, so a model that was renamed or copied keeps its weights.
"""

from __future__ import annotations

import filecmp
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nnopt.sources.companions import companions_of
from nnopt.support.atomic import Writer, draft_beside, writing
from nnopt.support.files import as_utf8, write_whole
from nnopt.support.overwriting import check_replaceable, role_of


@dataclass(frozen=True)
class WeightsFormat:
    suffix: str
    is_ours: Callable[[Path, Path], bool]
    """This tells, given a model and a file that it names, whether nnopt wrote that file."""
    short_for: str | None = None
    """The weights' suffix replaces this suffix of a model's name, and is added to any other."""

    def paths_for(self, model: Path) -> Iterator[Path]:
        """Yield the weights' possible paths, the usual one first. A model stores names as UTF-8."""
        name = as_utf8(model.name)
        short = [Path(name).stem] if model.suffix == self.short_for else []
        for stem in itertools.chain(short, [name], (f"{name}.{n}" for n in itertools.count(2))):
            yield model.with_name(stem + self.suffix)


def write_with_weights(
    path: Path,
    form: WeightsFormat,
    write_weights: Writer | None,
    write_model: Callable[[Path, str | None], object],
) -> None:
    """`write_model` is told the name that the weights got, if there are any."""
    check_replaceable(path)
    released = [
        file
        for file in map(path.parent.joinpath, companions_of(path))
        if not file.is_symlink() and form.is_ours(path, file) and not role_of(file, path)
    ]
    writers: dict[Path, Writer] = {}
    weights = None
    with draft_beside(path) as written:
        if write_weights is not None:
            with writing(path):
                write_weights(written)
                weights, is_there = _place_for(written, form.paths_for(path), released)
            if not is_there:
                writers[weights] = written.replace
        writers[path] = lambda draft: write_model(draft, weights.name if weights else None)
        write_whole(writers, replaceable=released)
    for file in set(released) - {weights}:
        with suppress(OSError):
            file.unlink()


def _place_for(written: Path, paths: Iterator[Path], released: Sequence[Path]) -> tuple[Path, bool]:
    """Return the first path that is free or has these weights already, and whether it has."""
    for path in paths:
        if path in released or not os.path.lexists(path):
            return path, False
        if not path.is_symlink() and filecmp.cmp(written, path, shallow=False):
            return path, True
    raise AssertionError("there is no end to the paths")
