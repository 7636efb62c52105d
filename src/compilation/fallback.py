"""A program for a model's usual calls, which hands the others to a model that specializes.

A call is unusual if it overrides an initializer, if its shapes are looser than the declared ones,
or if it fails a guard. The usual program has lost no speed for their sake.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from nnopt.abi.assumptions import claim_in
from nnopt.errors import InputError
from nnopt.names import spelled
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import LooseShapeError, OtherSizeError
from nnopt.runtime.measurement import Measurement

if TYPE_CHECKING:
    from nnopt.compilation.variants import VariantModel

Result = TypeVar("Result")


class FallbackModel(Model):
    """The first unusual call makes `general`. Until then, the compiler need not be imported."""

    def __init__(
        self,
        usual: Model,
        overridable: Iterable[str],
        general: Callable[[], VariantModel],
        is_resizable: bool,
    ) -> None:
        self._unusual = (LooseShapeError, OtherSizeError) if is_resizable else LooseShapeError
        self.usual, self._overridable, self._make_general = usual, frozenset(overridable), general
        self.inputs, self.outputs = usual.inputs, usual.outputs
        self.kernels, self.threads = usual.kernels, usual.threads
        self.manifest = usual.manifest
        self._general: VariantModel | None = None

    def __getattr__(self, name: str) -> Any:
        """What is particular to a target, such as a GPU's `device`, is the usual program's."""
        return getattr(self.usual, name)

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        return self._serve(inputs, lambda model, given: model.run(given))

    def run_reusing(
        self, inputs: Mapping[str, object], buffers: Mapping[str, Any]
    ) -> dict[str, Any]:
        return self._serve(inputs, lambda model, given: model.run_reusing(given, buffers))

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        return self._serve(inputs, lambda model, given: model.measure(given))

    def _serve(
        self, inputs: Mapping[str, object], call: Callable[[Model, Mapping[str, object]], Result]
    ) -> Result:
        names, claim = self._overridable, None
        if not (
            names
            and isinstance(inputs, Mapping)
            and any(spelled(x, names) in names for x in inputs)
        ):
            try:
                result = call(self.usual, inputs)
            except InputError as error:
                claim = claim_in(str(error))
                if claim is None and not isinstance(error, self._unusual):
                    raise
            else:
                self.kernels, self.manifest = self.usual.kernels, self.usual.manifest
                return result
        # Threads may each make one, which compiles nothing yet. They all use the first.
        made = self._general or self._make_general()
        general = self._general = self._general or made
        result = general.serve(inputs, call, claim)
        self.kernels, self.manifest = general.kernels, general.manifest
        return result
