"""The contract between GPU kernels and the runtime that launches them.

A kernel takes a pointer to each buffer, aligned for vectors, and an i64 for each symbol. One that
checks indices also takes the fault record, and as an i32 the 1-based number of its call.
"""

VECTOR_BYTES = 16
"""This is the widest load, and the alignment of every buffer in global or shared memory."""

MAX_BLOCKS = 1 << 21
"""A launch has at most this many blocks, which any device can number. More take several."""

FIRST_BLOCK = "#first_block"
"""In a grid that takes several launches, this symbol says where the current one starts."""

FAULT_WORDS = 3
"""The 64-bit words are the number of the first faulting call, the index and the extent."""

STATIC_SHARED_BYTES = 48 << 10
"""A CUDA kernel may declare this much shared memory. More is dynamic: a launch asks for it."""

WARP = 32
