"""The base of the code generators, which turn a module's last stage into text or a program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar

from xdsl.dialects.builtin import ArrayAttr, ModuleOp

from nnopt.dialects.blob import Blob, BlobAttr
from nnopt.lowering.manifest import WEIGHTS_ATTRIBUTE
from nnopt.runtime.inputs import Array
from nnopt.runtime.program import Program


class TargetBackend(ABC):
    forms: ClassVar[tuple[str, ...]]
    """The forms that `text` can give: the choices of `--emit` that are not stages."""

    @abstractmethod
    def text(self, module: ModuleOp, form: str) -> str: ...

    @abstractmethod
    def program(self, module: ModuleOp) -> Program:
        """The module is used up: its weights move into the program."""


def lowered_weights(module: ModuleOp) -> list[Blob]:
    """List the constants of a module at the last stage, in the order of `Program.weights`."""
    listed = module.attributes.get(WEIGHTS_ATTRIBUTE)
    items = listed.data if isinstance(listed, ArrayAttr) else ()
    return [item.data for item in items if isinstance(item, BlobAttr)]


def take_weights(module: ModuleOp) -> list[Array]:
    """Take the last references to the weights, so that each array is freed once it is copied."""
    arrays = [blob.array for blob in lowered_weights(module)]
    module.attributes.pop(WEIGHTS_ATTRIBUTE, None)
    return arrays
