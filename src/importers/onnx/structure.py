"""The structure of an ONNX graph: names, nested graphs, and a workable order of the nodes."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Sequence
from functools import cache

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto

from nnopt.errors import ModelError
from nnopt.importers.traversal import topological_order

_GRAPH = AttributeProto.GRAPH
_LAYERS = re.compile("Attention|Conv|Einsum|Gemm|GRU|LSTM|MatMul|RNN")


def domain_of(holder: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if holder.domain == "ai.onnx" else str(holder.domain)


def name_of(node: NodeProto) -> str:
    """A node without a name goes by its first output."""
    return str(node.name or next(filter(None, node.output), node.op_type))


class NodeNames:
    """Tells apart nodes that share a name: all but the first get their output after it."""

    def __init__(self) -> None:
        self._given: dict[tuple[str, ...], str] = {}
        self._taken: set[str] = set()

    def of(self, node: NodeProto, prefix: str = "") -> str:
        """Return the node's unique name, which is the same each time that it is converted."""
        name = prefix + name_of(node)
        key = (name, node.op_type, *node.input[:], "->", *node.output[:])
        if key not in self._given:
            while name in self._taken:
                name += f" ({next(filter(None, node.output), node.op_type)})"
            self._taken.add(name)
            self._given[key] = name
        return self._given[key]


def all_graphs(outermost: GraphProto) -> list[GraphProto]:
    graphs = [outermost]
    for graph in graphs:
        graphs += (inner for node in graph.node for inner in subgraphs(node))
    return graphs


def subgraphs(node: NodeProto) -> list[GraphProto]:
    # Protobuf ends a loop over a repeated field by raising an error, so slicing it is quicker.
    return [a.g for a in node.attribute[:] if a.type == _GRAPH and not a.ref_attr_name]


def reads_of(node: NodeProto) -> list[str]:
    """List the node's inputs, and the outer tensors that its subgraphs capture."""
    names = [*filter(None, node.input[:])]
    for graph in subgraphs(node):
        names += captured_by(graph)
    return names


def captured_by(graph: GraphProto) -> list[str]:
    """List the outer tensors that a subgraph reads."""
    own = {x.name for x in (*graph.input, *graph.initializer)}
    own.update(x.values.name for x in graph.sparse_initializer)
    own.update(name for inner in graph.node for name in inner.output)
    used = [*(x for inner in graph.node for x in reads_of(inner)), *(x.name for x in graph.output)]
    return [name for name in used if name not in own]


def in_order(
    nodes: Sequence[NodeProto], given: Container[str], outputs: Iterable[str]
) -> list[NodeProto]:
    """The nodes that the outputs need, in the file's order as far as that is a valid one."""
    makers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output[:]):
            if makers.setdefault(name, position) != position:
                raise ModelError(f"the tensor '{name}' is defined twice")

    def makers_of(names: Iterable[str], user: str) -> list[int]:
        for name in names:
            if name not in makers and name not in given:
                raise ModelError(f"{user} '{name}', but the model has no such tensor")
        return [makers[name] for name in names if name in makers]

    @cache
    def needs(position: int) -> list[int]:
        return makers_of(reads_of(nodes[position]), f"node '{name_of(nodes[position])}' reads")

    def visit(roots: Iterable[int]) -> list[int]:
        return topological_order(sorted(roots), needs, lambda position: name_of(nodes[position]))

    needed = visit(makers_of(list(outputs), "an output is to be"))
    if all(x < position for position in needed for x in needs(position)):  # As is usual.
        return [nodes[position] for position in sorted(needed)]
    return [nodes[position] for position in visit(needed)]


def trimmed(names: Sequence[str]) -> list[str]:
    """Drop the trailing empty names, which stand for omitted optional inputs."""
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def check_names(nodes: Iterable[NodeProto], *others: object) -> None:
    """Protobuf hands back bytes for a string that is not UTF-8."""
    names = list(others)
    for node in nodes:
        names += [node.name, node.op_type, node.domain, *node.input[:], *node.output[:]]
        names += [attribute.name for attribute in node.attribute[:]]
        for graph in subgraphs(node):
            check_names(
                graph.node, *(x.name for x in (*graph.input, *graph.output, *graph.initializer))
            )
    if not {*map(type, names)} <= {str}:
        raise ModelError("the model is damaged: a name in it is not valid text")


def before_layers(nodes: Sequence[NodeProto]) -> set[str]:
    """The tensors on which a convolution or a matrix product may depend. `nodes` are in order."""
    found: set[str] = set()
    for node in reversed(nodes):
        is_early = not found.isdisjoint(node.output[:]) or _LAYERS.search(node.op_type)
        if is_early or domain_of(node) or subgraphs(node):  # Those two may hold a layer.
            found.update(reads_of(node))
    return found
