"""The structure of a graph or a function: its steps, the edges between them, and their order."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nnopt.errors import ModelError
from nnopt.importers.diagnostics import blaming
from nnopt.importers.tensorflow.definitions import Definition
from nnopt.importers.tensorflow.protos import FunctionDef, NodeDef
from nnopt.importers.traversal import topological_order

FORWARDING = frozenset(
    {"Identity", "IdentityN", "RefIdentity", "PlaceholderWithDefault", "ReadVariableOp", "Snapshot"}
    | {"StopGradient", "PreventGradient", "GuaranteeConst", "DeepCopy", "DebugGradientIdentity"}
    | {"Print", "DebugIdentity", "DebugIdentityV2"}
)
"""The ops whose outputs are their inputs. What they print is left out."""

_STATEFUL_CHECKS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})
CHECKS = _STATEFUL_CHECKS | {"EnsureShape"}
"""The ops that are run for the errors that they raise, even if nothing reads their results."""


class Port(NamedTuple):
    """One output of a step."""

    step: str
    number: int = 0

    @staticmethod
    def parse(text: str) -> Port:
        found = re.fullmatch(r"(.*):([0-9]{1,9})", text)
        return Port(found[1], int(found[2])) if found else Port(text)

    def __str__(self) -> str:
        return f"{self.step}:{self.number}" if self.number else self.step


@dataclass(frozen=True, eq=False)
class GraphStep:
    """A node, or a whole loop or conditional that was made of several."""

    name: str
    op: str
    inputs: tuple[Port, ...]
    controls: tuple[str, ...] = ()
    node: NodeDef | None = None
    bodies: Mapping[str, Body | Sequence[Body]] = field(default_factory=dict)
    """A step without a node has these in place of attributes that name functions."""

    def forwarding(self, *inputs: Port) -> GraphStep:
        """A step of the same name whose outputs are `inputs`."""
        return GraphStep(self.name, "IdentityN", inputs, self.controls)


Steps = Mapping[str, GraphStep]


@dataclass(frozen=True, eq=False)
class Body:
    """A graph that computes `results` from `parameters`. It may need only some of `steps`."""

    steps: Steps
    parameters: tuple[Port, ...]
    results: tuple[Port, ...]
    controls: tuple[str, ...] = ()
    """The steps that run whenever it does, although no result waits for them."""

    def in_order(self, results: Iterable[Port], follow_controls: bool = False) -> list[GraphStep]:
        """The steps that `results` need, each after those that it reads."""
        given = set(self.parameters)

        def makers_of(ports: Iterable[Port], user: str) -> list[str]:
            names = [port.step for port in ports if port not in given]
            if absent := [name for name in names if name not in self.steps]:
                raise ModelError(f"{user} '{absent[0]}', but the model has no such node")
            return names

        def needs(name: str) -> list[str]:
            step = self.steps[name]
            ports = [*step.inputs, *(map(Port, step.controls) if follow_controls else ())]
            return makers_of(ports, f"node '{name}' reads")

        roots = makers_of(results, "an output is to be")
        return [self.steps[name] for name in topological_order(roots, needs)]

    def executed(self) -> list[GraphStep]:
        """The steps that TensorFlow would run, control dependencies included, in its order."""
        given, seen, ordered = set(self.parameters), set[str](), list[GraphStep]()
        stack = [(x, False) for x in reversed([*map(Port, self.controls), *self.results])]
        while stack:
            port, expanded = stack.pop()
            if expanded:
                ordered.append(self.steps[port.step])
            elif port not in given and port.step not in seen and port.step in self.steps:
                seen.add(port.step)
                step = self.steps[port.step]
                stack.append((port, True))
                stack += [(x, False) for x in reversed([*map(Port, step.controls), *step.inputs])]
        return ordered

    def source_of(self, port: Port, stops: Container[Port]) -> Port:
        """The tensor that `port` is a mere copy of."""
        for _ in self.steps:  # A cycle is reported when the steps are put in order.
            step = self.steps.get(port.step)
            if port in stops or step is None or step.op not in FORWARDING:
                break
            if port.number >= len(step.inputs):
                break
            port = step.inputs[port.number]
        return port


def steps_of(nodes: Iterable[NodeDef], parse: Callable[[str], Port] = Port.parse) -> Steps:
    steps: dict[str, GraphStep] = {}
    for node in nodes:
        if node.name in steps:
            raise ModelError(f"two nodes are called '{node.name}'")
        inputs = tuple(parse(text) for text in node.input if not text.startswith("^"))
        controls = tuple(text[1:] for text in node.input if text.startswith("^"))
        steps[node.name] = GraphStep(node.name, node.op, inputs, controls, node)
    return steps


def body_of(function: FunctionDef, define: Callable[[str], Definition | None]) -> Body:
    """Within a function a tensor is spelled `parameter` or `node:output:position`."""
    nodes = {node.name: node for node in function.node_def}

    def parse(text: str) -> Port:
        name, _, output = text.partition(":")
        if name not in nodes or (definition := define(nodes[name].op)) is None:
            return Port(name)
        output, position = Port.parse(output)
        with blaming(name, nodes[name].op):
            return Port(name, definition.first_output(nodes[name], output) + position)

    signature = function.signature
    if absent := [arg.name for arg in signature.output_arg if arg.name not in function.ret]:
        raise ModelError(f"the function '{signature.name}' does not compute '{absent[0]}'")
    controls = sorted(function.control_ret.values())
    if not any(node.op == "Switch" for node in nodes.values()):  # Else some may be dead.
        controls += [name for name, node in nodes.items() if node.op in _STATEFUL_CHECKS]
    return Body(
        steps_of(function.node_def, parse),
        tuple(Port(arg.name) for arg in signature.input_arg),
        tuple(parse(function.ret[arg.name]) for arg in signature.output_arg),
        tuple(name for name in controls if name in nodes),
    )
