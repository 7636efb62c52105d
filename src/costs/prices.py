"""About how many cycles each thing takes on a current core.

They only have to rank two ways of computing the same thing, which usually differ by several times.
"""

# These are cycles for each vector.
ARITHMETIC = 0.5
FUNCTION = 10
"""A function such as `exp` expands to about twenty instructions."""
WIDENING = 1
"""Small integers that no dot instruction can take are widened, and multiplied in 32 bits."""
ACCESS = 1
"""A contiguous load or store takes this long if nothing hides it."""
HIDDEN_ACCESS = 0.1
"""In a well scheduled kernel, arithmetic hides most of that."""
UNALIGNED = 1
"""A window that slides along the lanes loads across cache lines, and with masks."""
SHUFFLED = 1.5
"""Lanes that lie close together are moved as whole vectors, each with its shuffle."""
MISS = 2
"""A long sum that takes each term from another cache line outruns L1 and the prefetcher."""
TRIP = 2
"""A tensor between two kernels goes out to a far cache and comes back."""
COMBINING = 4
"""Each halving of a vector's lanes waits for a shuffle and then for the operation."""

# These are cycles for each element.
SCALAR = 0.25
"""A core starts several scalar instructions in each cycle."""
TRANSPOSED = 1
"""An element passes through memory once more, and is transposed in registers on the way."""
SHORT_RUNS = 2
"""A contraction copies the element into a panel, as one of many short runs."""
GATHER = 1.5
SCATTER = 5

# These are cycles for each kernel.
START = 500
"""It takes this long to call one more kernel."""
HANDOFF = 4000
"""Less work than this is done before other threads could take a share and report back."""
BOARD_HANDOFF = 500
"""A board's cores wake each other quickly, and are slow at the work beside that."""
