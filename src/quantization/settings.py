"""The options of a quantization."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from numbers import Real

from nnopt.errors import UsageError

METHODS = ("minmax", "percentile", "mse")
IO_TYPES = ("float", "int8")
WEIGHT_TYPES = ("int8", "int4")
ACTIVATIONS = ("auto", "static", "dynamic")

PERCENTILE = 99.99


@dataclass(frozen=True)
class Settings:
    """`nnopt.quantize` explains each of them."""

    weights: str = "int8"
    activations: str = "auto"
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

    @property
    def weight_bits(self) -> int:
        return int(self.weights.removeprefix("int"))

    @property
    def is_static(self) -> bool:
        """Tell whether every scale must be known before the model runs."""
        return self.activations == "static" or self.integer_only or not self.per_channel

    def without_samples(self) -> Settings:
        need = "static quantization" if self.activations == "static" else self._calibrated_option()
        if need is not None:
            raise UsageError(f"{need} needs samples; give some with --calibration, or samples=")
        return replace(self, activations="dynamic")

    def _calibrated_option(self) -> str | None:
        """Name an option that has a meaning only for scales that calibration fixes."""
        chosen = {
            f"the method {self.method}": self.method != "minmax",
            "an integer-only model": self.integer_only,
            "one scale for all of a layer's weights": not self.per_channel,
            "an int8 interface": self.io == "int8",
        }
        return next((name for name, is_chosen in chosen.items() if is_chosen), None)

    def __post_init__(self) -> None:
        if self.weights not in WEIGHT_TYPES:
            raise UsageError(f"weights are {' or '.join(WEIGHT_TYPES)}, not {self.weights!r}")
        if self.activations not in ACTIVATIONS:
            choices = ", ".join(ACTIVATIONS)
            raise UsageError(f"activations are one of {choices}, not {self.activations!r}")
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
        if self.activations == "dynamic" and (need := self._calibrated_option()) is not None:
            raise UsageError(f"{need} needs static activations, and not dynamic ones")
        if self.weights == "int4" and self.is_static:
            raise UsageError(
                "int4 weights come in blocks with dynamic activations, so they do not go with "
                "static activations, an integer-only model or one scale for a layer"
            )
