"""Models whose structure depends on what they are given, compiled once for each specialization.

That is so when a rank or an axis comes from an input's value, when an input is a sequence, an
optional or of unknown rank, and when the caller overrides an initializer. The importer says what
it lacks, and only that is fixed: an input that merely carries data never becomes a constant.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import TensorSpec
from nnopt.abi.names import Outputs, respelled
from nnopt.dialects import index, nn
from nnopt.dialects.nn.signature import Specialization, describe_tensor
from nnopt.errors import InputError, UndeterminedError, UnsupportedError
from nnopt.importers.context import MAX_STRUCTURAL_INPUT
from nnopt.importers.frontend import Declared, Form, Frontend, Imported, InputBindings, item_name
from nnopt.importers.state_pairs import PairedFrontend
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import Array, bind_inputs, checked_names, convert
from nnopt.runtime.measurement import Measurement
from nnopt.runtime.state import StatefulModel
from nnopt.support.api_calls import api_call
from nnopt.support.forks import allowing_forks

MAX_VARIANTS = 32
"""A model keeps this many specializations, and drops the least recently used one first."""

Build = Callable[[ModuleOp, Hashable], Model]
"""Makes a model from the module for one specialization, which the key names."""


class _Compiling:
    """Only one caller compiles a new specialization. Known ones never wait for this lock."""

    def __init__(self) -> None:
        self.renew()
        os.register_at_fork(after_in_child=self.renew)  # The holder is not copied into a child.

    def renew(self) -> None:
        self.lock = threading.Lock()


_compiling = _Compiling()


@dataclass
class _Variant:
    program: Model
    outputs: tuple[str, ...]
    lengths: Mapping[str, int | None]
    last_use: int

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Any]:
        results = self.program.run(tensors)

        def gather(name: str) -> Array | list[Array] | None:
            if name not in self.lengths:
                return np.asarray(results[name])
            length = self.lengths[name]
            return None if length is None else [results[item_name(name, n)] for n in range(length)]

        return Outputs((name, gather(name)) for name in self.outputs)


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
        self._variants: dict[Hashable, _Variant] = {}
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
            usual: dict[str, Form] = {spec.name: "declared" for spec in self.inputs}
            program = self._add(_key(InputBindings(usual)), first).program
            self.outputs = self.outputs if first.lengths else program.outputs

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        variant, tensors = self._choose(inputs)
        return variant.run(tensors)

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        variant, tensors = self._choose(inputs)
        return variant.program.measure(tensors)

    def _choose(self, inputs: Mapping[str, object]) -> tuple[_Variant, dict[str, Array]]:
        """Give the variant for a call, compiled if need be, and the tensors that it takes."""
        values = self._convert(inputs)
        variant = self._variants.get(_key(self._bindings(values)))
        if variant is None:
            with allowing_forks(), _compiling.lock, api_call():  # Its holder may wait for a fork.
                variant = self._compile(values)
        variant.last_use = next(self._clock)
        self.kernels, self.manifest = variant.program.kernels, variant.program.manifest
        tensors = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        for name, value in values.items():
            if isinstance(value, list):
                tensors.update({item_name(name, n): item for n, item in enumerate(value)})
        if missing := [x.name for x in variant.program.inputs if x.name not in tensors]:
            raise UnsupportedError(
                f"a model that keeps state, as this one does in '{missing[0]}', must have one "
                f"structure for all its inputs: {self.why_specialized}"
            )
        return variant, {spec.name: tensors[spec.name] for spec in variant.program.inputs}

    def _convert(self, inputs: Mapping[str, object]) -> dict[str, Array | list[Array] | None]:
        declared = self._declared
        required = [name for name, x in declared.items() if not x.has_default and not x.is_optional]
        inputs = checked_names(inputs, required, list(declared))
        values: dict[str, Array | list[Array] | None] = {}
        for name, x in declared.items():
            given, spec = inputs.get(name), _describe(x)
            if given is None and x.is_optional:
                values[name] = None
            elif x.is_sequence:
                if not isinstance(given, Sequence):
                    raise InputError(f"input '{name}' takes a list of arrays")
                values[name] = [convert(spec, item) for item in given]
            elif name in inputs:
                values[name] = convert(spec, given)
        ranked = {
            name: v
            for name, v in values.items()
            if isinstance(v, np.ndarray) and declared[name].shape is not None
        }
        bind_inputs([_describe(declared[name]) for name in ranked], ranked)
        return values

    def _compile(self, values: Mapping[str, Array | list[Array] | None]) -> _Variant:
        while True:
            bindings = self._bindings(values)
            if (key := _key(bindings)) in self._variants:
                return self._variants[key]
            try:
                return self._add(key, self._frontend.specialize(bindings))
            except UndeterminedError as lack:
                if not lack.inputs <= self._constants and lack.inputs <= values.keys():
                    self._constants |= lack.inputs
                elif not self._fixes_shapes:
                    self._fixes_shapes = True
                else:
                    raise UnsupportedError(str(lack)) from None

    def _bindings(self, values: Mapping[str, Array | list[Array] | None]) -> InputBindings:
        forms: dict[str, Form] = {}
        constants: dict[str, Array] = {}
        for name, value in values.items():
            declared = self._declared[name]
            if value is None:
                forms[name] = "absent"
            elif isinstance(value, list):
                shapes = {item_name(name, n): item.shape for n, item in enumerate(value)}
                dynamic = map(declared.item_shape, shapes, shapes.values())
                forms[name] = tuple(shapes.values() if self._fixes_shapes else dynamic)
            else:
                exact = self._fixes_shapes or declared.shape is None
                forms[name] = (value.shape,) if exact else "declared"
                if name in self._constants:
                    if value.size > MAX_STRUCTURAL_INPUT:
                        raise UnsupportedError(
                            f"the model's structure depends on the data in '{name}', "
                            f"which has over {MAX_STRUCTURAL_INPUT} elements"
                        )
                    constants[name] = value.copy()
        return InputBindings(forms, constants)

    def _add(self, key: Hashable, imported: Imported) -> _Variant:
        program = self._build(imported.module, key)
        variant = _Variant(program, imported.outputs, imported.lengths, next(self._clock))
        if len(self._variants) == MAX_VARIANTS:
            del self._variants[min(self._variants, key=lambda old: self._variants[old].last_use)]
        self._variants[key], self.kernels = variant, program.kernels
        self.manifest = program.manifest
        return variant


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
    return describe_tensor(declared.name, nn.TensorType.of(declared.dtype, declared.shape or ()))


def _describe_output(name: str, declared: Declared | None) -> TensorSpec:
    """Where the model says nothing of an output, its dtype is `object`."""
    return _describe(declared) if declared else TensorSpec(name, (), np.dtype(object))
