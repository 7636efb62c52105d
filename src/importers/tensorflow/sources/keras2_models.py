"""Tracing the model in an `.h5` file of Keras 2.

Keras 3 refuses many such files, and loads others with a different meaning. So it supplies only the
single layers. This module connects them as Keras 2 did, and gives each the weights of its name.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.diagnostics import check_depth
from nnopt.importers.tensorflow.library import keras, tensorflow
from nnopt.importers.tensorflow.sources.frozen import Frozen
from nnopt.importers.tensorflow.sources.functions import distinct, freeze_function, keys_of
from nnopt.importers.tensorflow.sources.keras2_layers import Config, make_layer
from nnopt.importers.tensorflow.sources.keras2_ops import OP_LAYERS
from nnopt.importers.tensorflow.sources.messages import cause_of
from nnopt.importers.tensorflow.sources.time_distributed import all_at_once
from nnopt.importers.traversal import topological_order
from nnopt.names import spelled

WAY_OUT = "load it with the Keras 2 that wrote it, or with tf_keras, and export a SavedModel"

_MODELS = ("Functional", "Model", "Sequential")
_MERGES = ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract")
_CONSTANT = "_CONSTANT_VALUE"
"""This stands for a layer's name where the first argument of a call is a constant."""


class _Call(NamedTuple):
    """One use of a layer. A shared layer has several."""

    layer: str
    number: int


@dataclass(frozen=True)
class _Result:
    call: _Call
    position: int


class _Network:
    """A functional or a sequential model, which is itself a layer in a model around it."""

    def __init__(self, entry: Config, faults: list[str], depth: int) -> None:
        check_depth(depth)
        config = entry["config"]
        config = _as_functional(config) if entry["class_name"] == "Sequential" else config
        self.entries = {x["name"]: x for x in config["layers"]}
        self.layers = {name: _layer(x, faults, depth) for name, x in self.entries.items()}
        self.inputs = self._linked(config["input_layers"])
        self.outputs = self._linked(config["output_layers"])
        self.arguments = {
            _Call(name, number): self._arguments(node)
            for name, x in self.entries.items()
            for number, node in enumerate(x["inbound_nodes"], self._first_number(x))
        }

    @staticmethod
    def _first_number(entry: Config) -> int:
        """A model that declares its inputs counts its own making as its first use."""
        if entry["class_name"] != "Sequential":
            return int(entry["class_name"] in _MODELS)
        return int("batch_input_shape" in _stacked(entry["config"])[0]["config"])

    def _linked(self, value: Any) -> Any:
        """Replace each list that names a layer's result, wherever it is nested."""
        match value:
            case [str(name), -1, constant, *_] if name == _CONSTANT:
                return constant
            case [str(name), int(number), int(position), *_] if name in self.entries:
                return _Result(_Call(name, number), position)
            case dict():
                return {key: self._linked(x) for key, x in value.items()}
            case list() | tuple():
                return type(value)(map(self._linked, value))
        return value

    def _arguments(self, node: Any) -> tuple[Any, Any]:
        """The keyword arguments of a call are repeated after each tensor in its first argument."""
        first = node
        while not isinstance(first, list) or not isinstance(first[0], str):
            first = next(iter(first.values() if isinstance(first, dict) else first))
        return _unwrapped(self._linked(node)), self._linked(first[3] if len(first) > 3 else {})

    def run(self, given: Any, wanted: Any, training: bool = False) -> Any:
        nest = tensorflow().nest
        inputs = zip(nest.flatten(self.inputs), nest.flatten(given), strict=True)
        made = {x.call: [tensor] for x, tensor in inputs}

        def calls_in(structure: Any) -> list[_Call]:
            return [x.call for x in nest.flatten(structure) if isinstance(x, _Result)]

        def value_of(x: Any) -> Any:
            found = made[x.call][x.position] if isinstance(x, _Result) else x
            return _with_mask(found, _mask_of(found))

        def filled(structure: Any) -> Any:
            return nest.map_structure(value_of, structure)

        def needs(call: _Call) -> list[_Call]:
            return [] if call in made else calls_in(self.arguments[call])

        for call in topological_order(calls_in(wanted), needs):
            if call not in made:
                first, keywords = filled(self.arguments[call])
                made[call] = nest.flatten(
                    _apply(self.layers[call.layer], first, training, keywords)
                )
        return filled(wanted)

    def __call__(self, given: Any, training: bool, **_: object) -> Any:
        return _unwrapped(self.run(given, self.outputs, training))


