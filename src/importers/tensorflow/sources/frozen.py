"""A frozen graph with the names that its source gave to its inputs and outputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nnopt.errors import UnsupportedError
from nnopt.importers.tensorflow.protos import GraphDef, NodeDef

_ASSIGNMENT = re.compile(
    r"(Resource)?((StridedSlice)?Assign|(Sparse)?Apply|CountUpTo|Scatter(?!Nd$|NdNonAliasing))"
)
"""Matches the names of the ops that write to a variable."""


@dataclass(frozen=True)
class Frozen:
    """The mappings go from those names to the graph's tensors. A bare GraphDef has none."""

    graph: GraphDef
    inputs: Mapping[str, str] | None = None
    outputs: Mapping[str, str] | None = None


def node_of(tensor: str) -> str:
    return tensor.partition(":")[0]


def _reads(node: NodeDef, tensor: str) -> list[str]:
    """The inputs that one of a node's results depends on."""
    inputs = [name for name in node.input if not name.startswith("^")]
    if node.op.startswith("FusedBatchNorm") and tensor in (node.name, f"{node.name}:0"):
        trains = "is_training" not in node.attr or node.attr["is_training"].b
        return inputs[:3] if trains else inputs
    return inputs


def _ancestors(
    nodes: Mapping[str, NodeDef],
    tensors: Iterable[str],
    inputs_of: Callable[[NodeDef, str], list[str]] = _reads,
) -> set[str]:
    found, pending = set(), list(tensors)
    while pending:
        if (tensor := pending.pop()) not in found and node_of(tensor) in nodes:
            found.add(tensor)
            pending += inputs_of(nodes[node_of(tensor)], tensor)
    return set(map(node_of, found))


def _all_inputs(node: NodeDef, tensor: str = "") -> list[str]:
    """The inputs of a node, with the nodes that it only waits for."""
    return [name.removeprefix("^") for name in node.input]


def check_stateless(graph: GraphDef, outputs: Iterable[str]) -> None:
    """Freezing turns even a variable that is assigned into a constant.

    That is harmless only if the outputs do not read it, as with the moving statistics of a batch
    norm in training mode.
    """
    nodes = {node.name: node for node in graph.node}
    inner = [x for f in graph.library.function for x in f.node_def if _ASSIGNMENT.match(x.op)]
    _refuse([*inner, *_writers(nodes, outputs)])


def check_frozen_stateless(graph: GraphDef, inputs: Iterable[str], outputs: Sequence[str]) -> None:
    """The same check for a graph that its author froze, and may have left training ops in.

    An assignment counts if it runs in every call, which those in a training branch do not.
    Freezing can drop the edge that made it run, so an update that nothing waits for counts too.
    """
    given = set(map(node_of, inputs))
    nodes = {node.name: node for node in graph.node if node.name not in given}
    if not (writers := _writers(nodes, outputs)):
        return
    executed = _ancestors(nodes, outputs, _all_inputs)
    awaited = {node_of(name) for node in graph.node for name in _all_inputs(node)}

    def runs_in_every_call(writer: NodeDef) -> bool:
        sources = [nodes[name] for name in _ancestors(nodes, [writer.name], _all_inputs)]
        if any(x.op in ("Switch", "RefSwitch") for x in sources):
            return False
        reads_input = any(node_of(name) in given for x in sources for name in x.input)
        is_initializer = writer.op in ("Assign", "AssignVariableOp") and not reads_input
        return writer.name in executed or not (writer.name in awaited or is_initializer)

    _refuse(list(filter(runs_in_every_call, writers)))


def _writers(nodes: Mapping[str, NodeDef], outputs: Iterable[str]) -> list[NodeDef]:
    """The nodes that assign to a variable that the outputs read."""
    writers = [node for node in nodes.values() if _ASSIGNMENT.match(node.op)]
    needed = _ancestors(nodes, outputs) if writers else set()
    return [node for node in writers if needed & _ancestors(nodes, node.input[:1])]


def _refuse(writers: Sequence[NodeDef]) -> None:
    if writers:
        raise UnsupportedError(
            f"node '{writers[0].name}' ({writers[0].op}) changes a variable as the model runs; "
            "make that state an input and an output of the model and pair them with state=, "
            "or convert the model to TFLite, whose variables are kept"
        )
