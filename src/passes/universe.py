"""Our dialects and passes, registered with `xdsl-opt` through the `xdsl.universe` entry point."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.universe import Universe

from nnopt.dialects.gpux import GPUX
from nnopt.dialects.loop import LOOP
from nnopt.dialects.nn import NN
from nnopt.dialects.stages import StagePass
from nnopt.passes.manager import run_passes
from nnopt.passes.registry import built_in_passes

T = TypeVar("T")


def _giving(value: T) -> Callable[[], T]:
    return lambda: value


def _prefixed(kind: type[StagePass]) -> type[ModulePass]:
    """xDSL has a `canonicalize` of its own, and its pass manager knows nothing of `requires`."""

    def apply(step: StagePass, context: Context, module: ModuleOp) -> None:
        run_passes(step.requires(), module)
        kind.apply(step, context, module)

    return type(kind.__name__, (kind,), {"name": f"nnopt-{kind.name}", "apply": apply})


UNIVERSE = Universe(
    all_dialects={dialect.name: _giving(dialect) for dialect in (NN, LOOP, GPUX)},
    all_passes={kind.name: _giving(kind) for kind in map(_prefixed, built_in_passes().values())},
)
