"""Models whose initializers are inputs too, as in old exports, though few callers give them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nnopt.abi.names import spelled
from nnopt.runtime.callable import Model
from nnopt.runtime.measurement import Measurement


class OverridableModel(Model):
    """`usual` has the initializers as constants. The first call to give one makes `general`."""

    def __init__(self, usual: Model, names: Iterable[str], general: Callable[[], Model]) -> None:
        self.inputs, self.outputs = usual.inputs, usual.outputs
        self.kernels, self.threads = usual.kernels, usual.threads
        self.manifest = usual.manifest
        self._usual, self._names, self._make_general = usual, frozenset(names), general
        self._general: Model | None = None

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        model = self._model_for(inputs)
        outputs = model.run(inputs)
        self.kernels, self.manifest = model.kernels, model.manifest
        return outputs

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        model = self._model_for(inputs)
        measurement = model.measure(inputs)
        self.kernels, self.manifest = model.kernels, model.manifest
        return measurement

    def _model_for(self, inputs: Mapping[str, object]) -> Model:
        model, names = self._usual, self._names
        if isinstance(inputs, Mapping) and any(spelled(x, names) in names for x in inputs):
            # Threads may each make one, which compiles nothing yet. They all use the first.
            made = self._general or self._make_general()
            model = self._general = self._general or made
        return model
