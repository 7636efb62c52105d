"""The operands of an LSTM by their roles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor
from nnopt.dialects.nn.decompositions.recurrent import split_gates
from nnopt.errors import ModelError
from nnopt.importers.tensorflow.arguments import require_rank
from nnopt.importers.tflite.operands import Operand

INPUT, FORGET, CANDIDATE, OUTPUT = range(4)
"""The gates, in the order of their parameters."""

_OPERANDS = 24


@dataclass(frozen=True)
class Lstm:
    """An LSTM's operands. Without an input gate, that gate is 1 minus the forget gate."""

    x: Operand
    weights: Sequence[Operand]
    recurrent: Sequence[Operand]
    biases: Sequence[Operand]
    """These three have an entry for each gate that the layer has."""
    peepholes: Sequence[Operand | None]
    norms: Sequence[Operand | None]
    projection: Operand | None
    offset: Operand | None
    hidden: Operand
    memory: Operand
    cell_clip: float
    projection_clip: float

    @staticmethod
    def of(operands: Sequence[Operand | None], cell_clip: float, projection_clip: float) -> Lstm:
        given = [*operands, *[None] * (_OPERANDS - len(operands))]
        first = int(given[1] is None)
        x, hidden, memory = _present([given[0], *given[18:20]], "states")
        weights, recurrent, biases = (
            _present(given[n + first : n + 4], "weights") for n in (1, 5, 12)
        )
        for matrix in weights:
            require_rank(matrix.tensor, 2, "weights")
        return Lstm(
            x,
            weights,
            recurrent,
            biases,
            peepholes=[*given[9:11], None, given[11]],
            norms=given[20:24],
            projection=given[16],
            offset=given[17],
            hidden=hidden,
            memory=memory,
            cell_clip=cell_clip,
            projection_clip=projection_clip,
        )

    @property
    def first_gate(self) -> int:
        return OUTPUT + 1 - len(self.weights)

    @property
    def sizes(self) -> tuple[Index, Index]:
        """The lengths of a row of the hidden state and of the memory."""
        return (self.projection or self.weights[0]).tensor.shape[0], self.weights[0].tensor.shape[0]

    def by_gate(self, sums: Tensor) -> dict[int, Tensor]:
        return dict(enumerate(split_gates(sums, len(self.weights)), self.first_gate))


def _present(operands: Sequence[Operand | None], role: str) -> list[Operand]:
    if None in operands:
        raise ModelError(f"some of its {role} are absent")
    return [x for x in operands if x]
