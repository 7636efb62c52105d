"""Writing a folder so that it appears whole or not at all, and spares the files of its user.

A list in the folder holds the checksum of each file that nnopt wrote. Only a file that still
matches is ever replaced or removed.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import shutil
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nnopt.errors import OutputError

CHECKSUMS = ".nnopt-files"

_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def write_folder(
    folder: Path, files: Mapping[str, bytes], editable: Collection[str], obsolete: Collection[str]
) -> list[str]:
    """Gives those of the `editable` files that are the user's own, and so were left as they are.

    `obsolete` files are removed if an earlier build wrote them.
    """
    try:
        if folder.exists() and not folder.is_dir():
            raise OutputError(f"cannot write {folder}: it is a file, and a C library is a folder")
        real = folder.resolve()
        ours = _unchanged_files(real)
        kept = [
            name
            for name, contents in files.items()
            if name not in ours and _is_other_than(real / name, contents)
        ]
        if clashes := [name for name in kept if name not in editable]:
            raise OutputError(
                f"{folder / clashes[0]} is not as nnopt wrote it, so it is not replaced; "
                "remove it, or choose another folder or --name"
            )
        new = {name: contents for name, contents in files.items() if name not in kept}
        removed = [name for name in obsolete if name in ours and name not in files]
        # The old checksums stay, so the list is true whichever of the two files is in place.
        lines = {f"{_checksum(contents)}  {name}\n" for name, contents in new.items()}
        lines |= {f"{checksum}  {name}\n" for name, checksum in ours.items()}
        _commit(real, {CHECKSUMS: "".join(sorted(lines)).encode()} | new, removed)
    except OSError as error:
        raise OutputError(f"cannot write {folder}: {error.strerror or error}") from error
    return kept


def _checksum(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _is_other_than(path: Path, contents: bytes) -> bool:
    return os.path.lexists(path) and not (_is_plain_file(path) and path.read_bytes() == contents)


def _unchanged_files(folder: Path) -> dict[str, str]:
    if not _is_plain_file(folder / CHECKSUMS):
        return {}
    lines = (folder / CHECKSUMS).read_text(errors="replace").splitlines()
    listed = {(name, checksum) for checksum, _, name in (x.partition("  ") for x in lines)}
    present = {name for name, _ in listed} & set(os.listdir(folder))
    paths = filter(_is_plain_file, (folder / name for name in present))
    return dict({(path.name, _checksum(path.read_bytes())) for path in paths} & listed)


def _commit(folder: Path, files: Mapping[str, bytes], removed: Collection[str]) -> None:
    is_new = not folder.exists()
    if is_new:
        folder.parent.mkdir(parents=True, exist_ok=True)
    beside = is_new or (os.access(folder.parent, os.W_OK) and not os.path.ismount(folder))
    with _temporary_folder(folder.parent if beside else folder) as draft:
        for name, contents in files.items():
            with open(draft / name, "wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
        if is_new:
            draft.rename(folder)
            return
        with _behind_a_copy(folder, draft, removed) as place:
            for name in files:
                os.replace(draft / name, place / name)
            for name in removed:
                (place / name).unlink()


@contextmanager
def _temporary_folder(parent: Path) -> Iterator[Path]:
    path = parent / f".nnopt-{os.urandom(6).hex()}.tmp"
    path.mkdir()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _behind_a_copy(folder: Path, draft: Path, removed: Collection[str]) -> Iterator[Path]:
    """Where to update `folder`, while a finished copy made of hard links holds its place.

    Nobody then sees old and new files together, and a shell that is in the folder stays in it. If
    no such copy can be made, as of a folder with folders in it, the files change one by one.
    """
    with ExitStack() as stack:
        place = folder
        with suppress(OSError):
            sources = {x.name: x for x in (*folder.iterdir(), *draft.iterdir())}
            copy = stack.enter_context(_temporary_folder(folder.parent))
            copy.chmod(stat.S_IMODE(folder.stat().st_mode))
            for name in sources.keys() - removed:
                os.link(sources[name], copy / name, follow_symlinks=False)
            _exchange(copy, folder)
            place = copy
        yield place
        if place != folder:  # After a failure the copy stays, since it is whole.
            _exchange(place, folder)


def _exchange(a: Path, b: Path) -> None:
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    here = _CURRENT_FOLDER
    if rename is None or rename(here, bytes(a), here, bytes(b), _RENAME_EXCHANGE) != 0:
        raise OSError(ctypes.get_errno(), "folders cannot be exchanged here")
