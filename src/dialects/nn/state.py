"""State, such as a KV cache, is an output of a model that feeds an input in the next call.

The function stays pure: a state tensor is an ordinary input and an ordinary output. An attribute
of the module ties the two, so it lasts through every stage, and a pass may give them one buffer.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import State, TensorSpec
from nnopt.dialects import nn
from nnopt.dialects.nn.signature import describe_tensor
from nnopt.dialects.records import RecordAttr
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.support.serialization import to_json

STATE_ATTRIBUTE = "nn.state"


def declare_states(module: ModuleOp, states: Iterable[State]) -> None:
    """These take the place of any that the module had."""
    module.attributes.pop(STATE_ATTRIBUTE, None)
    if entries := to_json(tuple(states)):
        module.attributes[STATE_ATTRIBUTE] = RecordAttr.of(entries)


def states_of(module: ModuleOp) -> tuple[State, ...]:
    record = module.attributes.get(STATE_ATTRIBUTE, RecordAttr.of([]))
    try:
        entries = record.value if isinstance(record, RecordAttr) else [{}]
        return tuple(map(_state, entries))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"the module's attribute {STATE_ATTRIBUTE} is damaged") from error


def _state(entry: Mapping[str, Any]) -> State:
    axis = int(entry["axis"]) if "axis" in entry else None
    return State(str(entry["input"]), str(entry["output"]), int(entry["fill"]), axis)


def check_module_states(module: ModuleOp) -> None:
    """Checks the states of a module in the `nn` stage against its inputs and outputs."""
    if states := states_of(module):
        graph = nn.Graph.of(module)
        inputs, outputs = (
            [describe_tensor(name, nn.type_of(x)) for name, x in side.items()]
            for side in (graph.inputs, graph.outputs)
        )
        check_states(states, inputs, outputs)


def check_states(
    states: Sequence[State], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> None:
    """Each output must suit the input that it feeds. Dynamic sizes are compared in each call."""
    unfed, unused = ({spec.name: spec for spec in specs} for specs in (inputs, outputs))
    for state in states:
        lead = f"output '{state.output}' cannot feed input '{state.input}'"
        if state.input not in unfed or state.output not in unused:
            raise ModelError(f"{lead}: one of them is missing, or is part of another state")
        old, new = unfed.pop(state.input), unused.pop(state.output)
        sizes = zip(old.shape, new.shape, strict=False)
        differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
        if old.dtype != new.dtype or len(old.shape) != len(new.shape) or differ:
            raise ModelError(
                f"{lead}: it is {new.dtype}{listed(new.shape)}, and the input "
                f"{old.dtype}{listed(old.shape)}"
                + "; an axis that grows cannot have a fixed size"
                * differ
            )
        if state.axis not in (None, *range(len(old.shape))):
            raise ModelError(f"{lead}: it has no axis {state.axis} to grow along")
        if state.fill and not _is_byte(state.fill, old.dtype):
            raise ModelError(f"{lead}: a state of {old.dtype} cannot start as {state.fill}")


def _is_byte(value: int, dtype: np.dtype[np.generic]) -> bool:
    limits = {"int8": range(-128, 128), "uint8": range(256)}
    return value in limits.get(dtype.name, ())
