"""The float32 math functions as plain arithmetic, for vectors on a CPU and for threads on a GPU.

The coefficients are minimax fits for relative error, found with Lawson's iteration. Each result
is within 4e-7 of the true value, relatively, whether or not `fma` rounds its product. Zeros,
infinities and NaN are treated as in C.
"""

from __future__ import annotations

from collections.abc import Callable

from nnopt.dialects.formula import Scalar
from nnopt.lowering.math import exponentials, logarithms, trigonometry

FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "erf": exponentials.erf,
    "log": logarithms.log,
    "log1p": logarithms.log1p,
    "pow": logarithms.power,
    "asinh": logarithms.asinh,
    "acosh": logarithms.acosh,
    "atanh": logarithms.atanh,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
}

ALWAYS_EXPANDED = frozenset({"exp", "erf", "tanh"})
"""These are shorter and faster than the C library's, even for one number."""

USING_FLOAT64 = frozenset({"pow", "sin", "cos", "tan"})
