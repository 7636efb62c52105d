"""Verification from end to end: compile, run, compare and, on a mismatch, find the cause."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from nnopt.artifacts.artifact import read_build
from nnopt.cache.entries import ModelCache
from nnopt.compilation import load_compiled
from nnopt.compilation.codegen import make_program
from nnopt.compilation.readers import specialized
from nnopt.compilation.steps import Steps
from nnopt.dialects import nn
from nnopt.dialects.nn.products import ProductOp
from nnopt.dialects.nn.rounding import Leeway
from nnopt.dialects.nn.signature import Specialization
from nnopt.dialects.nn.state import declare_states
from nnopt.dialects.stages import Stage, StagePass
from nnopt.errors import UnsupportedError, UsageError
from nnopt.machine import GpuMachine
from nnopt.options import Options
from nnopt.reports.description import Plain
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import bind_inputs
from nnopt.runtime.labels import LabelledModel
from nnopt.runtime.state import StatefulModel
from nnopt.sources.resolved import ResolvedSource
from nnopt.support.garbage_collection import collector_paused
from nnopt.support.progress import Progress, progress_display
from nnopt.targets.boards.target import runnable
from nnopt.verification.blame import Fault, blame, blame_lowering
from nnopt.verification.cases import Arrays, Case, exposed
from nnopt.verification.compiler import Compiler
from nnopt.verification.expectation import Difference, Expectation, attempt, unchecked
from nnopt.verification.frames import FRAMES, in_frame
from nnopt.verification.isolation import run_isolated
from nnopt.verification.peers import Peer, blame_importer, find_peer, random_outputs
from nnopt.verification.reading import ChooseInputs, Subject, read_subject
from nnopt.verification.reproducer import write_reproducer
from nnopt.verification.tflite_micro_peer import fixed_like_peer
from nnopt.verification.verdict import describe_fault, describe_outputs

_FLIPPED_VALUES = (
    "rounding flips quantized values in this model, so its outputs can be compared only loosely; "
    "every kernel is right on the inputs that it really got"
)
_TIPPING = "rounding decides {1:.3g}% of the results of node '{0}', so runtimes may differ after it"
_NAMED_NODES = 3
_FEW_FRAMES = "only {} of {} frames ran: inputs like the first do not suit the state after that"
_NOT_THE_STORED_CODE = (
    "the file's own code is not for this machine or these options, "
    "so what was checked is code compiled again from its IR"
)


@dataclass(frozen=True)
class _CompiledCase:
    case: Case
    optimized: ModuleOp
    model: Model
    """One step, which takes and gives the state."""


def verify_model(
    source: ResolvedSource,
    options: Options,
    choose: ChooseInputs,
    against: str | Mapping[str, Any],
    folder: Path | None,
) -> Plain:
    """Returns the result that `nnopt.verify` documents."""
    fixed = fixed_like_peer(against, source, options.fixed)
    options = replace(options, target=runnable(options.target), fixed=fixed)
    options.target.check_runs_here()
    with progress_display() as progress:
        progress("load")
        peer = find_peer(against, source, options.fixed)
        subject = read_subject(source, options.fixed, choose, options.has_heap)
        check = _Verification(subject, options, peer, progress)
        fault = check.run()
    result: Plain = {
        "ok": not check.wrong,
        "against": against if isinstance(against, str) else "the given outputs",
        "outputs": describe_outputs(check.got, check.wanted, check.wrong),
        "notes": check.notes,
        **dict.fromkeys(("stage", "pass", "kernel", "nodes", "problem", "reproducer")),
    }
    if fault is not None:
        result |= describe_fault(fault, check.build.optimized, check.build.model.kernels)
        result["reproducer"] = write_reproducer(fault, folder, options.target)
    return result


class _Verification:
    build: _CompiledCase
    got: Arrays
    wanted: Arrays
    wrong: Sequence[Difference]

    def __init__(self, subject: Subject, options: Options, peer: Peer | None, progress: Progress):
        self._subject, self._options, self._peer, self._progress = subject, options, peer, progress
        self._steps = Steps(options, ModelCache(subject.source, options))
        self._compiler = Compiler(replace(self._steps.pipeline, observers=()))
        self.notes: list[str] = []
        self._frames = subject.frames
        if subject.frames.feedback.states or (peer and peer.keeps_state):
            self._frames = subject.frames.extended(subject.case)
            if (count := len(self._frames.inputs)) < FRAMES:
                self.notes.append(_FEW_FRAMES.format(count, FRAMES))

    def run(self) -> Fault | None:
        expectation = None
        for build in self._builds():
            self.build = build
            case, optimized = self.build.case, self.build.optimized
            leeway = Leeway.of(optimized, self._compiler.graph_steps, self._peer is not None)
            if isinstance(machine := self._options.target.machine, GpuMachine):
                leeway = replace(leeway, tf32=machine.tf32)
            self._progress("compare")
            if expectation is None or leeway != expectation.leeway:
                expectation = Expectation(case, leeway, frames=self._frames)
                self.wanted = self._wanted(expectation)
            got = attempt(partial(self._frames.run, partial(run_isolated, build.model)))
            if isinstance(got, Difference):
                self.got, self.wrong = {}, [got]
            else:
                self.got, self.wrong = got, expectation.differences(got, self.wanted)
            if self.wrong:
                self._progress("find the cause")
                return self._blame(expectation)
        assert expectation is not None
        self._name_tipping_nodes(expectation)
        return self._check_integer_layers()

    def _name_tipping_nodes(self, expectation: Expectation) -> None:
        if any(unchecked(self.got[name], array) for name, array in self.wanted.items()):
            nodes = list(expectation.tipping_nodes().items())[:_NAMED_NODES]
            self.notes += [_TIPPING.format(name, 100 * share) for name, share in nodes]

    def _builds(self) -> Iterator[_CompiledCase]:
        """Builds with dynamic shapes, as `compile` does, then with fixed ones, as `run` does."""
        case, source = self._subject.case, self._subject.source
        if source.is_artifact:
            if read_build(source.given).serves(self._options):
                model = load_compiled(source)
                step = model.step if isinstance(model, StatefulModel) else model
                step = step.program if isinstance(step, LabelledModel) else step
                yield _CompiledCase(case, case.module, step)
                return
            self.notes.append(_NOT_THE_STORED_CODE)
        specs = self._frames.feedback.inputs
        first, *later = (bind_inputs(specs, frame)[1] for frame in self._frames.inputs)
        sizes = {name: n for name, n in first.items() if all(x[name] == n for x in later)}
        if not sizes:
            yield self._build(case, {})
            return
        try:
            general = self._build(case, {})
        except (UnsupportedError, UsageError):  # The target may take only fixed sizes.
            pass
        else:
            yield general
        yield self._build(
            case.on(specialized(case.module.clone(), Specialization(dims=sizes))), sizes
        )

    def _build(self, case: Case, sizes: Mapping[str, int]) -> _CompiledCase:
        """The cache gives only the schedules that were found by tuning, and never code."""
        options, module, graphs = self._options, case.module.clone(), list[ModuleOp]()

        @contextmanager
        def keep_graph(step: StagePass, before: ModuleOp) -> Iterator[None]:
            if step.converts and step.stage == Stage.NN:
                graphs.append(before.clone())
                nn.Graph.of(graphs[0]).dce()
                declare_states(before, self._frames.feedback.states)
            yield

        with collector_paused():
            last = self._steps.pipeline.last_stage
            self._steps.lower(module, last, sizes, observers=[keep_graph])
            program = make_program(module, options.target, options.observers)
            return _CompiledCase(case, graphs[0], program.load())

    def _wanted(self, expectation: Expectation) -> Arrays:
        if self._peer is None:
            return expectation.outputs
        theirs = self._peer.run_frames(self._subject, self._frames)
        random = random_outputs(self._subject.case.graph)
        for name in theirs.keys() & {in_frame(x, n) for x in random for n in range(FRAMES)}:
            theirs[name] = expectation.outputs[name]
            note = f"'{name}' depends on random numbers, so it is compared with the reference"
            self.notes += [note] * (note not in self.notes)
        return theirs

    def _blame(self, expectation: Expectation) -> Fault | None:
        if self._peer and (apart := expectation.differences(expectation.outputs, self.wanted)):
            return blame_importer(self._subject, self._peer, apart[0])
        if len(self._frames.inputs) == 1:
            return blame(self.build.case, self.build.optimized, expectation, self._compiler)
        for case in self._frames.cases(self.build.case):
            alone = Expectation(case, expectation.leeway)
            got = attempt(partial(run_isolated, self.build.model, case.inputs))
            if isinstance(got, Difference) or alone.differences(got):
                return blame(case, self.build.optimized, alone, self._compiler)
        return None

    def _check_integer_layers(self) -> Fault | None:
        """Checks each integer layer alone, where no float rounding can flip a quantized value."""
        ops = self.build.optimized.walk()
        if not any(isinstance(op, ProductOp) and op.type.dtype.kind != "f" for op in ops):
            return None
        self._progress("compare integer layers")
        case = self.build.case.on(self.build.optimized)
        if not self._compiler.check_compiled(exposed(case).case, self._compiler.later_steps):
            if any(unchecked(self.got[name], array) for name, array in self.wanted.items()):
                self.notes.append(_FLIPPED_VALUES)
            return None
        fault = blame_lowering(case, self._compiler)
        self.wrong = (
            [Difference("", "follows from an integer layer that is not exact")] if fault else []
        )
        return fault
