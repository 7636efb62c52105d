"""Finding out what a step means: an op with a converter, or a call to one of the functions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from nnopt.errors import ModelError
from nnopt.importers.causes import refuse, refuse_unsupported
from nnopt.importers.diagnostics import blaming, check_depth, some_nodes
from nnopt.importers.tensorflow.conditionals import with_conditionals
from nnopt.importers.tensorflow.definitions import Definition, definition_of
from nnopt.importers.tensorflow.frames import INSIDE_LOOP, with_loops
from nnopt.importers.tensorflow.protos import GraphDef
from nnopt.importers.tensorflow.registry import COMPLEX_FORMS, CONVERTERS
from nnopt.importers.tensorflow.structure import CHECKS, FORWARDING, Body, GraphStep, Port, body_of
from nnopt.importers.tensorflow.tensors import RESOURCE
from nnopt.importers.traversal import scan_operators

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")

_VARIABLE = "a variable"
"""The operator scan lists every kind of variable under this name."""

_READS_VARIABLE = re.compile("Variable|^Resource")

_BUILT_IN = FORWARDING | {"Const", "HostConst", INSIDE_LOOP, *PLACEHOLDERS}


def is_built_in(op: str) -> bool:
    return op in _BUILT_IN or op in CONVERTERS or op in COMPLEX_FORMS


def is_variable(step: GraphStep) -> bool:
    if step.op in PLACEHOLDERS and step.node is not None and "dtype" in step.node.attr:
        return bool(step.node.attr["dtype"].type == RESOURCE)
    return step.op in ("Variable", "VariableV2", "VarHandleOp", "AutoReloadVariable")


class TensorFlowOperators:
    """The ops and functions that one graph can use."""

    def __init__(self, graph: GraphDef) -> None:
        self._functions = {x.signature.name: x for x in graph.library.function}
        self._bodies: dict[str, Body] = {}
        self._structured: dict[Body, Body] = {}
        self._checks: dict[Body, list[GraphStep]] = {}
        self._depth = 0
        nodes = chain(graph.node, *(x.node_def for x in graph.library.function))
        self._has_checks = any(node.op in CHECKS for node in nodes)

    def is_function(self, name: str) -> bool:
        return name in self._functions

    def is_supported(self, op: str) -> bool:
        return is_built_in(op) or op in self._functions

    def definition(self, op: str) -> Definition | None:
        if op in self._functions:
            return Definition(self._functions[op].signature)
        return definition_of(op)

    def function(self, name: str) -> Body:
        if name not in self._functions:
            raise ModelError(f"it calls the function '{name}', which the model does not hold")
        if name not in self._bodies:
            body = body_of(self._functions[name], self.definition)
            self._bodies[name] = replace(body, steps=with_loops(body.steps))
        return self._bodies[name]

    def structured(self, body: Body) -> Body:
        if body not in self._structured:
            self._structured[body] = with_conditionals(body, self._checking_steps(body))
        return self._structured[body]

    def checks(self, body: Body) -> list[GraphStep]:
        """The steps of a structured body that are checks or hold some, in the order they run."""
        if body not in self._checks:
            self._checks[body] = self._checking_steps(body)
        return self._checks[body]

    def needed(self, body: Body, results: Iterable[Port]) -> list[GraphStep]:
        """The steps for a structured body's checks, and then those for some of its results."""
        return body.in_order([*(Port(step.name) for step in self.checks(body)), *results])

    def _checking_steps(self, body: Body) -> list[GraphStep]:
        def is_checking(step: GraphStep) -> bool:
            inner = (self.checks(self.structured(x)) for x in self.bodies_of(step))
            return step.op in CHECKS or any(inner)

        if not self._has_checks:
            return []
        check_depth(self._depth)
        self._depth += 1
        try:
            return list(filter(is_checking, body.executed()))
        finally:
            self._depth -= 1

    def bodies_of(self, step: GraphStep) -> Iterator[Body]:
        for bodies in step.bodies.values():
            yield from bodies if isinstance(bodies, Sequence) else [bodies]
        if step.op in self._functions:
            yield self.function(step.op)
        elif step.op in CONVERTERS and step.node is not None:
            for name in CONVERTERS[step.op].attributes.intersection(step.node.attr):
                value = step.node.attr[name]
                called = [value.func] if value.HasField("func") else value.list.func
                yield from (self.function(x.name) for x in called)

    def scan(self, main: Body) -> dict[str, list[str]]:
        """Return the nodes of each unsupported op. They are an error only if a result needs one."""

        def nodes_of(body: Body) -> Iterator[tuple[str, str | None, list[Body]]]:
            structured = self.structured(body)
            for step in structured.in_order(structured.results):
                with blaming(step.name, step.op):
                    callees = list(self.bodies_of(step))
                op = None if self.is_supported(step.op) else step.op
                yield step.name, _VARIABLE if is_variable(step) else op, callees

        return scan_operators(main, nodes_of)


def refuse_scanned(unsupported: Mapping[str, Sequence[str]]) -> None:
    """Refuse all that `scan` found, if it found anything."""
    if variables := unsupported.get(_VARIABLE):
        message = (
            f"the graph is not frozen, so it lacks the values of its variables "
            f"({some_nodes(variables)}); give the SavedModel instead, or freeze the graph "
            "with tf.compat.v1.graph_util.convert_variables_to_constants"
        )
        refuse([message])
    # Freezing removes the ops that read variables too.
    others = {op: x for op, x in unsupported.items() if op != _VARIABLE}
    refuse_unsupported(
        {op: x for op, x in others.items() if not (variables and _READS_VARIABLE.search(op))}
    )
