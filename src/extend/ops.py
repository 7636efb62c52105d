"""Defining an op outside nnopt, and binding source operators to it. Importers load on demand."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature
from typing import Any, TypeVar

from xdsl.irdl import irdl_op_definition

from nnopt.dialects import nn
from nnopt.dialects.dtypes import WIDER, widened
from nnopt.dialects.nn.builder import Tensor, build
from nnopt.dialects.parameters import Flag, Int, Ints, Real, Word
from nnopt.dialects.stages import new_context
from nnopt.errors import Error, ModelError, UsageError
from nnopt.support import plugins

Op = TypeVar("Op", bound=type[nn.TensorOp])
Function = TypeVar("Function", bound=Callable[..., Any])

_ATTRIBUTE_TYPES: dict[type[Any], str] = {
    Real: "float",
    Int: "int",
    Ints: "list(int)",
    Flag: "bool",
    Word: "string",
}
"""The kinds of parameter that a node's attribute can give, by TensorFlow's names for them."""


def define_op(*, onnx: str | None = None, tensorflow: str | None = None) -> Callable[[Op], Op]:
    """Register a subclass of `nn.TensorOp`, and bind it to an operator of either format.

    A bound node's inputs become the operands, and its attributes the parameters of the same names.
    An ONNX operator is named with its domain, as in "com.example.Swish".
    """

    def define(kind: Op) -> Op:
        if not (isinstance(kind, type) and issubclass(kind, nn.TensorOp)):
            raise UsageError(f"an op is a subclass of nn.TensorOp, not {kind!r}")
        name = getattr(kind, "name", "")
        dialects = new_context().registered_dialect_names
        if "." not in name or name.partition(".")[0] in dialects:
            raise UsageError(
                f"an op needs a name with a prefix of its own, as in 'my.swish': {name!r}"
            )
        defined: Op = irdl_op_definition(kind)  # type: ignore[assignment]
        plugins.registry().define("op", name).ops[name] = defined
        if onnx is not None:
            converts_onnx(onnx)(_converter(defined))
        if tensorflow is not None:
            converts_tensorflow(tensorflow)(_converter(defined))
            _declare_to_tensorflow(tensorflow, defined)
        return defined

    return define


def converts_onnx(operator: str, since: int = 1) -> Callable[[Function], Function]:
    """Register a function that builds a node: inputs by position, and attributes by keyword."""
    from nnopt.importers.onnx.registry import converts, load_converters

    load_converters()  # Or a built-in one could later take this one's place.
    return _registering(converts(operator, since=since))


def converts_tensorflow(op: str) -> Callable[[Function], Function]:
    """The same for TensorFlow, which must know the op, as it does after `tf.load_op_library`."""
    from nnopt.importers.tensorflow.registry import converts

    return _registering(converts(op))


def _registering(register: Callable[[Any], object]) -> Callable[[Function], Function]:
    """Make a decorator that registers a converter, and reports a bug in it as the plugin's."""
    plugins.registry().changing()

    def decorate(function: Function) -> Function:
        @wraps(function)
        def convert(*inputs: Any, **attributes: Any) -> Any:
            try:
                results = function(*inputs, **attributes)
            except (Error, MemoryError):
                raise
            except Exception as error:
                cause = plugins.explain(error)
                raise ModelError(f"the plugin's converter failed: {cause}") from error
            tensors = results if isinstance(results, list | tuple) else [results]
            if not all(isinstance(x, Tensor) for x in tensors):
                raise ModelError(f"the plugin's converter must return tensors, not {results!r}")
            return results

        register(convert)
        return function

    return decorate


def _parameters(kind: type[nn.TensorOp]) -> dict[str, tuple[Any, Any]]:
    """Give the class of each of an op's parameters, and its default or None."""
    properties = kind.get_irdl_definition().properties.items()
    return {name: (getattr(x.constr, "attr", None), x.default_value) for name, x in properties}


def _converter(kind: type[nn.TensorOp]) -> Callable[..., Tensor]:
    parameters, count = _parameters(kind), len(kind.get_irdl_definition().operands)

    def convert(*inputs: Tensor, **attributes: Any) -> Tensor:
        for name, (attribute, default) in parameters.items():
            if name not in attributes and default is None:
                raise ModelError(f"the attribute '{name}' is missing")
            if name in attributes and attribute in (Ints, Flag):
                attributes[name] = (tuple if attribute is Ints else bool)(attributes[name])
        # As for a standard operator, narrow types are computed wide.
        narrow = {WIDER[x.dtype]: x.dtype for x in inputs if x.dtype in WIDER}
        result = build(kind, *(x.cast(widened(x.dtype)) for x in inputs), **attributes)
        return result.declared_as(narrow.get(result.dtype, result.dtype))

    convert.__signature__ = Signature(  # type: ignore[attr-defined]
        [
            Parameter(f"input_{n}", Parameter.POSITIONAL_ONLY, annotation=Tensor)
            for n in range(count)
        ]
        + [Parameter(x, Parameter.KEYWORD_ONLY, default=None) for x in parameters]
    )
    return convert


def _declare_to_tensorflow(op: str, kind: type[nn.TensorOp]) -> None:
    from nnopt.importers.tensorflow.definitions import Declaration, declare

    attributes = {
        name: (_ATTRIBUTE_TYPES[attribute], default and default.data)
        for name, (attribute, default) in _parameters(kind).items()
        if attribute in _ATTRIBUTE_TYPES
    }
    declare(op, Declaration(len(kind.get_irdl_definition().operands), attributes))
