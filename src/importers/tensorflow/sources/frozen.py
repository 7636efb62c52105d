"""A frozen graph with the names that its source gave to its inputs and outputs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nnopt.errors import UnsupportedError
from nnopt.importers.tensorflow.protos import GraphDef, NodeDef

_ASSIGNMENT = re.compile(
    r"(Resource)?((StridedSlice)?Assign|(Sparse)?Apply|CountUpTo|Scatter(?!Nd$|NdNonAliasing))"
)
"""How the names of the ops that write to a variable begin."""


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


def check_stateless(graph: GraphDef, outputs: Iterable[str]) -> None:
    """Freezing turns even a variable that is assigned into a constant.

    That is harmless only if the outputs do not read it, as with the moving statistics of a batch
    norm in training mode.
    """
    functions = graph.library.function
    writers = [x for f in functions for x in f.node_def if _ASSIGNMENT.match(x.op)]
    nodes = {node.name: node for node in graph.node}

    def ancestors(tensors: Iterable[str]) -> set[str]:
        found, pending = set(), list(tensors)
        while pending:
            if (tensor := pending.pop()) not in found and node_of(tensor) in nodes:
                found.add(tensor)
                pending += _reads(nodes[node_of(tensor)], tensor)
        return set(map(node_of, found))

    needed = ancestors(outputs)
    for node in graph.node:
        if _ASSIGNMENT.match(node.op) and needed & ancestors(node.input[:1]):
            writers.append(node)
    if writers:
        raise UnsupportedError(
            f"node '{writers[0].name}' ({writers[0].op}) changes a variable as the model runs; "
            "make that state an input and an output of the model and pair them with state=, "
            "or convert the model to TFLite, whose variables are kept"
        )
