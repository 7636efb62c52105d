"""Reading a node by its op's definition: the attributes, and the types of inputs and outputs."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.tensorflow.library import tensorflow
from nnopt.importers.tensorflow.protos import ArgDef, AttrValue, NodeDef, OpDef

MAX_ARGUMENTS = 1 << 16
"""Limits the length of one list of inputs or outputs."""

_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}
"""The field of an `AttrValue` for each type of attribute, where that is not the type's name."""


@dataclass(frozen=True)
class Definition:
    op: OpDef

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: attribute for attribute in self.op.attr}

    @cached_property
    def implied(self) -> frozenset[str]:
        """The attributes that only give the types and numbers of inputs and outputs."""
        args = [*self.op.input_arg, *self.op.output_arg]
        return frozenset(n for x in args for n in (x.type_attr, x.number_attr, x.type_list_attr))

    def attribute(self, node: NodeDef, name: str) -> AttrValue:
        declared = self.attributes[name]
        if name not in node.attr:
            if not declared.HasField("default_value"):
                raise ModelError(f"the attribute '{name}' is missing")
            return declared.default_value
        value = node.attr[name]
        if declared.type.startswith("list("):
            found = [field.name for field, _ in value.list.ListFields()]
            fits = value.WhichOneof("value") in ("list", None)
            fits = fits and found in ([], [self.field(name)])
        else:
            fits = value.WhichOneof("value") == self.field(name)
        if not fits:
            raise ModelError(f"the attribute '{name}' must be of the type {declared.type}")
        choices = declared.allowed_values.list.s
        if choices and declared.type == "string" and value.s not in choices:
            listed = ", ".join(choice.decode() for choice in choices)
            raise ModelError(f"the attribute '{name}' must be one of {listed}")
        return value

    def check_types(self, node: NodeDef) -> None:
        """Refuse an element type that the op is not defined for."""
        for name, declared in self.attributes.items():
            allowed = declared.allowed_values.list.type
            if (
                declared.type == "type"
                and allowed
                and self.attribute(node, name).type not in allowed
            ):
                raise ModelError(f"the op is not defined for the type in its attribute '{name}'")

    def field(self, name: str) -> str:
        kind = self.attributes[name].type.removeprefix("list(").removesuffix(")")
        return _FIELDS.get(kind, str(kind))

    def is_default(self, node: NodeDef, name: str) -> bool:
        return bool(self.attribute(node, name) == self.attributes[name].default_value)

    def types(self, node: NodeDef, arg: ArgDef) -> list[int]:
        """The code of the type of each tensor in one input or output."""
        if arg.type_list_attr:
            return list(self.attribute(node, arg.type_list_attr).list.type)
        code = self.attribute(node, arg.type_attr).type if arg.type_attr else arg.type
        count = self.attribute(node, arg.number_attr).i if arg.number_attr else 1
        if count < 0:
            raise ModelError(f"the attribute '{arg.number_attr}' cannot be negative")
        if count > MAX_ARGUMENTS:
            raise UnsupportedError(f"a node may have up to {MAX_ARGUMENTS:,} inputs or outputs")
        return [code] * count

    def first_output(self, node: NodeDef, name: str) -> int:
        """The position of a named output, or of the start of a list of outputs."""
        names = [arg.name for arg in self.op.output_arg]
        if name not in names:
            raise ModelError(f"its output '{name}' is read, but it has none of that name")
        return len(self._all_types(node, self.op.output_arg[: names.index(name)]))

    def input_types(self, node: NodeDef) -> list[int]:
        return self._all_types(node, self.op.input_arg)

    def output_types(self, node: NodeDef) -> list[int]:
        return self._all_types(node, self.op.output_arg)

    def _all_types(self, node: NodeDef, args: Iterable[ArgDef]) -> list[int]:
        return [code for arg in args for code in self.types(node, arg)]

    def grouped(self, node: NodeDef, inputs: Sequence[Any]) -> list[Any]:
        """The inputs, with those that form a list gathered into one."""
        groups, start = [], 0
        for arg in self.op.input_arg:
            count = len(self.types(node, arg))
            is_list = arg.number_attr or arg.type_list_attr
            groups.append(list(inputs[start : start + count]) if is_list else inputs[start])
            start += count
        return groups


@dataclass(frozen=True)
class Declaration:
    """An op that TensorFlow may not know, whose inputs and one output have the type `T`."""

    inputs: int
    attributes: Mapping[str, tuple[str, Any]]
    """The type of each, and its default or None."""


_declared: dict[str, Declaration] = {}


def declare(op_type: str, declaration: Declaration) -> None:
    _declared[op_type] = declaration
    definition_of.cache_clear()


@cache
def definition_of(op_type: str) -> Definition | None:
    tensorflow()
    op = importlib.import_module("tensorflow.python.framework.op_def_registry").get(op_type)
    if op is None and op_type in _declared:
        op = _op_def(op_type, _declared[op_type])
    return None if op is None else Definition(op)


def _op_def(op_type: str, declaration: Declaration) -> OpDef:
    typed = {"T": ("type", tensorflow().float32.as_datatype_enum), **declaration.attributes}
    attributes = []
    for name, (kind, default) in typed.items():
        field = _FIELDS.get(kind, kind)
        value = default.encode() if isinstance(default, str) else default
        stated = {"list": {"i": value}} if kind == "list(int)" else {field: value}
        given = None if default is None else stated
        attributes.append({"name": name, "type": kind, "default_value": given})
    return importlib.import_module("tensorflow.core.framework.op_def_pb2").OpDef(
        name=op_type,
        input_arg=[{"name": f"input_{n}", "type_attr": "T"} for n in range(declaration.inputs)],
        output_arg=[{"name": "output", "type_attr": "T"}],
        attr=attributes,
    )