@dataclass(frozen=True)
class _OverTime:
    """Keras 2's TimeDistributed, which merges time into the batch."""

    layer: Any

    def __call__(self, x: Any, training: bool, **_: object) -> Any:
        y = all_at_once(lambda merged: _apply(self.layer, merged, training, {}), [x])
        return _with_mask(y, _mask_of(x))


def _layer(entry: Config, faults: list[str], depth: int) -> Any:
    """Return something to call on tensors. What goes wrong is added to `faults`."""
    kind, settings = entry["class_name"], entry["config"]
    if kind in _MODELS:
        return _Network(entry, faults, depth + 1)
    if kind == "TimeDistributed":
        return _OverTime(_layer(settings["layer"], faults, depth + 1))
    try:
        if kind != "InputLayer":
            return OP_LAYERS[kind](settings) if kind in OP_LAYERS else make_layer(entry)
    except Exception as error:  # Those of Keras share no narrower base.
        faults.append(f"layer '{settings.get('name')}' ({kind}): {cause_of(error)}")
    return None


def _apply(layer: Any, first: Any, training: bool, keywords: Mapping[str, Any]) -> Any:
    if isinstance(layer, keras().Layer | _Network | _OverTime) and keywords.get("training") is None:
        keywords = {**keywords, "training": training}
    if isinstance(first, list) and isinstance(
        layer, keras().layers.RNN | keras().layers.Bidirectional
    ):
        return layer(first[0], **{"initial_state": first[1:], **keywords})
    if type(layer).__name__ in _MERGES and any(_mask_of(x) is not None for x in first):
        return _with_mask(layer([_with_mask(x, None) for x in first]), _merged_mask(layer, first))
    return layer(first, **keywords)


def _merged_mask(layer: Any, inputs: Sequence[Any]) -> Any:
    """Keras 2 masks a step if any input does. Keras 3 does so only if all of them do."""
    tf, masks = tensorflow(), [_mask_of(x) for x in inputs]
    if (axis := getattr(layer, "axis", -1) % (rank := inputs[0].shape.rank)) == rank - 1:
        return functools.reduce(tf.logical_and, [x for x in masks if x is not None])
    pairs = zip(inputs, masks, strict=True)
    return tf.concat([tf.ones_like(x[..., 0], bool) if m is None else m for x, m in pairs], axis)


def _mask_of(x: Any) -> Any:
    return getattr(x, "_keras_mask", None)


def _with_mask(x: Any, mask: Any) -> Any:
    """Give a copy the mask. Some layers of Keras 3 erase the masks of their inputs."""
    if mask is not None or _mask_of(x) is not None:
        x = tensorflow().identity(x)
        x._keras_mask = mask
    return x


def _unwrapped(structure: Any) -> Any:
    return structure[0] if isinstance(structure, list) and len(structure) == 1 else structure


def _stacked(config: Any) -> Sequence[Config]:
    """The layers of a sequential model, which were its whole configuration until Keras 2.2."""
    return config if isinstance(config, list) else list(config["layers"])


def _as_functional(config: Any) -> Config:
    entries = [{**x, "name": x["config"]["name"], "inbound_nodes": []} for x in _stacked(config)]
    if entries[0]["class_name"] != "InputLayer":
        first, name = entries[0]["config"], f"{entries[0]['name']}_input"
        built_on = None if isinstance(config, list) else config.get("build_input_shape")
        settings = {"batch_input_shape": first.get("batch_input_shape", built_on)}
        settings["dtype"] = first["dtype"] if isinstance(first.get("dtype"), str) else "float32"
        entries.insert(0, {"class_name": "InputLayer", "name": name, "config": settings})
        entries[0]["inbound_nodes"] = []
    ends = [[x["name"], _Network._first_number(x), 0] for x in entries]
    for entry, before in zip(entries[1:], ends, strict=False):
        entry["inbound_nodes"] = [[before]]
    return {"layers": entries, "input_layers": ends[:1], "output_layers": ends[-1:]}


