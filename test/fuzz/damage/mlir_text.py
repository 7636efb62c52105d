"""Damage to `.mlir` text, mostly by putting one token in place of another of its kind."""

import re

from damage.raw import NUMBERS, mutate_bytes
from nnopt.dialects import dtypes
from nnopt.dialects.stages import new_context

_TOKEN = re.compile(r'"[^"\n]*"|[%@]?[A-Za-z_][\w.]*|%\d+|-?\d[\w.+-]*|\S')
_NN_OPS = sorted(op.name for op in new_context().get_dialect("nn").operations)
_TYPES = sorted(dtypes.NAMES.values())
_STRAY_TOKENS = ("?", "n", "-", "*", "floordiv", "mod", "[]", "{}", '""', "true", "i1", "f16", "i8")
_TOKEN_KINDS = {
    "number": r"-?\d",
    "value": "%",
    "op": r"nn\.",
    "type": r"(f|i|ui)\d+$",
    "word": r"\w",
    "string": '"',
    "mark": "",
}


def mutate_text(choose, text):
    if choose.one_in(10):
        return mutate_bytes(choose, text.encode())
    if choose.one_in(8):
        lines = text.splitlines(keepends=True)
        line = lines[at := choose.integer(0, len(lines) - 1)]
        if choose.one_in(2):
            del lines[at]
        if choose.one_in(2):
            lines.insert(choose.integer(0, len(lines)), line)
        return "".join(lines).encode()
    tokens = list(_TOKEN.finditer(text))
    kind = choose.one_of((*_TOKEN_KINDS, "number", "number"))
    alike = [token for token in tokens if _kind_of(token[0]) == kind] or tokens
    old, new = choose.one_of(alike), _other_token(choose, kind, alike)
    if choose.one_in(3):  # Everywhere, so that the types have a chance to still agree.
        return _TOKEN.sub(lambda token: new if token[0] == old[0] else token[0], text).encode()
    return (text[: old.start()] + new + text[old.end() :]).encode()


def _kind_of(token):
    return next(kind for kind, pattern in _TOKEN_KINDS.items() if re.match(pattern, token))


def _other_token(choose, kind, alike):
    if choose.one_in(8):
        return choose.one_of(("", *_STRAY_TOKENS))
    if kind == "number":
        return str(choose.one_of((*NUMBERS, 10**30, 0.5, "1.0e400")))
    if kind == "op":
        return choose.one_of(_NN_OPS)
    if kind == "type":
        return choose.one_of(_TYPES)
    return choose.one_of(alike)[0]
