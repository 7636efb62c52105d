"""Runs a model for several calls in a row, to check that it keeps its state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from nnopt.abi import TensorSpec
from nnopt.errors import InputError
from nnopt.runtime.inputs import Array, varied_inputs
from nnopt.runtime.state import Feedback
from nnopt.verification.cases import Arrays, Case

FRAMES = 5

Step = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class Frames:
    feedback: Feedback
    inputs: Sequence[Arrays]
    """The caller's inputs for each frame."""

    def extended(self, case: Case) -> Frames:
        """Derives further frames from the first, up to `FRAMES` in all."""
        specs, grows = self.feedback.inputs, self.feedback.grows
        made = [varied_inputs(specs, self.inputs[0], number) for number in range(FRAMES)]
        if grows:
            made = [
                {x.name: _lengthened(x, frame[x.name], count) for x in specs}
                for count, frame in enumerate(made, start=1)
            ]
        valid = 0
        with suppress(InputError):
            for _ in replace(self, inputs=made).cases(case):
                valid += 1
        return replace(self, inputs=made[: max(valid, 1)])

    def cases(self, first: Case) -> Iterator[Case]:
        """Makes a case of each frame, with the state that the reference gives it."""
        steps = self.feedback.steps(lambda x: replace(first, inputs=x).evaluate(), self.inputs)
        return (replace(first, inputs=inputs) for inputs, _ in steps)

    def run(self, step: Step) -> dict[str, Array]:
        """Returns the first frame's outputs and next state, and the later frames' outputs."""
        results: dict[str, Array] = {}
        for number, (_, outputs) in enumerate(self.feedback.steps(step, self.inputs)):
            shown = (number and self.feedback.outputs(outputs)) or outputs
            results |= {in_frame(name, number): array for name, array in shown.items()}
        return results


def in_frame(output: str, number: int) -> str:
    return f"{output} in frame {number + 1}" if number else output


def _lengthened(spec: TensorSpec, array: Array, count: int) -> Array:
    """An attention mask covers the cache too, so it grows with each frame."""
    is_mask = "mask" in spec.name and spec.shape and isinstance(spec.shape[-1], str)
    return np.tile(array, count) if is_mask else array
