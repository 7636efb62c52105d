"""A graph's inputs and outputs: finding them where it names none, and typing the inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from nnopt.dialects import index
from nnopt.errors import ModelError
from nnopt.importers.diagnostics import blaming
from nnopt.importers.frontend import Declared
from nnopt.importers.tensorflow.definitions import Definition
from nnopt.importers.tensorflow.frames import kind_of
from nnopt.importers.tensorflow.operators import PLACEHOLDERS, TensorFlowOperators
from nnopt.importers.tensorflow.protos import NodeDef
from nnopt.importers.tensorflow.structure import FORWARDING, Body, GraphStep, Port, Steps
from nnopt.importers.tensorflow.tensors import (
    PartialShape,
    element_type,
    numeric_type,
    partial_shape,
)

_NEVER_OUTPUTS = frozenset(
    {*PLACEHOLDERS, "PlaceholderWithDefault", "Switch", "_SwitchN", "Enter", "NextIteration"}
    | {"LoopCond", "NoOp", "Assert", "Assign", "AssignAdd", "AssignSub", "VarIsInitializedOp"}
)

_FIRST_WITH_SCALARS = 22
"""Before this version of the format, a placeholder's empty shape meant an unknown one."""


def find_outputs(steps: Steps, operators: TensorFlowOperators) -> dict[str, Port]:
    """Find the tensors that nothing reads, except weights and leftovers of control flow."""
    read = {port.step for step in steps.values() for port in step.inputs}
    awaited = {name for step in steps.values() for name in step.controls}
    ends = [x for x in steps.values() if x.name not in read and kind_of(x) not in _NEVER_OUTPUTS]
    likely = [x for x in ends if x.name not in awaited and not _is_leftover(x, steps)]
    # A loop gives all its variables. If one of them goes further, the others are by-products.
    continued = {_loop_left_by(x, steps) for x in steps.values() if x.name in read} - {None}
    likely = [x for x in likely if _loop_left_by(x, steps) not in continued]
    ports = [port for step in likely or ends for port in _numeric_outputs(step, operators)]
    return {str(port): port for port in ports}


def _is_leftover(step: GraphStep, steps: Steps) -> bool:
    source = steps.get(step.inputs[0].step) if step.inputs else None
    if step.op not in FORWARDING or source is None:
        return step.op == "Const"
    is_weight = source.op == "Const" and step.name.endswith(("/read", "/ReadVariableOp"))
    return is_weight or kind_of(source) == "Switch" or step.name.endswith("/pred_id")


def _loop_left_by(step: GraphStep, steps: Steps) -> str | None:
    source = steps.get(step.inputs[0].step) if step.inputs else None
    if source is None:
        return None
    if kind_of(step) == "Exit" and source.inputs:
        return source.inputs[-1].step
    is_own = step.name.startswith(f"{source.name}/Identity")
    return source.name if is_own and source.op in ("While", "StatelessWhile") else None


def _numeric_outputs(step: GraphStep, operators: TensorFlowOperators) -> Iterator[Port]:
    definition = operators.definition(step.op)
    if definition is None or step.op in ("Identity", "Const") or kind_of(step) == "Merge":
        if _has_numeric_type(step, "T"):
            yield Port(step.name)
        return
    with blaming(step.name, step.op):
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
    steps: Steps, outputs: Collection[Port], named: Collection[str], operators: TensorFlowOperators
) -> tuple[dict[str, Port], dict[str, Port]]:
    """The placeholders that the outputs depend on: the inputs, and those that keep a default.

    A default is kept unless its placeholder is `named`, or the graph would have no input at all.
    """
    given = {Port.parse(name).step for name in named}
    cuts = tuple(Port(name) for name in given if name in steps)
    body = operators.structured(Body(steps, cuts, tuple(outputs)))
    needed = given.union(step.name for step in operators.needed(body, body.results))
    typed = [x for x in steps.values() if x.name in needed and _has_numeric_type(x)]
    optional = [x for x in typed if x.op == "PlaceholderWithDefault"]
    inputs = [x for x in typed if x.op in PLACEHOLDERS] + [x for x in optional if x.name in given]
    ports = {step.name: Port(step.name) for step in inputs or optional}
    return ports, {step.name: Port(step.name) for step in optional if step.name not in ports}


def _has_numeric_type(step: GraphStep, attribute: str = "dtype") -> bool:
    declared = None if step.node is None else step.node.attr.get(attribute)
    return declared is None or numeric_type(declared.type) is not None


def declare_input(
    name: str, port: Port, steps: Steps, operators: TensorFlowOperators, version: int
) -> Declared:
    """Each dynamic size gets a symbol of its own, since TensorFlow ties none to another."""
    if port.step not in steps:
        raise ModelError(f"an input is to be '{port}', but the model has no such node")
    step = steps[port.step]
    with blaming(step.name, step.op):
        definition = operators.definition(step.op)
        types = [] if definition is None else definition.output_types(step.node)
        if definition is None or port.number >= len(types):
            raise ModelError(f"it has no output {port.number} to serve as an input")
        dtype = element_type(types[port.number])
        sizes = _stated_shape(step.node, definition, port.number, version)
    if sizes is None:
        return Declared(name, dtype, None)
    stem = Port.parse(name)
    shape = (index.symbol(f"{stem}_{axis}") if n is None else n for axis, n in enumerate(sizes))
    return Declared(name, dtype, tuple(shape))


def _stated_shape(node: NodeDef, definition: Definition, output: int, version: int) -> PartialShape:
    if node.op.startswith("Placeholder") and "shape" in definition.attributes:
        sizes = partial_shape(definition.attribute(node, "shape").shape)
        if sizes or (sizes == () and not 0 < version < _FIRST_WITH_SCALARS):
            return sizes
    noted = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else []
    return partial_shape(noted[output]) if output < len(noted) else None
