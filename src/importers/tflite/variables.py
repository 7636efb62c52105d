"""Rewriting a model so that its variables are plain values, which no operator changes.

A resource variable or a variable tensor is followed through the operators in their order. An
assignment only renames it, a recurrent layer gives its next value as another output, and a branch
or a loop takes and gives it like any other tensor. What is left is its value before the run,
which a `LOAD_VARIABLE` gives, and its value after.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.diagnostics import blaming, check_depth
from nnopt.importers.tflite.model import ABSENT, Operator, Subgraph, TFLiteModel
from nnopt.importers.tflite.tensors import TensorInfo

LOAD_VARIABLE = "variable"
"""The operator that gives a variable's value before the run. See `ops/variables.py`."""

STATE_INPUTS = {
    "LSTM": (18, 19),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (18, 19),
    "RNN": (4,),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (4,),
    "SVDF": (4,),
}
"""The inputs that each layer updates in place."""

_UNTYPED = TensorInfo("", "resource", (), frozenset(), np.zeros(0, "B"), False, None, None, None)
"""A tensor that takes its type from its value."""


@dataclass(frozen=True)
class Variable:
    name: str
    container: str = ""
    tensor: TensorInfo | None = None
    """None for a resource variable."""


@dataclass(frozen=True)
class PureModel:
    model: TFLiteModel
    entry: Subgraph
    outputs: Sequence[int]
    updates: Mapping[Variable, int]
    """The last value of each variable that is assigned, and that the outputs come to depend on."""


def without_variables(model: TFLiteModel, entry: Subgraph, outputs: Iterable[int]) -> PureModel:
    rewriter = _Rewriter(model, list(model.subgraphs))
    body = rewriter.body(entry, {}, 0)
    results = [body.read(number) for number in outputs]
    loads = {number: rewriter.load(body, x, number) for x, number in body.initial.items()}
    operators = [loads[x.outputs[0]] if x.op == LOAD_VARIABLE else x for x in body.operators]
    graph, updates = Subgraph(body.tensors, entry.inputs, (), operators), dict[Variable, int]()
    while True:  # One variable's next value may depend on another.
        _, needed = graph.needed_for([*results, *updates.values()])
        live = {x: n for x, n in body.assigned.items() if body.initial.get(x) in needed}
        if live == updates:
            return PureModel(replace(model, subgraphs=rewriter.subgraphs), graph, results, updates)
        updates = live


@dataclass(eq=False)
class _Body:
    """A subgraph as it is being rewritten. Its tensors keep their numbers."""

    source: Subgraph
    handles: dict[int, Variable]
    tensors: list[TensorInfo]
    operators: list[Operator] = field(default_factory=list)
    initial: dict[Variable, int] = field(default_factory=dict)
    """The variables that are read before they are assigned."""
    assigned: dict[Variable, int] = field(default_factory=dict)
    local: set[Variable] = field(default_factory=set)
    """The variable tensors that are filled anew in each run, and so keep nothing."""
    first_layer: dict[Variable, Operator] = field(default_factory=dict)
    """Maps a variable to its first reader, if that is a recurrent layer."""

    def new_tensor(self, name: str, like: TensorInfo = _UNTYPED) -> int:
        self.tensors.append(replace(like, name=name, is_state=False))
        return len(self.tensors) - 1

    def value(self, variable: Variable) -> int:
        if variable in self.assigned:
            return self.assigned[variable]
        if variable not in self.initial:
            number = self.initial[variable] = self.new_tensor(variable.name)
            self.operators.append(Operator(variable.name, LOAD_VARIABLE, (), (number,), {}))
        return self.initial[variable]

    def read(self, number: int) -> int:
        """A tensor that holds what this one holds now."""
        if number == ABSENT or (variable := self.variable_in(number)) is None:
            return number
        value, name = self.value(variable), f"{variable.name}/read"
        copy = self.new_tensor(name, self.tensors[number])
        self.operators.append(Operator(name, "READ_VARIABLE", (value,), (copy,), {}))
        return copy

    def variable_in(self, number: int) -> Variable | None:
        info = self.tensors[number]
        return Variable(info.name, tensor=info) if info.is_state else None

    def written(self, numbers: Iterable[int]) -> None:
        """A variable tensor that the caller or an operator fills starts from that in each run."""
        filled = {x: number for number in numbers if (x := self.variable_in(number))}
        self.assigned |= filled
        self.local |= filled.keys()

    def handle(self, operator: Operator) -> Variable:
        if not operator.inputs or operator.inputs[0] not in self.handles:
            raise UnsupportedError("which variable it uses must be known at compile time")
        return self.handles[operator.inputs[0]]

    def as_function(self, takes: Sequence[Variable], gives: Sequence[Variable]) -> Subgraph:
        """The subgraph, with some variables after its inputs and some after its outputs."""
        body = replace(
            self, tensors=[*self.tensors], operators=[*self.operators], initial={**self.initial}
        )
        outputs = (*map(body.read, self.source.outputs), *map(body.value, gives))
        args = (body.initial.get(x) or body.new_tensor(x.name) for x in takes)
        inputs = (*self.source.inputs, *args)
        operators = [x for x in body.operators if x.op != LOAD_VARIABLE]
        return Subgraph(body.tensors, inputs, outputs, operators)


