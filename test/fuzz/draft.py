"""A random graph under construction, whatever its file format.

Each value carries its reference result for every run of the finished model. Shapes are read off
those arrays, so the generator needs no shape inference. A dimension is an int if it is the same
in all runs, and otherwise the tuple of its sizes.

A format supplies a subclass of `Draft`, steps that add its operators, and a `Case`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
from choices import random_array

F32, I64, BOOL = np.dtype("float32"), np.dtype("int64"), np.dtype(bool)

INPUT_ELEMENTS = 1500
OPERAND_ELEMENTS = 20_000
"""A larger value becomes an output, and nothing more is built on it."""


def sizes_of(dimension):
    return dimension if isinstance(dimension, tuple) else (dimension,)


def dimension_of(sizes):
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def least(dimension):
    return min(sizes_of(dimension))


def is_fixed(*dimensions):
    return all(isinstance(dimension, int) for dimension in dimensions)


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    arrays: tuple[np.ndarray, ...]

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def shape(self):
        return tuple(map(dimension_of, zip(*(x.shape for x in self.arrays), strict=True)))

    @property
    def is_ever_empty(self):
        return any(array.size == 0 for array in self.arrays)


@dataclass(frozen=True)
class BadIndex:
    """Inputs with an index out of range, and the node that the error must name."""

    feeds: dict[str, np.ndarray]
    node: str


@dataclass(frozen=True)
class Case(ABC):
    """A finished model, and the inputs of each of its runs."""

    file: bytes
    runs: list[dict[str, np.ndarray]]
    bad_indices: list[BadIndex] = field(default_factory=list)

    @property
    @abstractmethod
    def suffix(self):
        """Of the model's file."""

    @abstractmethod
    def reference(self, feeds, rounding):
        """The outputs by name, from outside nnopt. `rounding` is applied around every operator."""


