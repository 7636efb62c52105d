"""The table of converters, and the view of an operator that a converter gets.

A converter's positional parameters are the operator's inputs, with None for one that is absent.
Its keyword-only parameters are the options, as `schema` names them. A first parameter called
`node` receives the `Node`. The caller applies the fused activation, and quantizes a float result.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from nnopt.abi.quantization import QuantParams
from nnopt.dialects.nn.builder import Tensor
from nnopt.errors import ModelError
from nnopt.importers.tensorflow.registry import CONVERTERS as TENSORFLOW_CONVERTERS
from nnopt.importers.tensorflow.registry import Node as TensorFlowNode
from nnopt.importers.tensorflow.values import Value, as_tensor
from nnopt.importers.tflite.tensors import TensorInfo

if TYPE_CHECKING:
    from nnopt.importers.tflite.scope import Scope

Results = Value | Sequence[Value]
Function = TypeVar("Function", bound=Callable[..., Results | None])

BOUNDS = {
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}
"""Of the activations that only clamp."""


class Sees(Enum):
    """How a converter is given quantized inputs."""

    REALS = auto()
    """Dequantized."""
    CODES = auto()
    """As they are, because it only moves them or picks among them."""
    OPERANDS = auto()
    """As an `Operand`, as are its other inputs."""
    VALUES = auto()
    """As they are, and a list stays one. For the others, it is a tensor of its rows."""


@dataclass(frozen=True)
class Node(TensorFlowNode):
    results: Sequence[TensorInfo]
    activation: str
    scope: Scope
    """In which the subgraphs that it calls are converted."""

    @property
    def result(self) -> TensorInfo:
        return self.results[0]

    @property
    def qparams(self) -> QuantParams:
        """That of the first result."""
        if (qparams := self.result.qparams) is None:
            raise ModelError("its input is quantized, so its output needs a scale too")
        return qparams

    def as_in_tensorflow(self, op: str, *inputs: object, **attributes: object) -> list[Tensor]:
        """The results of one of TensorFlow's ops, from which most operators descend."""
        converter = TENSORFLOW_CONVERTERS[op]
        args = [self, *inputs] if converter.takes_node else inputs
        _check_arguments(inspect.signature(converter.function), args, attributes)
        results = converter(replace(self, op_type=op), inputs, attributes)
        return [as_tensor(x, "output") for x in results]


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Results | None]
    sees: Sees

    def __call__(
        self, node: Node, inputs: Sequence[object], options: Mapping[str, Any]
    ) -> Sequence[Value] | None:
        parameters = self._signature.parameters
        for position, x in enumerate(inputs):
            if x is None and "None" not in self.annotation(position):
                raise ModelError(f"its input {position} is absent")
        inputs = [node, *inputs] if "node" in parameters else inputs
        if not any(x.kind == x.VAR_KEYWORD for x in parameters.values()):
            options = {name: x for name, x in options.items() if name in parameters}
        _check_arguments(self._signature, inputs, options)
        results = self.function(*inputs, **options)
        return results if results is None or isinstance(results, Sequence) else [results]

    def annotation(self, position: int) -> str:
        """That of the parameter which gets an input."""
        parameters = self._signature.parameters.values()
        slots = [x for x in parameters if x.kind <= x.VAR_POSITIONAL and x.name != "node"]
        return str(slots[min(position, len(slots) - 1)].annotation) if slots else ""

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


def _check_arguments(
    signature: inspect.Signature, inputs: Sequence[object], options: Mapping[str, object]
) -> None:
    try:
        signature.bind(*inputs, **options)
    except TypeError as error:
        raise ModelError(f"its inputs or options do not suit the operator: {error}") from error


CONVERTERS: dict[str, Converter] = {}

INTEGER_FORMS: dict[str, Converter] = {}


def converts(*ops: str, sees: Sees = Sees.REALS) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(ops, Converter(function, sees)))
        return function

    return register


def in_integers(*ops: str) -> Callable[[Function], Function]:
    """Register LiteRT's own arithmetic for an operator whose inputs are codes of 8 bits.

    It serves if every input that it annotates as `QuantizedTensor` is such.
    Where it gives None, the ordinary converter is used.
    """

    def register(function: Function) -> Function:
        INTEGER_FORMS.update(dict.fromkeys(ops, Converter(function, Sees.OPERANDS)))
        return function

    return register
