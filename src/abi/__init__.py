"""The contract between generated code and the runtime that calls it.

A compiled model exports two functions. Both take a context, an array of 64-bit words.

`nnopt_sizes(context, sizes)` writes the arena's size, one thread's scratch size and then every
dimension of every output. `nnopt_run(context, buffers)` runs the model on a table of pointers:
the arena, the inputs, the outputs, the weights. Each returns 0, or the 1-based number of the
kernel that met a bad index, or minus that of a condition that failed, `NO_MEMORY` or `STOPPED`.

Timed code exports `nnopt_run_timed` too, which does what `nnopt_run` does and adds each kernel's
cost to its row of `Lap` words. So `nnopt_run` itself never holds a timer.

A data-dependent symbol gets its value during the run. Buffers whose size depends on one lie
outside the arena, in heap slots that the program asks the runtime to enlarge. For an output of
such a size the program itself puts a pointer in the table, and `nnopt_sizes` tells the shape
after the run.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from nnopt.abi.entropy import FIXED_ENTROPY
from nnopt.abi.labels import Labels
from nnopt.abi.quantization import QuantParams
from nnopt.errors import InputError, UsageError
from nnopt.support.api_calls import reporting_memory
from nnopt.support.serialization import OPTIONAL, stored_as

SIZES_FUNCTION = "nnopt_sizes"
RUN_FUNCTION = "nnopt_run"
TIMED_FUNCTION = "nnopt_run_timed"

PARALLEL_FOR = "nnopt_parallel_for"
"""`(pool, task, frame, count)`, imported. It calls `task(frame, begin, end, thread)`."""

CLOCK = "nnopt_nanoseconds"
"""`()`, imported by the timers and the checkpoints."""

OBSERVE = "nnopt_observe"
"""`(context, layer, finished, result)`, which observed code calls around each kernel."""

COPY_START, COPY_WAIT = "nnopt_copy_start", "nnopt_copy_wait"
"""`(channel, to, from, bytes, rows, to_stride, from_stride)` and `(channel)`: they move tiles."""

ALIGNMENT = 64
"""The arena, the scratch memory and each weight are aligned to one cache line."""

STATE_ALIGNMENT = 8
"""A C library keeps its state from the first such address in the block that it is given."""

MAX_ELEMENTS = 1 << 40
"""A tensor has at most this many elements, which keeps every offset far from overflowing."""

NO_MEMORY = -(1 << 62)
STOPPED = NO_MEMORY + 1

RUN_NUMBER = "#run"
"""A symbol that counts a model's runs, so that random ops give new numbers each time."""

ENTROPY = "#entropy"
"""A symbol with an unpredictable value in each run, for the random ops that have no seed."""

FIRST_RUN = {RUN_NUMBER: 0, ENTROPY: FIXED_ENTROPY}
"""The symbols that the runtime supplies, with their values in a run that is checked."""


class Context(IntEnum):
    """These index the context's words. Input symbols, data-dependent ones and heap slots follow.

    A heap slot is two words: a pointer, and the number of bytes there.
    """

    POOL = 0
    SCRATCH = 1
    SCRATCH_STRIDE = 2
    FAULT = 3
    FAULT_INDEX = 4
    FAULT_EXTENT = 5
    THREADS = 6
    RUN_NUMBER = 7
    GROW = 8
    """A function `(slot, bytes)` that enlarges a heap slot, and returns 0 if it could."""
    TIMES = 9
    """Rows of `Lap` words: two that timed code keeps for itself, then one for each kernel call."""
    COUNTER = 10
    """A function `()` that gives timed code the count of cycles."""
    ENTROPY = 11
    POLL = 12
    """Null, or a function `(context)` that a long run calls now and then. Nonzero stops the run."""
    WORK = 13
    """The checkpoints keep this word and the next for themselves."""
    LAST_POLL = 14
    SYMBOLS = 16


class Lap(IntEnum):
    """The words of a row of timings."""

    NANOSECONDS = 0
    COUNT = 1
    CALLS = 2


READINGS_ROW, OTHER_ROW, FIRST_KERNEL_ROW = range(3)
"""The first row holds the latest readings, and the second what is not a kernel's cost."""


