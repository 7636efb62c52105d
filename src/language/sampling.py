"""Choosing the next token from a model's logits."""

from __future__ import annotations

import math
from numbers import Integral, Real

import numpy as np
import numpy.typing as npt

from nnopt.errors import ModelError, UsageError


class Sampler:
    """Divides by the temperature, keeps the `top_k` best, and of those the best `top_p` of mass."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, seed: int | None
    ) -> None:
        if not _is_within(temperature, math.inf):
            raise UsageError(f"temperature is a number from 0 up, not {temperature!r}")
        if not _is_within(top_p, math.nextafter(1, 2)) or top_p == 0:
            raise UsageError(f"top_p is above 0 and at most 1, not {top_p!r}")
        self._temperature, self._top_k = float(temperature), checked_count("top_k", top_k)
        self._top_p, self._random = top_p, np.random.default_rng(checked_count("seed", seed))

    def pick(self, logits: npt.NDArray[np.float32]) -> int:
        if not math.isfinite(peak := logits[best := int(logits.argmax())]):  # A NaN counts as best.
            raise ModelError(f"the model gave a logit of {peak}; its weights may be damaged")
        if self._temperature == 0:
            return best
        count = min(self._top_k or len(logits), len(logits))
        tokens = np.argpartition(logits, -count)[-count:]
        if self._top_p < 1:
            tokens = tokens[np.argsort(-logits[tokens])]
        with np.errstate(over="ignore"):
            mass = np.exp((logits[tokens].astype(np.float64) - peak) / self._temperature).cumsum()
        kept = mass[np.searchsorted(mass, self._top_p * mass[-1])]
        return int(tokens[np.searchsorted(mass, self._random.random() * kept, side="right")])


def _is_within(value: object, end: float) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < end


def checked_count(name: str, value: object) -> int | None:
    if value is not None and (not isinstance(value, Integral) or value < 0):
        raise UsageError(f"{name} is a whole number from 0 up, or None, not {value!r}")
    return None if value is None else int(value)
