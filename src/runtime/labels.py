"""Translating between a program's numbers and a caller's strings and maps of scores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from nnopt.abi import TensorSpec
from nnopt.abi.labels import Labels
from nnopt.names import Outputs, respelled
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import STRING, Array, convert
from nnopt.runtime.measurement import Measurement

FEW_ROWS = 16
"""From this many rows on, it is up to twice as fast to copy a dict and fill it in by columns."""


class LabelledModel(Model):
    """Takes and gives strings as arrays of objects, and gives each ZipMap as a list of dicts."""

    def __init__(self, program: Model, labels: Labels) -> None:
        self.program, self._labels = program, labels
        self.inputs = with_strings(program.inputs, labels.string_inputs)
        self.outputs = with_strings(program.outputs, labels.string_outputs)
        self.kernels, self.threads = program.kernels, program.threads
        self.manifest = program.manifest
        self._string_inputs = {x.name: x for x in self.inputs if x.dtype == STRING}
        self._numbers = {text: number for number, text in enumerate(labels.vocabulary)}
        self._strings = np.array(labels.vocabulary, STRING)

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        numbered, unknown = self._numbered(inputs)
        results = Outputs(self.program.run(numbered))
        strings = (
            np.append(self._strings, np.array([*unknown], STRING)) if unknown else self._strings
        )
        for name in self._labels.string_outputs:
            numbers = np.asarray(results[name])
            results[name] = strings.take(numbers.ravel()).reshape(numbers.shape)
        for zipped in self._labels.maps:
            results[zipped.output] = _score_maps(np.asarray(results[zipped.output]), zipped.keys)
        return results

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        return self.program.measure(self._numbered(inputs)[0])

    def as_numbers(
        self, inputs: Mapping[str, object], outputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Turn the outputs of a call back into what the program itself gives."""
        _, unknown = self._numbered(inputs)
        keys = {keys_name(zipped.output) for zipped in self._labels.maps}
        results = {name: x for name, x in outputs.items() if name not in keys}
        for name in results.keys() & self._labels.string_outputs:
            results[name] = self._numbers_of(np.asarray(results[name], STRING), unknown)
        for zipped in (x for x in self._labels.maps if isinstance(results.get(x.output), list)):
            results[zipped.output] = score_matrix(results[zipped.output], zipped.keys)
        return results

    def _numbered(
        self, inputs: Mapping[str, object]
    ) -> tuple[Mapping[str, object], dict[str, int]]:
        """Return the program's inputs, and this call's numbers for strings that the model lacks."""
        unknown: dict[str, int] = {}
        if self._string_inputs and isinstance(inputs, Mapping):
            inputs = respelled(inputs, self._string_inputs)
            for name, spec in self._string_inputs.items():
                if name in inputs:
                    inputs[name] = self._numbers_of(convert(spec, inputs[name]), unknown)
        return inputs, unknown

    def _numbers_of(self, strings: Array, unknown: dict[str, int]) -> Array:
        items, known = strings.ravel().tolist(), self._numbers
        numbers = np.fromiter(map(known.get, items, repeat(-1)), np.int64, len(items))
        for position in np.flatnonzero(numbers < 0).tolist():
            numbers[position] = unknown.setdefault(items[position], len(known) + len(unknown))
        return numbers.reshape(strings.shape)


def with_labels(program: Model, labels: Labels) -> Model:
    """Wrap a program that has strings or maps among its inputs and outputs."""
    return LabelledModel(program, labels) if labels else program


def with_strings(specs: Iterable[TensorSpec], names: Sequence[str]) -> tuple[TensorSpec, ...]:
    """Describe a program's tensors as callers see them, where the named ones hold strings."""
    return tuple(replace(x, dtype=STRING) if x.name in names else x for x in specs)


def keys_name(output: str) -> str:
    """A file of arrays holds a map's scores as a matrix, and its keys under this name."""
    return f"{output}.keys"


def _score_maps(scores: Array, keys: Sequence[int | str]) -> list[dict[int | str, float]]:
    if len(scores) < FEW_ROWS:
        return list(map(dict, map(zip, repeat(keys), scores.tolist())))
    maps = list(map(dict.copy, repeat(dict.fromkeys(keys, 0.0), len(scores))))
    for key, column in zip(keys, scores.T, strict=True):
        for row, score in zip(maps, column.tolist(), strict=True):
            row[key] = score
    return maps


def score_matrix(maps: Sequence[Mapping[Any, float]], keys: Sequence[int | str]) -> Array:
    rows = [[row[key] for key in keys] for row in maps]
    return np.array(rows, np.float32).reshape(len(maps), len(keys))
