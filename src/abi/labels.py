"""Which of a program's inputs and outputs stand for strings, or for maps from labels to scores."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ScoreMap:
    """An output whose rows stand for maps. Column `n` holds the score of `keys[n]`."""

    output: str
    keys: tuple[int | str, ...]


@dataclass(frozen=True)
class Labels:
    vocabulary: tuple[str, ...] = ()
    """A program takes and gives a string as its int64 position here. Other numbers are unknown."""
    string_inputs: tuple[str, ...] = ()
    string_outputs: tuple[str, ...] = ()
    maps: tuple[ScoreMap, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.string_inputs or self.string_outputs or self.maps)
