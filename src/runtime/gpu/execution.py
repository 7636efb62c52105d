"""Carrying out a launch plan on a device."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnopt.abi import ENTROPY, FIRST_RUN, MAX_ELEMENTS, RUN_NUMBER, Manifest
from nnopt.abi.entropy import draw_entropy
from nnopt.abi.gpu import FAULT_WORDS, FIRST_BLOCK, MAX_BLOCKS
from nnopt.errors import InputError
from nnopt.runtime import faults
from nnopt.runtime.gpu import plan as steps
from nnopt.runtime.gpu.device import BlockSize, Command, Device, Resident, bytes_of
from nnopt.runtime.gpu.plan import Launch, Plan, Step
from nnopt.runtime.gpu.resizing import ResizableRun, is_resizable
from nnopt.runtime.gpu.sizes import SizeEvaluator
from nnopt.runtime.interruption import check_stop
from nnopt.runtime.measurement import Measurement
from nnopt.runtime.memory import Weights

MAX_RECORDED_COMMANDS = 10_000
"""A longer run, which only a loop can make, is queued step by step."""

QUEUED_ITERATIONS = 256
"""The host runs at most this far ahead in a loop, which bounds what a stopped run leaves."""

MAX_SHAPES = 64
"""Launches are kept for this many shapes of the inputs. The least recently used goes first."""


class _Work(NamedTuple):
    command: Command
    launch: Launch | None = None
    first_block: int = 0


@dataclass
class _Prepared:
    sizes: SizeEvaluator
    has_run: bool = False
    """It has run at these addresses, and with few enough commands to record."""
    recording: Command | None = None


class Executor:
    """A program's kernels and memory on one device. It is used inside `Device.active`."""

    def __init__(
        self,
        device: Device[Any, Any],
        plan: Plan,
        manifest: Manifest,
        code: bytes,
        weights: Weights,
        placed: Container[int] = (),
    ) -> None:
        """The slots in `placed` get their memory from `place`, before each run."""
        self._arena = [0 if n in placed else size for n, size in enumerate(plan.arena)]
        self._device, self._plan, self._manifest = device, plan, manifest
        self._is_repeatable = plan.is_repeatable
        self._is_resizable = self._is_repeatable and is_resizable(plan.steps)
        self._may_fault = any(launch.checked for launch in plan.launches)
        blocks = {x.kernel: BlockSize(x.threads, x.shared_bytes) for x in plan.launches}
        self._kernels = device.load(code, blocks) if blocks else {}
        constants = device.allocate(plan.weights)
        for memory, offset, size in zip(constants, weights.offsets, plan.weights, strict=True):
            if size:
                device.upload(memory, weights.block[offset : offset + size])
        device.finish()
        heap = device.allocate([0] * plan.heap_slots)
        self._buffers: list[Any] = [*(None for _ in plan.arena), *constants, *heap]
        self._arena_sizes: list[int] | None = None
        self._heap_sizes: dict[int, int] = {}
        self._prepared: dict[tuple[int, ...], _Prepared] = {}
        self._last_parts: dict[int, tuple[object, list[_Work]]] = {}
        self._resizable: ResizableRun | None = None
        self._run_numbers = itertools.count()
        self._current = _Prepared(SizeEvaluator({}))
        self._counters: dict[int, int] = {}
        self._published: dict[int, int] = {}

    def set_shapes(self, symbols: Mapping[str, int]) -> None:
        """Get ready for inputs of these sizes."""
        key = tuple(symbols[name] for name in self._manifest.symbols)
        if (prepared := self._prepared.pop(key, None)) is None:
            prepared = _Prepared(
                SizeEvaluator(
                    {**symbols, **dict.fromkeys(self._manifest.data_dependent_symbols, 0)}
                )
            )
            for condition in self._plan.conditions:
                _require(condition, prepared.sizes)
            # The sizes in a branch that this call does not take can be negative.
            self._grow_arena([max(prepared.sizes(size), 0) for size in self._arena])
            if len(self._prepared) == MAX_SHAPES:
                del self._prepared[next(iter(self._prepared))]
        self._current = self._prepared[key] = prepared

    def place(self, memories: Mapping[int, Any]) -> list[Any]:
        """Give some slots the caller's memory, and return the memory that the inputs go to."""
        if any(self._buffers[slot] is not memory for slot, memory in memories.items()):
            self._forget_addresses()
            for slot, memory in memories.items():
                self._buffers[slot] = memory
        return self._buffers[: len(self._manifest.inputs)]

    def queue(self) -> None:
        """The second run at some shapes records its launches, and later ones replay them."""
        prepared = self._current
        if prepared.has_run and prepared.recording is None and self._is_repeatable:
            prepared.recording = self._record()
        if prepared.recording is not None:
            prepared.recording()
        elif self._is_resizable:
            self._resized().queue()
        else:
            count = 0
            for work in self._whole_run():
                work.command()
                count += 1
            if count > MAX_RECORDED_COMMANDS:
                return
        prepared.has_run = True

    def _record(self) -> Command:
        if self._is_resizable:
            return self._device.record(self._resized().commands)
        return self._device.record([work.command for work in self._whole_run()])

    def _resized(self) -> ResizableRun:
        if self._resizable is None:
            first = [work.command for work in self._clear_fault()]
            self._resizable = ResizableRun(first, self._plan.steps, self._device.record)
        sizes = self._current.sizes
        self._resizable.resize(
            sizes.symbols, lambda step: [work.command for work in self._work([step], sizes)]
        )
        return self._resizable

    def measure(self) -> Measurement:
        """Run with each launch timed. Calls that share a launch get equal parts of its time."""
        device, marks = self._device, []
        started: Counter[Launch] = Counter()
        for command, launch, first_block in self._whole_run():
            if launch is None:
                command()
            else:
                marks.append((launch, device.timed(command)))
                started[launch] += first_block == 0
        self.finish()
        seconds, calls = [0.0] * len(self._manifest.kernels), [0] * len(self._manifest.kernels)
        for launch, mark in marks:
            share = device.seconds(mark) / len(launch.calls)
            for call in launch.calls:
                seconds[call] += share
        for launch, count in started.items():
            for call in launch.calls:
                calls[call] = max(calls[call], count)
        sizes = self._current.sizes.symbols
        return Measurement(
            seconds=seconds,
            clock=device.clock,
            calls=calls,
            total_seconds=sum(seconds) if marks else None,
            sizes={name: size for name, size in sizes.items() if name not in FIRST_RUN},
        )

    def output(self, position: int) -> Resident[Any]:
        """Return an output of the last run. A shape that no data decides is known before it."""
        buffer = self._published.get(position, len(self._manifest.inputs) + position)
        shape = tuple(map(self._current.sizes, self._plan.output_shapes[position]))
        return Resident(self._buffers[buffer], shape, self._manifest.outputs[position].dtype)

    def finish(self) -> None:
        """Wait for the device, and raise if a kernel has met a bad index."""
        record = np.zeros(FAULT_WORDS, np.int64)
        if self._may_fault:
            self._device.download(bytes_of(record), self._buffers[self._plan.fault_record])
        self._device.finish()
        status, index, extent = record.tolist()
        if status:
            raise faults.bad_index(self._manifest.kernels[status - 1], index, extent)

    def _grow_arena(self, sizes: list[int]) -> None:
        held = self._arena_sizes
        if held is not None and all(size <= room for size, room in zip(sizes, held, strict=True)):
            return
        # Recordings hold addresses. The old arena goes first, as there may not be room for both.
        self._device.finish()
        self._prepared.clear()
        self._forget_addresses()
        self._current, self._arena_sizes = _Prepared(SizeEvaluator({})), None
        self._buffers[: len(sizes)] = [None] * len(sizes)
        # A KV cache grows with every step, and must not move the arena each time.
        roomy = list(map(_grown, held or sizes, sizes))
        try:
            self._buffers[: len(sizes)], self._arena_sizes = self._allocate(roomy), roomy
        except InputError:
            if roomy == sizes:
                raise
            self._buffers[: len(sizes)], self._arena_sizes = self._allocate(sizes), sizes

    def _allocate(self, sizes: Sequence[int]) -> list[Any]:
        if max(sizes) > MAX_ELEMENTS:
            raise faults.too_large()
        return self._device.allocate(sizes)

    def _whole_run(self) -> Iterator[_Work]:
        sizes = self._current.sizes
        sizes.bind(RUN_NUMBER, next(self._run_numbers))
        if self._manifest.needs_entropy:
            sizes.bind(ENTROPY, draw_entropy())
        for name in self._manifest.data_dependent_symbols:
            sizes.bind(name, 0)
        self._counters.clear()
        self._published.clear()
        yield from self._clear_fault()
        yield from self._work(self._plan.steps, sizes)

    def _clear_fault(self) -> Iterator[_Work]:
        if self._may_fault:
            yield _Work(self._device.set_word(self._buffers[self._plan.fault_record], 0))

    def _work(self, block: Iterable[Step], sizes: SizeEvaluator) -> Iterator[_Work]:
        """The caller queues each command before it asks for the next, which may depend on it."""
        device, buffers = self._device, self._buffers
        check_stop()
        for step in block:
            match step:
                case Launch():
                    yield from self._parts(step, sizes)
                case steps.Copy(source, destination) if buffers[source] is buffers[destination]:
                    pass  # A state grows where it is.
                case steps.Copy(source, destination, size, row) if (count := sizes(size)) > 0:
                    offset = 0 if row is None else self._counters[row] * count
                    yield _Work(device.copy(buffers[destination], buffers[source], count, offset))
                case steps.Require():
                    _require(step, sizes)
                case steps.Bind(buffer, symbol, message):
                    sizes.bind(symbol, value := self._read(buffer, np.int64))
                    if not 0 <= value <= MAX_ELEMENTS:
                        raise faults.failed_condition(message, sizes.symbols)
                case steps.Assign(symbols, values):
                    for symbol, value in [*zip(symbols, map(sizes, values), strict=True)]:
                        sizes.bind(symbol, value)
                case steps.Reserve(buffer, size, keeps_contents):
                    self._reserve(buffer, sizes(size), keeps_contents)
                case steps.Publish(buffer, output):
                    self._published[output] = buffer
                case steps.If(flag, body, otherwise):
                    yield from self._work(body if self._read(flag, np.uint8) else otherwise, sizes)
                case steps.While(flag, body):
                    while self._read(flag, np.uint8):
                        yield from self._work(body, sizes)
                case steps.Repeat(counter, repeats, body):
                    for number in range(sizes(repeats)):
                        if number and number % QUEUED_ITERATIONS == 0:
                            device.finish()
                        self._counters[counter] = number
                        yield _Work(device.set_word(buffers[counter], number))
                        yield from self._work(body, sizes)

    def _parts(self, launch: Launch, sizes: SizeEvaluator) -> list[_Work]:
        """A KV cache gives each call new shapes, but most of its launches stay as they were."""
        blocks = sizes(launch.blocks)
        facts = blocks, *map(sizes.symbols.get, launch.symbols)
        if (last := self._last_parts.get(id(launch))) is None or last[0] != facts:
            firsts = range(0, blocks, MAX_BLOCKS)
            parts = [_Work(self._launch(launch, first, sizes), launch, first) for first in firsts]
            last = self._last_parts[id(launch)] = facts, parts
        return last[1]

    def _launch(self, launch: Launch, first: int, sizes: SizeEvaluator) -> Command:
        blocks = min(sizes(launch.blocks) - first, MAX_BLOCKS)
        arguments = [self._buffers[buffer] for buffer in launch.buffers]
        arguments += [np.int64(first if x == FIRST_BLOCK else sizes(x)) for x in launch.symbols]
        if launch.checked:
            arguments += [self._buffers[self._plan.fault_record], np.int32(launch.call + 1)]
        return self._device.launch(self._kernels[launch.kernel], blocks, launch.threads, arguments)

    def _read(self, buffer: int, dtype: type[np.integer[Any]]) -> int:
        value = np.zeros(1, dtype)
        self._device.download(bytes_of(value), self._buffers[buffer])
        self.finish()
        return int(value[0])

    def _reserve(self, buffer: int, size: int, keeps_contents: bool) -> None:
        if size > (held := self._heap_sizes.get(buffer, 0)):
            self._device.finish()
            (larger,) = self._allocate([room := _grown(held, size)])
            if keeps_contents and held:
                self._device.copy(larger, self._buffers[buffer], held, 0)()
                self._device.finish()
            self._buffers[buffer], self._heap_sizes[buffer] = larger, room
            self._forget_addresses()

    def _forget_addresses(self) -> None:
        """Launches hold the old addresses, and would keep that memory from being freed."""
        self._last_parts.clear()
        self._resizable = None
        for prepared in self._prepared.values():
            prepared.has_run, prepared.recording = False, None


def _grown(held: int, needed: int) -> int:
    return held if needed <= held else max(needed, held + held // 2)


def _require(condition: steps.Require, sizes: SizeEvaluator) -> None:
    if sizes(condition.zero):
        raise faults.failed_condition(condition.message, sizes.symbols)
