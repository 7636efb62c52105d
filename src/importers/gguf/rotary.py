"""The frequencies of rotary position embeddings, with the scalings that stretch a context."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nnopt.dialects.dtypes import F32, Array
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.gguf.settings import Settings
from nnopt.importers.gguf.weights import Weights

_DIVISORS = "rope_freqs.weight"
"""Llama 3's scaling is stored as a divisor for each frequency."""


@dataclass(frozen=True)
class Rotary:
    frequencies: Array
    """Each pair of a head's features turns by this angle from one position to the next."""
    magnitude: float
    """The cosines and sines are multiplied by this."""

    @staticmethod
    def of(settings: Settings, weights: Weights, size: int) -> Rotary:
        if settings.count("rope.dimension_count", size) != size or size % 2:
            raise UnsupportedError(
                f"{settings.describe('rope.dimension_count')}, "
                f"but nnopt rotates whole heads, in pairs, and a head has {size} features"
            )
        if (base := settings.real("rope.freq_base", 10000)) <= 1:
            raise ModelError(f"{settings.describe('rope.freq_base')}, and not more than 1")
        frequencies = base ** (-np.arange(0, size, 2) / size)
        if _DIVISORS in weights:
            if not np.all((divisors := weights.floats(_DIVISORS, size // 2)) > 0):
                raise ModelError(f"the tensor '{_DIVISORS}' must be positive")
            frequencies /= divisors
        magnitude = settings.real("rope.scaling.attn_factor", 1)
        factor = settings.real("rope.scaling.factor", settings.real("rope.scale_linear", 1)) or 1
        context = settings.count("context_length", 1)
        trained = settings.count("rope.scaling.original_context_length", context)
        match settings.choice("rope.scaling.type", ("linear", "yarn", "none")):
            case "linear":
                frequencies /= factor
            case "yarn":
                stretched = _yarn_shares(size, base, trained)
                frequencies *= 1 - stretched + stretched / factor
                magnitude *= 1 + 0.1 * math.log(max(factor, 1))
        return Rotary(frequencies.astype(F32), magnitude)


def _yarn_shares(size: int, base: float, trained: int) -> Array:
    """YaRN keeps the pairs that turn 32 times within the trained context as they are.

    It stretches those that turn less than once, and blends the ones between.
    """

    def pair_that_turns(times: float) -> float:
        return size * math.log(trained / (2 * math.pi * times)) / (2 * math.log(base))

    first = max(math.floor(pair_that_turns(32)), 0)
    last = min(math.ceil(pair_that_turns(1)), size - 1)
    return np.clip((np.arange(size // 2) - first) / max(last - first, 0.001), 0, 1)
