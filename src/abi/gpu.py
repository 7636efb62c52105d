"""The contract between GPU kernels and the runtime that launches them.

A kernel takes a pointer to each buffer, aligned for vectors, and an i64 for each symbol. One that
checks indices also takes the fault record, and as an i32 the 1-based number of its call.
"""

VECTOR_BYTES = 16
"""The widest load, and the alignment of every buffer in global or shared memory."""

MAX_BLOCKS = 1 << 21
"""In one launch, so that any device can number the threads. A larger grid takes several."""

FIRST_BLOCK = "#first_block"
"""A symbol of kernels whose grid may be larger: where in it this launch starts."""

FAULT_WORDS = 3
"""64 bits each: the number of the first call that met a bad index, the index, the extent."""
