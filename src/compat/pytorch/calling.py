"""Going between a module's nested arguments and results, and the flat ones of its graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument
from torch.utils import _pytree as pytree

from nnopt.errors import InputError
from nnopt.importers.pytorch.interface import named_arguments, user_inputs, user_outputs


class CallingConvention:
    """An argument may be given by position or by name, however its example was."""

    def __init__(self, program: ExportedProgram, parameters: Sequence[str]) -> None:
        """`parameters` are those of `forward` that a position can give, if they are known."""
        self._leaves, self._results = user_inputs(program), user_outputs(program)
        arguments = named_arguments(program, self._leaves)
        self._structures = {name: pytree.tree_structure(x) for name, x in arguments.items()}
        self._result_structure = program.call_spec.out_spec
        # Keywords have no order of their own, so only `forward` can tell their positions.
        positional = list(arguments)[: program.call_spec.in_spec.child(0).num_children]
        self._order = [*positional, *parameters[len(positional) :]]

    def flat(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        """List the tensors and dynamic numbers, and check the rest against the examples."""
        given = dict(zip(self._order, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or given.keys() != self._structures.keys():
            names = [*(["a value"] * len(args)), *(f"{name}=" for name in kwargs)]
            raise InputError(
                f"the model was exported with the arguments ({', '.join(self._structures)}), "
                f"but was given ({', '.join(names)})"
            )
        leaves: list[Any] = []
        for name, structure in self._structures.items():
            try:
                leaves += (
                    [given[name]] if structure.is_leaf() else structure.flatten_up_to(given[name])
                )
            except ValueError as error:
                raise InputError(f"'{name}' is not nested as its example was: {error}") from None
        operands = []
        for leaf, traced in zip(leaves, self._leaves, strict=True):
            if not isinstance(traced, ConstantArgument):
                operands.append(leaf)
            elif type(leaf) is not type(traced.value) or repr(leaf) != repr(traced.value):
                raise InputError(
                    f"the model was exported with {traced.name} fixed at {traced.value!r}, but was "
                    f"given {leaf!r}; compile it again with that value in the examples"
                )
        return operands

    def nested(self, results: Sequence[Any]) -> Any:
        computed = iter(results)
        leaves = [
            x.value if isinstance(x, ConstantArgument) else next(computed) for x in self._results
        ]
        return self._result_structure.unflatten(leaves)
