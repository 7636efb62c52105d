"""Implements `state=`: pairs outputs with inputs, and infers the initial shapes of the states."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import State, StateRequest
from nnopt.abi.quantization import QuantParams
from nnopt.dialects import index, nn
from nnopt.dialects.index import Index, Shape
from nnopt.dialects.nn.encodings import stated_encodings
from nnopt.dialects.nn.signature import Specialization, bind_symbols
from nnopt.dialects.nn.state import check_module_states, declare_states, states_of
from nnopt.dialects.stages import Stage
from nnopt.errors import InputError, UnsupportedError, UsageError
from nnopt.importers.frontend import Declared, Frontend, Imported, InputBindings
from nnopt.names import spelled

_SURE = ("{}.next", "{}_next", "next_{}", "new_{}")
"""An output with such a name feeds the input that it names. Our own exports use the first."""

_OLD = {"past", "in", "input", "init", "initial", "prev", "previous", "old", "0"}
_NEW = {"present", "out", "output", "new", "next", "final", "last", "updated", "n"}
"""Words that tell a state's two ends apart. The rest of their names is the same."""

_MEMORY = re.compile(r"state|cache|hidden|cell|mem|past|present|kv|key|^[hc]\d*$")
"""Names such as `x_in` and `x_out` are paired only if they contain one of these words."""

_GROWING = re.compile(r"past|cache|seq|len|time", re.IGNORECASE)


def chosen_pairs(
    request: StateRequest, inputs: Collection[str], outputs: Collection[str]
) -> dict[str, str]:
    """The input that each output feeds, as the model spells their names."""
    if isinstance(request, str):
        return _usual_pairs(inputs, outputs)
    for side, names, known in (("output", request, outputs), ("input", request.values(), inputs)):
        if absent := [name for name in names if spelled(name, known) not in known]:
            raise InputError(
                f"state maps outputs to inputs, but the model has no {side} '{absent[0]}'; "
                f"its {side}s are {', '.join(map(repr, known))}"
            )
    return {spelled(new, outputs): spelled(old, inputs) for new, old in request.items()}


def _no_pairs(inputs: Collection[str], outputs: Collection[str]) -> InputError:
    return InputError(
        f"no output ({', '.join(outputs)}) is named as the next value of an input "
        f"({', '.join(inputs)}); pair them with state={{'OUTPUT': 'INPUT'}} or --state OUTPUT=INPUT"
    )


def _usual_pairs(inputs: Collection[str], outputs: Collection[str]) -> dict[str, str]:
    """Pair outputs with inputs by the usual naming patterns, leaving ambiguous names out."""
    pairs = {new: old for old in inputs for x in _SURE if (new := x.format(old)) in outputs}
    outputs = [name for name in outputs if name != "last_hidden_state"]  # A transformer's result.
    by_stem: dict[tuple[str, ...], tuple[list[str], list[str]]] = {}
    for side, names, marks in ((0, inputs, _OLD), (1, outputs, _NEW)):
        for name in names:
            words = _words(name)
            if name not in (*pairs, *pairs.values()) and any(map(_MEMORY.search, words)):
                for stem in _stems(words, marks):
                    by_stem.setdefault(stem, ([], []))[side].append(name)
    for _, (olds, news) in sorted(by_stem.items(), key=lambda item: -len(item[0])):
        if len(olds) == len(news) == 1 and news[0] not in pairs and olds[0] not in pairs.values():
            pairs[news[0]] = olds[0]
    return pairs


def _words(name: str) -> list[str]:
    """`past_key_values.0.key` gives past, 0 and key, and `stateN` gives state and n."""
    name = re.sub(r"^serving_default_|:0$|(?<=past)_key_values?|(?<=present)_key_values?", "", name)
    name = re.sub(r"^Y_(?=[hc]$)", "last_", re.sub(r"^([hc])n(?=$|[\W\d_])", r"\1_n", name))
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def _stems(words: list[str], marks: Collection[str]) -> set[tuple[str, ...]]:
    """Return the name itself, and the name without each word that is among `marks`."""
    shorter = ((*words[:n], *words[n + 1 :]) for n, word in enumerate(words) if word in marks)
    return {tuple(words), *shorter}


@dataclass(frozen=True)
class Shapes:
    """A step's inputs and outputs. An output whose shape is unknown is left out."""

    inputs: Mapping[str, Shape]
    outputs: Mapping[str, Shape]

    def tied_sizes(self, pairs: Mapping[str, str]) -> dict[str, Index]:
        """The size that each dynamic axis of the state really has, unless it grows.

        Exporters often leave the state's batch axis unnamed, so that nothing says it is the
        batch of the other inputs.
        """
        others = [shape for name, shape in self.inputs.items() if name not in pairs.values()]
        given = index.symbols(*(size for shape in others for size in shape))
        batch = next((shape[0] for shape in others if shape), 1)
        known = index.symbols(*(size for shape in self.inputs.values() for size in shape))
        tied: dict[str, Index] = {}
        for new, old in pairs.items():
            before, after = self.inputs[old], self.outputs.get(new, ())
            for axis, size in enumerate(before):
                for symbol in index.symbols(size) - given:
                    if axis < len(after) and index.symbols(after[axis]) <= known:
                        steady = _steady_size(after[axis], given, batch)
                    else:
                        steady = batch if _seems_batch(old, before, axis, given) else None
                    tied |= {} if steady is None else {symbol: steady}
        return tied


