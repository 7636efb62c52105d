"""RNN, GRU and LSTM. They differ only in their cells."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from nnopt.dialects import nn
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, build, concat, full, maximum, minimum, stack, where
from nnopt.dialects.nn.decompositions.addressing import checked_from_start, with_shape
from nnopt.dialects.nn.decompositions.arithmetic import softplus
from nnopt.dialects.nn.decompositions.recurrent import (
    Activation,
    Cell,
    gru_cell,
    lstm_cell,
    run_cell,
    simple_cell,
    split_gates,
)
from nnopt.errors import ModelError
from nnopt.importers.elementwise import leaky_relu
from nnopt.importers.onnx.ops.arithmetic import elu, hard_sigmoid, softsign
from nnopt.importers.onnx.registry import converts
from nnopt.importers.registry import AttributeGroup

_RUNS_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "relu": (partial(build, nn.ReluOp), ()),
    "tanh": (partial(build, nn.TanhOp), ()),
    "sigmoid": (partial(build, nn.SigmoidOp), ()),
    "softsign": (softsign, ()),
    "softplus": (softplus, ()),
    "elu": (elu, ("alpha",)),
    "leakyrelu": (leaky_relu, ("alpha",)),
    "thresholdedrelu": (lambda x, alpha=1.0: where(x < alpha, 0, x), ("alpha",)),
    "hardsigmoid": (hard_sigmoid, ("alpha", "beta")),
    "affine": (lambda x, alpha=1.0, beta=0.0: alpha * x + beta, ("alpha", "beta")),
    "scaledtanh": (
        lambda x, alpha=1.0, beta=1.0: alpha * build(nn.TanhOp, beta * x),
        ("alpha", "beta"),
    ),
}
"""The activations. Each takes its parameters from the node's lists until those run out."""


@dataclass(frozen=True, kw_only=True)
class RecurrentAttributes(AttributeGroup):
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def functions(self, defaults: Sequence[str]) -> list[Activation]:
        """Return the activations of all directions. There must be as many as `defaults`."""
        if len(names := self.activations or defaults) != len(defaults):
            raise ModelError(f"there must be {len(defaults)} activations, not {len(names)}")
        unused = {"alpha": list(self.activation_alpha), "beta": list(self.activation_beta)}
        functions: list[Activation] = []
        for name in names:
            if name.lower() not in _ACTIVATIONS:
                raise ModelError(f"there is no activation '{name}'")
            function, parameters = _ACTIVATIONS[name.lower()]
            given = {key: unused[key].pop(0) for key in parameters if unused[key]}
            functions.append(partial(function, **given))
        return functions

    def clipped(self, activation: Activation) -> Activation:
        if (limit := self.clip) is None:
            return activation
        if not limit > 0:
            raise ModelError(f"clip must be positive, not {limit}")
        return lambda x: activation(minimum(maximum(x, -limit), limit))


def _row(x: Tensor, number: int) -> Tensor:
    return x.narrow(0, number, 1).squeeze([0])


