"""A program together with how it was built, and the IR to build it again."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from nnopt.abi import Manifest
from nnopt.artifacts.processor import Processor
from nnopt.artifacts.provenance import Provenance
from nnopt.errors import ModelError, UsageError
from nnopt.machine import HIGHEST
from nnopt.options import Fixed, Options, choose_target, within_cores
from nnopt.runtime.container import Container, HeldContainer, Sections, map_file, write_container
from nnopt.runtime.memory import Bytes, Weights
from nnopt.runtime.program import Program
from nnopt.sources import STANDARD_INPUT, Serialized, Source, path_of
from nnopt.support.serialization import OPTIONAL, from_json, to_json
from nnopt.support.system import usable_cores
from nnopt.targets.cpu import Cpu
from nnopt.targets.target import Target, is_built_in

_SOURCE_SUFFIXES = (".onnx", ".mlir", ".tflite", ".gguf", ".pb", ".pbtxt", ".keras", ".h5")
"""Saving under such a name is a slip, which could cost the user the model itself."""


@dataclass(frozen=True)
class Build:
    target: str
    processor: Processor | None
    """This is None unless the code runs on the host's own processor."""
    threads: int
    timed: bool
    passes: int | str
    later_passes: str
    """These passes ran after the IR was kept."""
    tuned: Mapping[str, Any]
    schedules: Mapping[str, str]
    provenance: Provenance | None = None
    """None in the cache, where one entry serves every copy of a model."""
    definition: Mapping[str, Any] | None = field(default=None, metadata=OPTIONAL)
    """This describes the target, if a plugin defined it."""
    precision: str = field(default=HIGHEST, metadata=OPTIONAL)

    @staticmethod
    def of(options: Options, passes: str, later_passes: str, tuned: Mapping[str, Any]) -> Build:
        target = options.target
        return Build(
            target.name,
            Processor.of(target) if isinstance(target, Cpu) else None,
            target.threads,
            options.timed,
            options.passes if isinstance(options.passes, int) else passes,
            later_passes,
            tuned,
            options.schedules,
            definition=_definition(target),
            precision=options.precision,
        )

    def built_for(self) -> str | Target:
        """Give the target's name, or a plugin's target as it was defined then."""
        if self.definition is None:
            return self.target
        from nnopt.targets.boards.target import from_definition

        return from_definition(self.definition)

    def options(self, target: str | None = None) -> Options:
        """Return the options that rebuild this program from the IR, or port it to `target`."""
        found = within_cores(
            choose_target(target or self.built_for(), self.threads, self.precision)
        )
        options = Options(self.later_passes, found, Fixed.checked(), timed=self.timed)
        if isinstance(found, Cpu) and Processor.of(found) != self.processor:
            return options  # Schedules suit the processor that they were made for.
        return replace(options, tuned=self.tuned, schedules=self.schedules)

    def still_to_fix(self, wanted: Fixed) -> Fixed:
        return self.provenance.still_to_fix(wanted) if self.provenance else wanted

    def with_precision_kept(self, options: Options) -> Options:
        """The IR holds its coarser products, so whatever is made of it has that precision too."""
        target = choose_target(options.target, options.threads, self.precision)
        return replace(options, target=target)

    def serves(self, options: Options) -> bool:
        """Tell whether the stored program is what these options ask for, and runs here."""
        return (
            options.target.name == self.target
            and _definition(options.target) == self.definition
            and options.precision in (HIGHEST, self.precision)
            and options.passes in (self.passes, self.later_passes)
            and self.still_to_fix(options.fixed) == Fixed.checked()
            and (options.tune, options.memory) == (0, None)
            and options.schedules in ({}, self.schedules)
            and options.has_key
            and (self.timed or not options.timed)
            and options.threads == within_cores(options.target.with_threads(self.threads)).threads
            and (self.processor is None or self.processor.obstacle() is None)
        )


