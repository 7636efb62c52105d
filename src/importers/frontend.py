"""The interface that each format implements, for models whose structure may depend on a call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, TypeAlias

from xdsl.dialects.builtin import ModuleOp

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import Array, DType
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.signature import Specialization
from nnopt.errors import UndeterminedError, UnsupportedError
from nnopt.importers.assumptions import Evidence, with_second_guesses
from nnopt.importers.context import RolledUpError

Form: TypeAlias = Literal["declared", "absent"] | tuple[Shape, ...]
"""How one call gives an input. The tuple holds the shape of a tensor, or those of a sequence."""

Length: TypeAlias = int | Literal["packed"] | None


@dataclass(frozen=True)
class Declared:
    name: str
    dtype: DType
    shape: Shape | None
    """It is None if the rank is unknown. A sequence has the shape of its tensors here."""
    is_sequence: bool = False
    is_optional: bool = False
    has_default: bool = False
    """Whether it is also an initializer, which the caller may override."""
    refusal: str | None = None
    """Why no node may read it, if nnopt lacks its type. An empty tensor then stands for it."""

    def item_shape(self, item: str, shape: tuple[int, ...]) -> Shape:
        """Return the shape of a sequence's item, with a symbol for each dynamic dimension."""
        if self.shape is None or len(self.shape) != len(shape):
            return shape
        return tuple(
            size if isinstance(declared, int) else index.symbol(f"{item}_{axis}")
            for axis, (declared, size) in enumerate(zip(self.shape, shape, strict=True))
        )


@dataclass(frozen=True)
class InputBindings:
    """The facts about one call's inputs that a model is specialized on."""

    forms: Mapping[str, Form] = field(default_factory=dict)
    """An initializer that is named here becomes an input."""
    constants: Mapping[str, Array] = field(default_factory=dict)
    evidence: Evidence = field(default_factory=Evidence)
    unrolls: bool = False
    """Whether to unroll, where possible, the loops that change a shape or a list."""
    states: frozenset[str] = frozenset()
    """Outputs will feed these inputs, so a KV cache there is what the calls before have made."""
    stands_alone: bool = False
    """Whether the module leaves its source behind, so that a failed guard would be an error."""


@dataclass(frozen=True)
class Imported:
    module: ModuleOp
    lengths: Mapping[str, Length]
    """Maps each sequence output to its length or to "packed", and each absent optional to None.

    The module has an output for each tensor of a sequence, named by `item_name`. A packed one has
    two, named by `packed_names`.
    """
    outputs: tuple[str, ...]

    @property
    def has_data_dependent_sizes(self) -> bool:
        """Whether a size is found during a run, or a sequence's sizes are among the outputs."""
        return bool(nn.symbols_bound_in(self.module)) or "packed" in self.lengths.values()


class Frontend(ABC):
    """A model that has been read, and can be imported for any specialization of its inputs."""

    fixed: Specialization
    has_loose_shapes: ClassVar[bool] = False
    """Whether a call may give two sizes to one name, and any shape to an input declared scalar."""

    def can_resize(self, name: str) -> bool:
        """Whether a call may give an input other sizes than its fixed ones."""
        return False

    @abstractmethod
    def inputs(self) -> list[Declared]: ...

    @abstractmethod
    def outputs(self) -> dict[str, Declared | None]:
        """Return the outputs to compute, each with its declaration if the model has one."""

    @abstractmethod
    def specialize(self, bindings: InputBindings) -> Imported: ...

    @abstractmethod
    def apart_from(self, source: object) -> Frontend:
        """Return a frontend that shares no object or file that the caller may change."""

    def with_stated_sizes(self) -> Frontend:
        """Return a frontend whose dynamic sizes are fixed to the values that the model suggests."""
        return self

    @property
    def overridable(self) -> tuple[str, ...]:
        return tuple(x.name for x in self.inputs() if x.has_default)

    def imported(self, bindings: InputBindings, has_heap: bool = True) -> Imported:
        """Specialize with loops rolled, unless that costs a needed constant or needs a heap."""

        def attempt(evidence: Evidence) -> Imported:
            unrolling = replace(bindings, evidence=evidence, unrolls=True)
            try:
                rolled = self.specialize(replace(bindings, evidence=evidence))
            except RolledUpError:
                return self.specialize(unrolling)
            if not has_heap and rolled.has_data_dependent_sizes:
                with suppress(UnsupportedError):  # Lowering then refuses it, and names the cause.
                    return self.specialize(unrolling)
            return rolled

        return with_second_guesses(attempt, bindings.evidence)

    def plain_module(self, has_heap: bool = True) -> ModuleOp:
        """Import the module that assumes nothing about a call."""
        return self.imported(InputBindings(stands_alone=True), has_heap).module

    def try_plain_import(self, has_heap: bool = True) -> Imported | UndeterminedError:
        """Import with no assumption about a call, or return the error that says what is needed."""
        try:
            return self.imported(InputBindings(), has_heap)
        except UndeterminedError as lack:
            return lack

    @staticmethod
    def sole_module(usual: Imported | UndeterminedError) -> ModuleOp | None:
        """Return the module if it serves every call that overrides no initializer."""
        return usual.module if isinstance(usual, Imported) and not usual.lengths else None


def item_name(sequence: str, position: int) -> str:
    return f"{sequence}[{position}]"


def packed_names(sequence: str) -> tuple[str, str]:
    """Names a vector of all the items' elements in order, and a matrix of the items' shapes."""
    return f"{sequence}[values]", f"{sequence}[shapes]"
