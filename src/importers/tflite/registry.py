"""TFLite's tables of converters. An operator's attributes are its options, as `schema` names them.

The caller of a converter applies the fused activation, and quantizes a float result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nnopt.abi.quantization import QuantParams
from nnopt.dialects.nn.builder import Tensor
from nnopt.errors import ModelError
from nnopt.importers.nodes import Node
from nnopt.importers.registry import ConverterTable
from nnopt.importers.tensorflow.registry import CONVERTERS as TENSORFLOW_CONVERTERS
from nnopt.importers.tensorflow.values import Function, Value, as_tensor
from nnopt.importers.tflite.model import Subgraph, TFLiteModel
from nnopt.importers.tflite.states import States
from nnopt.importers.tflite.tensors import TensorInfo

CONVERTERS = ConverterTable[Value]()
converts = CONVERTERS.register

INTEGER_FORMS = ConverterTable[Value]()
"""TFLite's own arithmetic for quantized operators.

An entry applies if every input that it annotates as a quantized tensor is one, of 8 or 16 bits.
Where it returns None, the ordinary converter is used.
"""
in_integers = INTEGER_FORMS.register

COMPLEX_FORMS = ConverterTable[Value]()
"""The converters for operators that have a complex input or output."""

LINEAR_OPERATORS = frozenset(
    """
    ADD BROADCAST_TO CONCATENATION EXPAND_DIMS FILL GATHER GATHER_ND NEG PACK PAD PADV2 RANK RESHAPE
    REVERSE_V2 SELECT SELECT_V2 SHAPE SLICE SPLIT SPLIT_V SQUEEZE STRIDED_SLICE SUB SUM TILE
    TRANSPOSE UNPACK ZEROS_LIKE
    """.split()  # noqa: SIM905
)
"""The operators whose ordinary converter serves each part of a complex tensor."""

BOUNDS = {
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}
"""The ranges of the activations that only clamp."""


@dataclass(frozen=True)
class TFLiteNode(Node):
    results: Sequence[TensorInfo]
    activation: str
    model: TFLiteModel
    states: States
    is_micro: bool
    """Whether to give TFLite Micro's integers, where they differ from LiteRT's."""
    float_reasons: dict[str, str]
    """A converter may say here, under the node's name, why it computes in float."""
    constant: Callable[[TensorInfo], Value]
    """Builds a tensor that the file stores."""
    function: Callable[[Subgraph, str], Function]
    """Makes a subgraph callable. The second argument, its role, precedes the names of its nodes."""

    @property
    def result(self) -> TensorInfo:
        return self.results[0]

    @property
    def qparams(self) -> QuantParams:
        """The quantization parameters of the first result."""
        if (qparams := self.result.qparams) is None:
            raise ModelError("its input is quantized, so its output needs a scale too")
        return qparams

    def as_in_tensorflow(self, op: str, *inputs: object, **attributes: object) -> list[Tensor]:
        """The results of one of TensorFlow's ops, from which most operators descend."""
        results = TENSORFLOW_CONVERTERS[op](replace(self, op_type=op), inputs, attributes)
        return [as_tensor(x, "output") for x in results]
