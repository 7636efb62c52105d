"""Our dialects and passes, registered with `xdsl-opt` through the `xdsl.universe` entry point."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from xdsl.passes import ModulePass
from xdsl.universe import Universe

from nnopt.dialects.stages import OUR_DIALECTS
from nnopt.passes.registry import built_in_passes

T = TypeVar("T")


def _giving(value: T) -> Callable[[], T]:
    return lambda: value


def _prefixed(kind: type[ModulePass]) -> type[ModulePass]:
    """xDSL has a `canonicalize` of its own, and names must not clash."""
    return type(kind.__name__, (kind,), {"name": f"nnopt-{kind.name}"})


UNIVERSE = Universe(
    all_dialects={dialect.name: _giving(dialect) for dialect in OUR_DIALECTS},
    all_passes={kind.name: _giving(kind) for kind in map(_prefixed, built_in_passes().values())},
)
