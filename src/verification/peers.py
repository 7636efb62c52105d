"""Results from outside nnopt, and finding the node that the importer reads differently."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from xdsl.ir import Operation, SSAValue

from nnopt.abi import FIRST_RUN
from nnopt.abi.quantization import TFLITE_MICRO
from nnopt.dialects import index, nn
from nnopt.dialects.debug_info import provenance
from nnopt.dialects.dtypes import Array
from nnopt.dialects.nn.graph import symbols_used
from nnopt.dialects.nn.rounding import Leeway
from nnopt.errors import Error, UnsupportedError, UsageError
from nnopt.importers.frontend import item_name, packed_names
from nnopt.options import Fixed
from nnopt.runtime.state import Feedback
from nnopt.sources.resolved import ResolvedSource
from nnopt.sources.sniff import Format
from nnopt.targets.signatures import input_specs
from nnopt.verification import PEERS
from nnopt.verification.blame import Fault
from nnopt.verification.cases import Arrays, Recording
from nnopt.verification.expectation import Difference, Expectation, first_of
from nnopt.verification.frames import Frames
from nnopt.verification.isolation import in_child
from nnopt.verification.litert_peer import Summary, is_for_litert, litert_runner, summary_of
from nnopt.verification.onnxruntime_peer import onnxruntime_results
from nnopt.verification.reading import Subject, read_subject
from nnopt.verification.shrinking import Finding
from nnopt.verification.tflite_micro_peer import tflite_micro_runner

if TYPE_CHECKING:
    from onnx import ModelProto

    from nnopt.importers.tensorflow.sources import Frozen

_TENSORFLOW = (Format.GRAPH_DEF, Format.SAVED_MODEL, Format.KERAS, Format.TF_FUNCTION)


class Peer(ABC):
    @abstractmethod
    def run(self, subject: Subject) -> dict[str, Array]:
        """Returns the peer's values for the subject's outputs, or for some of them."""

    def run_frames(self, subject: Subject, frames: Frames) -> dict[str, Array]:
        """Returns the peer's values in each frame, feeding it its own state."""

        def step(inputs: Arrays) -> Arrays:
            case, given = replace(subject.case, inputs=inputs), {**subject.given, **inputs}
            return self.run(replace(subject, case=case, given=given))

        return frames.run(step) if len(frames.inputs) > 1 else self.run(subject)

    @property
    def keeps_state(self) -> bool:
        """Tells whether the peer finds state in the model, whatever our importer found."""
        return False

    def tensors_of(self, nodes: Sequence[str]) -> dict[str, str]:
        """Maps the tensors of these nodes that the peer can show, in order, to their nodes."""
        return {}


@dataclass(frozen=True)
class _Given(Peer):
    outputs: Mapping[str, Any]

    def run(self, subject: Subject) -> dict[str, Array]:
        known, expected = list(subject.case.graph.outputs), subject.as_numbers(self.outputs)
        if not expected or not expected.keys() <= set(known):
            raise UsageError(f"the expected arrays are {[*expected]}, but the outputs {known}")
        return {name: np.asarray(value) for name, value in expected.items()}

    def run_frames(self, subject: Subject, frames: Frames) -> dict[str, Array]:
        return self.run(subject)


@dataclass(frozen=True)
class _Onnxruntime(Peer):
    model: ModelProto | None
    """This is None for a model in another format, which is exported to ONNX first."""
    folder: Path | None = None

    def run(self, subject: Subject) -> dict[str, Array]:
        from nnopt.exporters.onnx import export_model

        case = subject.case
        if self.model is None:
            names = list(case.graph.outputs)
            results = onnxruntime_results(export_model(case.module), None, case.inputs, names)
            return _flat(subject, names, results)
        results = onnxruntime_results(self.model, self.folder, subject.given, subject.outputs)
        numbers = subject.as_numbers(dict(zip(subject.outputs, results, strict=True)))
        return _flat(subject, subject.outputs, list(numbers.values()))

    def tensors_of(self, nodes: Sequence[str]) -> dict[str, str]:
        made = self.model.graph.node if self.model is not None else ()
        return {x: node.name for node in made if node.name in nodes for x in node.output if x}


def _named(model: ModelProto) -> ModelProto:
    """Copies a model with the importer's node names, as onnxruntime refuses duplicates."""
    from nnopt.importers.onnx.structure import NodeNames

    named, names = copy.copy(model), NodeNames()
    for node in named.graph.node:
        node.name = names.of(node)
    return named


@dataclass(frozen=True)
class _TensorFlow(Peer):
    frozen: Frozen

    def run(self, subject: Subject) -> dict[str, Array]:
        from nnopt.importers.tensorflow.sources.session import session_runner

        runner = session_runner(self.frozen, 1, subject.given, subject.outputs)
        return _flat(subject, subject.outputs, runner())

    def tensors_of(self, nodes: Sequence[str]) -> dict[str, str]:
        present = {node.name for node in self.frozen.graph.node}
        return {f"{name}:0": name for name in nodes if name in present}


