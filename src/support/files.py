"""Writing files so that they appear whole or not at all."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from nnopt.errors import OutputError
from nnopt.support.overwriting import check_replaceable

Writer = Callable[[Path], object]

Watch = Callable[[str | None], object]
"""Told the name of each file beside a model, before weights are read from it.

It is told None if the model also rests on something that no file holds, such as the caller's code.
"""


def unwatched(name: str | None) -> None:
    """The `Watch` of a reader that keeps no track."""


@contextmanager
def utf8_folder(folder: Path) -> Iterator[str]:
    """An absolute name for a library that takes only UTF-8, through a temporary link if need be."""
    name = str(folder.resolve())
    if name == as_utf8(name):
        yield name
        return
    with tempfile.TemporaryDirectory(prefix="nnopt-") as parent:
        os.symlink(name, link := os.path.join(parent, "model"))
        yield link


def as_utf8(name: str) -> str:
    """A file's name with an underscore for each byte that is not UTF-8."""
    return re.sub("[\ud800-\udfff]", "_", name)


def write_whole(writers: Mapping[Path, Writer], replaceable: Collection[Path] = ()) -> None:
    """Have each writer fill a draft, then move the drafts into place in order.

    If anything fails, every destination keeps what it held before. A file that something needs is
    refused, unless the caller has found it `replaceable`.
    """
    for path in writers.keys() - set(replaceable):
        check_replaceable(path)
    current = next(iter(writers))
    try:
        with ExitStack() as cleanup, ExitStack() as undo:
            drafts: dict[Path, Path] = {}
            for current, write in writers.items():
                if current.is_dir():
                    raise OutputError(f"cannot write {current}: it is a folder")
                if current.exists() and not current.is_file():
                    write(current)  # A pipe or a device must not be replaced by a file.
                    continue
                target = current.resolve()
                drafts[target] = draft_beside(target, cleanup)
                drafts[target].touch()
                mode = (target if target.exists() else drafts[target]).stat().st_mode
                write(drafts[target])
                drafts[target].chmod(mode)
            for number, (current, draft) in enumerate(drafts.items(), start=1):
                if number < len(drafts):
                    _prepare_undo(current, cleanup, undo)
                os.replace(draft, current)
            undo.pop_all()
    except OSError as error:
        raise OutputError(f"cannot write {current}: {error.strerror or error}") from error


def stream_whole(path: Path, fill: Callable[[BinaryIO], object]) -> None:
    """Like `write_whole`, but the draft has no name until it is full, where the system allows.

    So not even a process that is killed leaves part of the file behind.
    """
    try:
        descriptor = os.open(path.resolve().parent, os.O_TMPFILE | os.O_RDWR, 0o666)
        unnamed = open(descriptor, "w+b")  # noqa: SIM115
    except (OSError, AttributeError):
        unnamed = None

    def fill_draft(draft: Path) -> None:
        with draft.open("wb") as file:
            if unnamed is None:
                fill(file)
            else:
                unnamed.seek(0)
                shutil.copyfileobj(unnamed, file)

    def name_draft(draft: Path) -> None:
        if unnamed is not None and draft.is_file():
            draft.unlink()
            with suppress(OSError):
                # Only with a folder's descriptor does Python follow the link in /proc.
                return os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
        return fill_draft(draft)

    try:
        with unnamed or nullcontext():
            if unnamed is not None:
                fill(unnamed)
                unnamed.flush()
            write_whole({path: name_draft})
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


def draft_beside(path: Path, cleanup: ExitStack) -> Path:
    """An unused name in the same folder. `cleanup` removes what is left under it."""
    sibling = path.with_name(f".nnopt-{os.urandom(6).hex()}.tmp")
    cleanup.callback(sibling.unlink, missing_ok=True)
    return sibling


def _prepare_undo(path: Path, cleanup: ExitStack, undo: ExitStack) -> None:
    if not path.exists():
        undo.callback(path.unlink, missing_ok=True)
        return
    backup = draft_beside(path, cleanup)
    try:
        os.link(path, backup)
    except OSError:  # Some file systems have no hard links.
        shutil.copy2(path, backup)
    undo.callback(os.replace, backup, path)
