"""Requantization without an FPU gives the codes that float32 arithmetic does."""

import numpy as np
import pytest

import nnopt
from nnopt.dialects import storage

CHANNELS, ROWS = 512, 600

MODEL = """
func.func @main(%x: !nn.tensor<i32[{rows}, {channels}]>) -> !nn.tensor<{to}[{rows}, {channels}]> {{
  %m = nn.constant [{multipliers}] : f32[{channels}]
  %y = nn.requantize %x, %m {{to = {to}, scale = 1.0,
      zero_point = {zero}, low = {low}, high = {high}}}
      : {to}[{rows}, {channels}]
  func.return %y : !nn.tensor<{to}[{rows}, {channels}]>
}}
"""


@pytest.mark.parametrize(
    ("to", "dtype", "zero"), [("i8", np.int8, -128), ("ui8", np.uint8, 99), ("i16", np.int16, 0)]
)
def test_near_every_tie(tmp_path, to, dtype, zero):
    rng, low, high = np.random.default_rng(0), np.iinfo(dtype).min, np.iinfo(dtype).max
    multipliers = np.float32(2 ** rng.uniform(-34, -1.01, CHANNELS))
    multipliers[:38] = [0, 1e-42, np.nextafter(np.float32(0.5), 0), *2.0 ** -np.arange(2, 37)]
    ties = rng.integers(low - zero - 2, high - zero + 2, (ROWS, CHANNELS)) + 0.5
    near = np.rint(ties / np.maximum(multipliers, 1e-12)) + rng.integers(-2, 3, ties.shape)
    near[::2] += rng.integers(-130, 130, near[::2].shape)  # Large sums round to float32 first.
    sums = np.clip(near, -(2**31), 2**31 - 1).astype(np.int32)
    sums[:40] = rng.integers(-(2**31), 2**31, (40, CHANNELS)) >> rng.integers(0, 31, (40, CHANNELS))

    def codes(products):
        return np.clip(np.rint(products) + zero, low, high).astype(dtype)

    expected = codes(sums.astype(np.float32) * multipliers)
    assert (expected != codes(sums * np.float64(multipliers))).sum() > 100

    listed = ", ".join(f"{x:.9e}" for x in multipliers)
    numbers = {"rows": ROWS, "channels": CHANNELS, "zero": zero, "low": low, "high": high}
    (tmp_path / "model.mlir").write_text(MODEL.format(multipliers=listed, to=to, **numbers))
    nnopt.optimize(module := nnopt.load(tmp_path / "model.mlir"), "integer-rounding")
    assert "ui64" in storage.to_text(module)
    np.testing.assert_array_equal(nnopt.compile(module)(sums), expected)
