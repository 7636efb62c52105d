"""A decoder's hyperparameters, from the metadata. A setting that nothing reads is refused."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnopt.errors import ModelError, UnsupportedError


@dataclass(frozen=True)
class Architecture:
    """Tells how a member of the Llama family differs from the others."""

    interleaves_pairs: bool = False
    """Whether a rotation mixes neighbouring features, and not features half a head apart."""
    normalizes_heads: bool = False
    """Whether each head's queries and keys pass through an RMS norm."""
    unrotated_every: int | None = None
    """Every layer whose number, counted from 1, is a multiple of this has no rotary embedding."""


ARCHITECTURES = {
    "llama": Architecture(interleaves_pairs=True),
    "mistral3": Architecture(interleaves_pairs=True),
    "smollm3": Architecture(interleaves_pairs=True, unrotated_every=4),
    "qwen2": Architecture(),
    "qwen3": Architecture(normalizes_heads=True),
}

_NEUTRAL: dict[str, object] = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "rope.scaling.yarn_truncate": True,
    "tensor_data_layout": "Meta AI original pth",
}
"""These settings are not implemented, but change nothing while they have these values."""

_INFORMATIVE = ("rope.scaling.finetuned",)


class Settings:
    """Reads the keys that begin with the architecture's name, and checks their types."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        if (kind := str(metadata.get("general.type", "model"))) != "model":
            raise UnsupportedError(f"its general.type is '{kind}', so it is not a whole model")
        if not isinstance(name := metadata.get("general.architecture"), str):
            raise ModelError("the setting 'general.architecture' is missing")
        if name not in ARCHITECTURES:
            raise UnsupportedError(
                f"the architecture '{name}' is not supported; "
                f"nnopt reads {', '.join(ARCHITECTURES)}. Export the model to ONNX"
            )
        self.architecture, self._prefix = ARCHITECTURES[name], f"{name}."
        own = {key: value for key, value in metadata.items() if key.startswith(self._prefix)}
        self._values = {key.removeprefix(self._prefix): value for key, value in own.items()}
        self._read = set(_INFORMATIVE)

    def count(self, key: str, default: int | None = None) -> int:
        if type(value := self._get(key, default)) is not int or value <= 0:
            raise ModelError(f"{self.describe(key)}, and not a positive whole number")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        if type(value := self._get(key, default)) not in (int, float) or not 0 <= value < math.inf:
            raise ModelError(f"{self.describe(key)}, and not a finite number of at least 0")
        return float(value)

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        """The first choice is the default."""
        if not isinstance(value := self._get(key, choices[0]), str) or value not in choices:
            raise UnsupportedError(f"{self.describe(key)}; nnopt supports {', '.join(choices)}")
        return value

    def refuse_unread(self) -> None:
        for key, value in self._values.items():
            is_neutral = np.isscalar(value) and _NEUTRAL.get(key) == value
            if key not in self._read and not is_neutral:
                raise UnsupportedError(f"{self.describe(key)}, which nnopt does not support")

    def describe(self, key: str) -> str:
        value = self._values.get(key)
        shown = repr(value) if np.isscalar(value) else "absent" if value is None else "a list"
        return f"the setting '{self._prefix}{key}' is {shown}"

    def _get(self, key: str, default: object) -> Any:
        if key not in self._values and default is None:
            raise ModelError(f"the setting '{self._prefix}{key}' is missing")
        self._read.add(key)
        value = self._values.get(key, default)
        if isinstance(value, np.ndarray):  # Some settings may have a value for each layer.
            if np.unique(value).size != 1:
                raise UnsupportedError(f"{self.describe(key)}, but all layers must be alike")
            return value.item(0)
        return value


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    key_size: int
    value_size: int

    @staticmethod
    def of(settings: Settings) -> Sizes:
        width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
        if heads % (kv_heads := settings.count("attention.head_count_kv", heads)):
            raise ModelError(f"{heads} query heads cannot share {kv_heads} heads of keys equally")
        return Sizes(
            settings.count("block_count"),
            width,
            settings.count("feed_forward_length"),
            heads,
            kv_heads,
            settings.count("attention.key_length", width // heads),
            settings.count("attention.value_length", width // heads),
        )
