"""The options of a quantization."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

from nnopt.errors import UsageError

METHODS = ("minmax", "percentile", "mse")
IO_TYPES = ("float", "int8")

PERCENTILE = 99.99


@dataclass(frozen=True)
class Settings:
    """`nnopt.quantize` explains each of them."""

    method: str = "minmax"
    percentile: float = PERCENTILE
    per_channel: bool = True
    equalize: bool = False
    balance: bool = True
    correct_bias: bool = True
    keep_float: tuple[str, ...] = ()
    min_snr: float | None = None
    integer_only: bool = False
    io: str = "float"

    @property
    def balances(self) -> bool:
        """A histogram mixes the channels, and one scale for all weights has no room for gains."""
        return self.balance and self.per_channel and self.method == "minmax"

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise UsageError(f"the method is one of {', '.join(METHODS)}, not {self.method!r}")
        if self.io not in IO_TYPES:
            raise UsageError(f"io is {' or '.join(IO_TYPES)}, not {self.io!r}")
        if not isinstance(self.percentile, Real) or not 50 < self.percentile <= 100:
            raise UsageError(f"the percentile is above 50 and at most 100, not {self.percentile!r}")
        budget = self.min_snr
        if budget is not None and not (isinstance(budget, Real) and math.isfinite(budget)):
            raise UsageError(f"the least signal-to-noise ratio is a number of dB, not {budget!r}")
        if not all(isinstance(name, str) for name in self.keep_float):
            raise UsageError("the layers to keep in float are given by their names")
        if self.integer_only and (self.keep_float or budget is not None):
            raise UsageError(
                "an integer-only model cannot keep layers in float; choose one of the two"
            )
