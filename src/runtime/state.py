"""State between calls. A program is a pure step, and a stream feeds its outputs back as inputs."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnopt.abi import State, TensorSpec
from nnopt.errors import InputError, UsageError
from nnopt.names import Outputs
from nnopt.runtime.callable import Model, Runnable
from nnopt.runtime.inputs import checked_names, convert, match_shape
from nnopt.runtime.measurement import Measurement

Tensors = Mapping[str, Any]


class Feedback:
    """The rules for starting and advancing a state, which maps input names to tensors.

    A state is never changed: each step gives a new one. Before the first step it is empty.
    """

    def __init__(self, states: Sequence[State], step_specs: Sequence[TensorSpec]) -> None:
        """`step_specs` are all the inputs of a step."""
        self.states, self.step_specs = tuple(states), tuple(step_specs)
        specs = {spec.name: spec for spec in step_specs}
        self._specs = {state: specs.pop(state.input) for state in states}
        self.inputs = tuple(specs.values())
        """These inputs are left for the caller to give."""
        symbols = {n for spec in self._specs.values() for n in spec.shape if isinstance(n, str)}
        self._sizing = [spec for spec in self.inputs if not symbols.isdisjoint(spec.shape)]
        self._growing = symbols.difference(*(spec.shape for spec in self._sizing))

    @property
    def grows(self) -> bool:
        """Tell whether the state has a size that no input gives. Such an axis starts empty."""
        return bool(self._growing)

    def step_inputs(self, inputs: Mapping[str, object], state: Tensors) -> dict[str, Any]:
        """Return the caller's inputs together with the state."""
        names = [spec.name for spec in self.inputs]
        given, sizes = checked_names(inputs, names, names), dict[str, int]()
        for spec in self._sizing:
            x = given[spec.name]
            match_shape(spec, np.shape(x if hasattr(x, "shape") else convert(spec, x)), sizes)
        if not state:
            return {**given, **{x.input: self._initial(x, sizes) for x in self.states}}
        for spec in self._specs.values() if sizes else ():
            for symbol, size in zip(spec.shape, state[spec.name].shape, strict=False):
                if isinstance(symbol, str) and sizes.get(symbol, size) != size:
                    raise InputError(
                        f"{symbol} is {sizes[symbol]} in this call, but {size} in the state "
                        f"'{spec.name}' from the calls before it; call reset() to start afresh"
                    )
        return {**given, **state}

    def next_state(self, step_inputs: Tensors, step_outputs: Tensors) -> dict[str, Any]:
        state = {}
        for x, spec in self._specs.items():
            old, new = step_inputs[x.input], step_outputs[x.output]
            # For a KV cache that it leaves alone, a merged decoder gives a placeholder of no rows.
            is_placeholder = new.shape[:1] == (0,) and self._growing.isdisjoint(spec.shape[:1])
            state[x.input] = old if is_placeholder else new
        return state

    def outputs(self, step_outputs: Tensors) -> dict[str, Any]:
        """Return the outputs that the caller gets."""
        hidden = {x.output for x in self.states}
        return Outputs(item for item in step_outputs.items() if item[0] not in hidden)

    def steps(
        self, step: Callable[[Tensors], Tensors], frames: Iterable[Tensors]
    ) -> Iterator[tuple[Tensors, Tensors]]:
        """Run frames one after another from the start, and give each step's inputs and outputs."""
        state: Tensors = {}
        for frame in frames:
            inputs = self.step_inputs(frame, state)
            yield inputs, (outputs := step(inputs))
            state = self.next_state(inputs, outputs)

    def _initial(self, state: State, sizes: Mapping[str, int]) -> Any:
        spec = self._specs[state]
        shape = [sizes.get(size, 0) if isinstance(size, str) else size for size in spec.shape]
        return np.full(shape, state.fill, spec.dtype)


class Stream(Runnable):
    """A model with a state of its own. Calls from several threads take turns."""

    def __init__(self, step: Model, feedback: Feedback, state: Tensors | None = None) -> None:
        self._step, self._feedback, self._state = step, feedback, state or {}
        hidden = {x.output for x in feedback.states}
        self.inputs = feedback.inputs
        self.outputs = tuple(spec for spec in step.outputs if spec.name not in hidden)
        self._lock = threading.Lock()
        _streams.add(self)

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        """Return the outputs by name. A call that fails leaves the state as it was."""
        with self._lock:
            given = self._feedback.step_inputs(inputs, self._state)
            results = self._step.run(given)
            self._state = self._feedback.next_state(given, results)
        return self._feedback.outputs(results)

    def reset(self) -> None:
        """Forget the calls so far."""
        with self._lock:
            self._state = {}

    def __copy__(self) -> Stream:
        """Return an independent stream that continues from the same state."""
        return Stream(self._step, self._feedback, self._state)

    def __deepcopy__(self, memo: object) -> Stream:
        return self.__copy__()  # No call changes a state's tensors, or the code and the weights.

    def __reduce__(self) -> tuple[Any, ...]:
        raise UsageError("a stream cannot be pickled; pickle its model, and call stream() there")


_streams: weakref.WeakSet[Stream] = weakref.WeakSet()


def _renew_locks() -> None:
    """A thread that was in the middle of a call is not copied into a child process."""
    for stream in _streams:
        stream._lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)


class StatefulModel(Model):
    """A step that takes and gives its state, and the one stream that `run` uses."""

    def __init__(self, step: Model, states: Sequence[State]) -> None:
        self.step, self.feedback = step, Feedback(states, step.inputs)
        self._stream = self.stream()
        self.inputs, self.outputs = self._stream.inputs, self._stream.outputs
        self.threads, self.why_specialized = step.threads, step.why_specialized
        self._follow_step()

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        outputs = self._stream.run(inputs)
        self._follow_step()
        return outputs

    def stream(self) -> Stream:
        return Stream(self.step, self.feedback)

    def reset(self) -> None:
        self._stream.reset()

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        """Measure a stream's first call. The model's own state does not change."""
        measurement = self.step.measure(self.feedback.step_inputs(inputs, {}))
        self._follow_step()
        return measurement

    def _follow_step(self) -> None:
        """A step with several specializations has the kernels of the one that ran last."""
        self.kernels, self.manifest = self.step.kernels, self.step.manifest


def carrying_state(step: Model, states: Sequence[State]) -> Model:
    """Wrap a step that has state, so that it carries that state between calls."""
    return StatefulModel(step, states) if states else step
