"""The names of inputs and outputs. TensorFlow spells a node's first output both `x` and `x:0`."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import Any, TypeVar

from nnopt.errors import InputError

T = TypeVar("T")


def quoted(names: Iterable[str]) -> str:
    """List names for a message."""
    return ", ".join(f"'{name}'" for name in names) or "none"


def spelled(name: str, known: Container[str]) -> str:
    """Return `name` as `known` spells it, or unchanged if it has neither spelling."""
    if name in known or not isinstance(name, str):
        return name
    return other if (other := _other_spelling(name)) in known else name


def _other_spelling(name: str) -> str:
    return name.removesuffix(":0") if name.endswith(":0") else f"{name}:0"


def respelled(given: Mapping[str, T], known: Container[str]) -> dict[str, T]:
    """Return the mapping with its keys spelled as in `known`."""
    result: dict[str, T] = {}
    for name, value in given.items():
        if (name := spelled(name, known)) in result:
            raise InputError(f"input '{name}' was given twice, with and without ':0'")
        result[name] = value
    return result


class Outputs(dict[str, Any]):
    """A model's results, which may be looked up in either spelling."""

    def __missing__(self, name: str) -> Any:
        if (known := spelled(name, set(self))) == name:
            raise KeyError(name)
        return self[known]

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        return any(map(super().__contains__, (name, _other_spelling(name))))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401
