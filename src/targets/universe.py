"""Our dialects and passes, registered with `xdsl-opt` through the `xdsl.universe` entry point."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from xdsl.universe import Universe

from nnopt.dialects.llvmx import LLVMX
from nnopt.dialects.loop import LOOP
from nnopt.dialects.nn import NN
from nnopt.targets.pipeline import PASSES

T = TypeVar("T")


def _giving(value: T) -> Callable[[], T]:
    return lambda: value


UNIVERSE = Universe(
    all_dialects={dialect.name: _giving(dialect) for dialect in (NN, LOOP, LLVMX)},
    # xDSL has a `canonicalize` of its own, and names must not clash.
    all_passes={f"nnopt-{name}": _giving(kind) for name, kind in PASSES.items()},
)
