"""The timers of `loop-to-llvm{timed=true}`.

They work like a stopwatch's lap button: one reading ends a kernel and starts the next. That halves
their cost, and no time is lost between two kernels.
"""

from __future__ import annotations

from nnopt import abi
from nnopt.abi import Context, Lap
from nnopt.lowering.llvm.code import Function, Value
from nnopt.lowering.llvm.function import IrBuilder
from nnopt.lowering.llvm.linkage import Linkage
from nnopt.lowering.llvm.types import POINTER, i64

_LAP = "timer.lap"


def lap(function: IrBuilder, row: int) -> None:
    """Charge a row of the timings with all that has passed since the last lap."""
    function.call(_LAP, [function.args[0], function.constant(row * len(Lap), i64)])


def lap_function(linkage: Linkage) -> Function:
    """Builds the function that `lap` calls, which takes the context and the row's first word."""
    function = IrBuilder(_LAP, [POINTER, i64])
    readings = function.load_word(function.args[0], Context.TIMES, POINTER)
    row = function.advance(readings, function.args[1], i64)

    def word(start: Value, number: int) -> Value:
        return function.advance(start, function.constant(int(number), i64), i64)

    def add(column: Lap, amount: Value) -> None:
        place = word(row, column)
        function.store(function.binary("add", function.load(place, i64), amount), place)

    counter = function.load_word(function.args[0], Context.COUNTER, POINTER)
    nanoseconds = function.call(linkage.imported(abi.CLOCK, [], i64), [], i64)
    count = function.call_pointer(counter)
    for column, now in ((Lap.NANOSECONDS, nanoseconds), (Lap.COUNT, count)):
        latest = word(readings, column)
        add(column, function.binary("sub", now, function.load(latest, i64)))
        function.store(now, latest)
    add(Lap.CALLS, function.constant(1, i64))
    return function.finish()
