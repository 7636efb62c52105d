"""Damaged model files. Each must compile and run, or raise `nnopt.Error`, and do so quickly."""

import math
import random
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import onnx
import onnx_graphs
from builds import LEVELS, Build, random_build
from choices import Choices, random_array
from google.protobuf.message import Message
from guard_pages import Guards
from sandbox import Failure

import nnopt
from nnopt.dialects import dtypes, storage
from nnopt.dialects.stages import new_context

SECONDS = 10
LARGEST_INPUT = 1 << 20
MUTANTS_PER_MODEL = 8

_NUMBERS = (
    0,
    1,
    -1,
    2,
    3,
    -2,
    5,
    7,
    16,
    100,
    -100,
    2**31 - 1,
    -(2**31),
    2**40,
    2**63 - 1,
    -(2**63),
)
_FLOATS = (0.0, -1.0, math.nan, math.inf, 1e38)
_OPERATORS = sorted({x.name for x in onnx.defs.get_all_schemas() if not x.domain})
_TOKEN = re.compile(r'"[^"\n]*"|[%@]?[A-Za-z_][\w.]*|%\d+|-?\d[\w.+-]*|\S')
_NN_OPS = sorted(op.name for op in new_context().get_dialect("nn").operations)
_TYPES = sorted(dtypes.NAMES.values())
_STRAY_TOKENS = ("?", "n", "-", "*", "floordiv", "mod", "[]", "{}", '""', "true", "i1", "f16", "i8")


@dataclass(frozen=True)
class MutationTrial:
    file: bytes
    suffix: str
    build: Build
    weights: bytes | None = None
    """The file beside an .mlir file."""

    def attempt(self, sandbox):
        result = sandbox.call(SECONDS, self._check)
        if isinstance(result, Failure) and result.kind == "hang" and self._has_loop():
            # A loop may rightly run for ever, but compiling it may not.
            return sandbox.call(SECONDS, self._check, False)
        return result

    def save(self, folder):
        if self.weights is not None:
            (folder / "model.safetensors").write_bytes(self.weights)
        (folder / "builds.txt").write_text(f"{self.build}\n")
        (folder / f"model{self.suffix}").write_bytes(self.file)

    def _has_loop(self):
        return any(word in self.file for word in (b"Loop", b"nn.for", b"nn.while"))

    def _check(self, runs=True):
        guards = Guards(self.build.guards_ends)
        with tempfile.TemporaryDirectory() as folder, guards.installed():
            self.save(Path(folder))
            try:
                model = self.build.compile(Path(folder, f"model{self.suffix}"))
                feeds = _feeds(model) if runs else None
                if feeds is not None:
                    guards.run(model, feeds)
                outcome = "only compiled" if feeds is None else "ran"
            except nnopt.Error:
                outcome = "refused"
        return Counter([f"{self.suffix} {outcome}"])


def _feeds(model):
    """Inputs for whatever the model now takes, or None if they would be large."""
    rng, feeds = np.random.default_rng(0), {}
    for spec in model.inputs:
        shape = [5 if isinstance(size, str) else size for size in spec.shape]
        if math.prod(max(size, 1) for size in shape) > LARGEST_INPUT:
            return None
        is_plain = spec.dtype.type.__module__ == "numpy"
        feeds[spec.name] = random_array(rng, shape, spec.dtype if is_plain else bool)
    return feeds


def random_trial(seed, number):
    original, text, weights = _originals(f"{seed}/{number // MUTANTS_PER_MODEL}")
    choose = Choices(random.Random(f"{seed}/{number}/damage").randint)
    build = random_build(choose, choose.one_of((*LEVELS, "O0", "O1")))
    if text is not None and choose.one_in(2):
        return MutationTrial(_mutate_text(choose, text), ".mlir", build, weights)
    mutate = _mutate_bytes if choose.one_in(4) else _mutate_fields
    return MutationTrial(mutate(choose, original), ".onnx", build)


@lru_cache(1)
def _originals(seed):
    """A model as ONNX and as MLIR with its weights. Making one costs more than most trials."""
    choose = Choices(random.Random(seed).randint)
    original = onnx_graphs.random_case(choose, max_steps=3).file
    return original, *_as_mlir(original, choose.one_of(([], ["fold", "layout", "fuse"])))


