"""The memory helpers of the runtime."""

import numpy as np
import pytest

from nnopt.runtime.memory import address_of

BLOCK = np.arange(24.0).reshape(4, 6)


@pytest.mark.parametrize(
    "array",
    [BLOCK, BLOCK[1:, 2], BLOCK[:0], np.array(1), np.frombuffer(b"ab", "u1"), np.ma.array(BLOCK)],
    ids=["whole", "view", "empty", "scalar", "read-only", "subclass"],
)
def test_the_address_of_an_array_is_numpys(array):
    assert address_of(array) == array.ctypes.data
