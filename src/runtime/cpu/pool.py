"""Starting the native thread pool of `pool.ll`. Models with the same thread count share one."""

from __future__ import annotations

import ctypes
import os
import threading
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from nnopt.abi import CLOCK, PARALLEL_FOR
from nnopt.runtime.cpu.library import Library, assemble
from nnopt.runtime.memory import aligned_bytes

T = TypeVar("T")

_SPIN_HINTS = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.hint(i32 1)",
    "arm64": "call void @llvm.aarch64.hint(i32 1)",
}

_OPENMP_WORD = 5
"""`%Pool` has OpenMP's two functions at this word."""


class OpenMp(NamedTuple):
    """The addresses of `GOMP_parallel` and `omp_get_thread_num`."""

    parallel: int
    thread_number: int


borrowed_threads = ContextVar[OpenMp | None]("borrowed_threads", default=None)
"""A caller that uses OpenMP lends its threads, whose idle spinning would otherwise slow ours."""

_libraries: dict[bytes, Library] = {}
_pools: dict[tuple[bytes, int, OpenMp | None], int] = {}
_starting = threading.RLock()


def pool_functions(code: bytes) -> dict[str, int]:
    """Return the addresses of the pool's functions that generated code may import."""
    return {name: _library(code).address(name) for name in (PARALLEL_FOR, CLOCK)}


def pool_address(code: bytes, threads: int) -> int:
    """Return the pool, which starts on first use, or a null pointer for one thread."""
    if threads <= 1:
        return 0
    key = code, threads, (openmp := borrowed_threads.get())
    if address := _pools.get(key):
        return address
    with _starting:
        if key not in _pools:
            _pools[key] = _start(_library(code), threads, openmp)
        return _pools[key]


def pool_text(triple: str) -> str:
    """Return the pool in LLVM assembly, for a kind of processor."""
    hint = _SPIN_HINTS.get(triple.partition("-")[0], "")
    text = Path(__file__).with_name("pool.ll").read_text()
    return f"{text}\ndefine internal void @spin_hint() {{\n{hint}\nret void\n}}"


@cache
def pool_code(triple: str) -> bytes:
    """Compile the pool. A program carries this object file, so that loading generates no code."""
    return assemble(pool_text(triple), triple)


def _library(code: bytes) -> Library:
    with _starting:
        if code not in _libraries:
            exports = [PARALLEL_FOR, CLOCK, "nnopt_pool_bytes", "nnopt_pool_start"]
            _libraries[code] = _immortal(Library([code], exports))
        return _libraries[code]


def _start(library: Library, threads: int, openmp: OpenMp | None) -> int:
    word = ctypes.c_int64
    size = ctypes.CFUNCTYPE(word, word)(library.address("nnopt_pool_bytes"))(threads)
    memory = _immortal(aligned_bytes(size))
    address: int = memory.ctypes.data
    if openmp:
        words = memory.view("u8")
        words[0], words[_OPENMP_WORD : _OPENMP_WORD + 2] = threads, openmp
        return address
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, word)(library.address("nnopt_pool_start"))(
        address, threads
    )
    return address


def _immortal(value: T) -> T:
    """Workers run until the process ends, so their code and memory must outlast the interpreter."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _forget_pools() -> None:
    """A forked child has none of the workers, so it starts its own."""
    global _starting
    _pools.clear()
    _starting = threading.RLock()


os.register_at_fork(after_in_child=_forget_pools)
