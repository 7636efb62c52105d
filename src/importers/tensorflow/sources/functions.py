"""Freezing a `tf.function`. Keras models and TensorFlow 2 SavedModels come by this way too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nnopt.errors import ModelError, UsageError
from nnopt.importers.tensorflow.library import tensorflow
from nnopt.importers.tensorflow.protos import GraphDef
from nnopt.importers.tensorflow.sources.frozen import Frozen, check_stateless, node_of


def freeze_function(
    function: Any, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
) -> Frozen:
    """`inputs` and `outputs`, if given, name the function's tensors in their flattened order."""
    if not isinstance(function, tensorflow().types.experimental.ConcreteFunction):
        if function.input_signature is None:
            raise UsageError(
                "the tf.function has no input_signature; "
                "pass function.get_concrete_function(tf.TensorSpec(shape, dtype), ...)"
            )
        function = function.get_concrete_function()
    arguments = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    inputs = inputs or _input_names(function, arguments)
    outputs = outputs or output_names(function.structured_outputs)
    if not outputs:
        raise ModelError("the model has no outputs")
    graph, results = _with_constants(function), _by_name(outputs, function.outputs)
    check_stateless(graph, results.values())
    return Frozen(graph, _by_name(inputs, arguments), results)


def output_names(results: Any) -> list[str]:
    """The keys of a dict, or else the names that a SavedModel's signature would give."""
    tensors = [x for x in tensorflow().nest.flatten(results) if x is not None]
    return keys_of(results) or [f"output_{position}" for position in range(len(tensors))]


def keys_of(structure: Any) -> list[str] | None:
    """The keys of a dict of tensors, in the order in which TensorFlow flattens it."""
    if isinstance(structure, Mapping) and not any(
        map(tensorflow().nest.is_nested, structure.values())
    ):
        return [str(key) for key in sorted(structure) if structure[key] is not None]
    return None


def distinct(names: Sequence[str]) -> list[str]:
    """Each repetition of a name gets a number, as the states of a recurrent layer do."""
    found: list[str] = []
    for name in names:
        unique, count = name, 0
        while unique in found or (count and unique in names):
            count += 1
            unique = f"{name}_{count}"
        found.append(unique)
    return found


def _input_names(function: Any, arguments: Sequence[Any]) -> list[str]:
    # A placeholder's own name has been put in lower case and stripped of odd characters.
    given = (x.op.node_def.attr["_user_specified_name"].s.decode() for x in arguments)
    keywords = getattr(function, "_arg_keywords", None) or ()
    names = keywords if len(keywords) == len(arguments) else given
    return [name or node_of(x.name) for name, x in zip(names, arguments, strict=True)]


def _by_name(names: Sequence[str], tensors: Sequence[Any]) -> dict[str, str]:
    if len(names) != len(tensors):
        raise ModelError("the model takes or gives ragged or sparse tensors; make them dense")
    return {name: x.name for name, x in zip(distinct(names), tensors, strict=True)}


def _with_constants(function: Any) -> GraphDef:
    """The first half of `convert_variables_to_constants_v2`.

    The second would load the graph back into TensorFlow, which takes time and memory, fails on any
    assignment, and replaces functions that the caller's live model still uses.
    """
    from tensorflow.python.framework import convert_to_constants as converter

    data = converter._FunctionConverterDataInEager(
        function, lower_control_flow=False, aggressive_inlining=True
    )
    return converter._replace_variables_by_constants(data)[0]
