"""The functions that a scalar core's products call, defined in plain arithmetic.

`select-dots` gives them the instructions of Arm's DSP extension. Any other processor runs them
as they stand here.
"""

from __future__ import annotations

import itertools

from nnopt.dialects import index
from nnopt.dialects.dots import I8, I16, PairWidening
from nnopt.dialects.dtypes import DType
from nnopt.dialects.microkernels import PAIR_BIAS, SCALE_BITS, STEP, Microkernel
from nnopt.lowering.llvm.code import Function, Value
from nnopt.lowering.llvm.function import IrBuilder, State
from nnopt.lowering.llvm.types import POINTER, Type, i8, i16, i32, scalar_type


def define_microkernel(kernel: Microkernel) -> Function:
    code = IrBuilder(kernel.symbol, [POINTER] * 3 + [i32], index=i32)
    inputs, weights, sums, panels = code.args
    element, tile = scalar_type(kernel.input), kernel.rows * kernel.columns

    def moved(pointer: Value, counter: Value, stride: int, kind: Type) -> Value:
        return code.advance(pointer, code.binary("mul", counter, code.integer(stride)), kind)

    def widened(pointer: Value, offset: index.Index, dtype: DType) -> Value:
        kind = scalar_type(dtype)
        value = code.load(code.advance(pointer, index.static_size(offset), kind), kind, 1)
        return code.convert("sext" if dtype.kind == "i" else "zext", value, i32)

    def input_at(x: Value, row: int, byte: int) -> Value:
        offset = index.linearize(kernel.input_position(row, 0, byte), kernel.input_shape)
        value = widened(x, offset, kernel.input)
        if kernel.is_widened or not kernel.is_scaled or byte % 2 == 0:
            return value
        high = code.binary("shl", value, code.integer(SCALE_BITS))
        less = code.binary("sub", high, input_at(x, row, byte - 1))
        return code.binary("add", less, code.integer(PAIR_BIAS))

    def weight_at(w: Value, position: int) -> Value:
        if not kernel.is_scaled:
            return widened(w, position, I8)
        return widened(w, position - 1, I8) if position % 2 else widened(w, position // 2, I16)

    def panel(number: Value, _: State) -> State:
        filters = moved(weights, number, kernel.steps * kernel.columns * STEP, i8)

        def step(counter: Value, totals: State) -> State:
            x = moved(inputs, counter, kernel.rows * STEP, element)
            w, totals = moved(filters, counter, kernel.columns * STEP, i8), list(totals)
            for slot, byte in itertools.product(range(tile), range(STEP)):
                column, row = divmod(slot, kernel.rows)
                factors = input_at(x, row, byte), weight_at(w, column * STEP + byte)
                totals[slot] = code.binary("add", totals[slot], code.binary("mul", *factors))
            return totals

        zero, results = code.integer(0), moved(sums, number, tile, i32)
        totals = code.loop(zero, code.integer(kernel.steps), [zero] * tile, step, runs_once=True)
        for slot, total in enumerate(totals):
            code.store(total, code.advance(results, slot, i32), 4)
        return []

    code.loop(code.integer(0), panels, [], panel, runs_once=True)
    return code.finish()


def define_widening(widening: PairWidening) -> Function:
    code = IrBuilder(widening.symbol, [i32], i32, index=i32)

    def half(number: int) -> Value:
        shifted = code.binary("lshr", code.args[0], code.integer(8 * widening.first + 16 * number))
        byte = code.convert("trunc", shifted, i8)
        wide = code.convert("sext" if widening.is_signed else "zext", byte, i16)
        return code.binary("shl", code.convert("zext", wide, i32), code.integer(16 * number))

    return code.finish(code.binary("or", half(0), half(1)))