def _definition(target: Target) -> Mapping[str, Any] | None:
    if is_built_in(target.name):
        return None
    from nnopt.targets.boards.target import definition_of

    return definition_of(target)


@dataclass(frozen=True)
class KeptIr:
    """The model after its graph passes, which suits any processor. See `artifacts/kept_ir.py`."""

    text: bytes
    places: Mapping[str, Any]
    """This maps each constant that the text names to where its elements are."""
    spare_weights: Weights
    """These constants cannot be recovered from the program's weights."""


@dataclass(frozen=True)
class Artifact:
    program: Program
    build: Build
    ir: KeptIr

    def with_threads(self, threads: int) -> Artifact:
        build = replace(self.build, threads=threads) if self.build.processor else self.build
        return Artifact(self.program.with_threads(threads), build, self.ir)

    def with_provenance(self, provenance: Provenance) -> Artifact:
        return replace(self, build=replace(self.build, provenance=provenance))

    def sections(self) -> Sections:
        layout = {"places": self.ir.places, "spare_offsets": self.ir.spare_weights.offsets}
        return {
            "build": json.dumps(to_json(self.build)).encode(),
            "ir": self.ir.text,
            "ir_layout": json.dumps(layout).encode(),
            "ir_weights": self.ir.spare_weights.block.data,
            **self.program.sections(),
        }

    def weight_sections(self) -> Mapping[str, Weights]:
        return {"weights": self.program.weights, "ir_weights": self.ir.spare_weights}

    @staticmethod
    def read(container: Container, read_weights: Callable[[str], Bytes] | None = None) -> Artifact:
        """`read_weights` gives the `weight_sections`, if the container does not hold them whole."""
        read_weights = read_weights or container.read_aligned
        layout = json.loads(container.read("ir_layout"))
        spare = Weights(read_weights("ir_weights"), tuple(layout["spare_offsets"]))
        ir = KeptIr(container.read("ir"), layout["places"], spare)
        program = Program.read(container, read_weights("weights"))
        return Artifact(program, _read_build(container), ir)

    def save(self, path: Path) -> None:
        from nnopt.support.files import write_whole  # Loading starts sooner without it.

        if str(path) == STANDARD_INPUT or path.suffix.lower() in _SOURCE_SUFFIXES:
            raise UsageError(f"a compiled model is saved as an .nnx file, not as {path.name}")
        write_whole({path: self._write_file})

    def serialized(self) -> Serialized:
        file = io.BytesIO()
        self._write(file)
        return Serialized(file.getvalue())

    def _write_file(self, path: Path) -> None:
        with path.open("wb") as file:
            self._write(file)

    def _write(self, file: BinaryIO) -> None:
        write_container(file, self.sections(), usable_cores())


def read_artifact(source: Source, mapped: bool = False) -> Artifact:
    """Read an artifact from a file or its bytes. The file is needed again only if `mapped`."""
    with _opened(source, mapped) as container:
        return Artifact.read(container)


def read_build(source: Source) -> Build:
    with _opened(source, mapped=False) as container:
        return _read_build(container)


@contextmanager
def _opened(source: Source, mapped: bool) -> Iterator[Container]:
    path, threads = path_of(source), usable_cores()
    try:
        if isinstance(source, Serialized):
            yield HeldContainer(memoryview(source.data), threads)
            return
        assert path is not None
        with path.open("rb") as file:
            yield HeldContainer(map_file(file), threads) if mapped else Container(file, threads)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"{path or 'the pickled model'}: {error}") from None


def _read_build(container: Container) -> Build:
    plain = json.loads(container.read("build"))
    # The stored code has these schedules, but a new compilation gives no kernel such a name.
    if numbered := {name for name in plain["schedules"] if re.search(r"_\d+$", name)}:
        calls = from_json(Manifest, json.loads(container.read("manifest"))).kernels
        for name in numbered.difference(*(call.sources for call in calls)):
            del plain["schedules"][name]
    return from_json(Build, plain)
