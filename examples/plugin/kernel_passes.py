"""Two passes on loops: one analyses each kernel, and one rewrites it."""

import math
import sys

from nnopt.extend import KernelPass, Rewriter, index, insert_pass, loop


class ReportStrides(KernelPass):
    """List the loads that jump through memory in their innermost loop."""

    name = "report-strides"

    def transform(self, kernel, calls):
        for nest in kernel.loops():
            for op in nest.body.block.ops:
                if isinstance(op, loop.LoadOp) and nest.names:
                    stride = index.stride_along(op.offset, nest.names[-1])
                    if stride not in (0, 1):
                        nodes = ", ".join(name for call in calls for name in call.sources)
                        print(f"{nodes}: stride {stride} along {nest.names[-1]}", file=sys.stderr)


class ExactReciprocal(KernelPass):
    """Multiply instead of dividing by a power of two, which gives the same bits."""

    name = "exact-reciprocal"

    def transform(self, kernel, calls):
        for op in list(kernel.walk()):
            if isinstance(op, loop.ComputeOp) and op.function.data == "div":
                dividend, divisor = op.args
                dtype = loop.dtype_of(op.result)
                if dtype.kind == "f" and is_power_of_two(divisor.owner):
                    factor = loop.LiteralOp.of(1 / divisor.owner.value.data, dtype)
                    product = loop.ComputeOp.of("mul", [dividend, factor.result], dtype)
                    Rewriter.replace_op(op, [factor, product])


def is_power_of_two(op):
    """The exponent is limited so that the reciprocal is a float32 too."""
    if not isinstance(op, loop.LiteralOp):
        return False
    fraction, exponent = math.frexp(op.value.data)
    return abs(fraction) == 0.5 and abs(exponent) < 126


insert_pass(ExactReciprocal, before="schedule")
