"""Building a whole model from a Python function on `Tensor`s."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral

import numpy.typing as npt
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, building
from nnopt.dialects.parameters import ElementType
from nnopt.errors import UsageError

InputType = tuple[npt.DTypeLike, Sequence[int | str]]
"""An element type and a shape, in which a string names a dynamic size."""


def build_model(
    function: Callable[..., Mapping[str, Tensor]], inputs: Mapping[str, InputType]
) -> ModuleOp:
    """Call a function with a tensor for each input, in order. It returns the outputs by name."""
    if not isinstance(inputs, Mapping) or not all(isinstance(name, str) for name in inputs):
        raise UsageError("inputs is a dict, as in {'x': ('float32', ['batch', 64])}")
    block = Block(arg_types=[_tensor_type(name, given) for name, given in inputs.items()])
    with building(block.add_op):
        outputs = function(*map(Tensor, block.args))
    named = outputs.items() if isinstance(outputs, Mapping) else ()
    if not named or not all(isinstance(k, str) and isinstance(x, Tensor) for k, x in named):
        raise UsageError("the function must return a dict of tensors by name, as in {'y': x + 1}")
    graph = nn.Graph.around(block, list(inputs), {name: x.value for name, x in named})
    graph.dce()
    own = {*block.args, *(result for op in block.ops for result in op.results)}
    if not all(own.issuperset(op.operands) for op in block.ops):
        raise UsageError("the function uses a tensor of another model; build it again inside")
    return ModuleOp([graph.function])


def _tensor_type(name: str, given: object) -> nn.TensorType:
    def size(entry: object) -> Index:
        if isinstance(entry, str) and entry:
            return index.symbol(entry)
        if isinstance(entry, Integral) and int(entry) >= 0:
            return int(entry)
        raise UsageError(
            f"a size of input '{name}' is a whole number, or the name of a dynamic size, "
            f"not {entry!r}"
        )

    match given:
        case [dtype, [*shape]]:
            return nn.TensorType.of(ElementType.of(dtype).data, [size(entry) for entry in shape])
    raise UsageError(f"input '{name}' needs a type and a shape, as in ('float32', ['batch', 64])")
