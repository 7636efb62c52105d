"""The calls by which a C library tells its observer of each layer.

They come twice a layer, and on a board their arguments would take more flash than the layer's own
call. So the first leaves them in the context for the second.
"""

from __future__ import annotations

from nnopt import abi
from nnopt.abi import Context
from nnopt.lowering.llvm.code import Function, Value
from nnopt.lowering.llvm.function import IrBuilder
from nnopt.lowering.llvm.linkage import Linkage
from nnopt.lowering.llvm.types import POINTER, i32, i64

_BEGIN, _END = "layer.begin", "layer.end"

_LAYER, _RESULT = Context.WORK, Context.LAST_POLL
"""A library has no checkpoints, so their words are free."""


def begin_layer(function: IrBuilder, layer: int, result: Value) -> None:
    function.call(_BEGIN, [function.args[0], function.constant(layer, i32), result])


def end_layer(function: IrBuilder) -> None:
    function.call(_END, [function.args[0]])


def observing_functions(linkage: Linkage) -> list[Function]:
    observe = linkage.imported(abi.OBSERVE, [POINTER, i64, i64, POINTER], None)

    def tell(function: IrBuilder, layer: Value, finished: int, result: Value) -> Function:
        words = function.convert("zext", layer, i64), function.constant(finished, i64)
        function.call(observe, [function.args[0], *words, result])
        return function.finish()

    begin, end = IrBuilder(_BEGIN, [POINTER, i32, POINTER]), IrBuilder(_END, [POINTER])
    context, layer, result = begin.args
    begin.store_word(layer, context, _LAYER)
    begin.store_word(result, context, _RESULT)
    kept = end.load_word(end.args[0], _LAYER, i32), end.load_word(end.args[0], _RESULT, POINTER)
    return [tell(begin, layer, 0, result), tell(end, kept[0], 1, kept[1])]