@dataclass(frozen=True)
class _LiteRT(Peer):
    file: Summary

    def runner(self, subject: Subject, names: Sequence[str]) -> Callable[[Arrays], list[Array]]:
        return litert_runner(subject.source, subject.fixed.signature, subject.given, names)

    def run(self, subject: Subject) -> dict[str, Array]:
        return self.run_frames(subject, subject.frames)

    def run_frames(self, subject: Subject, frames: Frames) -> dict[str, Array]:
        """The runtime holds the file's own variables itself, and shows none of them."""
        inside = [x for x in frames.feedback.states if x.input not in self.file.inputs]
        hidden = {name for x in inside for name in (x.input, x.output)}
        names = [name for name in subject.outputs if name not in hidden]
        runner = self.runner(subject, names)
        specs = [x for x in input_specs(subject.case.module) if x.name not in hidden]
        feedback = Feedback([x for x in frames.feedback.states if x not in inside], specs)
        steps = replace(frames, feedback=feedback)
        return steps.run(lambda inputs: _flat(subject, names, runner({**subject.given, **inputs})))

    @property
    def keeps_state(self) -> bool:
        return self.file.has_variables

    def tensors_of(self, nodes: Sequence[str]) -> dict[str, str]:
        """A node has the name of its first output."""
        return {name: name for name in nodes if name in self.file.computed}


class _TFLiteMicro(_LiteRT):
    def runner(self, subject: Subject, names: Sequence[str]) -> Callable[[Arrays], list[Array]]:
        return tflite_micro_runner(subject.source, subject.fixed.signature, names)

    def run_frames(self, subject: Subject, frames: Frames) -> dict[str, Array]:
        """TFLite Micro aborts its process on a model that fails one of its checks."""
        run = partial(super().run_frames, subject, frames)
        return dict(in_child(run, UnsupportedError, "TFLite Micro"))


def find_peer(
    against: str | Mapping[str, Any], source: ResolvedSource, fixed: Fixed
) -> Peer | None:
    """Returns the peer that `against` names, or None for the reference evaluator."""
    if isinstance(against, Mapping):
        return _Given(against)
    if against not in PEERS:
        raise UsageError(f"cannot verify against {against!r}; choose from {', '.join(PEERS)}")
    if against == TFLITE_MICRO:
        return _TFLiteMicro(summary_of(source, fixed.signature))
    if is_for_litert(against, source):
        return _LiteRT(summary_of(source, fixed.signature))
    if against == "tensorflow":
        if source.format not in _TENSORFLOW:
            raise UsageError("--against tensorflow needs a TensorFlow or Keras model")
        from nnopt.importers.tensorflow.sources import freeze

        return _TensorFlow(freeze(source, fixed.signature, fixed.outputs))
    if against == "onnxruntime":
        if source.format != Format.ONNX:
            return _Onnxruntime(None)
        from nnopt.importers.onnx.reading import read_model

        path = source.path
        model = read_model(path) if path else cast("ModelProto", source.given)
        return _Onnxruntime(_named(model), path.parent if path else None)
    return None


def _flat(subject: Subject, names: Sequence[str], values: Sequence[Any]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for name, value in zip(names, values, strict=True):
        flat, shapes = packed_names(name)
        if isinstance(value, list) and flat in (outputs := subject.case.graph.outputs):
            dtype, rank = nn.type_of(outputs[flat]).dtype, nn.type_of(outputs[shapes]).shape[1]
            arrays[flat] = np.concatenate([np.empty(0, dtype), *map(np.ravel, value)])
            listed = np.array([item.shape for item in value], np.int64)
            arrays[shapes] = listed.reshape(len(value), index.static_size(rank))
        elif isinstance(value, list):
            arrays.update({item_name(name, n): item for n, item in enumerate(value)})
        elif value is not None:
            arrays[name] = np.asarray(value)
    return arrays


def random_outputs(graph: nn.Graph) -> list[str]:
    """Lists the outputs that depend on random numbers, which no two runtimes draw alike."""
    tainted: set[SSAValue] = set()
    symbols = set(FIRST_RUN)

    def is_random(op: Operation) -> bool:
        return not (tainted.isdisjoint(op.operands) and symbols.isdisjoint(symbols_used(op)))

    for op in graph.block.ops:
        if any(map(is_random, op.walk())):
            tainted.update(op.results)
            symbols |= nn.symbols_bound_in(op)
    return [name for name, value in graph.outputs.items() if value in tainted]


def blame_importer(subject: Subject, peer: Peer, seen: Difference) -> Fault:
    """Finds the first node at which the reference evaluator departs from the peer."""
    try:
        narrowed = _first_wrong_node(subject, peer)
    except Error:  # Not every tensor can be an output, in either of the two.
        narrowed = None
    whole = Finding(subject.case, None, seen)
    return narrowed or Fault("importer", "import", whole, expected=dict(peer.run(subject)))


def _first_wrong_node(subject: Subject, peer: Peer) -> Fault | None:
    tensors = peer.tensors_of(provenance.sources(*subject.case.graph.block.walk()))
    if not tensors:
        return None
    fixed = replace(subject.fixed, outputs=tuple(tensors))
    fed = {state.input for state in subject.frames.feedback.states}
    given = {name: x for name, x in subject.given.items() if name not in fed}
    probed = read_subject(subject.source, fixed, lambda specs: given)
    case, theirs = replace(probed.case, stepwise=True), peer.run(probed)
    for name in random_outputs(case.graph):
        theirs.pop(name, None)
    expectation = Expectation(case, Leeway(foreign=True), theirs)
    differences = expectation.differences(expectation.outputs, theirs)
    if not differences:
        return None
    first = first_of(differences, tensors)
    value, recording = case.graph.outputs[first.output], Recording.of(case)
    if not isinstance(value.owner, Operation):
        return None
    node = tensors.get(first.output)
    steps = recording.steps(case.graph.block)
    cut = recording.cut([op for op in steps if op is value.owner or node in provenance.sources(op)])
    name = next(name for name, origin in cut.origins.items() if origin is value)
    finding = Finding(cut.case, value.owner, first)
    return Fault("importer", "import", finding, expected={name: theirs[first.output]})
