"""Measures a target's roofline: peak FLOP/s on a large matmul, and bandwidth on a long read."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from nnopt.compilation import compile_model
from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32
from nnopt.dialects.nn.builder import Tensor, build, building
from nnopt.options import HIGHEST_LEVEL, Fixed, Options
from nnopt.reports.page import Roofline
from nnopt.sources.resolved import resolve

_SIDE = 768
_FAR = (8192, 4096)
"""128 MiB, which is more than a cache holds."""
_RUNS = 7


def measure_roofline(options: Options) -> Roofline | None:
    plain = Options(HIGHEST_LEVEL, options.target, Fixed.checked(), timed=True)
    product = _seconds(lambda x: x @ x, (_SIDE, _SIDE), plain)
    read = _seconds(lambda x: build(nn.ReduceOp, x, kind="sum", axes=(1,)), _FAR, plain)
    if not product or not read:
        return None
    return Roofline(2 * _SIDE**3 / product, F32.itemsize * _FAR[0] * _FAR[1] / read)


def _seconds(
    function: Callable[[Tensor], Tensor], shape: tuple[int, int], options: Options
) -> float:
    block = Block(arg_types=[nn.TensorType.of(F32, shape)])
    with building(block.add_op):
        result = function(Tensor(block.args[0]))
    graph = nn.Graph.around(block, ["x"], {"y": result.value})
    model = compile_model(resolve(ModuleOp([graph.function])), options)
    inputs = {"x": np.ones(shape, F32)}
    return min(sum(model.measure(inputs).seconds or ()) for _ in range(_RUNS))