@dataclass(frozen=True)
class Unread:
    """Says that an input is not read while the boolean input `flag` has `value`, or else never."""

    flag: str = ""
    value: bool = False


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A dynamic dimension is a string that names it."""

    name: str
    shape: tuple[int | str, ...]
    dtype: np.dtype[Any]
    encoding: QuantParams | None = field(default=None, metadata=OPTIONAL)
    unread: Unread | None = field(default=None, repr=False, compare=False, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        if self.encoding is not None:  # Files store the element type once, with the tensor.
            object.__setattr__(self, "encoding", replace(self.encoding, dtype=self.dtype))

    @reporting_memory()
    def quantize(self, values: npt.ArrayLike) -> npt.NDArray[Any]:
        """Quantize real numbers, rounding and saturating as the model itself would."""
        encoding = self._stated_encoding()
        with np.errstate(all="ignore"):
            real = np.asarray(values, np.float32)
        if np.isnan(real).any():
            raise InputError(f"the values for '{self.name}' hold NaN, which cannot be quantized")
        return encoding.encode(real)

    @reporting_memory()
    def dequantize(self, codes: npt.ArrayLike) -> npt.NDArray[np.float32]:
        """Return the real numbers that quantized values stand for."""
        encoding, given = self._stated_encoding(), np.asarray(codes)
        if given.dtype.kind not in "iu":
            raise InputError(f"'{self.name}' is quantized as {self.dtype}, not {given.dtype}")
        return encoding.decode(given)

    def _stated_encoding(self) -> QuantParams:
        if self.encoding is None:
            raise UsageError(f"'{self.name}' is plain {self.dtype}, with no scale or zero point")
        return self.encoding


T = TypeVar("T")

StateRequest = str | Mapping[str, str]
"""`state=` takes "auto", or the input that each output feeds."""


@dataclass(frozen=True)
class State:
    """An input that holds what an output gave in the call before."""

    input: str
    output: str
    fill: int = 0
    """Each element's value before the first call: 0, or the zero point of quantized bytes."""
    axis: int | None = field(default=None, metadata=OPTIONAL)
    """If a lowered program only appends along this axis, its buffers have the axis first.

    The caller may then give the input and the output the same address.
    """


def moved_first(items: Sequence[T], axis: int) -> tuple[T, ...]:
    return (items[axis], *items[:axis], *items[axis + 1 :])


def moved_back(items: Sequence[T], axis: int) -> tuple[T, ...]:
    """Undo `moved_first`."""
    return (*items[1 : axis + 1], items[0], *items[axis + 1 :])


@dataclass(frozen=True)
class KernelCall:
    """One step of a compiled model."""

    name: str
    ops: tuple[dict[str, Any], ...]
    """Each `nn` op has `"op"`, `"sources"`, its own parameters, and FLOPs in `"operations"`."""

    @property
    def operations(self) -> int | None:
        """Return the source model's FLOP count for one call, unless it depends on a symbol."""
        counts = [op.get("operations") for op in self.ops]
        numbers = [count for count in counts if isinstance(count, int)]
        return sum(numbers) if counts and len(numbers) == len(counts) else None

    @property
    def sources(self) -> tuple[str, ...]:
        """The source model's nodes that the kernel computes."""
        return tuple(dict.fromkeys(name for op in self.ops for name in op["sources"]))


@dataclass(frozen=True)
class Manifest:
    """A manifest holds all that the runtime must know beside the code and the weights."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    symbols: tuple[str, ...]
    conditions: tuple[str, ...]
    kernels: tuple[KernelCall, ...]
    data_dependent_symbols: tuple[str, ...] = field(metadata=stored_as("late_symbols"))
    data_dependent_outputs: tuple[int, ...] = field(metadata=stored_as("late_outputs"))
    heap_slots: int
    states: tuple[State, ...] = field(default=(), metadata=OPTIONAL)
    """Their tensors are among the inputs and the outputs. The widest element types come first."""
    labels: Labels = field(default=Labels(), repr=False, metadata=OPTIONAL)
    timed: bool = field(default=False, metadata=OPTIONAL)
    """Whether the code exports `TIMED_FUNCTION`."""
    needs_entropy: bool = field(default=False, metadata=OPTIONAL)
    """Whether the code reads `ENTROPY`."""
    explanation: str = field(default="", repr=False, metadata=OPTIONAL)
    """The reports read this JSON, which is left unparsed until one is asked for."""

    def without_state(self) -> Manifest:
        """Return a manifest with only the inputs and the outputs that a caller sees."""
        inputs = [x for x in self.inputs if all(x.name != state.input for state in self.states)]
        outputs = [x for x in self.outputs if all(x.name != state.output for state in self.states)]
        return replace(self, inputs=tuple(inputs), outputs=tuple(outputs), states=())

    def in_model_order(self, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        """Return inputs or outputs with each state's growing axis where the model has it."""
        axes = {name: x.axis for x in self.states for name in (x.input, x.output) if x.axis}
        return tuple(
            replace(x, shape=moved_back(x.shape, axes[x.name])) if x.name in axes else x
            for x in specs
        )

    def state_sizes(self) -> list[int]:
        """Return the bytes of each state of fixed size. In a C library they lie end to end."""
        specs = {spec.name: spec for spec in self.inputs}
        found = (specs[state.input] for state in self.states)
        return [math.prod(map(int, spec.shape)) * spec.dtype.itemsize for spec in found]

    def heap_word(self, slot: int) -> int:
        """Return the index of a heap slot's first word in the context."""
        return Context.SYMBOLS + len(self.symbols) + len(self.data_dependent_symbols) + 2 * slot
