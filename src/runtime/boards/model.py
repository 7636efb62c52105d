"""A model that runs under QEMU. It is linked once, and the emulator starts anew for each run.

`runner.c` reads a request from a file and writes a reply to another. Both are little-endian: some
64-bit words, and then the tensors end to end, with those of the state last.
"""

from __future__ import annotations

import itertools
import math
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from nnopt.abi import Manifest, TensorSpec
from nnopt.abi.entropy import draw_entropy
from nnopt.errors import ModelError, UnsupportedError
from nnopt.names import Outputs
from nnopt.runtime.boards.toolchains import EMULATED, GUARDS, Toolchain
from nnopt.runtime.callable import Model
from nnopt.runtime.faults import bad_index, failed_condition
from nnopt.runtime.inputs import Array, bind_inputs
from nnopt.runtime.measurement import HardwareCounter, Measurement

_STATUS, _FAULT_INDEX, _FAULT_EXTENT, _COUNTS_INSTRUCTIONS, _TOTAL, _LAYERS = range(6)
"""These index the words of a reply. Each layer has two: its count, and how often it ran."""

_BAD_REQUEST = 3
"""The runner ends with this status if the request is too short."""

STARTING_SECONDS = 20


def _last(specs: Sequence[TensorSpec], names: Sequence[str]) -> list[TensorSpec]:
    """Move the named specs to the end, in that order."""
    return sorted(specs, key=lambda spec: names.index(spec.name) if spec.name in names else -1)


class EmulatedModel(Model):
    manifest: Manifest

    def __init__(
        self,
        manifest: Manifest,
        target: str,
        toolchain: Toolchain,
        threads: int,
        files: Mapping[str, bytes],
    ) -> None:
        self.manifest, self.threads = manifest, threads
        self.inputs, self.outputs = manifest.inputs, manifest.outputs
        self.kernels = manifest.kernels
        self._target, self._toolchain = target, toolchain.for_threads(threads)
        self._toolchain.check_installed(target)
        self._executable = self._link(files)
        self._files = files
        self._run_numbers = itertools.count()
        if target not in EMULATED:
            self._check_starts()

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        return self._run(self._executable, inputs)[1]

    @cached_property
    def _counting_executable(self) -> bytes:
        """A tiled model runs under guards, which must not be counted."""
        is_guarded = GUARDS in self._files
        return self._link(self._files, "-DNNOPT_COUNTING") if is_guarded else self._executable

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        """Count instructions, where QEMU can. Time under emulation says nothing of a board."""
        words, _ = self._run(self._counting_executable, inputs)
        counts, calls = words[_LAYERS::2], words[_LAYERS + 1 :: 2]
        if not words[_COUNTS_INSTRUCTIONS] or self._toolchain.counter is None:
            return Measurement(calls=calls)
        summed = f", summed over {self.threads} threads" if self.threads > 1 else ""
        counter = HardwareCounter(f"{self._toolchain.counter}, under QEMU{summed}", "instructions")
        return Measurement(counts=counts, counter=counter, calls=calls, total_count=words[_TOTAL])

    def _link(self, files: Mapping[str, bytes], *flags: str) -> bytes:
        toolchain = self._toolchain
        with tempfile.TemporaryDirectory(prefix="nnopt-") as folder:
            for name, contents in files.items():
                Path(folder, Path(name).name).write_bytes(contents)
            sources = ["-O2", "-DNNOPT_QEMU", *flags, "-o", "runner", "runner.c", "model.o"]
            done = self._call(
                [*toolchain.compiler.command, *sources, *toolchain.link_flags], folder
            )
            if done.returncode == 0:
                return Path(folder, "runner").read_bytes()
        if full := re.search(r"region .(\w+). overflowed by (\d+) bytes", done.stdout):
            raise UnsupportedError(
                f"the model needs {int(full[2]):,} bytes more {full[1]} than QEMU's board for "
                f"{self._target} has; use a smaller batch, or quantize it"
            )
        if lacking := re.search(r"(picolibc\.specs|\w+\.h|crt1\.o)'?: No such file", done.stdout):
            raise toolchain.not_installed(self._target, f"the C library ({lacking[1]})")
        raise ModelError(f"cannot link the model for {self._target}: {done.stdout.strip()}")

    def _check_starts(self) -> None:
        """With a wrong memory map QEMU may never end, so try an empty request under a timer."""
        try:
            status, output, _ = self._start(self._executable, b"", STARTING_SECONDS)
        except subprocess.TimeoutExpired:
            status, output = None, f"it gave no answer in {STARTING_SECONDS} s"
        if status != _BAD_REQUEST:
            reason = " ".join(output.strip().splitlines()[:3]) or f"it ended with status {status}"
            raise ModelError(
                f"a program for {self._target} does not start under QEMU; check the emulator, "
                f"the flash and the ram in its definition: {reason}"
            )

    def _run(
        self, executable: bytes, inputs: Mapping[str, object]
    ) -> tuple[list[int], dict[str, Array]]:
        states = self.manifest.states
        arrays, _ = bind_inputs(_last(self.inputs, [x.input for x in states]), inputs)
        entropy = [draw_entropy()] if self.manifest.needs_entropy else []
        request = [np.array([next(self._run_numbers), *entropy], np.int64), *arrays]
        reply = self._emulate(executable, b"".join(array.tobytes() for array in request))
        header = np.frombuffer(reply, np.int64, _LAYERS + 2 * len(self.kernels))
        words: list[int] = header.tolist()
        if (status := words[_STATUS]) > 0:
            raise bad_index(self.kernels[status - 1], words[_FAULT_INDEX], words[_FAULT_EXTENT])
        if status < 0:
            raise failed_condition(self.manifest.conditions[-status - 1], {})
        outputs, start = Outputs(), header.nbytes
        for spec in _last(self.outputs, [x.output for x in states]):
            shape = [int(size) for size in spec.shape]
            end = start + math.prod(shape) * spec.dtype.itemsize
            outputs[spec.name] = np.frombuffer(reply[start:end], spec.dtype).reshape(shape).copy()
            start = end
        return words, Outputs((spec.name, outputs[spec.name]) for spec in self.outputs)

    def _emulate(self, executable: bytes, request: bytes) -> bytes:
        status, output, reply = self._start(executable, request)
        if status != 0 or reply is None:
            raise ModelError(
                f"the model stopped under QEMU for {self._target} with status "
                f"{status}: {output.strip()}"
            )
        return reply

    def _start(
        self, executable: bytes, request: bytes, seconds: float | None = None
    ) -> tuple[int | None, str, bytes | None]:
        """Run the emulator, and give its status, what it printed and the reply."""
        assert self._toolchain.emulator is not None
        with tempfile.TemporaryDirectory(prefix="nnopt-") as folder:
            Path(folder, "runner").write_bytes(executable)
            Path(folder, "runner").chmod(0o700)
            Path(folder, "request").write_bytes(request)
            done = self._call([*self._toolchain.emulator.command, "runner"], folder, seconds)
            reply = Path(folder, "reply")
            return done.returncode, done.stdout, reply.read_bytes() if reply.exists() else None

    def _call(
        self, command: Sequence[str], folder: str, seconds: float | None = None
    ) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                command,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=seconds,
            )
        except OSError as error:
            raise UnsupportedError(f"cannot start {command[0]}: {error.strerror}") from error
