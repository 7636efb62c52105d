"""Writing the files that a user asks for, and naming those that a model is read from."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from nnopt.errors import OutputError
from nnopt.support.atomic import Writer, replace_files, writing
from nnopt.support.overwriting import check_replaceable

Watch = Callable[[str | None], object]
"""A callback that gets the name of each file beside a model, before weights are read from it.

It gets None if the model also depends on something that no file holds, such as the caller's code.
"""


def unwatched(name: str | None) -> None:
    """Ignore the name. This is the `Watch` of a reader that tracks no files."""


@contextmanager
def utf8_folder(folder: Path) -> Iterator[str]:
    """Yield an absolute name for a library that takes only UTF-8, through a link if need be."""
    name = str(folder.resolve())
    if name == as_utf8(name):
        yield name
        return
    with tempfile.TemporaryDirectory(prefix="nnopt-") as parent:
        os.symlink(name, link := os.path.join(parent, "model"))
        yield link


def as_utf8(name: str) -> str:
    """Replace each byte of a file's name that is not UTF-8 with an underscore."""
    return re.sub("[\ud800-\udfff]", "_", name)


def write_whole(writers: Mapping[Path, Writer], replaceable: Collection[Path] = ()) -> None:
    """Write a user's files atomically and in order, following links and keeping permissions.

    A file that something needs is refused, unless the caller has found it `replaceable`.
    """
    for path in writers.keys() - set(replaceable):
        check_replaceable(path)
    steps = []
    for path, write in writers.items():
        with writing(path):
            if path.is_dir():
                raise OutputError(f"cannot write {path}: it is a folder")
            if path.exists() and not path.is_file():
                write(path)  # A pipe or a device must not be replaced by a file.
            else:
                target = path.resolve() if path.is_symlink() else path
                steps.append((target, partial(_fill, target, write)))
    replace_files(steps)


def _fill(target: Path, write: Writer, draft: Path) -> None:
    draft.touch()
    mode = (target if target.exists() else draft).stat().st_mode
    write(draft)
    draft.chmod(mode)
