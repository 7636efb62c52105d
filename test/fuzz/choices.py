"""The random decisions behind a test case. The first alternative of each is the simplest.

Every decision is one bounded integer, so a seeded `random.Random` can supply them, and hypothesis
can shrink them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

SMALL_SIZES = (1, 2, 3, 4, 5, 6, 7)
EDGE_SIZES = (8, 9, 12, 13, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 97, 129)
"""Around the widths of vectors, and of register tiles of two to four vectors."""


@dataclass(frozen=True)
class Choices:
    source: Callable[[int, int], int]

    def integer(self, low, high):
        """Both bounds are included."""
        return low if low == high else self.source(low, high)

    def one_in(self, count):
        return self.integer(1, count) == count

    def one_of(self, options):
        return options[self.integer(0, len(options) - 1)]

    def shuffled(self, items):
        left = list(items)
        return [left.pop(self.integer(0, len(left) - 1)) for _ in range(len(left))]

    def some_of(self, items, least=0):
        return self.shuffled(items)[: self.integer(least, len(items))]

    def seed(self):
        return self.integer(0, 0xFFFF)

    def size(self, limit=EDGE_SIZES[-1]):
        sizes = SMALL_SIZES + EDGE_SIZES if self.one_in(2) else SMALL_SIZES
        return self.one_of([size for size in sizes if size <= max(limit, 1)])


def random_array(rng, shape, dtype, extremes=False):
    """Data of both signs. With `extremes`, a few elements are what arithmetic tends to fail on."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind == "f":
        array, rare = rng.standard_normal(shape), [np.nan, np.inf, -np.inf, 0.0, -0.0, 100, -100]
    else:
        limits = np.iinfo(dtype)
        array = rng.integers(max(limits.min, -9), 10, shape)
        rare = [limits.min, limits.max, 0, max(limits.min, -1)]
    array = np.array(array, dtype)
    if extremes and array.size:
        count = rng.integers(1, 4 if dtype.kind == "f" else array.size + 1)
        array.flat[rng.integers(array.size, size=count)] = rng.choice(np.array(rare, dtype), count)
    return array