class Draft(ABC):
    def __init__(self, choose):
        self.choose = choose
        self.rng = np.random.default_rng(choose.seed())
        self.run_count = 3 if choose.one_in(3) else 1
        self.allows_empty, self.has_extremes = choose.one_in(8), choose.one_in(4)
        self.values = []
        self.symbols = {}

    @abstractmethod
    def input(self, arrays):
        """Declare an input that is given one of `arrays` in each run."""

    @abstractmethod
    def constant(self, array, dtype=None): ...

    @abstractmethod
    def finish(self):
        """The `Case`."""

    def grown(self, steps, max_steps):
        """Add some of `steps`, and finish."""
        for _ in range(max_steps):
            self.offer(self.choose.one_of(steps)(self))
            # Asked after each step, and not once at the start, so that shrinking can drop any step.
            if self.choose.integer(0, max_steps) == 0:
                break
        return self.finish()

    def symbol(self, dimension):
        return self.symbols.setdefault(dimension, f"n{len(self.symbols)}")

    def fixed_size(self, limit):
        return 0 if self.allows_empty and self.choose.one_in(6) else self.choose.size(limit)

    def dimension(self, limit):
        if self.run_count == 1 or not self.choose.one_in(2):
            return self.fixed_size(limit)
        known = [symbol for symbol in self.symbols if max(symbol) <= limit]
        if known and self.choose.one_in(2):
            return self.choose.one_of(known)
        return dimension_of([self.fixed_size(limit) for _ in range(self.run_count)])

    def shape(self, rank, elements=INPUT_ELEMENTS):
        shape = []
        for _ in range(rank):
            shape.append(self.dimension(elements))
            elements //= max(*sizes_of(shape[-1]), 1)
        return tuple(self.choose.shuffled(shape))

    def shapes_by_run(self, shape):
        runs = range(self.run_count)
        return [tuple(size if is_fixed(size) else size[run] for size in shape) for run in runs]

    def new_input(self, shape, dtype=F32):
        extremes = self.has_extremes or (np.dtype(dtype).kind in "iu" and self.choose.one_in(3))
        shapes = self.shapes_by_run(shape)
        return self.offer(self.input([random_array(self.rng, s, dtype, extremes) for s in shapes]))

    def new_constant(self, shape, dtype=F32):
        extremes = self.has_extremes and self.choose.one_in(6)
        return self.constant(random_array(self.rng, shape, dtype, extremes))

    def weights(self, shape, fan_in, dtype=F32):
        """Scaled so that results stay near 1. Most are constants, as in real models."""
        if not is_fixed(*shape) or self.choose.one_in(5):
            return self.operand(shape, dtype)
        scale = math.sqrt(max(*sizes_of(fan_in), 1))
        return self.constant(self.rng.standard_normal(shape) / scale, dtype)

    def offer(self, value):
        """Let later steps build on a value."""
        if max(array.size for array in value.arrays) <= OPERAND_ELEMENTS:
            self.values.append(value)
        return value

    def existing(self, fits):
        """A value that fits, or None. Most often it is the newest, so that chains form."""
        found = [value for value in reversed(self.values) if fits(value)]
        if not found:
            return None
        return self.choose.one_of(found) if self.choose.one_in(3) else found[0]

    def pick(self, ranks=range(6), dtypes=None, filled=False):
        """An operand for a new step. A `filled` one has elements in every run."""

        def fits(x):
            typed = dtypes is None or x.dtype in dtypes
            return typed and x.rank in ranks and not (filled and x.is_ever_empty)

        if found := self.existing(fits):
            return found
        usual = [rank for rank in (2, 3, 4, 1, 2, 3, 4, 0, 5) if rank in ranks]
        shape = self.shape(self.choose.one_of(usual))
        shape = self.at_least(shape, 1) if filled else shape
        dtype = self.choose.one_of(dtypes) if dtypes else F32
        if is_fixed(*shape) and self.choose.one_in(10):
            return self.new_constant(shape, dtype)
        return self.new_input(shape, dtype)

    def at_least(self, shape, low):
        return tuple(dimension_of([max(n, low) for n in sizes_of(size)]) for size in shape)

    def operand(self, shape, dtype=F32):
        """A value of exactly this type: one that is there already, a constant or an input."""
        shape = tuple(shape)
        if self.choose.one_in(2):
            found = [x for x in self.values if (x.shape, x.dtype) == (shape, dtype)]
            if found:
                return self.choose.one_of(found)
        if is_fixed(*shape) and not self.choose.one_in(3):
            return self.new_constant(shape, dtype)
        return self.new_input(shape, dtype)

    def broadcastable(self, shape):
        """A shape that broadcasts to `shape`."""
        if not self.choose.one_in(2):
            return tuple(shape)
        tail = shape[self.choose.integer(0, len(shape)) :]
        return tuple(self._same_or_one(size) for size in tail)

    def _same_or_one(self, size):
        """Now and then, whether the axis is stretched is known only at run time."""
        if self.run_count > 1 and least(size) > 0 and self.choose.one_in(4):
            return dimension_of([self.choose.one_of([1, *n]) for n in self.shapes_by_run([size])])
        return size if self.choose.one_in(2) else 1

    def partner(self, x, dtype=None):
        """The other operand of an elementwise operator, whose result has the shape of `x`."""
        dtype = x.dtype if dtype is None else dtype

        def fits(other):
            pairs = zip(other.shape[::-1], x.shape[::-1], strict=False)
            spreads = other.rank <= x.rank and all(a in (1, b) for a, b in pairs)
            return other is not x and other.dtype == dtype and spreads

        shared = self.existing(fits) if self.choose.one_in(2) else None
        return shared or self.operand(self.broadcastable(x.shape), dtype)

    def axis(self, x):
        """An axis of `x`, counted from either end."""
        return self.choose.integer(0, x.rank - 1) - x.rank * self.choose.one_in(3)
