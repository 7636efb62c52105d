"""The list of a model's nodes that an importer hands on, so that reports can account for each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects.debug_info.flop_count import Constness
from nnopt.dialects.debug_info.history import Role, SourceNode, amend_history
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.decompositions.patches import Window


@dataclass
class _Entry:
    op: str
    reads: Sequence[str]
    parent: str | None
    role: Role
    layer: Mapping[str, Any] | None = None


_converted: ContextVar[_Entry | None] = ContextVar("converted", default=None)


def state_layer(kind: str, window: Window, groups: int) -> None:
    """For the reports: the parameters of the node being converted, if no op will keep them."""
    if (entry := _converted.get()) is not None:
        steps = {key: tuple(getattr(window, key)) for key in ("strides", "pads", "dilations")}
        entry.layer = {"op": kind, "groups": groups, **steps}


@dataclass
class NodeLog:
    """Tensors are known by name, in any spelling that is the same for a write and its reads."""

    _entries: dict[str, _Entry] = field(default_factory=dict)
    _makers: dict[str, str] = field(default_factory=dict)
    _open: list[str] = field(default_factory=list)
    _constants: Constness = field(default_factory=Constness)

    def declare(
        self, name: str, op: str, reads: Sequence[str], writes: Iterable[str], role: Role = "unused"
    ) -> None:
        """List a node. It counts as unused unless it is converted."""
        parent = self._open[-1] if self._open and self._open[-1] != name else None
        self._entries.setdefault(name, _Entry(op, reads, parent, role))
        self._makers.update(dict.fromkeys(writes, name))

    @contextmanager
    def converting(self, name: str) -> Iterator[None]:
        """The nodes that are declared inside are parts of this one."""
        self._open.append(name)
        token = _converted.set(self._entries.get(name))
        try:
            yield
        finally:
            _converted.reset(token)
            self._open.pop()

    def converted(self, name: str, inputs: Iterable[object], results: Iterable[object]) -> None:
        given = {x.value for x in inputs if isinstance(x, Tensor)}
        made = [x.value if isinstance(x, Tensor) else None for x in results if x is not None]
        role: Role = "work"
        varying = [x for x in made if x is None or x not in self._constants]
        if not varying:
            role = "constant"
        elif given.issuperset(varying):
            role = "identity"
        # A loop's body is converted several times, and may at first be given constants.
        if (entry := self._entries[name]).role not in ("work", "control"):
            entry.role = role

    def attach(self, module: ModuleOp, outputs: Mapping[str, str]) -> ModuleOp:
        """`outputs` gives the tensor behind each of the module's outputs."""
        makers = self._makers

        def node(name: str, entry: _Entry) -> SourceNode:
            reads = dict.fromkeys(makers[x] for x in entry.reads if makers.get(x, name) != name)
            return SourceNode(name, entry.op, tuple(reads), entry.role, entry.parent)

        nodes = tuple(node(*item) for item in self._entries.items())
        made = {name: makers[tensor] for name, tensor in outputs.items() if tensor in makers}
        layers = {name: entry.layer for name, entry in self._entries.items() if entry.layer}
        amend_history(module, nodes=nodes, outputs=made, layers=layers)
        return module