def _steady_size(after: Index, given: frozenset[str], batch: Index) -> Index | None:
    """The size of an axis that a step turns into `after`, or None if it grows."""
    if isinstance(after, int):
        return after
    symbols = index.symbols(after)
    if any(index.bind_symbols(after, dict.fromkeys(symbols, n)) != n for n in (1, 2, 1009)):
        return None
    return index.symbol(min(symbols & given)) if symbols & given else batch


def _seems_batch(name: str, shape: Shape, axis: int, given: frozenset[str]) -> bool:
    """Guess whether a data-dependent axis is the batch. A tensor has at most one batch axis."""
    label = str(shape[axis])
    if "batch" in label.lower():
        return True
    is_taken = index.symbols(*shape[:axis]) or index.symbols(*shape) & given
    # An unnamed axis is called after its tensor, and even a cache begins with its batch.
    names = f"{name} {label}" if axis else label.replace(name, "")
    return not is_taken and not _GROWING.search(names)


def pair_states(module: ModuleOp, request: StateRequest) -> None:
    """Add to the states of a module. Past the `nn` stage, it must have them already."""
    states = states_of(module)
    pairs = {x.output: x.input for x in states}
    if Stage.of(module) != Stage.NN:
        if not states or not (isinstance(request, str) or request.items() <= pairs.items()):
            raise UsageError("state can be chosen only in the nn stage")
        return
    graph = nn.Graph.of(module)
    added = chosen_pairs(request, graph.inputs, graph.outputs).items()
    encodings = stated_encodings(module)
    for new, old in (pair for pair in added if pair not in pairs.items()):
        encoding = encodings.get(("input", old))
        _check_encodings(old, encoding, new, encodings.get(("output", new)))
        is_byte = nn.type_of(graph.inputs[old]).dtype.itemsize == 1
        states += (State(old, new, encoding.zero_point if encoding and is_byte else 0),)
    if not states:
        raise _no_pairs(graph.inputs, graph.outputs)
    declare_states(module, states)
    check_module_states(module)
    sides = graph.inputs, graph.outputs
    shapes = Shapes(*({name: nn.type_of(x).shape for name, x in side.items()} for side in sides))
    if tied := shapes.tied_sizes({x.output: x.input for x in states}):
        bind_symbols(graph, tied)


@dataclass(frozen=True)
class PairedFrontend(Frontend):
    """A frontend whose modules have the requested state. Its initializers are constants."""

    step: Frontend
    request: StateRequest

    @property
    def fixed(self) -> Specialization:  # type: ignore[override]
        return self.step.fixed

    @property
    def has_loose_shapes(self) -> bool:  # type: ignore[override]
        return self.step.has_loose_shapes

    def inputs(self) -> list[Declared]:
        return [x for x in self.step.inputs() if not x.has_default]

    def outputs(self) -> dict[str, Declared | None]:
        return self.step.outputs()

    def specialize(self, bindings: InputBindings) -> Imported:
        pairs = chosen_pairs(self.request, [x.name for x in self.inputs()], self.outputs())
        imported = self.step.specialize(replace(bindings, states=frozenset(pairs.values())))
        pair_states(imported.module, self.request)
        return imported

    def apart_from(self, source: object) -> Frontend:
        return replace(self, step=self.step.apart_from(source))

    def with_stated_sizes(self) -> Frontend:
        return replace(self, step=self.step.with_stated_sizes())

    def declared_states(self) -> tuple[list[State], dict[str, Index]]:
        """The states and their tied sizes, for a model that no one module serves."""
        inputs, outputs = {x.name: x for x in self.inputs()}, self.outputs()
        if not (pairs := chosen_pairs(self.request, inputs, outputs)):
            raise _no_pairs(inputs, outputs)
        for x in (inputs[name] for name in pairs.values()):
            if x.shape is None or x.is_sequence or x.is_optional:
                raise UnsupportedError(f"the state '{x.name}' must be a tensor of a stated rank")
        declared = {name: x.shape or () for name, x in inputs.items()}
        sizes = self.fixed.symbol_values({k: x for k, x in declared.items() if x})
        shapes = {k: tuple(index.bind_symbols(n, sizes) for n in x) for k, x in declared.items()}
        states = [State(old, new) for new, old in pairs.items()]
        return states, Shapes(shapes, {}).tied_sizes(pairs)


def _check_encodings(
    old: str, before: QuantParams | None, new: str, after: QuantParams | None
) -> None:
    if before and after and (before.scale, before.zero_point) != (after.scale, after.zero_point):
        raise UnsupportedError(
            f"output '{new}' ({after}) cannot feed input '{old}' ({before}) as it is; "
            "convert the model with float inputs and outputs"
        )
