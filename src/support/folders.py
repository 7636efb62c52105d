"""Writing a C library's folder, so that two builds never mix and its user's files are spared.

A list in the folder holds the checksum of each file that nnopt wrote. Only a file that still
matches is ever replaced or removed.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from nnopt.errors import OutputError
from nnopt.support.atomic import Writer, replace_files, writing

CHECKSUMS = ".nnopt-files"


def write_folder(
    folder: Path,
    files: Mapping[str, bytes],
    header: str,
    editable: Collection[str],
    obsolete: Collection[str],
) -> list[str]:
    """Write `files`, and return the `editable` ones that were kept because the user changed them.

    `obsolete` files are removed if an earlier build wrote them. The `header` is removed first and
    written last, so nothing compiles in a folder whose update was killed midway.
    """
    with writing(folder):
        if folder.exists() and not folder.is_dir():
            raise OutputError(f"cannot write {folder}: it is a file, and a C library is a folder")
        ours = _unchanged_files(folder)
        kept = [
            name
            for name, contents in files.items()
            if name not in ours and _is_other_than(folder / name, contents)
        ]
        if clashes := [name for name in kept if name not in editable]:
            raise OutputError(
                f"{folder / clashes[0]} is not as nnopt wrote it, so it is not replaced; "
                "remove it, or choose another folder or --name"
            )
        new = {name: contents for name, contents in files.items() if name not in kept}
        # The old checksums stay, so the list is true whichever of the two files is in place.
        lines = {f"{_checksum(contents)}  {name}\n" for name, contents in new.items()}
        lines |= {f"{checksum}  {name}\n" for name, checksum in ours.items()}
        new = {CHECKSUMS: "".join(sorted(lines)).encode()} | new
        removed = [header, *(name for name in obsolete if name in ours and name not in files)]
        written = sorted(new, key=lambda name: name == header)
        folder.resolve().mkdir(parents=True, exist_ok=True)
    steps: list[tuple[Path, Writer | None]] = [(folder / name, None) for name in removed]
    replace_files(steps + [(folder / name, partial(_write_synced, new[name])) for name in written])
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


def _write_synced(contents: bytes, draft: Path) -> None:
    with draft.open("wb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())
