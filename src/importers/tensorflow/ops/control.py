"""Function calls, If and Case."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from nnopt.dialects.dtypes import BOOL
from nnopt.dialects.nn.builder import Tensor, size_value
from nnopt.errors import ModelError
from nnopt.importers.branches import branch_with_lists, decide
from nnopt.importers.nodes import Node, Takes
from nnopt.importers.tensorflow.registry import converts
from nnopt.importers.tensorflow.values import Function, Unavailable, Value, as_tensor, available


@converts(
    "PartitionedCall",
    "StatefulPartitionedCall",
    takes=Takes.ANYTHING,
    ignores=["config", "config_proto", "executor_type"],
)
def call(node: Node, args: list[Value], *, f: Function) -> list[Value]:
    return f(args, node.used_outputs)


def truth(value: Value) -> Tensor:
    """A scalar is true unless it is zero, and any other tensor unless it is empty."""
    x = as_tensor(value, "condition")
    if x.rank:
        return size_value(x.size) > 0
    return x if x.dtype == BOOL else x.cast(BOOL)


@converts("If", "StatelessIf", takes=Takes.ANYTHING, ignores=["output_shapes"])
def branch(
    node: Node, cond: Value, inputs: list[Value], *, then_branch: Function, else_branch: Function
) -> list[Value]:
    return _one_of(node, truth(cond), [else_branch, then_branch], inputs)


@converts("Case", "StatelessCase", takes=Takes.ANYTHING, ignores=["output_shapes"])
def case(
    node: Node, branch_index: Value, inputs: list[Value], *, branches: list[Function]
) -> list[Value]:
    if not branches:
        raise ModelError("it has no branches")
    return _one_of(node, as_tensor(branch_index, "branch index").reshape(()), branches, inputs)


@converts("Merge", "RefMerge", takes=Takes.ANYTHING)
def merge(node: Node, inputs: list[Value], *, branches: list[Function]) -> list[Value]:
    """Convert the step that `conditionals` builds, whose first input is the Switch's predicate."""
    return case(node, inputs[0], inputs[1:], branches=branches)


@converts("Switch", "RefSwitch", "_SwitchN", takes=Takes.ANYTHING)
@converts("Enter", "RefEnter", "Exit", "RefExit", takes=Takes.ANYTHING, ignores=["frame_name"])
@converts("NextIteration", "RefNextIteration", "LoopCond", takes=Takes.ANYTHING)
def stray_control_flow(*_: Value) -> Value:
    raise ModelError("it is not part of a whole loop or conditional")


def _one_of(
    node: Node, selector: Tensor, branches: Sequence[Function], args: list[Value]
) -> list[Value]:
    """A selector that is out of range picks the last branch."""
    wanted, last = sorted(node.used_outputs), len(branches) - 1

    def pick(number: int) -> list[Value]:
        return branches[number if 0 <= number < last else last](args, wanted)

    def among(low: int, high: int) -> list[Value]:
        if low == high:
            results = pick(low)
            return [available(results[n]) for n in wanted]
        middle = (low + high + 1) // 2
        is_high = selector if selector.dtype == BOOL else (selector < 0) | (selector >= middle)
        return branch_with_lists(
            node, is_high, partial(among, middle, high), partial(among, low, middle - 1)
        )

    def at_run_time() -> list[Value]:
        found = dict(zip(wanted, among(0, last), strict=True))
        return [
            found.get(n, Unavailable("it is unused")) for n in range(max(wanted, default=-1) + 1)
        ]

    if selector.dtype == BOOL and last != 1:
        raise ModelError("a condition needs two branches")
    return decide(node, selector, pick, at_run_time, len(branches))
