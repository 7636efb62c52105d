"""The one way that nnopt writes a file: fill a temporary file beside it, then rename that."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nnopt.errors import OutputError

Writer = Callable[[Path], object]

DRAFT_PATTERN = r"\.nnopt-[0-9a-f]{12}\.tmp"
"""It matches the names of the temporary files, which a killed process leaves behind."""


def replace_files(steps: Sequence[tuple[Path, Writer | None]]) -> None:
    """Have each writer fill a draft, then rename the drafts in order. No writer means removal.

    If anything fails, every path keeps what it held before. A kill leaves the first steps done.
    """
    with ExitStack() as cleanup, ExitStack() as undo:
        drafts = [cleanup.enter_context(draft_beside(path)) for path, _ in steps]
        for (path, write), draft in zip(steps, drafts, strict=True):
            if write is not None:
                with writing(path):
                    write(draft)
        for (path, write), draft in zip(steps, drafts, strict=True):
            with writing(path):
                if draft != drafts[-1]:
                    undo.callback(_restorer(path, cleanup))
                if write is None:
                    path.unlink(missing_ok=True)
                else:
                    os.replace(draft, path)
        undo.pop_all()


@contextmanager
def draft_beside(path: Path) -> Iterator[Path]:
    """Yield an unused name in the same folder, and remove whatever is left under it."""
    draft = path.with_name(f".nnopt-{os.urandom(6).hex()}.tmp")
    try:
        yield draft
    finally:
        if os.path.lexists(draft):
            draft.unlink()


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Report the system's errors in this block as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


def _restorer(path: Path, cleanup: ExitStack) -> Callable[[], None]:
    """Return a function that puts `path` back as it is now."""
    if not path.exists():
        return lambda: path.unlink(missing_ok=True)
    backup = cleanup.enter_context(draft_beside(path))
    try:
        os.link(path, backup)
    except OSError:  # Some file systems have no hard links.
        shutil.copy2(path, backup)
    return lambda: os.replace(backup, path)
