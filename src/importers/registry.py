"""The table of converters that each format fills.

A converter's signature mirrors its operator's specification. Its positional parameters are the
node's inputs, and its keyword-only parameters are the attributes. A first parameter called `node`
receives the `Node`. An input is optional if its parameter has a default or its type allows None.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from inspect import Parameter
from itertools import chain
from types import NoneType
from typing import Any, Generic, TypeVar, get_args

from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.nodes import Node, Takes
from nnopt.support.memo import Memo

Value = TypeVar("Value")
"""What an edge of the format's graphs can carry."""

Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(frozen=True, kw_only=True)
class AttributeGroup:
    """Attributes that several operators share. A parameter of such a type receives them all."""


@dataclass(frozen=True)
class Converter(Generic[Value]):
    function: Callable[..., Value | Sequence[Value] | None]
    takes: Takes
    ignores: Collection[str]
    """The attributes that have no effect on the results."""
    _calls: Memo[Mapping[int, object]] = field(default_factory=Memo, init=False, compare=False)
    """The forms of call that have been checked."""

    def __call__(
        self, node: Node, inputs: Sequence[object], attributes: Mapping[str, object]
    ) -> Sequence[Value]:
        """Build the node's ops. An input that the node omits is None."""
        if self.ignores:
            attributes = {name: x for name, x in attributes.items() if name not in self.ignores}
        form = (*[x is None for x in inputs], *attributes)
        defaults = self._calls.recall(form, lambda: self._check_call(inputs, attributes))
        sizes = node.context.plain_sizes
        args = [defaults.get(n, x) for n, x in enumerate(sizes.of_inputs(inputs))]
        keywords = dict(attributes)
        for name, group in self._groups.items():
            given = [x.name for x in fields(group) if x.name in keywords]
            keywords[name] = group(**{key: keywords.pop(key) for key in given})
        results = self.function(*[node] * self._takes_node, *args, **keywords)
        listed = results if isinstance(results, Sequence) else [] if results is None else [results]
        return sizes.of_results(listed)

    def _check_call(
        self, inputs: Sequence[object], attributes: Collection[str]
    ) -> Mapping[int, object]:
        """Check which inputs and attributes are given, and give the omitted inputs' defaults."""
        refuse_attributes(name for name in attributes if not self.accepts(name))
        try:
            self._signature.bind(*[None] * self._takes_node, *inputs, **dict.fromkeys(attributes))
        except TypeError as error:
            raise ModelError(f"the inputs or attributes are wrong: {error}") from None
        omitted = {n: self.parameter(n) for n, x in enumerate(inputs) if x is None}
        for x in omitted.values():
            if x.default is Parameter.empty and not _allows_none(x.annotation):
                raise ModelError(f"the input '{x.name}' is missing")
        return {n: x.default for n, x in omitted.items() if x.default is not Parameter.empty}

    def accepts(self, attribute: str) -> bool:
        parameters = self._signature.parameters
        return attribute in parameters or any(x.kind == x.VAR_KEYWORD for x in parameters.values())

    def parameter(self, position: int) -> Parameter:
        """Return the parameter that receives an input. The last one may be variadic."""
        parameters = self._signature.parameters.values()
        slots = [x for x in parameters if x.kind <= x.VAR_POSITIONAL and x.name != "node"]
        return slots[min(position, len(slots) - 1)]

    @cached_property
    def attributes(self) -> frozenset[str]:
        parameters = self._signature.parameters.values()
        return frozenset(x.name for x in parameters if x.kind == x.KEYWORD_ONLY)

    @cached_property
    def _takes_node(self) -> bool:
        return "node" in self._signature.parameters

    @cached_property
    def _signature(self) -> inspect.Signature:
        """The function's signature, with each group of attributes spelled out."""
        own = (x for x in self._declared.parameters.values() if x.name not in self._groups)
        groups = (inspect.signature(group).parameters.values() for group in self._groups.values())
        return inspect.Signature(sorted(chain(own, *groups), key=lambda x: x.kind))

    @cached_property
    def _groups(self) -> dict[str, type[AttributeGroup]]:
        kinds = ((x.name, x.annotation) for x in self._declared.parameters.values())
        return {n: x for n, x in kinds if isinstance(x, type) and issubclass(x, AttributeGroup)}

    @cached_property
    def _declared(self) -> inspect.Signature:
        try:
            return inspect.signature(self.function, eval_str=True)
        except Exception:  # A plugin's annotations may make sense only to a type checker.
            return inspect.signature(self.function)


def refuse_attributes(names: Iterable[str]) -> None:
    if quoted := [f"'{name}'" for name in sorted(names)]:
        plural, verb = ("s", "are") if len(quoted) > 1 else ("", "is")
        raise UnsupportedError(f"the attribute{plural} {', '.join(quoted)} {verb} not supported")


def _allows_none(kind: object) -> bool:
    is_unknown = kind in (Parameter.empty, Any, object) or isinstance(kind, str)
    return is_unknown or kind in (None, NoneType) or any(map(_allows_none, get_args(kind)))


@dataclass
class ConverterTable(Generic[Value]):
    versions: dict[str, dict[int, Converter[Value]]] = field(default_factory=dict)
    """Each operator's converters, by the first opset that they apply to."""
    former: dict[str, dict[int, Converter[Value]]] = field(default_factory=dict)
    """The converters of an operator's early forms, by the opset that replaced them."""

    def __contains__(self, op_type: str) -> bool:
        return op_type in self.versions

    def __getitem__(self, op_type: str) -> Converter[Value]:
        """Return the converter of an operator in a format that has no opsets."""
        return self.versions[op_type][1]

    def find(self, op_type: str, opset: int) -> Converter[Value] | None:
        versions, former = self.versions.get(op_type, {}), self.former.get(op_type, {})
        if replaced_in := min((n for n in former if opset < n), default=None):
            return former[replaced_in]
        since = max((n for n in versions if n <= opset), default=None)
        return None if since is None else versions[since]

    def register(
        self,
        *op_types: str,
        since: int = 1,
        before: int | None = None,
        takes: Takes = Takes.WIDE,
        ignores: Collection[str] = (),
    ) -> Callable[[Function], Function]:
        """Register a converter for the operators as they are from opset `since` on.

        With `before`, it is instead for the operators as they were until that opset.
        """
        table, opset = (self.versions, since) if before is None else (self.former, before)

        def decorate(function: Any) -> Any:
            converter = Converter[Value](function, takes, ignores)
            for op_type in op_types:
                table.setdefault(op_type, {})[opset] = converter
            return function

        return decorate
