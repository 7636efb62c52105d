"""The options of a compilation, checked and brought into one form."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any

from nnopt.abi import StateRequest
from nnopt.abi.quantization import LITERT, ROUNDINGS, TFLITE_MICRO
from nnopt.errors import InputError, UsageError
from nnopt.machine import HIGH, HIGHEST, PRECISIONS, Machine, Memory
from nnopt.support.serialization import OPTIONAL
from nnopt.support.system import usable_cores
from nnopt.targets.target import Target, find_target

HIGHEST_LEVEL = 3
MAX_THREADS = 1024
MAX_TYPICAL = 1 << 24
"""No choice changes above this size, so a larger hint counts as this one."""


@dataclass(frozen=True)
class Fixed:
    """The sizes that are fixed at compile time, and the tensors to compute."""

    shapes: Mapping[str, tuple[int, ...]]
    dims: Mapping[str, int]
    outputs: tuple[str, ...] | None
    signature: str | None = None
    """This chooses one of a SavedModel's functions."""
    state: StateRequest | None = field(default=None, metadata=OPTIONAL)
    """This maps each output to the input that it feeds next. "auto" pairs them by name."""
    typical: Mapping[str, int] | None = field(default=None, metadata=OPTIONAL)
    """The code is made fastest for these values of dimensions that stay dynamic."""
    rounding: str | None = field(default=None, metadata=OPTIONAL)
    """A `.tflite` model gives this runtime's integer results, or else LiteRT's."""
    shared: Mapping[str, str] | None = field(default=None, metadata=OPTIONAL)
    """This maps each output that the caller has bound to an input's memory to that input."""

    @staticmethod
    def checked(
        shapes: Mapping[str, Sequence[int]] | None = None,
        dims: Mapping[str, int] | None = None,
        outputs: Sequence[str] | None = None,
        signature: str | None = None,
        state: StateRequest | None = None,
        typical: Mapping[str, int] | None = None,
        rounding: str | None = None,
    ) -> Fixed:
        if not all(given is None or isinstance(given, Mapping) for given in (shapes, dims)):
            raise UsageError("shapes and dims are dicts, as in shapes={'input': (1, 3, 224, 224)}")
        if outputs is not None and not outputs:
            raise UsageError("outputs must name at least one output")
        if signature is not None and not isinstance(signature, str):
            raise UsageError(f"a signature is given by its name, not as {type(signature).__name__}")
        if rounding is not None and not (isinstance(rounding, str) and rounding in ROUNDINGS):
            raise UsageError(f"rounding is '{LITERT}' or '{TFLITE_MICRO}', not {rounding!r}")
        names = [outputs] if isinstance(outputs, str) else outputs
        return Fixed(
            {name: _shape(value, name) for name, value in (shapes or {}).items()},
            {name: _size(value, name) for name, value in (dims or {}).items()},
            None if names is None else tuple(names),
            signature,
            _state(state),
            _typical(typical),
            rounding,
        )


@dataclass(frozen=True)
class Options:
    """With the model and the compiler, these decide the code. The cache's key holds their repr."""

    passes: int | str | tuple[object, ...]
    """This is a level, comma-separated names, or a list that holds passes themselves."""
    target: Target
    fixed: Fixed
    tune: float = field(default=0, repr=False)
    """The search for schedules takes this many seconds, and serves later compilations too."""
    timed: bool = False
    """Whether the program can measure each of its kernels."""
    tuned: Mapping[str, Any] = field(default_factory=dict)
    """An earlier search found these, for a model that is compiled again from an artifact."""
    schedules: Mapping[str, str] = field(default_factory=dict)
    """These are the user's own schedules, by the name of a kernel or of a source node."""
    memory: Memory | None = None
    """The budget that kernels are tiled for."""
    observers: tuple[Any, ...] = field(default=(), repr=False)
    """These watch the passes. They would see nothing on a hit, so they turn the cache off."""

    @staticmethod
    def checked(
        level: int,
        passes: str | Sequence[object] | None,
        target: str | Target,
        threads: int | None,
        fixed: Fixed,
        tune: float = 0,
        schedules: Mapping[str, str] = MappingProxyType({}),
        precision: str = HIGHEST,
    ) -> Options:
        chosen, found = choose_level(level), choose_target(target, threads, precision)
        if not isinstance(tune, Real) or not 0 <= tune < float("inf"):
            raise UsageError(f"tune is a number of seconds, not {tune!r}")
        texts = [*schedules.keys(), *schedules.values()] if isinstance(schedules, Mapping) else [0]
        if not all(isinstance(text, str) for text in texts):
            raise UsageError("schedules is a dict of strings, as in {'conv1': 'parallel(h)'}")
        listed = chosen if passes is None else choose_passes(passes)
        return Options(listed, found, fixed, float(tune), schedules=dict(schedules))

    @staticmethod
    def from_keywords(
        opt_level: int = HIGHEST_LEVEL,
        target: str = "cpu",
        threads: int | None = None,
        passes: str | Sequence[object] | None = None,
        tune: float = 0,
        schedules: Mapping[str, str] | None = None,
        memory: object = None,
        precision: str = HIGHEST,
        **others: Any,
    ) -> Options:
        """Check the keywords of `nnopt.compile`, which the reports take too."""
        fixed = Fixed.checked(**others)
        options = Options.checked(
            opt_level, passes, target, threads, fixed, tune, schedules or {}, precision
        )
        return options.within(memory)

    @property
    def has_heap(self) -> bool:
        """Whether memory can be found during a run, and need not all be planned ahead."""
        return self.memory is None and self.target.has_heap

    def within(self, memory: object) -> Options:
        """Add the user's memory budget, if there is one. Only a board's cores share an L1."""
        if memory is None:
            return self
        if not isinstance(self.target.machine, Machine):
            raise UsageError(f"a memory budget is for boards and CPUs, not for {self.target.name}")
        target = self.target if self.target.has_own_cores else self.target.with_threads(1)
        return replace(self, memory=Memory.checked(memory), target=target)

    @property
    def has_key(self) -> bool:
        """Whether the cache may answer for them."""
        return not self.observers and not isinstance(self.passes, tuple)

    @property
    def threads(self) -> int:
        return self.target.threads

    @property
    def precision(self) -> str:
        return str(self.target.machine.precision)