def _as_mlir(file, passes):
    try:
        module = nnopt.load(onnx.load_from_string(file))
    except nnopt.UnsupportedError:
        return None, None
    nnopt.optimize(module, passes)
    with tempfile.TemporaryDirectory() as folder:
        text, weights = Path(folder, "model.mlir"), Path(folder, "model.safetensors")
        storage.save(module, text)
        return text.read_text(), weights.read_bytes() if weights.exists() else None


def _mutate_bytes(choose, file):
    data = bytearray(file)
    # Nodes come first and types last. The middle is mostly weights, where any bytes will do.
    distance = choose.integer(0, min(len(data) - 1, 400))
    at = choose.one_of((distance, len(data) - 1 - distance))
    match choose.integer(0, 4):
        case 0:
            del data[at : at + choose.one_of((1, 4, len(data)))]
        case 1:
            data.insert(at, choose.integer(0, 255))
        case 2:
            data[at] = choose.integer(0, 255)
        case _:
            data[at] ^= 1 << choose.integer(0, 7)
    return bytes(data)


def _mutate_fields(choose, file):
    model = onnx.load_from_string(file)
    for _ in range(choose.one_of((1, 1, 2, 3))):
        places = list(_fields(model))
        names = [owner.name for owner, field in places if field.name == "name"]
        # By the kind of field first, or the many names and dimensions would get all the attention.
        kind = choose.one_of(sorted({field.full_name for _, field in places}))
        owner, field = choose.one_of([place for place in places if place[1].full_name == kind])
        _mutate_field(choose, owner, field, names)
    return model.SerializeToString()


def _fields(message):
    for field, value in message.ListFields():
        if field.is_repeated or not isinstance(value, Message):
            yield message, field
        for item in value if field.is_repeated else [value]:
            if isinstance(item, Message):
                yield from _fields(item)


def _mutate_field(choose, owner, field, names):
    value = getattr(owner, field.name)
    if choose.one_in(8):
        owner.ClearField(field.name)
    elif field.name == "raw_data" and owner.data_type == onnx.TensorProto.INT64:
        numbers = np.frombuffer(value[: len(value) // 8 * 8], np.int64).tolist()
        _mutate_list(choose, numbers, lambda _: choose.one_of(_NUMBERS))
        shape = owner.dims if math.prod(owner.dims) == len(numbers) else [len(numbers)]
        owner.raw_data, owner.dims[:] = np.array(numbers, np.int64).tobytes(), list(shape)
    elif field.is_repeated:
        _mutate_list(choose, value, lambda old: _other_value(choose, field, old, names))
    else:
        setattr(owner, field.name, _other_value(choose, field, value, names))


def _mutate_list(choose, items, change):
    if not items:
        return
    at = choose.integer(0, len(items) - 1)
    if choose.one_in(4):
        items.append(items[at])
    elif choose.one_in(3) or isinstance(items[at], Message):
        del items[at]
    else:
        items[at] = change(items[at])


def _other_value(choose, field, old, names):
    if field.name == "op_type":
        return choose.one_of(_OPERATORS)
    if field.enum_type is not None:
        return choose.one_of(field.enum_type.values).number
    match old:
        case str():
            return choose.one_of([*names, "", "é \n\"'", "0"])
        case bytes():
            return choose.one_of((b"", b"\xff", old[1:], old * 2))
        case float():
            return choose.one_of(_FLOATS)
    if field.name in ("data_type", "elem_type", "version"):
        return choose.integer(-1, 30)
    number = choose.one_of((*_NUMBERS, old + 1, old - 1))
    bits = 32 if field.type == field.TYPE_INT32 else 64
    return number if -(2 ** (bits - 1)) <= number < 2 ** (bits - 1) else 0


def _mutate_text(choose, text):
    if choose.one_in(10):
        return _mutate_bytes(choose, text.encode())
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


_TOKEN_KINDS = {
    "number": r"-?\d",
    "value": "%",
    "op": r"nn\.",
    "type": r"(f|i|ui)\d+$",
    "word": r"\w",
    "string": '"',
    "mark": "",
}


def _kind_of(token):
    return next(kind for kind, pattern in _TOKEN_KINDS.items() if re.match(pattern, token))


def _other_token(choose, kind, alike):
    if choose.one_in(8):
        return choose.one_of(("", *_STRAY_TOKENS))
    if kind == "number":
        return str(choose.one_of((*_NUMBERS, 10**30, 0.5, "1.0e400")))
    if kind == "op":
        return choose.one_of(_NN_OPS)
    if kind == "type":
        return choose.one_of(_TYPES)
    return choose.one_of(alike)[0]
