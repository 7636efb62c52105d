"""A module's history tells the reports what its source was, and what the passes did to it.

Like the other debug information it is part of a location, that of the module. So it follows the
module through every stage and into clones, and is not printed. No code depends on it.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from xdsl.dialects.builtin import ArrayAttr, FusedLoc
from xdsl.ir import Data, Operation
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from nnopt.dialects.index import Index, Shape

Role = Literal["work", "constant", "identity", "input", "control", "unused"]


@dataclass(frozen=True)
class SourceNode:
    name: str
    op: str
    reads: tuple[str, ...]
    """The nodes that make its inputs."""
    role: Role
    """The importer sets this. A `constant` needs no input's values, though perhaps its sizes."""
    parent: str | None = None
    """The call, loop or branch that it is part of."""


@dataclass(frozen=True)
class SourceLayer:
    """A layer, such as a transposed convolution, that the importer decomposed into other ops."""

    op: str
    groups: int
    strides: Shape
    pads: Shape
    dilations: Shape


@dataclass(frozen=True)
class SourceOp:
    """An `nn` op as it was before any pass."""

    node: str
    kind: str
    operations: Index
    trips: Shape
    """The counts of the loops around it, outermost first."""
    is_constant: bool
    window: Mapping[str, Any] | None
    """The parameters of a convolution or a pool."""


@dataclass(frozen=True, eq=False)
class History:
    nodes: tuple[SourceNode, ...] = ()
    outputs: Mapping[str, str] = field(default_factory=dict)
    """The node that makes each output."""
    layers: Mapping[str, SourceLayer] = field(default_factory=dict)
    ops: tuple[SourceOp, ...] | None = None
    """The first pass records the ops as they were imported."""
    input_shapes: Mapping[str, Shape] = field(default_factory=dict)
    """When `ops` were noted. Their symbols may have been fixed since."""
    removed_by: Mapping[str, str] = field(default_factory=dict)
    """Maps a node that has no op left to the pass that removed the last one."""
    obstacles: Mapping[Hashable, str] | None = None
    """Why an op did not join the group that reads it. None if `fuse` has not run."""
    lowered: Mapping[str, Any] = field(default_factory=dict)
    """`nn-to-loop` keeps here, as plain data, the facts that the `loop` stage does not state."""
    explanation: str = ""
    """The manifest's, once there is a manifest."""


@irdl_attr_definition
class HistoryAttr(Data[History]):
    name = "nn.history"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> History:
        return History()

    def print_parameter(self, printer: Printer) -> None:
        """A stored module is a source of its own, with no history."""


def history_of(op: Operation) -> History:
    """Returns the history of the module that holds `op`."""
    location = _outermost(op).location
    kept = location.metadata if isinstance(location, FusedLoc) else None
    return kept.data if isinstance(kept, HistoryAttr) else History()


def amend_history(op: Operation, **changes: Any) -> None:
    amended = HistoryAttr(replace(history_of(op), **changes))
    _outermost(op).location = FusedLoc(ArrayAttr(()), amended)


def _outermost(op: Operation) -> Operation:
    while (parent := op.parent_op()) is not None:
        op = parent
    return op
