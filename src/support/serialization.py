"""Turning dataclasses into data that JSON can hold, and back, going by their fields' types."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import Field, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

import numpy as np

T = TypeVar("T")

OPTIONAL = {"optional": True}
"""A field with this metadata is left out while it has its default value."""


def stored_as(key: str | None) -> Mapping[str, object]:
    """Return the metadata for a field that files know by another key, or by none."""
    return {"key": key}


def to_json(value: object) -> Any:
    """Dataclasses become dicts, tuples become lists, and element types become their names."""
    if is_dataclass(value):
        return {
            key: to_json(getattr(value, x.name))
            for key, x in _stored_fields(value).items()
            if "optional" not in x.metadata or getattr(value, x.name) != x.default
        }
    if isinstance(value, tuple):
        return list(map(to_json, value))
    return value.name if isinstance(value, np.dtype) else value


def from_json(kind: type[T], data: Any) -> T:
    """Undo `to_json`. Unknown keys are ignored, and a missing one raises `TypeError`."""
    value: T = _decoder(kind)(data)  # type: ignore[arg-type]
    return value


def dtype_named(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (It teaches NumPy the narrow types, and is slow to load.)
    return np.dtype(name)


def _stored_fields(kind: Any) -> dict[str, Field[Any]]:
    return {key: x for x in fields(kind) if (key := x.metadata.get("key", x.name))}


@cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        types = inspect.get_annotations(kind, eval_str=True)  # `get_type_hints` is slow to start.
        parts = [(key, x.name, _decoder(types[x.name])) for key, x in _stored_fields(kind).items()]
        return lambda data: kind(**{name: read(data[k]) for k, name, read in parts if k in data})
    if origin is tuple:
        item = _decoder(arguments[0])
        return lambda data: tuple(map(item, data))
    if origin is Mapping:
        item = _decoder(arguments[1])
        return lambda data: {key: item(x) for key, x in data.items()}
    if origin is UnionType and arguments[1:] == (NoneType,):
        item = _decoder(arguments[0])
        return lambda data: None if data is None else item(data)
    return dtype_named if origin is np.dtype else lambda data: data
