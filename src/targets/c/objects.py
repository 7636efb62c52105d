"""Object files that stand alone: a model with its weights and its thread pool, or plain data."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import llvmlite.binding as llvm
from xdsl.dialects.builtin import ModuleOp

from nnopt import abi
from nnopt.dialects.dtypes import Array
from nnopt.lowering.llvm.library import OBSERVER_WORD, LibraryLayout
from nnopt.lowering.manifest import stored_manifest
from nnopt.runtime.cpu.pool import pool_text
from nnopt.targets.boards.target import LibraryTarget
from nnopt.targets.c.compatibility import for_any_float_abi, with_least_features
from nnopt.targets.c.elf import with_functions_as_code, without_stack_note
from nnopt.targets.c.spelling import template
from nnopt.targets.c.stack import WITH_FRAME_INFORMATION, stack_bytes
from nnopt.targets.cpu import Cpu
from nnopt.targets.cpu_backend import cpu_text

_EXPORTS = {
    f"library.{name}": name
    for name in ("run", "run_observed", "reset", "limit_threads", "runs", "seed")
}

_HOOKS = {abi.COPY_START: "copy_start", abi.COPY_WAIT: "copy_wait", "library.fork": "fork"}
"""Weak, so that a board's own definitions take their place."""

_MARK = hashlib.sha256(b"the data goes here").hexdigest()
"""Megabytes of data would be slow to print and parse. LLVM is given this and then zeros, and the
data takes their place in the finished object."""


class ModelObject(NamedTuple):
    code: bytes
    stack_bytes: int | None
    """This is known only for a board."""


def model_object(
    module: ModuleOp, weights: Sequence[Array], target: LibraryTarget, prefix: str
) -> ModelObject:
    """Only the symbols that start with `prefix` are global, so models link side by side."""
    library, cpu = LibraryLayout.of(module), target.cpu
    visibility = "hidden" if target.is_bare else "default"
    support = [
        template("support.ll", observer_word=int(OBSERVER_WORD), visibility=visibility),
        "@library.block = internal "
        + _room(cpu, library.weight_bytes, library.alignment, f"{prefix}_weights"),
    ]
    if library.threads > 1 and target.is_bare:
        support.append(template("fork.ll", threads=library.threads))
    elif library.threads > 1:
        support += [pool_text(cpu.triple), template("threads.ll", threads=library.threads)]
    else:
        support.append(template("one_thread.ll"))
    if stored_manifest(module).needs_entropy:
        support.append(template("board_entropy.ll" if target.is_bare else "system_entropy.ll"))
    linked = cpu.parse(cpu_text(module, cpu, "llvm-ir", target.is_bare))
    linked.link_in(cpu.parse("\n".join(support)))
    for value in (*linked.functions, *linked.global_variables):
        if value.name in _EXPORTS:
            value.name = f"{prefix}_{_EXPORTS[value.name]}"
        elif value.name in _HOOKS:
            value.name, value.linkage = f"{prefix}_{_HOOKS[value.name]}", llvm.Linkage.weak_any
        elif not value.is_declaration:
            value.linkage = llvm.Linkage.internal
    text = str(linked)
    if target.is_bare:
        for bits in sorted(set(re.findall(r"@llvm\.roundeven\.(?:v\d+)?f(32|64)", text))):
            kind, suffix = ("float", "f") if bits == "32" else ("double", "")
            text += template("round_even.ll", type=kind, suffix=suffix)
        code = with_least_features(cpu, text).object_code(text + WITH_FRAME_INFORMATION)
        code = without_stack_note(with_functions_as_code(for_any_float_abi(code)))
        stack = stack_bytes(text, code, f"{prefix}_run")
    else:
        code, stack = cpu.object_code(text), None
    return ModelObject(_filled(code, weights, library.weight_offsets), stack)


def data_object(
    cpu: Cpu, symbol: str, arrays: Sequence[Array], offsets: Sequence[int], size: int
) -> bytes:
    return _filled(cpu.object_code(f"@{symbol} = {_room(cpu, size, 8, symbol)}"), arrays, offsets)


def _room(cpu: Cpu, size: int, alignment: int, section: str) -> str:
    """Write the definition of a constant of at least `size` bytes, in a section of its own."""
    mark, rest = f"[{len(_MARK)} x i8]", f"[{max(size - len(_MARK), 0)} x i8]"
    placed = "" if "apple" in cpu.triple else f', section ".rodata.{section}"'
    contents = f'{{{mark} c"{_MARK}", {rest} zeroinitializer}}'
    return f"constant {{{mark}, {rest}}} {contents}{placed}, align {alignment}\n"


def _filled(code: bytes, arrays: Sequence[Array], offsets: Sequence[int]) -> bytes:
    filled, start = bytearray(code), code.index(_MARK.encode())
    filled[start : start + len(_MARK)] = bytes(len(_MARK))
    for array, offset in zip(arrays, offsets, strict=True):
        filled[start + offset : start + offset + array.nbytes] = array.tobytes()
    return bytes(filled)
