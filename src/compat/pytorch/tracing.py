"""Getting an exported program from a module, and telling when the module has outgrown it."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from nnopt.errors import UnsupportedError, UsageError
from nnopt.importers.pytorch.interface import weights_of
from nnopt.importers.pytorch.library import root_cause, tracing
from nnopt.importers.pytorch.tensors import check_tensor, read_only_array, to_tensor

_ATTRIBUTES = (
    "__dict__",
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
)
"""These dicts hold all that a module's `forward` usually reads."""

_layout = operator.attrgetter("shape", "dtype")


class Trace:
    """An exported program, the live tensors of its weights, and the objects that it was made of."""

    def __init__(
        self,
        program: ExportedProgram,
        weights: Mapping[str, torch.Tensor],
        attributes: Iterable[dict[Any, Any]],
        parameters: Sequence[str] = (),
    ) -> None:
        self.program, self.weights, self._attributes = program, weights, list(attributes)
        self.parameters = parameters
        for weight in weights.values():
            read_only_array(weight)  # This refuses one that is elsewhere, or has no plain values.
        self._objects, self._layouts = self._present_objects(), self._present_layouts()

    def is_current(self) -> bool:
        """Tell whether nothing has changed but the values in the weights."""
        objects = self._present_objects()
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and self._present_layouts() == self._layouts
        )

    def _present_objects(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._attributes)))

    def _present_layouts(self) -> list[object]:
        weights = self.weights.values()
        return [*map(_layout, weights), *map(torch.Tensor.stride, weights)]


Tracer = Callable[[], Trace]


def trace_program(program: ExportedProgram) -> Trace:
    return Trace(program, weights_of(program), [program.state_dict, program.constants])


@dataclass(frozen=True)
class ModuleTracer:
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any

    @staticmethod
    def checked(module: torch.nn.Module, examples: object, dynamic_shapes: Any) -> ModuleTracer:
        """Copy the examples, since export takes one tensor that is given twice for one input."""
        if torch.is_tensor(examples) or isinstance(examples, np.ndarray):
            examples = (examples,)
        if not isinstance(examples, tuple | list | Mapping):
            raise UsageError(
                "example_inputs is a tuple of the module's arguments, or a dict of them by name, "
                f"not {type(examples).__name__}"
            )
        module = getattr(module, "_orig_mod", module)  # `torch.compile` may have wrapped it.
        call = ((), dict(examples)) if isinstance(examples, Mapping) else (tuple(examples), {})
        with tracing():
            args, kwargs = pytree.tree_map(_own_copy, call)
        return ModuleTracer(module, args, kwargs, dynamic_shapes)

    def __call__(self) -> Trace:
        module = self.module
        # Like the ONNX exporter, let an axis be dynamic even if its example has the size 1.
        with tracing(), torch.fx.experimental._config.patch(backed_size_oblivious=True):
            try:
                program = torch.export.export(
                    module, self.args, self.kwargs, dynamic_shapes=self.dynamic_shapes
                )
            except Exception as error:  # The module's own code may raise anything.
                raise UnsupportedError(
                    f"torch.export cannot trace the module: {root_cause(error)}\nIf the module "
                    'itself is sound, torch.compile(module, backend="nnopt") can compile its parts'
                ) from error
        attributes = (getattr(part, name) for part in module.modules() for name in _ATTRIBUTES)
        parameters = inspect.signature(module.forward).parameters.values()
        positional = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        return Trace(program, weights_of(program), attributes, positional)


def _own_copy(example: object) -> object:
    if isinstance(example, np.ndarray):
        return to_tensor(example.copy())
    if isinstance(example, torch.Tensor):
        check_tensor(example)
        return example.detach().clone(memory_format=torch.contiguous_format)
    return example
