"""Binding a model's declared inputs to the arguments of the function that is built."""

from __future__ import annotations

from collections.abc import Sequence

from nnopt.dialects import index
from nnopt.dialects.dtypes import I64
from nnopt.dialects.nn.builder import Tensor, constant
from nnopt.dialects.nn.signature import Specialization
from nnopt.errors import UndeterminedError
from nnopt.importers.context import ImportContext
from nnopt.importers.frontend import Declared, InputBindings, item_name
from nnopt.names import respelled


def bind_inputs(
    context: ImportContext,
    inputs: Sequence[Declared],
    fixed: Specialization,
    bindings: InputBindings,
) -> dict[str, list[Tensor]]:
    """Return each input's tensors: one, those of a sequence, or none for an absent optional."""
    context.assumptions.evidence, context.unrolls = bindings.evidence, bindings.unrolls
    context.states, context.assumptions.may_hope = bindings.states, not bindings.stands_alone
    context.shared = fixed.shared
    given = respelled(fixed.shapes, {x.name for x in inputs})
    shapes = {x.name: tuple(given.get(x.name, ())) if x.shape is None else x.shape for x in inputs}
    sizes = fixed.symbol_values(shapes)

    def bind(declared: Declared) -> list[Tensor]:
        name, dtype, form = declared.name, declared.dtype, bindings.forms.get(declared.name)
        if dtype.hasobject:  # Strings reach the program as their numbers in a vocabulary.
            dtype = I64
        elif name in bindings.constants:
            return [constant(bindings.constants[name], dtype, name)]
        if form == "absent":
            return []
        if isinstance(form, tuple):
            return [
                context.add_input(item_name(name, n) if declared.is_sequence else name, dtype, x)
                for n, x in enumerate(form)
            ]
        if declared.is_sequence or (declared.is_optional and form is None):
            raise UndeterminedError(
                f"input '{name}' is not a tensor, so its form is known only at run time"
            )
        if declared.shape is None and name not in given:
            raise UndeterminedError(
                f"input '{name}' has no declared rank; give it with --shape or shapes="
            )
        shape = tuple(index.bind_symbols(size, sizes) for size in shapes[name])
        return [context.add_input(name, dtype, shape)]

    return {x.name: bind(x) for x in inputs}
