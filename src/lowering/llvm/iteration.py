"""Emitting the steps of a `loop.iterate`, and the test that ends them early."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from xdsl.ir import SSAValue

from nnopt.dialects import loop
from nnopt.lowering.llvm.code import Value, lanes_of
from nnopt.lowering.llvm.function import IrBuilder, State
from nnopt.lowering.llvm.types import i1

UNTESTED_STEPS = 4
"""Up to this count, a mispredicted exit would cost more than the steps that it could save."""

STEPS_PER_TEST = 2
"""A test repeats the first loads of a step, and a step too many does no harm."""


def emit_steps(
    function: IrBuilder,
    op: loop.IterateOp,
    state: State,
    computed: Callable[[SSAValue, State], State],
) -> State:
    """`computed` emits one of the body's values for each carried value in a state."""

    def advance(steps: int, state: State) -> State:
        for _ in range(steps):
            state = computed(op.advance.following, state)
        return state

    def is_moving(state: State) -> Value:
        flag = reduce(partial(function.binary, "or"), computed(op.advance.moving, state))
        if lanes_of(flag) is None:
            return flag
        return function.intrinsic("vector.reduce.or", [flag], i1, flag.type)

    if not op.is_ancestor(op.advance.moving.owner):  # One test then holds for every step.
        return function.branch(
            is_moving(state), lambda: advance(op.count.data, state), lambda: state
        )
    if op.count.data <= UNTESTED_STEPS:
        return advance(op.count.data, state)
    rounds, spare = divmod(op.count.data, STEPS_PER_TEST)
    return function.loop(
        function.integer(0),
        function.integer(rounds),
        advance(spare, state),
        lambda _, now: advance(STEPS_PER_TEST, now),
        runs_once=True,
        goes_on=is_moving,
    )
