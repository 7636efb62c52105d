"""The interface of every runnable model, whether it is one compiled program or several."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnopt.abi import KernelCall, Manifest, TensorSpec
from nnopt.errors import InputError, UsageError
from nnopt.runtime.measurement import Measurement
from nnopt.support.api_calls import api_call

if TYPE_CHECKING:
    from nnopt.runtime.state import Stream


class Origin(ABC):
    """Saves and rebuilds a model. The runtime cannot compile, so the model's maker supplies it."""

    @property
    @abstractmethod
    def source_path(self) -> Path | None: ...

    @abstractmethod
    def save(self, path: Path) -> None: ...

    @abstractmethod
    def reduce(self) -> tuple[Any, ...]:
        """Return a function that makes the model again, and its arguments, for `pickle`."""

    @abstractmethod
    def with_timers(self) -> Model | None:
        """Compile the model with timers, or return None if it has them already."""


class Runnable(ABC):
    """A model, or one of its streams."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @abstractmethod
    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        """Return the outputs by name, in the graph's order. They belong to the caller."""

    def __call__(self, /, *inputs: object, **named: object) -> Any:
        """Take the inputs in order or by name, and return the one output or a tuple of them."""
        names = self._input_names
        if len(inputs) > len(names):
            raise InputError(f"the model takes {len(names)} inputs, but was given {len(inputs)}")
        given = dict(zip(names, inputs))  # noqa: B905 - a keyword doubles the cost of `zip`.
        if named:
            if twice := named.keys() & given.keys():
                raise InputError(f"input '{min(twice)}' was given twice")
            given |= named
        results = tuple(self.run(given).values())
        return results[0] if len(results) == 1 else results

    @cached_property
    def _input_names(self) -> list[str]:
        return [spec.name for spec in self.inputs]


class Model(Runnable):
    """`nnopt.compile` returns a model, which any number of threads may run at once."""

    kernels: tuple[KernelCall, ...]
    """The steps of one inference, in order."""
    threads: int
    manifest: Manifest | None = None
    origin: Origin | None = None
    why_specialized: str | None = None
    """If the model has several specializations, this says why one program cannot serve."""
    assumes_data: bool = False
    """If so, `outputs` describes the usual case, and other data can give other ranks or sizes."""

    def run_reusing(
        self, inputs: Mapping[str, object], buffers: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Run, and where possible compute an output in the array that `buffers` has for it.

        That array is then among the results. No buffer may overlap an input or another buffer,
        except as `State.axis` and `Fixed.shared` allow.
        """
        return self.run(inputs)

    def stream(self) -> Stream | Model:
        """Return a stream with a state of its own. A model without state needs none."""
        return self

    def reset(self) -> None:
        """Clear the state that calls of the model itself have built up, if it has any."""

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        """Run once, and measure each kernel. The model must be one that has timers."""
        raise UsageError("this model has no kernels to measure")

    @api_call()
    def with_timers(self) -> Model:
        """Return this model if it can `measure`, or else compile one that can."""
        return (self.origin and self.origin.with_timers()) or self

    @api_call()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.nnx` file, which `nnopt.load_compiled` runs without the compiler."""
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"save takes a path, not {type(path).__name__}")
        self._known_origin().save(Path(path))

    @api_call()
    def __reduce__(self) -> tuple[Any, ...]:
        return self._known_origin().reduce()

    def _known_origin(self) -> Origin:
        if self.origin is None:
            raise UsageError("only a model from nnopt.compile can be saved or pickled")
        return self.origin
