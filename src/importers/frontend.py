"""What every format offers for a model whose structure may depend on the inputs of a call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import index
from nnopt.dialects.dtypes import Array, DType
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.signature import Specialization
from nnopt.errors import UndeterminedError

Form: TypeAlias = Literal["declared", "absent"] | tuple[Shape, ...]
"""How one call gives an input. The tuple holds the shape of a tensor, or those of a sequence."""


@dataclass(frozen=True)
class Declared:
    name: str
    dtype: DType
    shape: Shape | None
    """None if not even the rank is given. For a sequence, that of its tensors."""
    is_sequence: bool = False
    is_optional: bool = False
    has_default: bool = False
    """Whether it is also an initializer, which the caller may override."""

    def open_shape(self, item: str, shape: tuple[int, ...]) -> Shape:
        """For a tensor of a sequence: its shape, with a symbol for each size declared open."""
        if self.shape is None or len(self.shape) != len(shape):
            return shape
        return tuple(
            size if isinstance(declared, int) else index.symbol(f"{item}_{axis}")
            for axis, (declared, size) in enumerate(zip(self.shape, shape, strict=True))
        )


@dataclass(frozen=True)
class InputBindings:
    """What is known of one call's inputs, for a model whose structure depends on them."""

    forms: Mapping[str, Form] = field(default_factory=dict)
    """An initializer that is named here becomes an input."""
    constants: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Imported:
    module: ModuleOp
    lengths: Mapping[str, int | None]
    """For each output that is not a tensor: the sequence's length, or None if it is absent.

    The module has an output for each tensor of a sequence, named by `item_name`.
    """
    outputs: tuple[str, ...]


class Frontend(ABC):
    """A model that has been read, from which a module can be imported for any case."""

    fixed: Specialization

    @abstractmethod
    def inputs(self) -> list[Declared]: ...

    @abstractmethod
    def outputs(self) -> dict[str, Declared | None]:
        """Those that are to be computed, with what the model says of each, if anything."""

    @abstractmethod
    def case(self, givens: InputBindings) -> Imported: ...

    @abstractmethod
    def apart_from(self, source: object) -> Frontend:
        """The same family, sharing nothing with an object or a file that the caller may change."""

    def with_stated_sizes(self) -> Frontend:
        """The same family, with its open sizes fixed if the model suggests values for them."""
        return self

    @property
    def overridable(self) -> tuple[str, ...]:
        return tuple(x.name for x in self.inputs() if x.has_default)

    def plain_module(self) -> ModuleOp:
        """That of the case that assumes nothing about a call."""
        return self.case(InputBindings()).module

    def usual_case(self) -> Imported | UndeterminedError:
        """The case that assumes nothing about a call, or what is lacking for that."""
        try:
            return self.case(InputBindings())
        except UndeterminedError as lack:
            return lack

    @staticmethod
    def sole_module(usual: Imported | UndeterminedError) -> ModuleOp | None:
        """The module, if that one serves every call that overrides no initializer."""
        return usual.module if isinstance(usual, Imported) and not usual.lengths else None


def item_name(sequence: str, position: int) -> str:
    return f"{sequence}[{position}]"
