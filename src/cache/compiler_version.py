"""The compiler's part of a key: the versions of its packages, and its own source."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import nnopt

_PACKAGES = ("nnopt", "llvmlite", "xdsl", "onnx", "numpy", "ml_dtypes")
_OPTIONAL = ("tensorflow", "tf_", "keras", "torch", "onnxscript", "onnx_ir")
"""These prefixes match packages that may be absent, or be installed as a variant."""

_RECORD = re.compile(r"(\w+)-(.+)\.dist-info")
_SOURCE = Path(nnopt.__file__).parent


@cache
def compiler_version() -> str:
    digest = hashlib.sha256(repr(_package_versions()).encode())
    for name in _source_files():
        with open(f"{_SOURCE}/{name}", "rb", buffering=0) as file:  # A `Path` takes twice as long.
            text = file.read()
        digest.update(f"{name} {len(text)} ".encode() + text)
    return digest.hexdigest()


@cache
def nnopt_version() -> str | None:
    return _package_versions()[0]


def source_is_as_imported() -> bool:
    """After an edit, this process may hold modules of both versions, which no key describes."""
    changes = [os.stat(f"{_SOURCE}/{name}").st_ctime_ns for name in _source_files()]
    now = time.time_ns()
    return bool(changes) and not any(nnopt._IMPORTED_AT < change <= now for change in changes)


@cache
def _source_files() -> list[str]:
    return sorted(
        f"{folder}/{name}".removeprefix(f"{_SOURCE}/")
        for folder, names in _source_folders()
        for name in names
        if name.endswith((".py", ".ll")) and not name.startswith(".")
    )


def _source_folders() -> Iterator[tuple[str, list[str]]]:
    for folder, inner, names in os.walk(_SOURCE):
        inner[:] = [name for name in inner if name != "__pycache__"]
        yield folder, names


def _package_versions() -> list[str | None]:
    """Read the versions off the dist-info names: importlib.metadata would take a fifth of a hit."""
    found: dict[str, str] = {}
    for folder in sys.path:
        with contextlib.suppress(OSError, TypeError):
            for name in sorted(os.listdir(folder or ".")):
                if record := _RECORD.fullmatch(name):
                    found.setdefault(record[1], record[2])
    optional = [f"{name} {found[name]}" for name in sorted(found) if name.startswith(_OPTIONAL)]
    return [*(found.get(package) or _ask_metadata(package) for package in _PACKAGES), *optional]


def _ask_metadata(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
