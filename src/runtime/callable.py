"""What every runnable model offers, whether it is one compiled program or several."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnopt.abi import KernelCall, Manifest, TensorSpec
from nnopt.errors import InputError, UsageError
from nnopt.runtime.measurement import Measurement
from nnopt.support.api_calls import api_call

if TYPE_CHECKING:
    from nnopt.runtime.state import Stream


class Origin(ABC):
    """What a model was made from. The runtime cannot compile, so its maker supplies this."""

    @property
    @abstractmethod
    def source_path(self) -> Path | None: ...

    @abstractmethod
    def save(self, path: Path) -> None: ...

    @abstractmethod
    def reduce(self) -> tuple[Any, ...]:
        """A function that makes the model again, and its arguments, for `pickle`."""

    @abstractmethod
    def with_timers(self) -> Model | None:
        """None if the model has them already."""


class Runnable(ABC):
    """A model, or one of its streams."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @abstractmethod
    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        """The outputs by name, in the graph's order. They belong to the caller."""

    def __call__(self, /, *inputs: object, **named: object) -> Any:
        """Inputs in order or by name. Gives the one output, or a tuple of them."""
        names = [spec.name for spec in self.inputs]
        if len(inputs) > len(names):
            raise InputError(f"the model takes {len(names)} inputs, but was given {len(inputs)}")
        if twice := named.keys() & names[: len(inputs)]:
            raise InputError(f"input '{min(twice)}' was given twice")
        results = tuple(self.run(dict(zip(names, inputs, strict=False)) | named).values())
        return results[0] if len(results) == 1 else results


class Model(Runnable):
    """What `nnopt.compile` returns. Any number of threads may run it at once."""

    kernels: tuple[KernelCall, ...]
    """The steps of one inference, in order."""
    threads: int
    manifest: Manifest | None = None
    origin: Origin | None = None
    why_cases: str | None = None
    """For a model that compiles for each case: what keeps one program from serving them all."""

    def stream(self) -> Stream | Model:
        """A way to call the model with a state of its own. A model without state needs none."""
        return self

    def reset(self) -> None:
        """Clear the state that calls of the model itself have built up, if it has any."""

    def measure(self, inputs: Mapping[str, object]) -> Measurement:
        """Run once, and measure each kernel. The model must be one that has timers."""
        raise UsageError("this model has no kernels to measure")

    @api_call()
    def with_timers(self) -> Model:
        """This model if it can `measure`, or else its like, compiled now."""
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
