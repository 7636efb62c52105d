"""Separating the arithmetic of a `torch.compile` graph from the views and numbers that it returns.

Code after a graph break may rely on a result's strides, or on its sharing memory with another
tensor. ONNX knows of neither. So the compiled core returns dense tensors, and the views at the end
of the graph, which compute nothing, are made by PyTorch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from nnopt.importers.pytorch.corrections import inverse_of

aten = torch.ops.aten

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Core:
    module: GraphModule
    operands: tuple[Node, ...]
    """These inputs and constants of the whole graph are the core's inputs."""


def split(
    module: GraphModule, compile_core: Callable[[Core], Callable[..., Sequence[Any]]]
) -> GraphModule:
    """Give a module that does what `module` does, by calling the compiled core."""
    module.graph.eliminate_dead_code()
    nodes = list(module.graph.nodes)
    outer = _ancestors([nodes[-1]], through=_computes_nothing)
    results = [node for node in nodes if node in outer and not _computes_nothing(node)]
    graph, copies = Graph(), {}
    for node in nodes:
        if _is_operand(node):
            copies[node] = graph.node_copy(node)
    if results:
        core = _core(module, results)
        run = compile_core(core)
        call = graph.call_function(run, tuple(copies[node] for node in core.operands))
        for position, node in enumerate(results):
            copies[node] = graph.call_function(operator.getitem, (call, position))
            if (order := _memory_order(node)) != sorted(order):
                inverse = inverse_of(order)
                copies[node] = graph.call_function(torch.permute, (copies[node], inverse))
    for node in nodes:
        if node in outer and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return GraphModule(module, graph)


def _core(module: GraphModule, results: Sequence[Node]) -> Core:
    needed = _ancestors(results, through=lambda node: True)
    sizes = {node: found for node in needed if (found := _axis_with_size(node))}
    needed |= {tensor for tensor, _ in sizes.values()}
    nodes = [node for node in module.graph.nodes if node in needed]
    operands = tuple(node for node in nodes if _is_operand(node) and node not in sizes)

    graph, copies = Graph(), {}
    for node in operands:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta.get("val")
    for node in nodes:
        if node in sizes:  # Then the compiler knows it for a size, and not just for some number.
            tensor, axis = sizes[node]
            copies[node] = graph.call_function(aten.sym_size.int, (copies[tensor], axis))
        elif node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)

    def dense(node: Node) -> Node:
        if (order := _memory_order(node)) == sorted(order):
            return copies[node]
        return graph.call_function(aten.permute.default, (copies[node], order))

    graph.output(tuple(map(dense, results)))
    return Core(GraphModule(module, graph), operands)


def _ancestors(roots: Sequence[Node], through: Callable[[Node], bool]) -> set[Node]:
    found, pending = set(roots), list(roots)
    while pending:
        if through(node := pending.pop()):
            pending += (new := set(node.all_input_nodes) - found)
            found |= new
    return found


def _is_operand(node: Node) -> bool:
    if node.op == "get_attr":
        return isinstance(getattr(node.graph.owning_module, node.target), torch.Tensor)
    return bool(node.op == "placeholder")


def _computes_nothing(node: Node) -> bool:
    if node.op != "call_function" or isinstance(node.meta.get("val"), _SYMBOLIC):
        return True
    if node.target is operator.getitem:
        return _computes_nothing(node.args[0])
    return bool(getattr(node.target, "is_view", False))


def _memory_order(node: Node) -> list[int]:
    """List the axes of a result from the one with the largest stride to the smallest."""
    return list(node.meta["val"].dim_order())


def _axis_with_size(node: Node) -> tuple[Node, int] | None:
    """Find an axis of an input whose size is this integer input."""
    if node.op != "placeholder" or not isinstance(value := node.meta["val"], torch.SymInt):
        return None
    for other in node.graph.find_nodes(op="placeholder"):
        for axis, size in enumerate(getattr(other.meta["val"], "shape", ())):
            if isinstance(size, torch.SymInt) and size.node.expr == value.node.expr:
                return other, axis
    return None
