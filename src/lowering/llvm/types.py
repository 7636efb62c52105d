"""LLVM's types. Each exists once, so they hash and compare by identity."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nnopt.dialects.dtypes import DType, kind_of


@dataclass(frozen=True, eq=False, slots=True)
class Type:
    text: str
    """The type in LLVM assembly."""
    suffix: str = ""
    """The type as the name of an intrinsic spells it."""
    bits: int = 0
    """The width of an integer or of a float."""
    is_integer: bool = False
    lanes: int | None = None
    """The length of a vector."""
    length: int | None = None
    """The length of an array."""
    members: tuple[Type, ...] = ()
    """The element of a vector or of an array, or the fields of a struct."""
    space: int | None = None
    """The address space of a pointer."""

    @property
    def element(self) -> Type:
        """The element of a vector. A scalar is its own."""
        return self if self.lanes is None else self.members[0]


_TYPES: dict[str, Type] = {}


def _named(text: str, suffix: str = "", **details: Any) -> Type:
    return _TYPES.get(text) or _TYPES.setdefault(text, Type(text, suffix, **details))


def integer_type(bits: int) -> Type:
    return _named(f"i{bits}", f"i{bits}", bits=bits, is_integer=True)


def pointer_type(space: int) -> Type:
    return _named(f"ptr addrspace({space})" if space else "ptr", f"p{space}", space=space)


def vector_type(element: Type, lanes: int | None) -> Type:
    """Without `lanes`, this is the element itself."""
    if lanes is None:
        return element
    text = f"<{lanes} x {element.text}>"
    return _TYPES.get(text) or _named(
        text, f"v{lanes}{element.suffix}", lanes=lanes, members=(element,)
    )


def array_type(element: Type, length: int) -> Type:
    return _named(f"[{length} x {element.text}]", length=length, members=(element,))


def struct_type(*fields: Type) -> Type:
    return _named(f"{{{', '.join(field.text for field in fields)}}}", members=fields)


def scalar_type(dtype: DType) -> Type:
    if kind_of(dtype) == "f":
        return f32 if dtype.itemsize == 4 else f64
    return i1 if dtype.kind == "b" else integer_type(8 * dtype.itemsize)


i1, i8, i16, i32, i64 = map(integer_type, (1, 8, 16, 32, 64))
f16 = _named("half", "f16", bits=16)
f32 = _named("float", "f32", bits=32)
f64 = _named("double", "f64", bits=64)
POINTER, VOID = pointer_type(0), _named("void")
