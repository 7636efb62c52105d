"""The inputs and outputs that carry a model's variables from one run to the next."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from nnopt.abi import State
from nnopt.dialects.dtypes import BOOL, NAMES, DType
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, constant
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.context import ImportContext
from nnopt.importers.tflite.variables import Variable

_STARTED = Variable("started", container="nnopt")


class States:
    def __init__(self, context: ImportContext, taken: Iterable[str]) -> None:
        """`taken` are the names of the model's own inputs and outputs."""
        self._context, self._taken = context, set(taken)
        self._added: dict[Variable, tuple[State, Tensor]] = {}

    def add(self, variable: Variable, dtype: DType, shape: Shape, fill: int = 0) -> Tensor:
        """A new input, which holds what the run before left in the variable."""
        name = variable.name or "state"
        while not self._taken.isdisjoint([name, f"{name}.next"]):
            name += "_"
        state = State(name, f"{name}.next", fill)
        self._taken |= {state.input, state.output}
        self._added[variable] = state, self._context.add_input(name, dtype, shape)
        return self._added[variable][1]

    def started(self) -> Tensor:
        """A flag that is false only in the first run."""
        return self._added[_STARTED][1] if _STARTED in self._added else self.add(_STARTED, BOOL, ())

    def outputs(self, last: Mapping[Variable, Tensor]) -> dict[State, Tensor]:
        """The output of each state, given the variables' values at the end of a run."""
        return {
            state: constant(True) if x is _STARTED else _like(old, last[x], x)
            for x, (state, old) in self._added.items()
        }


def _like(old: Tensor, new: Tensor, variable: Variable) -> Tensor:
    if new.dtype != old.dtype:
        raise ModelError(
            f"the variable '{variable.name}' is {NAMES[old.dtype]}, "
            f"but is assigned {NAMES[new.dtype]}"
        )
    if variable.tensor is not None:
        return new.reshape(old.shape)
    if not isinstance(old.size, int):  # It starts empty, and may grow.
        return new
    try:
        return with_shape(new, old.shape, f"value of the variable '{variable.name}'")
    except ModelError as error:
        raise UnsupportedError(f"{error}; only a variable that starts empty may grow") from error
