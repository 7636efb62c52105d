"""The options of a session and of a run, and what each of them means to nnopt."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from enum import IntEnum
from typing import Any

from nnopt.compat.onnxruntime.values import array_of
from nnopt.errors import UsageError
from nnopt.options import HIGHEST_LEVEL
from nnopt.runtime.inputs import Array

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
"""This entry says where a model that is given as bytes has its external data."""

_UNHONOURED_SWITCHES = (
    "session.set_denormal_as_zero",
    "session.disable_cpu_ep_fallback",
    "ep.context_enable",
)
"""These entries ask for a behaviour that nnopt lacks, unless they are set to "0"."""

_OWN_MACHINERY = ("session.", "optimization.", "mlas.", "memory.", "ep.")
"""All other entries with these prefixes tune onnxruntime's threads, memory and rewrites."""


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class MissingEntryError(UsageError, RuntimeError):
    """Callers test for a configuration entry by catching onnxruntime's `RuntimeError`."""


@dataclass(eq=False)
class RunOptions:
    """Setting `terminate` stops the runs that were given these options.

    The others concern onnxruntime's log and memory, and cannot affect results.
    """

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    entries: dict[str, str] = field(default_factory=dict)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self.entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self.entries, key)


@dataclass
class SessionOptions:
    """`docs/onnxruntime.md` says which settings take effect, and which cannot affect results."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    dims: dict[str, int] = field(default_factory=dict)
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    entries: dict[str, str] = field(default_factory=dict)
    initializers: dict[str, Array] = field(default_factory=dict)
    unhonoured_calls: list[str] = field(default_factory=list)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.dims[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        self.entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self.entries, key)

    def add_initializer(self, name: str, value: object) -> None:
        self.initializers[name] = array_of(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[object]) -> None:
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(self, *files: object) -> None:
        self.unhonoured_calls.append("add_external_initializers_from_files_in_memory")

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self.unhonoured_calls.append("add_free_dimension_override_by_denotation")

    def register_custom_ops_library(self, path: str) -> None:
        self.unhonoured_calls.append("register_custom_ops_library")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(SessionOptions()) | state)  # A stored pickle may lack fields.

    @property
    def threads(self) -> int | None:
        """onnxruntime takes 0, and also -1, to mean all the cores."""
        return self.intra_op_num_threads if self.intra_op_num_threads > 0 else None

    @property
    def level(self) -> int:
        """Below its highest levels onnxruntime keeps each algorithm, but its kernels stay fast."""
        keeps_algorithms = self.graph_optimization_level < GraphOptimizationLevel.ORT_ENABLE_LAYOUT
        return HIGHEST_LEVEL - 1 if keeps_algorithms else HIGHEST_LEVEL

    def unhonoured(self) -> Iterator[str]:
        """Name each setting that nnopt ignores, though a program could notice its effect."""
        yield from self.unhonoured_calls
        for key, value in self.entries.items():
            is_switched_on = key in _UNHONOURED_SWITCHES and value != "0"
            if is_switched_on or not key.startswith(_OWN_MACHINERY):
                yield f"the entry '{key}'"


recorded_calls: weakref.WeakKeyDictionary[object, SessionOptions] = weakref.WeakKeyDictionary()
"""onnxruntime's options do not show what their methods were given, so it is noted here."""


def read_options(given: Any) -> SessionOptions:
    """Return options of our own type for None, for ours, or for onnxruntime's."""
    if given is None or isinstance(given, SessionOptions):
        return given or SessionOptions()
    calls = None
    with suppress(TypeError):  # Not every object can be a weak key.
        calls = recorded_calls.get(given)
    options = SessionOptions(**vars(calls)) if calls else SessionOptions()
    for each in fields(options):
        if each.default is not MISSING and hasattr(given, each.name):
            value = getattr(given, each.name)  # onnxruntime's enumerations have our numbers.
            kind = type(each.default)
            setattr(options, each.name, kind(int(value)) if issubclass(kind, IntEnum) else value)
    for key in (WEIGHTS_FOLDER, *_UNHONOURED_SWITCHES):
        with suppress(AttributeError, RuntimeError):
            options.entries[key] = given.get_session_config_entry(key)
    return options


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise MissingEntryError(f"the options have no configuration entry '{key}'")
    return entries[key]
