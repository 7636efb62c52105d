"""Models whose structure depends on what they are given, compiled once for each specialization.

That is so when a rank or an axis comes from an input's value, when an input is a sequence, an
optional or of unknown rank, and when the caller overrides an initializer. The importer says what
it lacks, and only that is fixed: an input that merely carries data never becomes a constant.
A specialization is also made for a call that has looser shapes than the declared ones, or for which
an assumption of the importer is wrong.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import TensorSpec, Unread
from nnopt.abi.assumptions import claim_in
from nnopt.compilation.loosening import LoosenedShapes, symbol_sizes
from nnopt.dialects import index, nn
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.signature import Specialization, describe_tensor
from nnopt.errors import InputError, ModelError, UndeterminedError, UnsupportedError
from nnopt.importers.assumptions import Evidence, Guards
from nnopt.importers.context import MAX_STRUCTURAL_INPUT
from nnopt.importers.frontend import (
    Declared,
    Form,
    Frontend,
    Imported,
    InputBindings,
    Length,
    item_name,
    packed_names,
)
from nnopt.importers.state_pairs import PairedFrontend
from nnopt.names import Outputs, respelled
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import (
    Array,
    LooseShapeError,
    OtherSizeError,
    checked_names,
    convert,
    fits,
    match_shape,
)
from nnopt.runtime.measurement import Measurement
from nnopt.runtime.state import StatefulModel
from nnopt.support.api_calls import api_call
from nnopt.support.forks import allowing_forks

MAX_VARIANTS = 32
"""A model keeps this many specializations, and drops the least recently used one first."""

Build = Callable[[ModuleOp, Hashable], Model]
"""Makes a model from the module for one specialization, which the key names."""

Values = Mapping[str, Array | list[Array] | None]
Result = TypeVar("Result")


class _Compiling:
    """Only one caller compiles a new specialization. Known ones never wait for this lock."""

    def __init__(self) -> None:
        self.renew()
        os.register_at_fork(after_in_child=self.renew)  # The holder is not copied into a child.

    def renew(self) -> None:
        self.lock = threading.Lock()


_compiling = _Compiling()


@dataclass(eq=False)
class _Variant(Model):
    """One specialization. It gathers the tensors of each sequence among the outputs."""

    program: Model
    key: Hashable
    guards: Guards
    names: tuple[str, ...]
    lengths: Mapping[str, Length]
    last_use: int

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        return self.program.measure(inputs)

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        return self.run_reusing(inputs, {})

    def run_reusing(
        self, inputs: Mapping[str, object], buffers: Mapping[str, Any]
    ) -> dict[str, Any]:
        results = self.program.run_reusing(inputs, buffers)

        def gather(name: str) -> Array | list[Array] | None:
            if name not in self.lengths:
                result = results[name]  # A ZipMap gives a list.
                return result if isinstance(result, list) else np.asarray(result)
            if (length := self.lengths[name]) == "packed":
                return _unpacked(*(results[x] for x in packed_names(name)))
            return None if length is None else [results[item_name(name, n)] for n in range(length)]

        return Outputs((name, gather(name)) for name in self.names)


def _unpacked(values: Array, shapes: Array) -> list[Array]:
    ends = list(itertools.accumulate(map(math.prod, shapes.tolist())))
    spans = zip([0, *ends], ends, shapes.tolist(), strict=False)
    return [values[start:end].reshape(shape) for start, end, shape in spans]


class VariantModel(Model):
    """Specializes on its calls. `kernels` are those of the specialization that ran last."""

    def __init__(
        self,
        frontend: Frontend,
        build: Build,
        threads: int,
        first: Imported | UndeterminedError | None,
    ) -> None:
        self._frontend, self._build = frontend, build
        self._declared = _with_fixed_sizes(frontend.inputs(), frontend.fixed)
        self._symbols = index.symbols(*(n for x in self._declared.values() for n in x.shape or ()))
        self._specs = {name: _describe(x) for name, x in self._declared.items()}
        self._variants: list[_Variant] = []
        self._latest: tuple[object, _Variant | None] = None, None
        """The last call's shapes and its variant. Testing guards takes longer than a small run."""
        self._loosened = LoosenedShapes()
        self._clock = itertools.count()
        self._constants: frozenset[str] = frozenset()
        self._fixes_shapes = False
        self.threads, self.kernels = threads, ()
        self.inputs = tuple(_describe(x) for x in self._declared.values() if not x.has_default)
        self.outputs = tuple(itertools.starmap(_describe_output, frontend.outputs().items()))
        if isinstance(first, UndeterminedError):
            self._constants, self.why_specialized = first.inputs, str(first)
        elif first is not None:
            if first.lengths:
                self.why_specialized = f"output '{min(first.lengths)}' is a sequence or an optional"
            elif claims := Guards.of(first.module).claims:
                self.why_specialized = f"a call may break the assumption that {min(claims)}"
            usual: dict[str, Form] = {spec.name: "declared" for spec in self.inputs}
            program = self._add(_key(InputBindings(usual)), first).program
            self.outputs = self.outputs if first.lengths else program.outputs

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        return self.serve(inputs, lambda model, given: model.run(given))

    def run_reusing(
        self, inputs: Mapping[str, object], buffers: Mapping[str, Any]
    ) -> dict[str, Any]:
        return self.serve(inputs, lambda model, given: model.run_reusing(given, buffers))

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        return self.serve(inputs, lambda model, given: model.measure(given))

    def serve(
        self,
        inputs: Mapping[str, object],
        call: Callable[[Model, Mapping[str, object]], Result],
        refuted_claim: str | None = None,
    ) -> Result:
        """Call one variant after another, until one's guards hold."""
        values, mismatch = self._convert(inputs)
        refuted = frozenset(filter(None, [refuted_claim]))
        while True:
            try:
                return call(*self._choose(values, refuted))
            except (InputError, ModelError) as error:
                if (claim := claim_in(str(error))) is not None and claim not in refuted:
                    refuted |= {claim}
                elif mismatch is not None:
                    raise InputError(f"{mismatch}; with those shapes, {error}") from None
                else:
                    raise

    def _choose(self, values: Values, refuted: frozenset[str]) -> tuple[_Variant, dict[str, Array]]:
        """Give the variant for a call, compiled if need be, and the tensors that it takes."""
        tensors, (last_call, variant) = _tensors_in(values), self._latest
        shapes = [(name, x.shape) for name, x in tensors.items()]
        constants = {name: tensors[name].tobytes() for name in self._constants if name in tensors}
        absent = [name for name, value in values.items() if value is None]
        if (call := (shapes, constants, absent, refuted)) != last_call:
            variant = self._find(self._bindings(values, refuted))
        if variant is None:
            with allowing_forks(), _compiling.lock, api_call():  # Its holder may wait for a fork.
                variant = self._compile(values, refuted)
        self._latest, variant.last_use = (call, variant), next(self._clock)
        self.kernels, self.manifest = variant.program.kernels, variant.program.manifest
        if missing := [x.name for x in variant.program.inputs if x.name not in tensors]:
            raise UnsupportedError(
                f"a model that keeps state, as this one does in '{missing[0]}', must have one "
                f"structure for all its inputs: {self.why_specialized}"
            )
        return variant, {spec.name: tensors[spec.name] for spec in variant.program.inputs}

    def _find(self, bindings: InputBindings) -> _Variant | None:
        key = _key(bindings)
        fitting = (x for x in self._variants if x.key == key and x.guards.allow(bindings.evidence))
        return max(fitting, key=lambda variant: variant.last_use, default=None)

    def _convert(self, inputs: Mapping[str, object]) -> tuple[Values, str | None]:
        """Return the inputs as arrays, and how their shapes are looser than the declared ones."""
        declared, mismatch, sizes = self._declared, None, dict[str, int]()
        required = [name for name, x in declared.items() if not x.has_default and not x.is_optional]
        inputs = checked_names(inputs, required, list(declared))
        values: dict[str, Array | list[Array] | None] = {}
        for name, x in declared.items():
            given, spec = inputs.get(name), self._specs[name]
            if given is None and x.is_optional:
                values[name] = None
            elif x.is_sequence:
                if not isinstance(given, Sequence):
                    raise InputError(f"input '{name}' takes a list of arrays")
                values[name] = [convert(spec, item) for item in given]
            elif name in inputs:
                array = values[name] = convert(spec, given)
                try:
                    if x.shape is not None:
                        match_shape(spec, array.shape, sizes)
                except (LooseShapeError, OtherSizeError) as error:
                    is_resized, frontend = isinstance(error, OtherSizeError), self._frontend
                    if not (frontend.can_resize(name) if is_resized else frontend.has_loose_shapes):
                        raise
                    mismatch = mismatch or str(error)
        return values, mismatch

    def _compile(self, values: Values, refuted: frozenset[str]) -> _Variant:
        while True:
            bindings = self._bindings(values, refuted)
            if (variant := self._find(bindings)) is not None:
                return variant
            try:
                return self._add(_key(bindings), self._frontend.imported(bindings))
            except UndeterminedError as lack:
                if not lack.inputs <= self._constants and lack.inputs <= values.keys():
                    self._constants |= lack.inputs
                elif not self._fixes_shapes:
                    self._fixes_shapes = True
                else:
                    raise UnsupportedError(str(lack)) from None

    def _bindings(self, values: Values, refuted: frozenset[str]) -> InputBindings:
        actual = {name: x.shape for name, x in _tensors_in(values).items()}
        shapes = actual if self._fixes_shapes else self._shapes(values, actual)
        forms: dict[str, Form] = {}
        constants: dict[str, Array] = {}
        for name, value in values.items():
            if value is None:
                forms[name] = "absent"
            elif isinstance(value, list):
                forms[name] = tuple(shapes[item_name(name, n)] for n in range(len(value)))
            else:
                is_declared = shapes[name] == self._declared[name].shape
                forms[name] = "declared" if is_declared else (shapes[name],)
                if name in self._constants:
                    if value.size > MAX_STRUCTURAL_INPUT:
                        raise UnsupportedError(
                            f"the model's structure depends on the data in '{name}', "
                            f"which has over {MAX_STRUCTURAL_INPUT} elements"
                        )
                    constants[name] = value.copy()
        return InputBindings(forms, constants, Evidence(symbol_sizes(shapes, actual), refuted))

    def _shapes(self, values: Values, actual: Mapping[str, tuple[int, ...]]) -> Mapping[str, Shape]:
        """Give the shape to compile for, of each tensor and of each item of a sequence."""
        declared: dict[str, Shape] = {}
        others: dict[str, Shape] = {}
        for name, value in values.items():
            x = self._declared[name]
            if isinstance(value, list):
                items = (item_name(name, n) for n in range(len(value)))
                others.update({item: x.item_shape(item, actual[item]) for item in items})
            elif value is not None and x.shape is not None and fits(self._specs[name], value.shape):
                declared[name] = x.shape
            elif value is not None:
                others[name] = self._loosened.of_undeclared(name, value.shape, self._symbols)
        return {**self._loosened.with_names_split(declared, actual), **others}

    def _add(self, key: Hashable, imported: Imported) -> _Variant:
        guards = Guards.of(imported.module)
        program = self._build(imported.module, (key, guards.zeros, *sorted(guards.claims)))
        variant = _Variant(
            program, key, guards, imported.outputs, imported.lengths, next(self._clock)
        )
        recent = sorted(self._variants, key=lambda old: old.last_use, reverse=True)
        self._variants = [variant, *recent[: MAX_VARIANTS - 1]]  # Other threads read the old list.
        self.kernels, self.manifest = program.kernels, program.manifest
        return variant


