"""Maps each node of the source model to its kernels, or says why it has none.

A node that left an op is in that op's kernel. Any other is found by walking back through the
source graph from the kernels and the outputs, and belongs to the first kernel that reaches it.
What is never reached is dead.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nnopt.abi import Manifest
from nnopt.reports.explanation import Explanation


@dataclass
class MappedNode:
    """A source node, and the kernels that it ended up in."""

    name: str
    op: str
    reads: Sequence[str] = ()
    role: str = "work"
    parent: str | None = None
    kernels: list[int] = field(default_factory=list)
    fate: str = "dead"
    reason: str = "no output depends on its values"

    def plain(self) -> dict[str, Any]:
        keys = ("name", "op", "fate", "reason", "kernels")
        return {**{key: getattr(self, key) for key in keys}, "reads": list(self.reads)}


def trace_nodes(manifest: Manifest, explanation: Explanation) -> list[MappedNode]:
    return _Tracer(manifest, explanation).nodes()


class _Tracer:
    def __init__(self, manifest: Manifest, explanation: Explanation) -> None:
        self._manifest, self._explanation = manifest, explanation
        self._nodes = {plain["name"]: MappedNode(**plain) for plain in explanation.nodes}
        self._views, self._empty = set(explanation.views), set(explanation.empty)
        self._control = set(explanation.control)
        self._reached: set[str] = set()
        self._parts: dict[str | None, list[str]] = defaultdict(list)
        for node in self._nodes.values():
            self._parts[node.parent].append(node.name)

    def nodes(self) -> list[MappedNode]:
        homes = self._place_computed()
        for name in sorted(homes, key=homes.__getitem__):
            self._walk_back(self._needs(self._nodes[name], parts=False), homes[name])
        # The kernels of a loop itself only count its iterations, and read nothing of its body.
        self._walk_back([x for name in homes for x in self._needs(self._nodes[name])], None)
        makers = self._explanation.outputs
        ends = [makers[spec.name] for spec in self._manifest.outputs if spec.name in makers]
        self._walk_back([*ends, *self._explanation.control], None)
        for node in self._nodes.values():
            if node.role == "input":
                node.fate, node.reason, node.kernels = "input", "it is an input of the model", []
            elif node.fate == "inlined":
                node.kernels = self._kernels_within(node) or node.kernels
            elif node.fate in ("view", "identity", "removed") and not node.kernels:
                node.kernels = self._kernel_before(node)
        return list(self._nodes.values())

    def _place_computed(self) -> dict[str, int]:
        """Returns, for each node that has ops, the kernel that does most of its work."""
        homes: dict[str, int] = {}
        for number, kernel in enumerate(self._manifest.kernels):
            for op in kernel.ops:
                for name in op["sources"]:
                    node = self._nodes.setdefault(name, MappedNode(name, op.get("op", "")))
                    node.fate, node.reason = "computed", "its work is done by generated code"
                    if number not in node.kernels[-1:]:
                        node.kernels.append(number)
                    if name not in homes or op.get("op") in ("conv", "matmul"):
                        homes[name] = number
        self._reached.update(homes)
        return homes

    def _needs(self, node: MappedNode, parts: bool = True) -> list[str]:
        """Returns the nodes that this one keeps alive. A constant needs only other constants."""
        inside = self._parts[node.name] if parts else ()
        names = [name for name in (*node.reads, *inside) if name in self._nodes]
        if node.role == "constant":
            return [name for name in names if self._nodes[name].role == "constant"]
        return [name for name in names if self._nodes[name].role != "unused"]

    def _walk_back(self, names: Iterable[str], reader: int | None) -> None:
        pending = list(names)
        while pending:
            name = pending.pop()
            if name in self._reached or name not in self._nodes:
                continue
            self._reached.add(name)
            node = self._nodes[name]
            node.fate, node.reason = self._fate(node)
            node.kernels = [] if reader is None or node.fate == "control" else [reader]
            pending += self._needs(node)

    def _fate(self, node: MappedNode) -> tuple[str, str]:
        remover = self._explanation.removed_by.get(node.name)
        if node.name in self._control or node.role == "control":
            return "control", "it is a loop, a branch or a size of the compiled program"
        if node.role == "constant":
            folder = f"the pass '{remover}'" if remover else "the importer"
            return "constant", f"{folder} folded it into a constant or a shape"
        if self._parts[node.name]:
            return "inlined", "the nodes inside it took its place"
        if node.name in self._views:
            return "view", "it became a view: the same memory under another shape"
        if node.name in self._empty:
            return "removed", "its result has no elements"
        if node.role == "identity":
            return "identity", "it passes its input on unchanged, so the importer left it out"
        if remover:
            return "removed", f"the pass '{remover}' found that the results are the same without it"
        return "removed", "the importer found that its readers need no code for it"

    def _kernels_within(self, node: MappedNode) -> list[int]:
        found: set[int] = set()
        pending = list(self._parts[node.name])
        while pending:
            part = self._nodes[pending.pop()]
            found.update(part.kernels if part.fate == "computed" else ())
            pending += self._parts[part.name]
        return sorted(found)

    def _kernel_before(self, node: MappedNode) -> list[int]:
        """Returns the kernel that feeds a node which only an output reads."""
        passed: dict[str, MappedNode] = {}
        while not node.kernels and node.name not in passed:
            passed[node.name] = node
            node = next((self._nodes[x] for x in node.reads if x in self._nodes), node)
        for earlier in passed.values():
            if earlier.fate in ("view", "identity", "removed"):
                earlier.kernels = node.kernels[-1:]
        return node.kernels[-1:]
