"""The tests' own comparisons see a wrong small element beside a large one."""

import numpy as np
import pytest
from ir_text import assert_close
from oracles import assert_near_in_norm


@pytest.mark.parametrize(
    "compare", [assert_close, lambda a, b: assert_near_in_norm({"y": a}, {"y": b})]
)
def test_a_wrong_small_element_is_seen(compare):
    expected = np.array([1e6, 2e5, 1e-3, 0])
    compare(expected * (1 + 1e-6), expected)
    with pytest.raises(AssertionError):
        compare(expected * [1, 1, 2, 1], expected)
