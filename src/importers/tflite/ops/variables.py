"""Variables, as `variables.py` leaves them. One that is assigned becomes a state of the model."""

from __future__ import annotations

import math

from nnopt.dialects import index
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.builder import Tensor, constant, where
from nnopt.errors import ModelError
from nnopt.importers.nodes import Takes
from nnopt.importers.tensorflow.values import as_tensor
from nnopt.importers.tflite.registry import TFLiteNode, converts
from nnopt.importers.tflite.tensors import TensorInfo
from nnopt.importers.tflite.variables import LOAD_VARIABLE, Variable


@converts("VAR_HANDLE")
def handle() -> Tensor:
    """Give a dummy handle, which nothing reads but branches and loops still pass on."""
    return constant(0)


@converts("READ_VARIABLE", takes=Takes.NARROW)
def read(value: Tensor) -> Tensor:
    return value


@converts(LOAD_VARIABLE, takes=Takes.NARROW)
def load(
    node: TFLiteNode,
    layer_input: Tensor | None = None,
    *,
    variable: Variable,
    like: TensorInfo,
    is_assigned: bool,
    initial_subgraph: int | None = None,
    batch_axis: int = 0,
    taps: int = 1,
) -> Tensor:
    """A variable's value before the run. Without an initializer, it starts as zeros."""
    if initial_subgraph is not None:
        initializer = node.function(node.model.subgraph(initial_subgraph), "initial")
        first = as_tensor(initializer([], [0])[0], "value")
        return _starting_as(node, variable, first) if is_assigned else first
    if is_assigned:
        shape: Shape = like.fixed_shape
        if layer_input is not None and layer_input.rank > batch_axis:
            shape = _for_batch(node, like.fixed_shape, layer_input.shape[batch_axis])
        fill = like.qparams.zero_point if like.qparams and like.dtype.itemsize == 1 else 0
        return node.states.add(variable, like.dtype, shape, fill, taps)
    if variable.tensor is None:
        raise ModelError(f"nothing gives the variable '{variable.name}' a value")
    return as_tensor(node.constant(like), "variable")


def _starting_as(node: TFLiteNode, variable: Variable, first: Tensor) -> Tensor:
    """A state starts as zeros, so for any other value a flag tells the first run from the rest."""
    states, shape = node.states, node.static(first.shape, "shape of a variable")
    if not first.size:
        growing = (size or index.symbol(f"{variable.name}_{n}") for n, size in enumerate(shape))
        return states.add(variable, first.dtype, tuple(growing))
    state = states.add(variable, first.dtype, tuple(shape))
    if (values := node.peek(first)) is not None and not any(values.tobytes()):
        return state
    return where(states.started(), state, first)


def _for_batch(node: TFLiteNode, stated: tuple[int, ...], batch: Index) -> Shape:
    """The file sizes a layer's state for one batch size, though the input's may be dynamic.

    Each size of a state is a number or a symbol, so a product of them gets an axis for each.
    """
    names = sorted(index.symbols(batch) - node.context.data_dependent_sizes.keys())
    factors = (*map(index.symbol, names), index.bind_symbols(batch, dict.fromkeys(names, 1)))
    if len(stated) < 2 or not isinstance(factors[-1], int) or index.product(factors) != batch:
        return stated
    return (*(factors[:-1] if names and factors[-1] == 1 else factors), math.prod(stated[1:]))