@dataclass
class _Rewriter:
    model: TFLiteModel
    subgraphs: list[Subgraph]
    """The model's own, and then those that are made here."""
    bodies: dict[object, _Body] = field(default_factory=dict)
    read_as: dict[Variable, TensorInfo] = field(default_factory=dict)
    """The file states the type of a resource variable only where it is read."""

    def body(self, graph: Subgraph, handles: Mapping[int, Variable], depth: int) -> _Body:
        """`handles` gives the variables that some of its inputs stand for."""
        if (key := (graph, *handles.items())) not in self.bodies:
            check_depth(depth)
            body = _Body(graph, dict(handles), list(graph.tensors))
            body.written(graph.inputs)
            for operator in graph.operators:
                self._add(body, operator, depth)
            self.bodies[key] = body
        return self.bodies[key]

    def load(self, body: _Body, variable: Variable, number: int) -> Operator:
        like = variable.tensor or self.read_as.get(variable, _UNTYPED)
        inputs: tuple[int, ...] = ()
        options = {"variable": variable, "like": like, "is_assigned": variable in body.assigned}
        if layer := body.first_layer.get(variable):
            inputs = layer.inputs[:1]
            options["batch_axis"] = int(layer.options.get("time_major", False))
            if layer.op == "SVDF" and layer.inputs[2] != ABSENT:
                options["taps"] = next(reversed(body.tensors[layer.inputs[2]].shape), 1)
        for start in (x for graph in self.model.subgraphs for x in graph.operators):
            if start.op == "CALL_ONCE":
                first = self.body(self.model.subgraph(start.options["initializer"]), {}, 0)
                if variable in first.assigned:
                    graph = first.as_function([], [variable])
                    graph = replace(graph, inputs=(), outputs=graph.outputs[-1:])
                    options.setdefault("initial_subgraph", self._numbered(graph))
        return Operator(variable.name, LOAD_VARIABLE, inputs, (number,), options)

    def _add(self, body: _Body, operator: Operator, depth: int) -> None:
        with blaming(operator.name, operator.op):
            callees = [self.model.subgraph(number) for number in operator.subgraphs]
            if operator.op == "VAR_HANDLE":
                variable = Variable(operator.options["shared_name"], operator.options["container"])
                body.handles |= dict.fromkeys(operator.outputs, variable)
            elif operator.op == "READ_VARIABLE":
                variable = body.handle(operator)
                if operator.outputs:
                    self.read_as[variable] = body.tensors[operator.outputs[0]]
                operator = replace(operator, inputs=(body.value(variable),))
            elif operator.op == "ASSIGN_VARIABLE":
                if len(operator.inputs) != 2 or ABSENT in operator.inputs:
                    raise ModelError("it takes a variable and a value")
                body.assigned[body.handle(operator)] = body.read(operator.inputs[1])
            else:
                operator = _with_state_outputs(body, operator)
        if callees:
            operator = self._with_variables(body, operator, callees, depth)
        body.operators.append(operator)
        body.written(operator.outputs)

    def _with_variables(
        self, body: _Body, call: Operator, graphs: Sequence[Subgraph], depth: int
    ) -> Operator:
        """A branch, a loop or a composite that also takes and gives the variables that it uses."""
        args = call.inputs[call.op == "IF" :]

        def callee(graph: Subgraph) -> _Body:
            pairs = zip(graph.inputs, args, strict=False)
            handles = {inner: body.handles[x] for inner, x in pairs if x in body.handles}
            return self.body(graph, handles, depth + 1)

        callees, is_loop = list(map(callee, graphs)), call.op == "WHILE"
        givers = callees[is_loop:]
        for position, number in enumerate(call.outputs):
            found = {x.handles.get(n) for x in givers for n in x.source.outputs[position:][:1]}
            if is_loop:
                found |= {body.handles.get(n) for n in args[position:][:1]}
            if len(found) == 1 and (variable := found.pop()):
                body.handles[number] = variable
        used = [*{v: 0 for x in callees for v in (*x.initial, *x.assigned) if v not in x.local}]
        if is_loop and callees[0].assigned.keys() - callees[0].local:
            with blaming(call.name, call.op):
                raise UnsupportedError(
                    "a loop's condition that changes a variable is not supported"
                )
        changed = [v for v in used if any(v in x.assigned for x in givers)]
        used = changed + [v for v in used if v not in changed]
        gives = used if is_loop else changed
        if used and any(len(x.source.outputs) != len(call.outputs) for x in givers):
            raise ModelError(f"node '{call.name}' and its subgraph differ in their outputs")
        functions = [x.as_function(used, gives if x in givers else []) for x in callees]
        names = (name for name in call.options if name.endswith("_subgraph"))
        options = {**call.options, **dict(zip(names, map(self._numbered, functions), strict=True))}
        inputs = (*call.inputs, *map(body.value, used))
        results = [body.new_tensor(f"{call.name}/{x.name}") for x in gives]
        body.assigned |= zip(changed, results, strict=False)
        return replace(call, inputs=inputs, outputs=(*call.outputs, *results), options=options)

    def _numbered(self, graph: Subgraph) -> int:
        self.subgraphs.append(graph)
        return len(self.subgraphs) - 1


def _with_state_outputs(body: _Body, operator: Operator) -> Operator:
    """The operator on the current values of variable tensors, with an output for each update."""
    seen = {*body.initial, *body.assigned}
    if operator.op in STATE_INPUTS and len(operator.outputs) != 1:
        raise UnsupportedError("only the form with one output and variable tensors is supported")
    layer, results = replace(operator, inputs=tuple(map(body.read, operator.inputs))), []
    for position in STATE_INPUTS.get(operator.op, ()):
        number = operator.inputs[position] if position < len(operator.inputs) else ABSENT
        if number != ABSENT:
            info = body.tensors[number]
            results.append(body.new_tensor(f"{info.name}/next", info))
            if variable := body.variable_in(number):
                if variable not in seen:
                    body.first_layer[variable] = layer
                body.assigned[variable] = results[-1]
    return replace(layer, outputs=(*operator.outputs, *results))
