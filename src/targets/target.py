"""The targets that code can be made for. Choosing one loads no part of the compiler."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self, cast

from nnopt.errors import UsageError

_FINDERS = {
    "nnopt.targets.cpu:find_cpu": (
        *("cpu", "x86-64-v3", "x86-64-v3-vnni", "x86-64-v4", "x86-64-v4-vnni"),
        *("aarch64", "aarch64-dotprod"),
    ),
    "nnopt.targets.gpu.devices:find_gpu": ("cuda", "opencl"),
    "nnopt.targets.boards.target:find": (
        *("riscv32", "riscv32f", "cortex-m0plus", "cortex-m3", "cortex-m4", "cortex-m4f"),
        *("cortex-m7", "cortex-m33", "cortex-m55"),
    ),
}
"""A name's first word picks the function that parses the whole, such as `cuda:sm_90`."""

TARGET_NAMES = tuple(name for names in _FINDERS.values() for name in names)


class Target(ABC):
    """A frozen dataclass. The cache's key holds its repr, which must tell all that shapes code."""

    name: str
    machine: Any
    """This describes the target to the schedule rules: see `nnopt.machine`."""
    has_heap: ClassVar[bool] = True

    @property
    def threads(self) -> int:
        """A run uses this many threads."""
        return 1

    @property
    def has_own_cores(self) -> bool:
        """Whether its threads run on a board, so that this machine's cores say nothing of them."""
        return False

    def with_threads(self, threads: int) -> Self:
        return self

    def with_high_precision(self) -> Self:
        """Allow coarser float32 products. A target that would gain nothing stays as it is."""
        return self

    @abstractmethod
    def check_runs_here(self) -> None:
        """Raise an error that says what is missing, unless this machine can run the code."""


def find_target(name: str) -> Target:
    for finder, families in _FINDERS.items():
        if isinstance(name, str) and name.partition(":")[0] in families:
            module, _, function = finder.partition(":")
            target: Target = getattr(importlib.import_module(module), function)(name)
            return target
    from nnopt.support import plugins  # A stored model loads without it.

    if not isinstance(name, str) or name not in (defined := plugins.registry().targets):
        raise unknown_target(name)
    return cast(Target, defined[name])


def is_built_in(name: str) -> bool:
    return name.partition(":")[0] in TARGET_NAMES


def unknown_target(name: object) -> UsageError:
    from nnopt.support import plugins

    cores = [x.removeprefix("cortex-") for x in TARGET_NAMES if x.startswith("cortex-")]
    others = [x for x in TARGET_NAMES if not x.startswith("cortex-")]
    names = ", ".join([*others, f"cortex-{'/'.join(cores)}", *plugins.registry().targets])
    return UsageError(
        f"unknown target '{name}'; the targets are {names}; "
        "if a plugin defines it, load that with --plugin"
    )
