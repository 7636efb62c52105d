"""The layers that Keras 2 made for calls of TensorFlow's functions, such as `x + 3`."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

from google.protobuf import json_format

from nnopt.errors import UnsupportedError
from nnopt.importers.tensorflow.definitions import definition_of
from nnopt.importers.tensorflow.library import tensorflow
from nnopt.importers.tensorflow.registry import COMPLEX_FORMS, CONVERTERS
from nnopt.importers.tensorflow.sources.keras2_layers import Config

_NAMESPACES = ("", "__operators__", "bitwise", "dtypes", "image", "linalg", "math", "nn", "signal")
"""A file may name the functions on tensors in these parts of `tf`, and no other code."""


def _function(settings: Config) -> Any:
    name = settings["function"]
    if name.removeprefix("compat.v1.").rpartition(".")[0] in _NAMESPACES:
        found = reduce(lambda owner, x: getattr(owner, x, None), name.split("."), tensorflow())
        if hasattr(found, "_tf_fallback_dispatchers"):  # Keras 2 recorded only these.
            return found
    raise UnsupportedError(f"the function tf.{name} is not supported")


def _slicing(settings: Config) -> Callable[..., Any]:
    def restored(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return tuple(map(restored, x))
        return slice(x["start"], x["stop"], x["step"]) if isinstance(x, dict) else x

    function = _function(settings)
    return lambda x, **others: function(x, **{key: restored(v) for key, v in others.items()})


def _one_op(settings: Config) -> Callable[..., Any]:
    """Until TensorFlow 2.3, the layer held a node of the graph with its constant inputs."""
    tf = tensorflow()
    node = json_format.ParseDict(settings["node_def"], tf.compat.v1.NodeDef())
    definition = definition_of(node.op)
    if definition is None or not (node.op in CONVERTERS or node.op in COMPLEX_FORMS):
        raise UnsupportedError(f"the op {node.op} is not supported")
    constants = {int(position): x for position, x in settings.get("constants", {}).items()}

    def call(given: Any) -> Any:
        tensors = iter(tf.nest.flatten(given))
        inputs = [
            tf.constant(constants[n], tf.as_dtype(code)) if n in constants else next(tensors)
            for n, code in enumerate(definition.input_types(node))
        ]
        graph = tf.compat.v1.get_default_graph()
        outputs = graph.create_op(node.op, inputs, attrs=dict(node.attr), name=node.name).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    return call


OP_LAYERS: dict[str, Callable[[Config], Callable[..., Any]]] = {
    "TFOpLambda": _function,
    "SlicingOpLambda": _slicing,
    "TensorFlowOpLayer": _one_op,
}
"""Each makes the function that a layer with the given settings stands for."""
