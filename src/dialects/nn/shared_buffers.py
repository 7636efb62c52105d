"""Outputs that the caller may put in the memory of an input, as an `IOBinding` does with a cache.

The function stays pure. An attribute of the module names the pairs, and `nn-to-loop` then makes a
program that is right whether or not the two have one address, and that updates in place if it can.
"""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from nnopt.dialects import nn
from nnopt.dialects.records import RecordAttr
from nnopt.errors import ModelError

SHARED_ATTRIBUTE = "nn.shared"


def declare_shared(module: ModuleOp, pairs: Mapping[str, str]) -> None:
    """`pairs` gives each output's input."""
    if pairs:
        entries = [{"input": old, "output": new} for new, old in pairs.items()]
        module.attributes[SHARED_ATTRIBUTE] = RecordAttr.of(entries)


def shared_names(graph: nn.Graph) -> dict[str, str]:
    """Gives each output's input. One that was compiled in as a constant is not in the graph."""
    module = graph.function.parent_op()
    if module is None or (record := module.attributes.get(SHARED_ATTRIBUTE)) is None:
        return {}
    try:
        entries = record.value if isinstance(record, RecordAttr) else [{}]
        return {str(entry["output"]): str(entry["input"]) for entry in entries}
    except (KeyError, TypeError) as error:
        raise ModelError(f"the module's attribute {SHARED_ATTRIBUTE} is damaged") from error


def shared_inputs(graph: nn.Graph) -> dict[str, SSAValue]:
    """Maps the name of each output that may share an input's memory to that input."""
    inputs, outputs = graph.inputs, graph.outputs
    return {
        new: inputs[old]
        for new, old in shared_names(graph).items()
        if old in inputs and new in outputs
        if nn.type_of(inputs[old]).dtype == nn.type_of(outputs[new]).dtype
    }
