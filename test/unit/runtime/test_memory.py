"""The memory helpers of the runtime."""

import numpy as np
import pytest

from nnopt.runtime.memory import store_addresses

BLOCK = np.arange(24.0).reshape(4, 6)


@pytest.mark.parametrize(
    "array",
    [BLOCK, BLOCK[1:, 2], BLOCK[:0], np.array(1), np.frombuffer(b"ab", "u1"), np.ma.array(BLOCK)],
    ids=["whole", "view", "empty", "scalar", "read-only", "subclass"],
)
def test_the_address_of_an_array_is_numpys(array):
    table = np.zeros(4, np.int64)
    store_addresses(table.data, 1, [array, BLOCK])
    assert table.tolist() == [0, array.ctypes.data, BLOCK.ctypes.data, 0]
