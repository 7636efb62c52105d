"""The frontend for files in upstream MLIR's dialects."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import index
from nnopt.dialects.dtypes import BY_NAME, NAMES, DType
from nnopt.dialects.index import Index
from nnopt.dialects.nn.signature import Specialization
from nnopt.dialects.nn.tracing import stored
from nnopt.errors import InputError, ModelError, UsageError
from nnopt.importers.causes import end_survey, refuse, reporting_every_cause
from nnopt.importers.context import ImportContext
from nnopt.importers.frontend import Declared, Frontend, Imported, InputBindings
from nnopt.importers.inputs import bind_inputs
from nnopt.importers.linalg.advice import advice_on
from nnopt.importers.linalg.attributes import Signature
from nnopt.importers.linalg.scope import CONVERTERS, TERMINATORS, LinalgScope, as_tensor
from nnopt.importers.linalg.tree import Op, SourceFile, Type
from nnopt.names import quoted, spelled

T = TypeVar("T")

_NAME_ATTRIBUTES = ("nn.name", "onnx.name", "iree.abi.name")
_LISTED = 8


@dataclass(frozen=True)
class LinalgFrontend(Frontend):
    file: SourceFile
    function: str | None
    fixed: Specialization
    finish: Callable[[ModuleOp], None]
    """Runs on each module that is imported."""

    @cached_property
    def entry(self) -> Op:
        entry = _entry_function(self.file, self.function and self.function.removeprefix("@"))
        if not isinstance(entry.attributes.get("function_type"), Signature):
            raise ModelError(f"{self.file.name}:{entry.line}: the function has no type")
        return entry

    @property
    def signature(self) -> Signature:
        signature: Signature = self.entry["function_type"]
        return signature

    def inputs(self) -> list[Declared]:
        return self._declared("input", self.signature.inputs, "arg_attrs")

    def outputs(self) -> dict[str, Declared | None]:
        every = [x.name for x in self._declared("output", self.signature.results, "res_attrs")]
        for name in self.fixed.outputs or ():
            if spelled(name, every) not in every:
                raise InputError(f"the model has no output '{name}'; it has {quoted(every)}")
        return dict.fromkeys(self.fixed.outputs or every)

    def apart_from(self, source: object) -> LinalgFrontend:
        return self

    def specialize(self, bindings: InputBindings) -> Imported:
        """A file writes each dynamic size as `?`, so the ones that are equal show only in use."""
        merged: dict[str, Index] = {}
        while True:
            module, found = self._import(bindings, merged)
            if not found:
                self.finish(module)
                return Imported(module, {}, tuple(self.outputs()))
            for name, size in found.items():
                size = index.bind_symbols(size, merged)
                if name not in merged and size != index.symbol(name):
                    merged = {x: index.bind_symbols(n, {name: size}) for x, n in merged.items()}
                    merged[name] = size

    @reporting_every_cause
    def _import(
        self, bindings: InputBindings, merged: Mapping[str, Index]
    ) -> tuple[ModuleOp, dict[str, Index]]:
        _check_ops(self.file, self.entry)
        context, found, declared = ImportContext(), dict[str, Index](), self.inputs()
        scope = LinalgScope(context=context, file=self.file, same_sizes=found)
        sizes = self.fixed.symbol_values({x.name: x.shape or () for x in declared})
        known = {**merged, **sizes}  # A size that the user fixed is never merged.
        declared = [
            replace(x, shape=tuple(index.bind_symbols(n, known) for n in x.shape or ()))
            for x in declared
        ]
        with context.building():
            inputs = bind_inputs(context, declared, Specialization(), bindings)
            args = [
                stored(x.cast(kind.dtype).value)[()] if kind.shape is None else x.cast(kind.dtype)
                for (x,), kind in zip(inputs.values(), self.signature.inputs, strict=True)
            ]
            body, kinds = self.entry.regions[0], self.signature.results
            place = f"{self.file.name}:{self.entry.line}"
            if len(body.args) != len(args):
                raise ModelError(f"{place}: the function's arguments do not match its type")
            values = scope.run(body, args)
            end_survey()
            if not kinds or len(values) != len(kinds):
                raise ModelError(f"{place}: the function must return {len(kinds) or 'its'} results")
            with scope.at(body.ops[-1]):
                pairs = zip(
                    self._declared("output", kinds, "res_attrs"), values, kinds, strict=True
                )
                results = {
                    x.name: as_tensor(scope.conformed(value, kind)).cast(x.dtype)
                    for x, value, kind in pairs
                }
        outputs = {name: results[spelled(name, results)] for name in self.outputs()}
        return context.module(outputs, {}), found

    def _declared(self, stem: str, types: Sequence[Type], key: str) -> list[Declared]:
        found: dict[str, Declared] = {}
        entries = self.entry.attributes.get(key)
        for number, kind in enumerate(types):
            given = _item(entries, number, dict) or {}
            names = (given[x] for x in _NAME_ATTRIBUTES if isinstance(given.get(x), str))
            if (name := next(names, f"{stem}{number}")) in found:
                raise ModelError(
                    f"{self.file.name}:{self.entry.line}: two {stem}s are called '{name}'"
                )
            shape = tuple(
                index.symbol(_item(given.get("nn.dims"), axis, str) or f"{name}_{axis}")
                if size is None
                else size
                for axis, size in enumerate(kind.shape or ())
            )
            found[name] = Declared(name, _with_sign(kind.dtype, given), shape)
        return list(found.values())


def _with_sign(dtype: DType, attributes: Mapping[str, object]) -> DType:
    """Only an attribute can say that an input or output of a signless type is unsigned."""
    unsigned, encoding = BY_NAME.get(f"u{NAMES[dtype]}", dtype), attributes.get("iree.abi.encoding")
    is_encoded = isinstance(encoding, Type) and encoding.dtype == unsigned
    return unsigned if is_encoded or "nn.unsigned" in attributes else dtype


def _item(items: object, position: int, kind: type[T]) -> T | None:
    item = items[position] if isinstance(items, list) and position < len(items) else None
    return item if isinstance(item, kind) else None


def _entry_function(file: SourceFile, wanted: str | None) -> Op:
    defined = {name: op for name, op in file.functions.items() if op.regions and op.regions[0].ops}
    if wanted is not None:
        if wanted not in defined:
            raise UsageError(f"{file.name} has no function '{wanted}'; it has {quoted([*defined])}")
        return defined[wanted]
    called = {str(op.attributes.get("callee")) for x in defined.values() for op in x.walk()}
    roots = [name for name in defined if name not in called] or [*defined]
    public = [name for name in roots if defined[name].attributes.get("sym_visibility") != "private"]
    if not defined:
        raise ModelError(f"{file.name} defines no function")
    if "main" not in defined and len(public or roots) > 1:
        listed = quoted(public or roots)
        raise UsageError(f"{file.name} has the functions {listed}; choose one with --signature")
    return defined["main" if "main" in defined else (public or roots)[0]]


def _check_ops(file: SourceFile, entry: Op) -> None:
    """Raise one error that lists every kind of op without a converter, with its first line."""
    lines: dict[str, int] = {}
    functions = [entry]
    for op in (op for function in functions for op in function.walk()):
        callee = file.functions.get(str(op.attributes.get("callee")))
        functions += [callee] if callee is not None and callee not in functions else []
        if op.name not in CONVERTERS and op.name not in TERMINATORS and op not in functions:
            lines.setdefault(op.name, op.line)
    if lines:
        (first, line), *others = lines.items()
        advice = "; ".join(dict.fromkeys(map(advice_on, lines)))
        more = ", ".join(f"{name} (line {line})" for name, line in others[:_LISTED])
        more = more and f", nor is {more}"
        refuse([f"{file.name}:{line}: {first} is not supported{more}; {advice}"])
