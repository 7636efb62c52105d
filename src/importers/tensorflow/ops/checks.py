"""The ops that stop a run on bad data: Assert, CheckNumerics and EnsureShape."""

from __future__ import annotations

import numpy as np

from nnopt.dialects import index
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.control_builder import require_zero
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError
from nnopt.importers.checks import assert_all
from nnopt.importers.nodes import Node, Takes
from nnopt.importers.tensorflow.ops.arithmetic import is_finite
from nnopt.importers.tensorflow.registry import converts
from nnopt.importers.tensorflow.tensors import PartialShape
from nnopt.importers.tensorflow.values import Unavailable, Value, as_tensor


@converts("Assert", takes=Takes.ANYTHING, ignores=["summarize"])
def assertion(node: Node, condition: Value, data: list[Value]) -> list[Value]:
    """The message has the strings of `data`, but for labels such as "x = " before its tensors."""
    texts = (x.text.strip() for x in data if isinstance(x, Unavailable) and x.text)
    said = " ".join(text for text in texts if not text.endswith("=")).strip(" :")
    message = f"assertion failed: {said}" if said else "assertion failed"
    assert_all(node, as_tensor(condition, "condition"), message)
    return []


@converts("CheckNumerics", "CheckNumericsV2", takes=Takes.NARROW)
def check_numerics(node: Node, x: Tensor, *, message: str) -> Tensor:
    if (known := node.peek(x)) is None or not np.isfinite(known).all():
        assert_all(node, is_finite(x), f"{message}: the tensor holds NaN or infinity")
    return x


@converts("EnsureShape", takes=Takes.NARROW)
def ensure_shape(x: Tensor, *, shape: PartialShape) -> Tensor:
    if shape is None:
        return x
    if len(shape) != x.rank:
        raise ModelError(f"the input must have the rank {len(shape)}, not {x.rank}")
    pairs = zip(shape, x.shape, strict=True)
    sizes = [size if wanted is None else wanted for wanted, size in pairs]
    for size, wanted in zip(x.shape, sizes, strict=True):
        if index.symbols(size):  # A reshape checks nothing once it is unused or merged away.
            message = f"the input must have the shape {listed(sizes)}, not {listed(x.shape)}"
            require_zero(size - wanted, message)
    return with_shape(x, sizes, "input")
