"""Finding the states that only grow, such as a KV cache, so that a call writes only new rows.

Such a state's buffers hold the growing axis first. The old value is then the start of the new one,
and a caller who gives both the same memory has nothing copied. See `runtime/cpu/appending.py`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from nnopt.abi import State
from nnopt.dialects import index, nn


@dataclass(frozen=True)
class GrowingState:
    state: State
    old: SSAValue
    new: SSAValue
    append: nn.ConcatOp

    @property
    def axis(self) -> int:
        return self.append.axis.data


def growing_states(graph: nn.Graph, states: tuple[State, ...]) -> Iterator[GrowingState]:
    """Yields each state whose output is its input with more rows along a dynamic axis."""
    inputs, outputs = graph.inputs, graph.outputs
    data_dependent = nn.symbols_bound_in(graph.block)
    for state in states:
        old, new = inputs[state.input], outputs[state.output]
        append = new.owner.members[-1] if isinstance(new.owner, nn.FusedOp) else new.owner
        if not isinstance(append, nn.ConcatOp) or append.inputs[0] is not old:
            continue
        axis, shape = append.axis.data, nn.type_of(new).shape
        is_dynamic = index.symbols(nn.type_of(old).shape[axis])
        if not is_dynamic or not data_dependent.isdisjoint(index.symbols(*shape)):
            continue
        others = [x.operation for x in (*old.uses, *new.uses) if not _takes_any_layout(x.operation)]
        if len(others) == 1 and isinstance(others[0], func.ReturnOp):
            yield GrowingState(state, old, new, append)


def _takes_any_layout(reader: Operation) -> bool:
    """A kernel indexes its operand. A lone reshape, a branch or a loop would use it as it lies."""
    is_view = isinstance(reader, nn.ReshapeOp) and not isinstance(reader.parent_op(), nn.FusedOp)
    return isinstance(reader, nn.TensorOp) and not is_view
