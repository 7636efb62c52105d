"""Recurrent cells, and the loop that runs one over a sequence.

Only the product with the hidden state has to wait for the step before. So a cell is given its
inputs already projected, by one large matrix product outside the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnopt.dialects import index
from nnopt.dialects.nn.builder import Tensor, size_value, where
from nnopt.dialects.nn.control_builder import repeat

Activation = Callable[[Tensor], Tensor]

Cell = Callable[..., list[Tensor]]
"""A cell maps a step's projected input and the state to the next state, whose head is output."""


def split_gates(x: Tensor, count: int) -> list[Tensor]:
    """The last axis, cut into equal parts."""
    size = x.shape[-1] // count
    return [x.narrow(x.rank - 1, gate * size, size) for gate in range(count)]


def simple_cell(weights: Tensor, activation: Activation) -> Cell:
    return lambda projected, hidden: [activation(projected + hidden @ weights)]


def gru_cell(
    weights: Tensor, gate: Activation, squash: Activation, bias_before_reset: Tensor | None
) -> Cell:
    """The columns are those of the update gate, the reset gate and the candidate.

    The reset gate scales the hidden state. Given a `bias_before_reset`, it scales instead the
    state's product with the candidate's weights, plus that bias.
    """
    size = weights.shape[0]

    def reset_state(projected: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        gates = projected.narrow(1, 0, 2 * size) + hidden @ weights.narrow(1, 0, 2 * size)
        update, reset = split_gates(gate(gates), 2)
        return update, (reset * hidden) @ weights.narrow(1, 2 * size, size)

    def reset_product(projected: Tensor, hidden: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        update, reset, _ = split_gates(projected, 3)
        to_update, to_reset, to_candidate = split_gates(hidden @ weights, 3)
        return gate(update + to_update), gate(reset + to_reset) * (to_candidate + bias)

    def step(projected: Tensor, hidden: Tensor) -> list[Tensor]:
        if bias_before_reset is None:
            update, recalled = reset_state(projected, hidden)
        else:
            update, recalled = reset_product(projected, hidden, bias_before_reset)
        candidate = squash(projected.narrow(1, 2 * size, size) + recalled)
        return [(1 - update) * candidate + update * hidden]

    return step


def lstm_cell(
    recur: Callable[[Tensor], Tensor],
    gate: Activation,
    squash_input: Activation,
    squash_output: Activation,
    peepholes: Sequence[Tensor] = (),
    coupled: bool = False,
) -> Cell:
    """The columns and peepholes are those of the input, output and forget gates, in that order.

    The candidate's columns come last. `recur` multiplies the hidden state by its weights.
    A `coupled` cell forgets as much as it admits.
    """

    def step(projected: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        admit, emit, keep, candidate = split_gates(projected + recur(hidden), 4)
        if peepholes:
            admit, keep = admit + peepholes[0] * memory, keep + peepholes[2] * memory
        admit = gate(admit)
        keep = 1 - admit if coupled else gate(keep)
        memory = keep * memory + admit * squash_input(candidate)
        if peepholes:
            emit = emit + peepholes[1] * memory
        return [gate(emit) * squash_output(memory), memory]

    return step


def run_cell(
    cell: Cell,
    projected: Tensor,
    initial: Sequence[Tensor],
    lengths: Tensor | None = None,
    backward: bool = False,
) -> list[Tensor]:
    """Every step's output, and then the last state. `projected` is [steps, batch, columns].

    Past the end of a sequence, as given by `lengths`, its state stands still and it outputs zeros.
    """
    steps = projected.shape[0]
    if index.at_most(steps, 0):
        return [initial[0].broadcast([0, *initial[0].shape]), *initial]

    def step(number: Tensor, *state: Tensor) -> list[Tensor]:
        time = size_value(steps - 1) - number if backward else number
        following = cell(projected.take(time), *state)
        if lengths is None:
            return [*following, following[0]]
        is_inside = time < lengths.along(0, 2)
        held = [where(is_inside, new, old) for new, old in zip(following, state, strict=True)]
        return [*held, where(is_inside, held[0], 0)]

    *last, outputs = repeat(steps, initial, step)
    return [outputs.flip(0) if backward else outputs, *last]
