"""Names and numbers as C spells them, and the templates that they go into.

A name from a model reaches C only as an identifier made here or inside a string literal. It never
stands in a comment, in a Makefile or in a CMakeLists.txt.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from nnopt.dialects.dtypes import DType
from nnopt.errors import UsageError

MAX_IDENTIFIER = 48

_TAKEN = frozenset(
    # The other files of a library's folder, and the headers that a program may need beside ours.
    [
        "main",
        "example",
        "profile",
        "selftest",
        "golden",
        "counter",
        "guards",
        "laps",
        "runner",
        "board",
        "nnopt",
        "assert",
        "complex",
        "ctype",
        "errno",
        "fcntl",
        "features",
        "fenv",
        "float",
        "inttypes",
        "limits",
        "locale",
        "malloc",
        "math",
        "memory",
        "pthread",
        "sched",
        "signal",
        "stdarg",
        "stdbool",
        "stddef",
        "stdint",
        "stdio",
        "stdlib",
        "string",
        "strings",
        "threads",
        "time",
        "unistd",
    ]
)

_TAKEN_IN_CMAKE = frozenset(
    # CMake's own targets and keywords, and the libraries that a project may link by name.
    """all all_build clean depend edit_cache help install package package_source preinstall
    rebuild_cache run_tests test zero_check debug general optimized alias imported interface private
    public static app c dl g gcc m nosys pthread rt""".split()  # noqa: SIM905
)


def identifier(text: str) -> str:
    """Lower case, so that the macros of different identifiers differ too. It may be empty."""
    return "_".join(re.findall("[a-z0-9]+", text.lower()))[:MAX_IDENTIFIER].rstrip("_")


def distinct_identifiers(names: Iterable[str]) -> list[str]:
    """Spell each name as an identifier of its own, which must follow a prefix."""
    chosen: list[str] = []
    for position, name in enumerate(names):
        spelled = identifier(name) or str(position)
        while spelled in chosen:
            spelled += f"_{position}"
        chosen.append(spelled)
    return chosen


def default_prefix(stem: str) -> str:
    prefix = identifier(stem) or "model"
    return f"model_{prefix}" if prefix[0].isdigit() or prefix in _TAKEN else prefix


def checked_prefix(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise UsageError(
            f"a library's name starts its C symbols, so it is a letter and then up to 99 letters, "
            f"digits and underscores, not {name!r}"
        )
    if name.lower() in _TAKEN:
        raise UsageError(f"the name '{name}' would hide another file; try '{default_prefix(name)}'")
    return name


def cmake_target(prefix: str) -> str:
    return f"nnopt_{prefix}" if prefix.lower() in _TAKEN_IN_CMAKE else prefix


def string_literal(text: str) -> str:
    """Octal escapes end by themselves, and an escaped `?` cannot start a trigraph."""
    data = text.encode(errors="backslashreplace")
    plain = (32 <= byte < 127 and byte not in b'"\\?' for byte in data)
    parts = (chr(byte) if ok else f"\\{byte:03o}" for byte, ok in zip(data, plain, strict=True))
    return f'"{"".join(parts)}"'


def float_literal(value: float) -> str:
    """Write the shortest literal that reads back as the same float32."""
    return f"{np.float32(value)!s}f"


def c_type(dtype: DType) -> str:
    """A type that C lacks is given as its bits."""
    if dtype.name in ("float32", "float64"):
        return "float" if dtype.itemsize == 4 else "double"
    return f"{'int' if dtype.kind == 'i' else 'uint'}{8 * dtype.itemsize}_t"


def template(name: str, /, **values: object) -> str:
    """Give a file of `templates/` with each `@key@` replaced. The values are not searched again."""
    text = (Path(__file__).with_name("templates") / name).read_text()
    return re.sub(r"@(\w+)@", lambda match: str(values[match[1]]), text)
