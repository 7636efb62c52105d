"""The state of one import: the function being built, and what is known of its tensors."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import NoReturn

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from nnopt.dialects import index, nn
from nnopt.dialects.dtypes import DType
from nnopt.dialects.index import Shape
from nnopt.dialects.nn.builder import Tensor, building
from nnopt.dialects.nn.graph import symbols_used
from nnopt.dialects.nn.known_values import KnownValues
from nnopt.errors import UndeterminedError, UnsupportedError
from nnopt.importers.assumptions import Assumptions
from nnopt.importers.diagnostics import MAX_NODES, LimitError
from nnopt.importers.node_log import NodeLog
from nnopt.importers.plain_sizes import PlainSizes

MAX_STRUCTURAL_INPUT = 256
"""An input with more elements than this carries data, and is never made a constant."""


class VariesInLoopError(UnsupportedError):
    """Something that must be known while importing changes from one iteration to the next."""


class RolledUpError(VariesInLoopError):
    """Something that must be known while importing would be, if loops and lists were unrolled."""


class ImportContext:
    def __init__(self) -> None:
        self.values = KnownValues()
        self.log = NodeLog()
        self.assumptions = Assumptions()
        self.plain_sizes = PlainSizes()
        self.conversions: Counter[Hashable] = Counter()
        self.input_names: dict[SSAValue, str] = {}
        self.data_dependent_sizes: dict[str, SSAValue] = {}
        """The value that each data-dependent size is bound to."""
        self.image_symbols: set[str] = set()
        """The symbols in the sizes of the axes along which some window slides."""
        self.unrolls = False
        """Whether to unroll, where possible, the loops that change a shape or a list."""
        self.states: frozenset[str] = frozenset()
        """An output will feed each of these inputs in the next call."""
        self.shared: frozenset[str] = frozenset()
        """An output will be written over each of these inputs."""
        self._rolled: set[SSAValue] = set()
        self._top = Block()
        self._node_count = 0

    def building(self) -> AbstractContextManager[object]:
        """Add the ops that are built inside to the function."""
        return building(self._top.add_op, observe=self._note)

    def add_input(self, name: str, dtype: DType, shape: Shape) -> Tensor:
        arg = self._top.insert_arg(nn.TensorType.of(dtype, shape), len(self._top.args))
        arg.name_hint = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_0123456789") or None
        self.input_names[arg] = name
        self.assumptions.input_symbols |= index.symbols(*shape)
        return Tensor(arg)

    def is_state(self, x: Tensor) -> bool:
        return self.input_names.get(x.value) in self.states

    def is_shared(self, x: Tensor) -> bool:
        return self.input_names.get(x.value) in self.shared

    def at_top(self) -> AbstractContextManager[object]:
        """Build constants at the top of the function, where every region can use them."""
        return building(self._top.add_op)

    def count_node(self) -> None:
        if self._node_count > MAX_NODES:
            raise LimitError(f"the model grows past {MAX_NODES:,} nodes as it is expanded")
        self._node_count += 1

    def module(self, outputs: Mapping[str, Tensor], sources: Mapping[str, str]) -> ModuleOp:
        """Finish the function. `sources` names the source tensor behind each output."""
        results = {name: x.value for name, x in outputs.items()}
        graph = nn.Graph.around(self._top, list(self.input_names.values()), results)
        graph.dce()
        return self.log.attach(ModuleOp([graph.function]), sources)

    def note_rolled(self, tensors: Iterable[Tensor]) -> None:
        """Record tensors that might be constants, or have static shapes, if `unrolls` were set."""
        self._rolled.update(x.value for x in tensors)

    def _note(self, op: object) -> None:
        if isinstance(op, nn.BindOp):
            self.data_dependent_sizes[op.symbol] = op.value
        elif isinstance(op, nn.LoopOp) and (symbols := nn.symbols_bound(op)) and op.results:
            self.data_dependent_sizes |= dict.fromkeys(symbols, op.results[0])
            self._rolled.update(op.results)
        elif isinstance(op, nn.WindowOp):
            self.image_symbols |= index.symbols(*op.type.shape[2:])

    def demand(
        self, role: str, *values: SSAValue, symbols: frozenset[str] = frozenset()
    ) -> NoReturn:
        """Raise the error that says what must be fixed for these to be constants."""
        inputs: set[str] = set()
        seen: set[SSAValue] = set()
        pending = [
            *values,
            *(
                self.data_dependent_sizes[name]
                for name in symbols
                if name in self.data_dependent_sizes
            ),
        ]
        needed = f"the {role} must be known at compile time"
        while pending:
            value = pending.pop()
            if value in seen:
                continue
            seen.add(value)
            if value in self._rolled:
                raise RolledUpError(f"{needed}, but comes from a loop or a list that changes")
            if value in self.input_names:
                size = nn.type_of(value).size
                if index.bounds(size).low > MAX_STRUCTURAL_INPUT:
                    raise UnsupportedError(
                        f"{needed}, but depends on the data in '{self.input_names[value]}'"
                    )
                inputs.add(self.input_names[value])
            elif isinstance(value.owner, Block):
                raise VariesInLoopError(f"{needed}, but changes within a loop")
            else:
                for op in value.owner.walk():
                    inner = (
                        x for x in op.operands if x in self.input_names or not _is_inside(x, value)
                    )
                    pending += inner
                    pending += (
                        self.data_dependent_sizes[n]
                        for n in symbols_used(op)
                        if n in self.data_dependent_sizes
                    )
        if inputs:
            names = ", ".join(f"'{name}'" for name in sorted(inputs))
            raise UndeterminedError(
                f"{needed}, but depends on the value of {names}", frozenset(inputs)
            )
        ops = (op for x in seen if not isinstance(x.owner, Block) for op in x.owner.walk())
        if symbols.union(*map(symbols_used, ops)).isdisjoint(self.assumptions.input_symbols):
            raise UndeterminedError(f"{needed}, but is computed only while the model runs")
        raise UndeterminedError(
            f"{needed}, but depends on symbolic sizes; fix them with --shape or shapes="
        )


def _is_inside(value: SSAValue, result: SSAValue) -> bool:
    """Whether `value` is defined in a region of the op that gives `result`."""
    return value.owner is not result.owner and result.owner.is_ancestor(value.owner)
