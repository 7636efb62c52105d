"""Rotary position embeddings, with the scalings that stretch a context."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nnopt.dialects import nn
from nnopt.dialects.dtypes import F32, Array
from nnopt.dialects.nn.builder import Tensor, build, concat, constant, log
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
    trained: int
    """The context had this length before it was stretched."""
    temperature: float
    """Queries grow by this much with the logarithm of the number of such contexts so far."""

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
        context = settings.count("context_length")
        trained = settings.count("rope.scaling.original_context_length", context)
        match settings.choice("rope.scaling.type", ("linear", "yarn", "none")):
            case "linear":
                frequencies /= factor
            case "yarn":
                stretched = _yarn_shares(settings, size, base, trained)
                frequencies *= 1 - stretched + stretched / factor
                gain = 0.1 * math.log(max(factor, 1))
                undone = settings.real("rope.scaling.yarn_log_multiplier", 0)
                magnitude *= (1 + gain) / (1 + undone * gain)
        temperature = settings.real("attention.temperature_scale", 0)
        return Rotary(frequencies.astype(F32), magnitude, trained, temperature)

    def turns(self, positions: Tensor, temperature: float) -> Tensor:
        """Give [position, 2, feature]: each feature's cosine, and the factor for its partner."""
        signed = np.concatenate([-self.frequencies, self.frequencies[::-1]])
        angles = positions.cast(F32).along(0, 3) * constant(signed, name="rope.frequencies")
        turns = concat([build(nn.CosOp, angles), build(nn.SinOp, angles)], axis=1) * self.magnitude
        if not temperature:
            return turns
        contexts = (positions / self.trained + 1).cast(F32).along(0, 3)
        return turns * (1 + temperature * log(contexts))


def mirrored_order(heads: int, size: int, interleaved: bool) -> Array:
    """Order each head's features so that the two of a pair mirror each other.

    Reordering queries and keys alike keeps their products. A rotation then needs no reshape, so it
    fuses with the ops around it.
    """
    features = np.arange(heads * size).reshape(heads, size)
    halves = (features[:, ::2], features[:, 1::2]) if interleaved else np.split(features, 2, 1)
    return np.concatenate([halves[0], halves[1][:, ::-1]], 1).ravel()


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Rotate [position, head, feature], whose features are in the mirrored order."""
    cos, sin = turns.split(2, axis=1)
    return x * cos + x.flip(-1) * sin


def _yarn_shares(settings: Settings, size: int, base: float, trained: int) -> Array:
    """YaRN keeps the pairs that turn many times within the trained context as they are.

    It stretches those that turn few times, and blends the ones between.
    """

    def pair_that_turns(key: str, default: float) -> float:
        times = settings.real(f"rope.scaling.{key}", default) or default
        return size * math.log(trained / (2 * math.pi * times)) / (2 * math.log(base))

    first = max(math.floor(pair_that_turns("yarn_beta_fast", 32)), 0)
    last = min(math.ceil(pair_that_turns("yarn_beta_slow", 1)), size - 1)
    return np.clip((np.arange(size // 2) - first) / max(last - first, 0.001), 0, 1)