def _tensors_in(values: Values) -> dict[str, Array]:
    tensors = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    for name, value in values.items():
        if isinstance(value, list):
            tensors.update({item_name(name, n): item for n, item in enumerate(value)})
    return tensors


def specializing_model(
    frontend: Frontend, build: Build, threads: int, first: Imported | UndeterminedError
) -> Model:
    """Make a model that specializes on its calls, and keeps the state that was asked for."""
    if not isinstance(frontend, PairedFrontend):
        return VariantModel(frontend, build, threads, first)
    step = VariantModel(frontend.step, build, threads, frontend.step.try_plain_import())
    states, tied = frontend.declared_states()

    def retied(spec: TensorSpec) -> TensorSpec:
        sizes = (tied.get(n, index.symbol(n)) if isinstance(n, str) else n for n in spec.shape)
        return describe_tensor(spec.name, nn.TensorType.of(spec.dtype, sizes))

    step.inputs = tuple(map(retied, step.inputs))
    return StatefulModel(step, states)


def _key(bindings: InputBindings) -> Hashable:
    constants = ((name, value.shape, value.tobytes()) for name, value in bindings.constants.items())
    return (*bindings.forms.items(), *constants)


def _with_fixed_sizes(inputs: Sequence[Declared], fixed: Specialization) -> dict[str, Declared]:
    given = respelled(fixed.shapes, [x.name for x in inputs])
    shapes = {x.name: x.shape for x in inputs if x.shape is not None}
    shapes = {**{name: tuple(shape) for name, shape in given.items()}, **shapes}
    sizes = fixed.symbol_values(shapes)
    bound = {
        name: tuple(index.bind_symbols(n, sizes) for n in shape) for name, shape in shapes.items()
    }
    return {x.name: replace(x, shape=bound.get(x.name)) for x in inputs}


def _describe(declared: Declared) -> TensorSpec:
    spec = describe_tensor(declared.name, nn.TensorType.of(declared.dtype, declared.shape or ()))
    return replace(spec, unread=Unread()) if declared.refusal else spec


def _describe_output(name: str, declared: Declared | None) -> TensorSpec:
    """Where the model says nothing of an output, its dtype is `object`."""
    return _describe(declared) if declared else TensorSpec(name, (), np.dtype(object))
