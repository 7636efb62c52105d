"""Running our kernels on PyTorch's OpenMP threads.

After each of PyTorch's operators, those threads spin for some milliseconds. Workers of our own
would have to share the cores with them.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from typing import Any

import torch

from nnopt.runtime.callable import Model
from nnopt.runtime.cpu.pool import OpenMp, borrowed_threads


def _find_openmp() -> OpenMp | None:
    """The OpenMP libraries of LLVM and Intel have GCC's entry points too."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        functions = library.GOMP_parallel, library.omp_get_thread_num
    except (OSError, AttributeError):
        return None
    return OpenMp(*(ctypes.cast(x, ctypes.c_void_p).value or 0 for x in functions))


def _forget_openmp() -> None:
    """In a forked child, GCC's OpenMP would wait for threads that are not there."""
    global _openmp
    _openmp = None


_openmp = _find_openmp()
os.register_at_fork(after_in_child=_forget_openmp)


def run_beside_pytorch(model: Model, inputs: Mapping[str, object]) -> list[Any]:
    """A team of another size than PyTorch's would make OpenMP end threads and start them again."""
    token = borrowed_threads.set(_openmp if model.threads == torch.get_num_threads() else None)
    try:
        return list(model.run(inputs).values())
    finally:
        borrowed_threads.reset(token)
