"""The list of a model's nodes that an importer hands on, so that reports can account for each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects.debug_info.history import Role, SourceLayer, SourceNode, amend_history
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.decompositions.patches import Window
from nnopt.dialects.nn.known_values import Constness

_current: ContextVar[NodeLog] = ContextVar("current")


def record_layer(kind: str, window: Window, groups: int) -> None:
    """Record the current node's window for the reports, when no single op will keep it."""
    if (log := _current.get(None)) is not None:
        layer = SourceLayer(kind, groups, window.strides, window.pads, window.dilations)
        log.layers[log.enclosing[-1]] = layer


@dataclass
class NodeLog:
    """Records each source node and its role. Tensor names link a node to its producers."""

    layers: dict[str, SourceLayer] = field(default_factory=dict)
    enclosing: list[str] = field(default_factory=list)
    """The nodes that are being converted, outermost first."""
    _nodes: dict[str, SourceNode] = field(default_factory=dict)
    """Until `attach`, their `reads` name tensors."""
    _makers: dict[str, str] = field(default_factory=dict)
    _constants: Constness = field(default_factory=Constness)

    def declare(
        self, name: str, op: str, reads: Sequence[str], writes: Iterable[str], role: Role = "unused"
    ) -> None:
        """List a node. It counts as unused unless it is converted."""
        parent = self.enclosing[-1] if self.enclosing and self.enclosing[-1] != name else None
        self._nodes.setdefault(name, SourceNode(name, op, tuple(reads), role, parent))
        self._makers.update(dict.fromkeys(writes, name))

    @contextmanager
    def converting(self, name: str) -> Iterator[None]:
        """The nodes that are declared inside are parts of this one."""
        self.enclosing.append(name)
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            self.enclosing.pop()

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
        if (node := self._nodes[name]).role not in ("work", "control"):
            self._nodes[name] = SourceNode(name, node.op, node.reads, role, node.parent)

    def attach(self, module: ModuleOp, outputs: Mapping[str, str]) -> ModuleOp:
        """`outputs` gives the tensor behind each of the module's outputs."""
        makers = self._makers

        def linked(node: SourceNode) -> SourceNode:
            reads = dict.fromkeys(makers.get(x, node.name) for x in node.reads)
            reads.pop(node.name, None)
            return SourceNode(node.name, node.op, tuple(reads), node.role, node.parent)

        nodes = tuple(map(linked, self._nodes.values()))
        made = {name: makers[tensor] for name, tensor in outputs.items() if tensor in makers}
        amend_history(module, nodes=nodes, outputs=made, layers=self.layers)
        return module
