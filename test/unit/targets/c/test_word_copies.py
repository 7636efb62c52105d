"""Copies that move whole words, at every alignment and with every remainder."""

import numpy as np
from int8_layers import check
from tflite_models import Op, fixed, given, options, result


def test_copies_of_odd_lengths_at_odd_places():
    rng, layers = np.random.default_rng(0), []
    for dtype in (np.int8, np.int16):
        parts = [given(rng.integers(-128, 128, (3, n), dtype), 0.5) for n in (9, 18, 35, 3, 16)]
        joined = Op("CONCATENATION", parts, [result(dtype, 0.5)], options("Concatenation", axis=1))
        whole = given(rng.integers(-128, 128, (7, 13), dtype), 0.5)
        rows = Op("SLICE", [whole, fixed([1, 0]), fixed([5, 13])], [result(dtype, 0.5)])
        layers += [joined, rows]
    check(layers, "cortex-m4")
