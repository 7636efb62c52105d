"""The integer algebra of shapes and of array indices.

An `Index` is a plain `int` or an `Expr`: a polynomial in canonical form whose atoms are loop
variables, dimension symbols, floor divisions, remainders, minima and maxima. Whatever cancels
to a constant comes back as an `int`, so a static shape is an ordinary tuple of numbers.
Divisors are positive, and variables and symbols are never negative.
"""

from nnopt.dialects.index.algebra import *
from nnopt.dialects.index.hints import *
from nnopt.dialects.index.rewriting import *
from nnopt.dialects.index.strides import *
