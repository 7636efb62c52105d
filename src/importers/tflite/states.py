"""The inputs and outputs that carry a model's variables from one run to the next."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from nnopt.abi import State
from nnopt.dialects import index
from nnopt.dialects.dtypes import BOOL, NAMES, DType
from nnopt.dialects.index import Index, Shape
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
        self._taps: dict[Variable, int] = {}

    def add(
        self, variable: Variable, dtype: DType, shape: Shape, fill: int = 0, taps: int = 1
    ) -> Tensor:
        """A new input, which holds what the run before left in the variable.

        An SVDF's memory has `taps` values of each filter side by side. Between runs, those of each
        age lie side by side instead, so that the transposes of its converter cancel these.
        """
        name = variable.name or "state"
        while not self._taken.isdisjoint([name, f"{name}.next"]):
            name += "_"
        state = State(name, f"{name}.next", fill)
        self._taken |= {state.input, state.output}
        self._added[variable] = state, self._context.add_input(name, dtype, shape)
        stored = self._added[variable][1]
        if taps > 1 and shape and isinstance(length := shape[-1], int) and length % taps == 0:
            self._taps[variable] = taps
            return _transposed(stored, taps, length // taps)
        return stored

    def started(self) -> Tensor:
        """A flag that is false only in the first run."""
        return self._added[_STARTED][1] if _STARTED in self._added else self.add(_STARTED, BOOL, ())

    def outputs(self, last: Mapping[Variable, Tensor]) -> dict[State, Tensor]:
        """The output of each state, given the variables' values at the end of a run."""
        results = {}
        for x, (state, old) in self._added.items():
            new = constant(True) if x is _STARTED else _like(old, last[x], x)
            taps = self._taps.get(x)
            results[state] = _transposed(new, new.shape[-1] // taps, taps) if taps else new
        return results


def _transposed(x: Tensor, rows: Index, columns: Index) -> Tensor:
    """Transpose the matrices that the last axis holds."""
    matrices = x.reshape([index.product(x.shape[:-1]), rows, columns])
    return matrices.transpose([0, 2, 1]).reshape(x.shape)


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
