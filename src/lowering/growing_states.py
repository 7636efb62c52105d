"""Finding the states that only grow, such as a KV cache, so that a call writes only new rows.

Such a state's buffers hold the growing axis first. The old value is then the start of the new one,
and a caller who gives both the same memory has nothing copied. See `runtime/cpu/appending.py`
and `runtime/gpu/states.py`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.ir import Operation, OpResult, SSAValue, Use

from nnopt.abi import State
from nnopt.dialects import index, nn


@dataclass(frozen=True)
class GrowingState:
    state: State
    axis: int
    old: SSAValue
    new: SSAValue
    appended: tuple[SSAValue, ...]
    """These results append to `old`: `new` itself, or what each arm of its branch gives."""

    @property
    def tensors(self) -> list[SSAValue]:
        """All that lie in the state's buffers."""
        return [
            self.old,
            self.new,
            *self.appended,
            *(_last_op(x).results[0] for x in self.appended),
        ]


def growing_states(graph: nn.Graph, states: tuple[State, ...]) -> Iterator[GrowingState]:
    """Yields each state whose output is its input with more rows along a dynamic axis."""
    inputs, outputs = graph.inputs, graph.outputs
    data_dependent = nn.symbols_bound_in(graph.block)
    for state in states:
        old, new = inputs[state.input], outputs[state.output]
        sources = _alternatives(new)
        axes = {_appending_axis(x, old) for x in sources}
        if len(axes) != 1 or (axis := axes.pop()) is None:
            continue
        is_dynamic = index.symbols(nn.type_of(old).shape[axis])
        if not is_dynamic or not data_dependent.isdisjoint(index.symbols(*nn.type_of(new).shape)):
            continue
        # Each of the results is yielded or returned once, and otherwise only read by kernels.
        results = {new, *sources}
        passed_on = [use for x in (old, *results) for use in x.uses if not _takes_any_layout(use)]
        if len(passed_on) == len(results):
            yield GrowingState(state, axis, old, new, sources)


def _alternatives(value: SSAValue) -> tuple[SSAValue, ...]:
    if isinstance(value, OpResult) and isinstance(value.op, nn.IfOp):
        given = tuple(nn.yielded(region.block)[value.index] for region in value.op.regions)
        if all(value.op.is_ancestor(x.owner) for x in given):
            return given
    return (value,)


def _last_op(value: SSAValue) -> Operation:
    assert isinstance(value, OpResult)
    return nn.last_member(value.op)


def _appending_axis(value: SSAValue, old: SSAValue) -> int | None:
    op = _last_op(value) if isinstance(value, OpResult) else None
    return op.axis.data if isinstance(op, nn.ConcatOp) and op.inputs[0] is old else None


def _takes_any_layout(use: Use) -> bool:
    """A kernel indexes its operand. A lone reshape, a branch or a loop would use it as it lies."""
    reader = use.operation
    is_view = isinstance(reader, nn.ReshapeOp) and not isinstance(reader.parent_op(), nn.FusedOp)
    return isinstance(reader, nn.TensorOp) and not is_view
