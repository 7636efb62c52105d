"""A graph's inputs and outputs: finding them where it names none, and typing the inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from nnopt.dialects import index
from nnopt.dialects.dtypes import DType
from nnopt.dialects.index import Shape
from nnopt.errors import ModelError
from nnopt.importers.tensorflow.frames import kind_of
from nnopt.importers.tensorflow.operators import PLACEHOLDERS, Operators
from nnopt.importers.tensorflow.structure import FORWARDING, Body, Port, Step, Steps
from nnopt.importers.tensorflow.tensors import element_type, numeric_type, partial_shape

_NEVER_OUTPUTS = frozenset(
    {*PLACEHOLDERS, "PlaceholderWithDefault", "Switch", "_SwitchN", "Enter", "NextIteration"}
    | {"LoopCond", "NoOp", "Assert", "Assign", "AssignAdd", "AssignSub", "VarIsInitializedOp"}
)

_FIRST_WITH_SCALARS = 22
"""Before this version of the format, a placeholder's empty shape meant an unknown one."""


def find_outputs(steps: Steps, operators: Operators) -> dict[str, Port]:
    """The tensors of the nodes that nothing reads, except scraps of control flow and weights."""
    read = {port.step for step in steps.values() for port in step.inputs}
    awaited = {name for step in steps.values() for name in step.controls}
    ends = [x for x in steps.values() if x.name not in read and kind_of(x) not in _NEVER_OUTPUTS]
    likely = [x for x in ends if x.name not in awaited and not _is_scrap(x, steps)]
    exits = [x for x in steps.values() if kind_of(x) == "Exit"]
    continued = {_loop_of(x, steps) for x in exits if x.name in read}
    likely = [x for x in likely if kind_of(x) != "Exit" or _loop_of(x, steps) not in continued]
    ports = [port for step in likely or ends for port in _numeric_outputs(step, operators)]
    return {str(port): port for port in ports}


def _is_scrap(step: Step, steps: Steps) -> bool:
    source = steps.get(step.inputs[0].step) if step.inputs else None
    if step.op not in FORWARDING or source is None:
        return step.op == "Const"
    is_weight = source.op == "Const" and step.name.endswith(("/read", "/ReadVariableOp"))
    return is_weight or kind_of(source) == "Switch" or step.name.endswith("/pred_id")


def _loop_of(leave: Step, steps: Steps) -> tuple[Port, ...]:
    switch = steps.get(leave.inputs[0].step)
    return () if switch is None else switch.inputs[1:]


def _numeric_outputs(step: Step, operators: Operators) -> Iterator[Port]:
    definition = operators.definition(step.op)
    if definition is None or step.op in ("Identity", "Const") or kind_of(step) == "Merge":
        yield Port(step.name)
        return
    with step.blamed():
        args = definition.op.output_arg
        outputs = [(arg.name, code) for arg in args for code in definition.types(step.node, arg)]
    for number, (name, code) in enumerate(outputs):
        is_usable = numeric_type(code) is not None or not operators.is_supported(step.op)
        if is_usable and not name.startswith("reserve_space"):
            yield Port(step.name, number)


def choose_outputs(names: Sequence[str], known: Mapping[str, Port]) -> dict[str, Port]:
    """Each name is one of those `known` or any tensor of the graph, with or without `:0`."""
    by_port = {Port.parse(name): port for name, port in known.items()}
    return {name: by_port.get(Port.parse(name), Port.parse(name)) for name in names}


def find_inputs(
    steps: Steps, outputs: Collection[Port], named: Collection[str], operators: Operators
) -> dict[str, Port]:
    """The placeholders that the outputs depend on.

    One with a default keeps it, unless it is `named` or the graph would have no input at all.
    """
    given = {Port.parse(name).step for name in named}
    cuts = tuple(Port(name) for name in given if name in steps)
    body = operators.structured(Body(steps, cuts, tuple(outputs)))
    needed = given.union(step.name for step in body.in_order(body.results))
    typed = [x for x in steps.values() if x.name in needed and _has_numeric_type(x)]
    optional = [x for x in typed if x.op == "PlaceholderWithDefault"]
    inputs = [x for x in typed if x.op in PLACEHOLDERS] + [x for x in optional if x.name in given]
    return {step.name: Port(step.name) for step in inputs or optional}


def _has_numeric_type(step: Step) -> bool:
    declared = None if step.node is None else step.node.attr.get("dtype")
    return declared is None or numeric_type(declared.type) is not None


@dataclass(frozen=True)
class Declared:
    dtype: DType
    shape: Shape | None
    """None if not even the rank is given."""

    @staticmethod
    def of(name: str, port: Port, steps: Steps, operators: Operators, version: int) -> Declared:
        """Each open size is a symbol of its own, since TensorFlow ties none to another."""
        if port.step not in steps:
            raise ModelError(f"an input is to be '{port}', but the model has no such node")
        step = steps[port.step]
        with step.blamed():
            definition = operators.definition(step.op)
            types = [] if definition is None else definition.output_types(step.node)
            if definition is None or port.number >= len(types):
                raise ModelError(f"it has no output {port.number} to serve as an input")
            if "Placeholder" in step.op:
                sizes = partial_shape(definition.attribute(step.node, "shape").shape)
                sizes = None if sizes == () and 0 < version < _FIRST_WITH_SCALARS else sizes
            else:
                sizes = None
            noted = step.node.attr.get("_output_shapes") if step.node is not None else None
            if sizes is None and noted is not None and port.number < len(noted.list.shape):
                sizes = partial_shape(noted.list.shape[port.number])
            dtype = element_type(types[port.number])
        if sizes is None:
            return Declared(dtype, None)
        stem = str(Port.parse(name))
        shape = (index.symbol(f"{stem}_{axis}") if n is None else n for axis, n in enumerate(sizes))
        return Declared(dtype, tuple(shape))
