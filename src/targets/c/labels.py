"""The lines of a C header that say what a tensor's numbers, or its columns, stand for."""

from __future__ import annotations

from collections.abc import Iterable

from nnopt.abi.labels import Labels
from nnopt.targets.c.spelling import string_literal


def vocabulary_macros(prefix: str, labels: Labels) -> str:
    if not labels.vocabulary:
        return ""
    return (
        "/* A tensor that IS_STRING holds positions among these. Give -1 for any other string. */\n"
        f"#define {prefix}_STRING_COUNT {len(labels.vocabulary)}\n"
        f"#define {prefix}_STRINGS {_initializer(labels.vocabulary)}\n\n"
    )


def label_macros(macro: str, name: str, is_input: bool, labels: Labels) -> str:
    if name in (labels.string_inputs if is_input else labels.string_outputs):
        return f"#define {macro}_IS_STRING 1\n"
    zipped = (x for x in labels.maps if x.output == name and not is_input)
    return "".join(
        f"#define {macro}_KEYS {_initializer(x.keys)} /* The class of each column. */\n"
        for x in zipped
    )


def _initializer(values: Iterable[int | str]) -> str:
    items = (string_literal(x) if isinstance(x, str) else str(x) for x in values)
    return "{ \\\n    " + ", \\\n    ".join(items) + "}"
