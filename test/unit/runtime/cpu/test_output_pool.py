"""Outputs take the memory of earlier ones, but only once nobody can see those."""

import weakref

import numpy as np

from nnopt.runtime.cpu.outputs import IDLE_RUNS, SPARE_RUNS, OutputPool

F32 = np.dtype(np.float32)


def allocate(pool, rows=1000):
    pool.begin_run()
    return pool.allocator((rows, 64), F32)()


def test_a_dropped_output_serves_a_slightly_larger_one():
    pool = OutputPool(1)
    address = allocate(pool).ctypes.data
    unrelated = np.empty((1000, 64), F32)
    later = allocate(pool, 1001)
    assert later.ctypes.data == address != unrelated.ctypes.data
    assert (later.shape, later.dtype, later.flags.carray) == ((1001, 64), F32, True)


def test_outputs_start_at_a_cache_line():
    pool = OutputPool(1)
    outputs = [allocate(pool, rows) for rows in (128, 129, 1000, 100_000)]
    assert [x.ctypes.data % 64 for x in outputs] == [0] * 4


def test_any_view_keeps_an_output():
    pool = OutputPool(1)
    views = [allocate(pool)[3:].T, memoryview(allocate(pool)), np.from_dlpack(allocate(pool))]
    fresh = [allocate(pool) for _ in views]
    assert not any(np.shares_memory(view, array) for view in views for array in fresh)


def test_unwanted_blocks_are_given_back():
    pool = OutputPool(1)
    allocate(pool)
    for _ in range(IDLE_RUNS + 1):
        allocate(pool, 1)
    assert not pool._free


def test_outputs_that_were_collected_and_dropped_at_once_are_given_back():
    pool, dtype = OutputPool(1), np.dtype(np.uint8)
    outputs = [pool.allocator((1 << 16,), dtype)() for _ in range(50)]
    blocks = [weakref.ref(x.base.base.obj) for x in outputs]
    del outputs
    assert sum(block() is not None for block in blocks) == SPARE_RUNS