@dataclass(frozen=True)
class RecurrentLayer:
    """The checked inputs that RNN, GRU and LSTM share. Time is the first axis of `x`."""

    x: Tensor
    w: Tensor
    r: Tensor
    b: Tensor
    runs_backward: Sequence[bool]
    batch_first: bool

    @classmethod
    def of(
        cls,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None,
        gates: int,
        attrs: RecurrentAttributes,
    ) -> Self:
        direction, layout = attrs.direction, attrs.layout
        if direction not in _RUNS_BACKWARD:
            raise ModelError(f"there is no direction '{direction}'")
        if layout not in (0, 1):
            raise ModelError(f"layout must be 0 or 1, not {layout}")
        if {x.rank, w.rank, r.rank} != {3}:
            raise ModelError("the input and the weights must have rank 3")
        count = len(_RUNS_BACKWARD[direction])
        size = r.shape[2] if attrs.hidden_size is None else attrs.hidden_size
        r = with_shape(r, [count, gates * size, size], "recurrence weights")
        w = with_shape(w, [count, gates * size, w.shape[2]], "weights")
        x = with_shape(x, [*x.shape[:2], w.shape[2]], "input")
        biases = [count, 2 * gates * size]
        b = full(biases, 0, x.dtype) if b is None else with_shape(b, biases, "bias")
        return cls(x.move_axis(layout, 0), w, r, b, _RUNS_BACKWARD[direction], bool(layout))

    @property
    def directions(self) -> int:
        return len(self.runs_backward)

    @property
    def hidden_size(self) -> Index:
        return self.r.shape[2]

    def recurrence(self, direction: int) -> Tensor:
        return _row(self.r, direction).transpose([1, 0])

    def times_input(self, direction: int) -> Tensor:
        """Multiply every step's input by its weights."""
        return self.x @ _row(self.w, direction).transpose([1, 0])

    def times_hidden(self, direction: int) -> Callable[[Tensor], Tensor]:
        """Return the function that multiplies a hidden state by its weights."""
        weights = self.recurrence(direction)
        return lambda hidden: hidden @ weights

    def biases(self, direction: int) -> list[Tensor]:
        """Return the input's bias and the recurrence's."""
        return split_gates(_row(self.b, direction), 2)

    def whole_bias(self, direction: int) -> Tensor:
        of_input, of_recurrence = self.biases(direction)
        return of_input + of_recurrence

    def run(
        self,
        cell_and_bias: Callable[[int], tuple[Cell, Tensor]],
        lengths: Tensor | None,
        *given: Tensor | None,
    ) -> list[Tensor]:
        """The operator's outputs, from a cell and a bias for each direction."""
        steps, batch, _ = self.x.shape
        initial = [self._initial_state(state) for state in given]
        if lengths is not None:
            lengths = with_shape(lengths, [batch], "sequence lengths")
            lengths = checked_from_start(lengths, steps + 1)
            # An empty sequence has no last output. As in onnxruntime, zeros stand for it.
            initial = [where(lengths.along(1, 3) > 0, state, 0) for state in initial]
        runs = []
        for direction, backward in enumerate(self.runs_backward):
            cell, bias = cell_and_bias(direction)
            projected = self.times_input(direction) + bias
            start = [_row(state, direction) for state in initial]
            runs.append(run_cell(cell, projected, start, lengths, backward))
        outputs, *states = zip(*runs, strict=True)
        if self.batch_first:
            return [stack(outputs, 1).move_axis(2, 0), *(stack(state, 1) for state in states)]
        return [stack(outputs, 1), *map(stack, states)]

    def _initial_state(self, given: Tensor | None) -> Tensor:
        batch = self.x.shape[1]
        if given is None:
            return full([self.directions, batch, self.hidden_size], 0, self.x.dtype)
        leading = (batch, self.directions) if self.batch_first else (self.directions, batch)
        state = with_shape(given, [*leading, self.hidden_size], "initial state")
        return state.move_axis(1, 0) if self.batch_first else state


@converts("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    attrs: RecurrentAttributes,
) -> list[Tensor]:
    layer = RecurrentLayer.of(x, w, r, b, 1, attrs)
    if len(attrs.activations) == 2:  # The specification's default lists two for one direction too.
        attrs = replace(attrs, activations=attrs.activations[: layer.directions])
    functions = attrs.functions(["Tanh"] * layer.directions)

    def cell_and_bias(n: int) -> tuple[Cell, Tensor]:
        return simple_cell(layer.recurrence(n), attrs.clipped(functions[n])), layer.whole_bias(n)

    return layer.run(cell_and_bias, sequence_lens, initial_h)


@converts("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    attrs: RecurrentAttributes,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    layer = RecurrentLayer.of(x, w, r, b, 3, attrs)
    functions = attrs.functions(["Sigmoid", "Tanh"] * layer.directions)

    def cell_and_bias(n: int) -> tuple[Cell, Tensor]:
        f, g = map(attrs.clipped, functions[2 * n : 2 * n + 2])
        if not linear_before_reset:
            return gru_cell(layer.recurrence(n), f, g, None), layer.whole_bias(n)
        (wz, wr, wh), (rz, rr, rh) = (split_gates(bias, 3) for bias in layer.biases(n))
        return gru_cell(layer.recurrence(n), f, g, rh), concat([wz + rz, wr + rr, wh], 0)

    return layer.run(cell_and_bias, sequence_lens, initial_h)


@converts("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    attrs: RecurrentAttributes,
    input_forget: int = 0,
) -> list[Tensor]:
    layer = RecurrentLayer.of(x, w, r, b, 4, attrs)
    return run_lstm(layer, sequence_lens, initial_h, initial_c, p, attrs, bool(input_forget))


def run_lstm(
    layer: RecurrentLayer,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    p: Tensor | None,
    attrs: RecurrentAttributes,
    coupled: bool,
) -> list[Tensor]:
    functions = attrs.functions(["Sigmoid", "Tanh", "Tanh"] * layer.directions)
    if p is not None:
        p = with_shape(p, [layer.directions, 3 * layer.hidden_size], "peephole weights")

    def cell_and_bias(n: int) -> tuple[Cell, Tensor]:
        f, g, h = functions[3 * n : 3 * n + 3]
        f, g = attrs.clipped(f), attrs.clipped(g)  # As in onnxruntime, `h` sees the whole state.
        peepholes = [] if p is None else split_gates(_row(p, n), 3)
        cell = lstm_cell(layer.times_hidden(n), f, g, h, peepholes, coupled)
        return cell, layer.whole_bias(n)

    return layer.run(cell_and_bias, sequence_lens, initial_h, initial_c)