def _parts(layer: Any) -> Iterator[Any]:
    """The layers of Keras 3 that hold a layer's weights, in the order of the file."""
    if isinstance(layer, _Network):
        yield from itertools.chain.from_iterable(map(_parts, layer.layers.values()))
    elif isinstance(layer, _OverTime):
        yield from _parts(layer.layer)
    elif isinstance(layer, keras().Layer):
        yield layer


def _names_in(group: Any, attribute: str) -> list[str]:
    """A list too long for one attribute is spread over numbered ones."""
    chunks = itertools.takewhile(
        group.attrs.__contains__, (f"{attribute}{n}" for n in itertools.count())
    )
    names = (x for key in [*chunks] or [attribute] for x in group.attrs.get(key, ()))
    return [x.decode() if isinstance(x, bytes) else x for x in names]


def _load_weights(network: _Network, path: Path) -> None:
    import h5py

    def member(group: Any, name: str) -> Any:
        """Look up a name without following a link, which could lead to another file."""
        for step in name.split("/"):
            if not isinstance(group.get(step, getlink=True), h5py.HardLink):
                raise ModelError(f"{path} is damaged: it does not hold the weights '{name}'")
            group = group[step]
        if isinstance(group, h5py.Dataset) and (group.external or group.is_virtual):
            raise ModelError(f"{path} keeps the weights '{name}' in another file")
        return group

    with h5py.File(path, "r") as file:
        for name, layer in network.layers.items():
            parts = list(_parts(layer))
            variables = [v for x in parts for v in x.trainable_weights]
            variables += [v for x in parts for v in x.non_trainable_weights]
            if not variables:
                continue
            group = member(file, f"model_weights/{name}")
            stored = [member(group, x) for x in _names_in(group, "weight_names")]
            if [x.shape for x in stored] != [tuple(x.shape) for x in variables]:
                raise ModelError(f"the weights in {path} do not fit the layer '{name}'; {WAY_OUT}")
            for variable, values in zip(variables, stored, strict=True):
                variable.assign(np.asarray(values))


def freeze_keras2(path: Path, config: Config, wanted: Sequence[str]) -> Frozen:
    """`wanted` may name layers, whose results then become outputs."""
    tf, faults = tensorflow(), list[str]()
    if config.get("class_name") not in _MODELS:
        raise UnsupportedError(f"{path} holds a subclassed model; {WAY_OUT}")
    try:
        network = _Network(config, faults, 0)
        specs = [_spec(network.entries[x.call.layer]) for x in tf.nest.flatten(network.inputs)]
    except (LookupError, TypeError, AttributeError, StopIteration) as error:
        raise ModelError(
            f"{path} is damaged: its layers are not described as in Keras 2"
        ) from error
    if faults:
        raise UnsupportedError(f"Keras 3 cannot load {path}: {'; '.join(faults)}; {WAY_OUT}")
    results = tf.nest.flatten(network.outputs)
    names = keys_of(network.outputs) or distinct([x.call.layer for x in results])
    for call in reversed(network.arguments):
        if call.layer not in names and any(
            spelled(x, network.layers) == call.layer for x in wanted
        ):
            names, results = [*names, call.layer], [*results, _Result(call, 0)]

    def trace() -> Any:
        return tf.function(
            lambda *xs: network.run(xs, results), autograph=False
        ).get_concrete_function(*specs)

    function = trace()  # This makes the variables.
    _load_weights(network, path)
    if stale := [x for x in _parts(network) if hasattr(x, "finalize_state")]:
        for layer in stale:  # It computes with copies of its variables.
            layer.finalize_state()
        function = trace()
    return freeze_function(function, keys_of(network.inputs) or [x.name for x in specs], names)


def _spec(entry: Config) -> Any:
    settings = entry["config"]
    if settings.get("sparse") or settings.get("ragged"):
        raise UnsupportedError(f"the input '{entry['name']}' is ragged or sparse; make it dense")
    dtype = settings.get("dtype") or "float32"
    return tensorflow().TensorSpec(settings["batch_input_shape"], dtype, entry["name"])
