"""Strings as class labels and categories, and the maps from labels to scores.

Compiled code never sees a string. Each has a number in one vocabulary for the whole model, so
moving and comparing strings is moving and comparing integers. The runtime translates the inputs
and the outputs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from nnopt.abi.labels import Labels, ScoreMap
from nnopt.dialects.dtypes import I64, Array
from nnopt.dialects.nn.builder import Tensor, constant
from nnopt.errors import UnsupportedError
from nnopt.importers.onnx.values import Value

_MOVERS = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Concat", "Split", "Slice", "Gather", "GatherElements", "GatherND", "Compress", "Where"),
    "ArrayFeatureExtractor",
)
"""These give strings if they are given strings."""

_READERS = ("Equal", "Shape", "Size", "Cast", "LabelEncoder", "CategoryMapper", "OneHotEncoder")


@dataclass(frozen=True, repr=False)
class Strings(Tensor):
    """A tensor of strings, which holds their numbers in the vocabulary."""


@dataclass(frozen=True, repr=False)
class ZippedScores(Tensor):
    """A matrix that stands for a sequence of maps, each from the keys to the scores of a row."""

    keys: tuple[int | str, ...]


@dataclass
class Vocabulary:
    numbers: dict[str, int] = field(default_factory=dict)

    def encoded(self, strings: Array) -> Array:
        found = [self.numbers.setdefault(x, len(self.numbers)) for x in strings.ravel().tolist()]
        return np.array(found, I64).reshape(strings.shape)

    def constant(self, values: Array, name: str = "constant") -> Tensor:
        """Make a constant of numbers or of strings."""
        if values.dtype == object:
            return Strings(constant(self.encoded(values), name=name).value)
        return constant(values, name=name)

    def labels(self, string_inputs: Iterable[str], outputs: Mapping[str, Tensor]) -> Labels:
        """Say what the runtime must translate."""
        zipped = ((name, x) for name, x in outputs.items() if isinstance(x, ZippedScores))
        inputs = tuple(string_inputs)
        results = tuple(name for name, x in outputs.items() if isinstance(x, Strings))
        vocabulary = tuple(self.numbers) if inputs or results else ()
        return Labels(vocabulary, inputs, results, tuple(ScoreMap(n, x.keys) for n, x in zipped))


def like(model: Value | None, x: Tensor) -> Tensor:
    """Mark `x` as strings if `model` holds strings."""
    return Strings(x.value) if isinstance(model, Strings) else x


def check_labels(op_type: str, values: Iterable[Value | None]) -> None:
    """Refuse an operator that would take the numbers of strings, or a map's scores, for data."""
    for value in values:
        if isinstance(value, ZippedScores) and op_type != "Identity":
            raise UnsupportedError("the result of a ZipMap can only be an output of the model")
        if isinstance(value, Strings) and op_type not in (*_MOVERS, *_READERS):
            raise UnsupportedError(
                f"strings can be labels and categories, but {op_type} cannot work on them; "
                "turn the text into numbers before the model"
            )


def keeping_labels(
    op_type: str, inputs: Sequence[Value | None], results: Sequence[Value]
) -> Sequence[Value]:
    """Mark the results of an operator that moves strings."""
    if not any(isinstance(x, Strings) for x in inputs) or op_type not in _MOVERS:
        return results
    return [Strings(x.value) if isinstance(x, Tensor) else x for x in results]