def choose_level(level: int) -> int:
    if _whole_number(level, "opt_level") < 0:
        raise UsageError(f"the optimisation level is 0 to {HIGHEST_LEVEL}, not {level}")
    return min(int(level), HIGHEST_LEVEL)


def choose_passes(passes: str | Sequence[object]) -> str | tuple[object, ...]:
    if not isinstance(passes, Sequence):
        raise UsageError(f"passes is a list of names, not {passes!r}")
    names = [item for item in passes if isinstance(item, str)]
    if isinstance(passes, str):
        return passes
    return ",".join(names) if len(names) == len(passes) else tuple(passes)


def choose_target(target: str | Target, threads: int | None, precision: str = HIGHEST) -> Target:
    """Unless told otherwise, a board has one thread, and a processor one for each core here."""
    found = target if isinstance(target, Target) else find_target(target)
    usual = 1 if found.has_own_cores else usable_cores()
    count = usual if threads is None else _whole_number(threads, "threads")
    if not 1 <= count <= MAX_THREADS:
        raise UsageError(f"the number of threads is 1 to {MAX_THREADS}, not {count}")
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise UsageError(f"precision is '{HIGHEST}' or '{HIGH}', not {precision!r}")
    found = found.with_threads(count)
    return found.with_high_precision() if precision == HIGH else found


def within_cores(target: Target) -> Target:
    """Lower the threads that another machine chose to as many as this one can run."""
    if target.has_own_cores:
        return target
    return target.with_threads(min(target.threads, usable_cores()))


def _state(state: object) -> StateRequest | None:
    if state is None or (isinstance(state, str) and state == "auto"):
        return state
    names = [*state.keys(), *state.values()] if isinstance(state, Mapping) else [0]
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in names):
        raise UsageError(
            f"state is 'auto', or a dict from outputs to the inputs that they feed, not {state!r}"
        )
    return dict(state) or None


def _typical(typical: object) -> dict[str, int] | None:
    if typical is None:
        return None
    if not isinstance(typical, Mapping) or not all(isinstance(name, str) for name in typical):
        raise UsageError("typical is a dict, as in typical={'batch': 1, 'length': 200}")
    sizes = {name: _size(typical[name], name) for name in sorted(typical)}
    # Any code is fast on an empty tensor, such as the cache before a first token.
    return {name: min(max(size, 1), MAX_TYPICAL) for name, size in sizes.items()} or None


def _shape(value: object, name: str) -> tuple[int, ...]:
    if not isinstance(value, Iterable):
        raise UsageError(f"shapes must give '{name}' a tuple of sizes, not {value!r}")
    return tuple(_size(entry, name) for entry in value)


def _size(value: object, name: str) -> int:
    number = _whole_number(value, f"a size of '{name}'")
    if number < 0:
        raise InputError(f"a size of '{name}' cannot be {number}")
    return number


def _whole_number(value: object, what: str) -> int:
    if not isinstance(value, Integral):
        raise UsageError(f"{what} must be a whole number, not {value!r}")
    return int(value)
