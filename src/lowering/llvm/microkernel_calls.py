"""The functions that a scalar core's products call, defined in plain arithmetic.

`select-dots` gives them the instructions of Arm's DSP extension. Any other processor runs them
as they stand here.
"""

from __future__ import annotations

import itertools

from nnopt.dialects import index
from nnopt.dialects.dots import I8, PairFunction
from nnopt.dialects.dtypes import DType
from nnopt.dialects.microkernels import PAIR_BIAS, SCALE_BITS, STEP, Microkernel
from nnopt.lowering.llvm.code import Function, Value
from nnopt.lowering.llvm.function import IrBuilder, State
from nnopt.lowering.llvm.types import POINTER, Type, i8, i16, i32, scalar_type


def define_microkernel(kernel: Microkernel) -> Function:
    code = IrBuilder(kernel.symbol, [POINTER] * 3 + [i32], index=i32)
    inputs, weights, sums, panels = code.args
    element, tile = scalar_type(kernel.input), kernel.rows * kernel.columns

    def moved(pointer: Value, counter: Value, stride: index.Index, kind: Type) -> Value:
        offset = code.binary("mul", counter, code.integer(index.static_size(stride)))
        return code.advance(pointer, offset, kind)

    def widened(pointer: Value, offset: index.Index, dtype: DType) -> Value:
        kind = scalar_type(dtype)
        value = code.load(code.advance(pointer, index.static_size(offset), kind), kind, 1)
        return code.convert("sext" if dtype.kind == "i" else "zext", value, i32)

    def input_at(x: Value, row: int, byte: int) -> Value:
        value = widened(x, kernel.input_offset(0, row, 0, byte), kernel.input)
        if kernel.is_widened or not kernel.is_scaled or byte % 2 == 0:
            return value
        high = code.binary("shl", value, code.integer(SCALE_BITS))
        less = code.binary("sub", high, input_at(x, row, byte - 1))
        return code.binary("add", less, code.integer(PAIR_BIAS))

    def weight_at(w: Value, column: int, byte: int) -> Value:
        if kernel.is_scaled and byte % 2:
            return widened(w, column * STEP + byte - 1, I8)
        return widened(w, kernel.weight_offset(0, 0, column, byte), kernel.weights)

    def panel(number: Value, _: State) -> State:
        stored, stride = scalar_type(kernel.weights), kernel.weight_offset(0, 1, 0, 0)
        filters = moved(weights, number, kernel.steps * stride, stored)
        rows = moved(inputs, number, kernel.input_offset(1, 0, 0, 0), element)

        def step(counter: Value, totals: State) -> State:
            x = moved(rows, counter, kernel.input_offset(0, 0, 1, 0), element)
            w, totals = moved(filters, counter, stride, stored), list(totals)
            for slot, byte in itertools.product(range(tile), range(STEP)):
                column, row = divmod(slot, kernel.rows)
                factors = input_at(x, row, byte), weight_at(w, column, byte)
                totals[slot] = code.binary("add", totals[slot], code.binary("mul", *factors))
            return totals

        zero, results = code.integer(0), moved(sums, number, tile, i32)
        totals = code.loop(zero, code.integer(kernel.steps), [zero] * tile, step, runs_once=True)
        for slot, total in enumerate(totals):
            code.store(total, code.advance(results, slot, i32), 4)
        return []

    code.loop(code.integer(0), panels, [], panel, runs_once=True)
    return code.finish()


def define_pairwise(function: PairFunction) -> Function:
    opcode = {PairFunction.ADD: "add", PairFunction.SUBTRACT: "sub"}.get(function)
    code = IrBuilder(function.symbol, [i32] * (2 if opcode else 1), i32, index=i32)

    def half(start: int) -> Value:
        bits = code.integer(start + 8 * function.takes_odd_bytes)
        parts = [code.binary("lshr", word, bits) for word in code.args]
        if opcode:
            value = code.convert("trunc", code.binary(opcode, *parts), i16)
        else:
            extend = "sext" if function.instruction == PairFunction.SIGNED_EVEN else "zext"
            value = code.convert(extend, code.convert("trunc", parts[0], i8), i16)
        return code.binary("shl", code.convert("zext", value, i32), code.integer(start))

    return code.finish(code.binary("or", half(0), half(16)))
