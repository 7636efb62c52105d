"""Making a layer of Keras 3 that computes what a layer of Keras 2 did, from its configuration."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from nnopt.errors import UnsupportedError
from nnopt.importers.tensorflow.library import keras, tensorflow

Config = Mapping[str, Any]

_TRAINING_ONLY = ("_initializer", "_regularizer", "_constraint")

_NO_EFFECT = frozenset(
    {"fused", "implementation", "input_length", "key_shape", "query_shape", "value_shape"}
    | {"renorm_clipping", "renorm_momentum", "virtual_batch_size", "force_generator", "rng_type"}
)
"""Inference does not depend on these settings, which some layers have lost."""

_ONLY_VALUES: dict[str, object] = {"groups": 1} | dict.fromkeys(
    ("causal", "ragged", "renorm", "softmax_robust_masking", "time_major"), False
)
"""Where Keras 3 has lost one of these settings, it behaves as if it had this value."""

_REPLACED = {"RandomHeight": "Identity", "RandomWidth": "Identity", "ThresholdedReLU": "ReLU"}

_INNER_LAYERS = ("layer", "backward_layer", "cell", "cells")


def hard_sigmoid_of_keras_2(x: Any) -> Any:
    """Keras 3 gives the name `hard_sigmoid` to a curve with a slope of 1/6."""
    return tensorflow().clip_by_value(x * 0.2 + 0.5, 0, 1)


def lost_settings(entry: Config) -> list[str]:
    """List the settings of a layer that Keras 3 does not take, and that change nothing."""
    kind, settings = _class_named(entry.get("class_name")), entry.get("config")
    if kind is None or not isinstance(settings, dict):
        return []
    taken = {name for x in kind.__mro__ for name in inspect.signature(x.__init__).parameters}
    return [
        name
        for name, value in settings.items()
        if name not in taken
        if name in _NO_EFFECT or name.endswith(_TRAINING_ONLY) or _is_only_value(name, value)
    ]


def _is_only_value(name: str, value: object) -> bool:
    return name in _ONLY_VALUES and value == _ONLY_VALUES[name]


def _class_named(name: object) -> Any:
    kind = getattr(keras().layers, name, None) if isinstance(name, str) else None
    return kind if isinstance(kind, type) and issubclass(kind, keras().Layer) else None


def make_layer(entry: Config) -> Any:
    class_name, lost = entry["class_name"], {*lost_settings(entry), "batch_input_shape"}
    settings = {name: x for name, x in entry["config"].items() if name not in lost}
    settings["name"] = str(settings.get("name", class_name)).replace("/", "_")
    if isinstance(policy := settings.get("dtype"), dict):
        settings["dtype"] = policy["config"]["name"]
    if custom := keras().saving.get_registered_object(class_name):
        return custom.from_config(settings)
    if (kind := _class_named(_REPLACED.get(class_name, class_name))) is None:
        raise UnsupportedError("Keras 3 has no such class")
    settings = {k: _setting(k, x) for k, x in settings.items() if not k.endswith(_TRAINING_ONLY)}
    match class_name:
        case "BatchNormalization" if isinstance(settings.get("axis"), list):
            if len(settings["axis"]) != 1:
                raise UnsupportedError("Keras 3 normalizes along one axis only")
            (settings["axis"],) = settings["axis"]
        case "GRU" | "GRUCell":
            settings.setdefault("reset_after", False)  # Files older than the setting mean this.
        case "Lambda":
            named = {key: settings[key] for key in ("name", "arguments") if key in settings}
            return kind(keras().activations.get(settings["function"]), **named)
        case "SpatialDropout1D" | "SpatialDropout2D" | "SpatialDropout3D":
            settings.pop("noise_shape", None)
        case "RandomHeight" | "RandomWidth":
            settings = {"name": settings["name"]}
        case "ThresholdedReLU":
            settings["threshold"] = settings.pop("theta")
    is_trainable = settings.pop("trainable", True)
    # Bidirectional copies its layer by way of a configuration, which names the activations.
    with keras().saving.custom_object_scope({"hard_sigmoid_of_keras_2": hard_sigmoid_of_keras_2}):
        layer = kind(**settings)
    # The two versions differ in which layers pass a mask on.
    if isinstance(layer, keras().layers.RNN | keras().layers.Bidirectional):
        layer.supports_masking = True
    elif class_name in ("Identity", "Normalization", "Rescaling"):
        layer.supports_masking = False
    if not is_trainable:  # That decides the order of the weights in a nested model.
        layer.trainable = False
    return layer


def _setting(name: str, value: Any) -> Any:
    if name.endswith("activation") and value == "hard_sigmoid":
        return hard_sigmoid_of_keras_2
    if name in _INNER_LAYERS and value:
        return list(map(make_layer, value)) if isinstance(value, list) else make_layer(value)
    if isinstance(value, dict) and name.endswith("activation"):
        return make_layer(value) if _class_named(value.get("class_name")) else value
    return value


def decoded(entry: Any) -> Any:
    """Restore the values in a configuration that JSON has no form for."""
    match entry:
        case {"class_name": "__tuple__", "items": items}:
            return tuple(map(decoded, items))
        case {"class_name": "TensorShape", "items": items}:
            return items
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"class_name": "__numpy__" | "__tensor__", "config": {"value": value}}:
            return value
        case {"type": "ndarray", "value": value}:
            return value
        case dict():
            return {key: decoded(x) for key, x in entry.items()}
        case list():
            return list(map(decoded, entry))
    return entry
