"""The points between kernels at which a long run lets the runtime stop it.

Asking the runtime takes the GIL, and reading the clock takes as long as a tiny kernel. So a
checkpoint only counts the work that has been done, reads the clock once there has been enough, and
asks once enough time has passed. A short run never asks.
"""

from __future__ import annotations

from nnopt import abi
from nnopt.abi import Context
from nnopt.lowering.llvm.code import Function, Value
from nnopt.lowering.llvm.function import IrBuilder
from nnopt.lowering.llvm.linkage import Linkage
from nnopt.lowering.llvm.types import POINTER, i64

WORK_PER_READING = 1 << 20
"""The bytes that kernels touch between two readings of the clock: at least 10 microseconds."""

LEAST_WORK = 256
"""An iteration of a loop counts as this much work, even if it touches nothing."""

_NANOSECONDS_PER_POLL = 100_000_000
"""Another Python thread may keep the GIL for 5 ms, which then costs the run a twentieth."""

_CHECKPOINT = "run.checkpoint"


def checkpoint(function: IrBuilder, work: Value) -> Value:
    """Emits a checkpoint, and returns its status, which is `abi.STOPPED` or 0."""
    return function.call(_CHECKPOINT, [function.args[0], work], i64)


def start_counting(function: IrBuilder) -> None:
    function.store_word(function.integer(0), function.args[0], Context.LAST_POLL)


def checkpoint_function(linkage: Linkage) -> Function:
    """Builds the function `(context, work) -> status` that each checkpoint calls."""
    function = IrBuilder(_CHECKPOINT, [POINTER, i64], i64)
    context, zero = function.args[0], function.integer(0)

    def return_if_below(value: Value, limit: int) -> None:
        function.return_if(function.compare("ult", value, function.integer(limit)), 0)

    work = function.binary("add", function.load_word(context, Context.WORK), function.args[1])
    function.store_word(work, context, Context.WORK)
    return_if_below(work, WORK_PER_READING)
    function.store_word(zero, context, Context.WORK)
    function.return_if(function.compare("eq", function.load_word(context, Context.POLL), zero), 0)

    now = function.call(linkage.imported(abi.CLOCK, [], i64), [], i64)
    last = function.load_word(context, Context.LAST_POLL)
    last = function.select(function.compare("eq", last, zero), now, last)
    function.store_word(last, context, Context.LAST_POLL)
    return_if_below(function.binary("sub", now, last), _NANOSECONDS_PER_POLL)
    function.store_word(now, context, Context.LAST_POLL)

    poll = function.load_word(context, Context.POLL, POINTER)
    stop = function.compare("ne", function.call_pointer(poll, context), zero)
    return function.finish(function.select(stop, function.integer(abi.STOPPED), zero))
