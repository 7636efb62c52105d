"""The view of a source node that a converter gets, whatever the format of the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from nnopt.abi import MAX_ELEMENTS
from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import I64, Array
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, constant, maximum, minimum
from nnopt.dialects.nn.control_builder import as_size
from nnopt.errors import ModelError
from nnopt.importers.context import ImportContext, VariesInLoopError


@dataclass(frozen=True)
class Node:
    name: str
    op_type: str
    context: ImportContext
    iterations: tuple[Tensor, ...]
    """The counters of the loops around the node."""
    output_count: int
    used_outputs: frozenset[int]
    """The positions of the outputs that are read. A converter may stop after the last of them."""

    def peek(self, tensor: Tensor) -> Array | None:
        """The tensor's value if it is a constant."""
        value = self.context.values[tensor.value]
        return None if value is None or value.dtype == object else value

    def value(self, tensor: Tensor, role: str) -> Array:
        """The value of an input that decides a rank, an axis or the like.

        If it comes from the model's inputs, the model is compiled again for each value. So
        never ask for data, or for what `sizes` can give.
        """
        value = self.peek(tensor)
        if value is None:
            self.context.demand(role, tensor.value)
        return value

    def assume_zero(
        self, size: Index, what: str, usually: bool = True, is_guess: bool = False
    ) -> bool:
        """Tell whether an expression of sizes is 0, which means that `what` holds for this node.

        The answer is guarded, and a call for which it is wrong has the model compiled again.
        """
        return self.context.assumptions.is_zero(size, self._claims(what), usually, is_guess)

    def assume_true(
        self, condition: Tensor, what: str, usually: bool, is_guess: bool = False
    ) -> bool:
        """Do as `assume_zero` does, for a condition on data."""
        return self.context.assumptions.is_true(condition, self._claims(what), usually, is_guess)

    def _claims(self, what: str) -> tuple[str, str]:
        steps = "".join(f"[{n}]" for n in map(self.peek, self.iterations) if n is not None)
        claim = f"{what} in '{self.name}'{steps}"
        claims = f"it is not so that {claim}", claim
        if self.context.assumptions.evidence.refuted.issuperset(claims):
            raise VariesInLoopError(
                f"it must be known at compile time whether {what}, but that changes within a loop"
            )
        return claims

    def ints(self, given: Tensor | Sequence[int], role: str) -> list[int]:
        """Return the value of an integer input, or of the attribute that it replaced."""
        if not isinstance(given, Tensor):
            return list(given)
        _require_integers(given, role)
        return [] if given.size == 0 else list(self.value(given, role).ravel().tolist())

    def static(self, sizes: Sequence[Index], role: str) -> list[int]:
        """Return sizes as numbers. If they are dynamic, the model is specialized for each shape."""
        if symbols := index.symbols(*sizes):
            self.context.demand(role, symbols=symbols)
        return [index.static_size(size) for size in sizes]

    def entries(self, given: Tensor | Sequence[int], role: str) -> list[Index | Tensor]:
        """Return each element as an index expression if it is known, and otherwise as a scalar."""
        if not isinstance(given, Tensor):
            return list(given)
        _require_integers(given, role)
        if (known := self.context.values[given.value]) is not None:
            return list(known.ravel().tolist())
        if isinstance(joined := given.value.owner, nn.ConcatOp) and given.rank == 1:
            return [entry for part in joined.inputs for entry in self.entries(Tensor(part), role)]
        (count,) = self.static([given.size], f"length of the {role}")
        if count > 4 * nn.MAX_RANK and count > self.output_count:
            raise ModelError(f"the {role} cannot have {count} entries")
        flat = given.reshape([count]).cast(I64)
        return [flat.take(constant(position, I64)) for position in range(count)]

    def sizes(self, given: Tensor | Sequence[int], role: str, signed: bool = False) -> list[Index]:
        """Return integers as index expressions. A data-dependent one gets a symbol of its own.

        Unless they are `signed`, a negative one is an error when the model runs.
        """

        def bind(entry: Tensor) -> Index:
            if not signed:
                return as_size(entry, "size")
            above = minimum(maximum(entry, 0), MAX_ELEMENTS)
            below = -maximum(minimum(entry, 0), -MAX_ELEMENTS)
            return as_size(above, "above") - as_size(below, "below")

        return [bind(x) if isinstance(x, Tensor) else x for x in self.entries(given, role)]


def _require_integers(tensor: Tensor, role: str) -> None:
    if tensor.dtype.kind not in "iu":
        raise ModelError(f"the {role} must be integers")


class Takes(Enum):
    """What a converter is prepared to be given."""

    WIDE = auto()
    """Tensors, with narrow types such as float16 widened and TFLite's quantized ones dequantized.

    The results are narrowed again.
    """
    FLOATS = auto()
    """As `WIDE`, for an ONNX operator with no schema whose floats are all of one type."""
    NARROW = auto()
    """Tensors of any element type, as they are."""
    OPERANDS = auto()
    """In TFLite, each tensor together with its quantization parameters."""
    ANYTHING = auto()
    """Lists of tensors and optionals too."""
