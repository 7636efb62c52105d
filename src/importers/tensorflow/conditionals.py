"""Finding TensorFlow 1's conditionals, and giving each Merge its branches as bodies.

A Switch sends its input to one of its outputs, and the others are dead. So is every node that
reads something dead, except a Merge, which passes on its one live input. A tensor's guard is the
set of choices under which it is live. A Merge decides on the selector about which its inputs'
guards disagree, and its branches are the steps before it whose guards go beyond its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.diagnostics import blaming, check_depth
from nnopt.importers.tensorflow.frames import kind_of
from nnopt.importers.tensorflow.structure import Body, GraphStep, Port

_SWITCHES = ("Switch", "_SwitchN")
_INT32 = 3

_DEAD = Port("^dead")
"""Stands for an input of a Merge that belongs to another branch."""


class _Choice(NamedTuple):
    selector: Port
    output: int


_Guard = frozenset[_Choice]


def with_conditionals(body: Body, checks: Sequence[GraphStep]) -> Body:
    """Turn the outermost Switch and Merge nodes into steps. Inner ones wait for their branch.

    A control dependency counts only if it leads to one of `checks`.
    """
    awaited = _waiting_for(checks, body)
    needed = body.in_order([*body.results, *map(Port, awaited)])
    if not any(_is_merge(x) or _is_switch(x) for x in needed):
        return body
    guards = _Guards(body, awaited)
    joint = guards.structured(guards.merges_by_shared_steps())
    try:
        joint.in_order(joint.results)
    except ModelError:  # One Merge waits for another with which it shares a step.
        return guards.structured([[merge] for merge in guards.outermost_merges()])
    return joint


def _waiting_for(checks: Sequence[GraphStep], body: Body) -> set[str]:
    """The names of the checks, and of the steps that run after one."""
    found = {step.name for step in checks}
    for step in body.executed() if checks else ():
        if not found.isdisjoint([*step.controls, *(port.step for port in step.inputs)]):
            found.add(step.name)
    return found


def _is_merge(step: GraphStep) -> bool:
    return kind_of(step) == "Merge" and step.node is not None


def _is_switch(step: GraphStep) -> bool:
    return kind_of(step) in _SWITCHES and len(step.inputs) == 2


def _output_count(switch: GraphStep) -> int:
    declared = None if switch.node is None else switch.node.attr.get("num_outs")
    return 2 if declared is None else min(max(int(declared.i), 1), 1 << 10)


def _is_possible(guard: _Guard) -> bool:
    return len({choice.selector for choice in guard}) == len(guard)


class _Guards:
    def __init__(self, body: Body, awaited: set[str]) -> None:
        self.body, self.given, self.awaited = body, frozenset(body.parameters), awaited
        self.roots = [*body.results, *(Port(x) for x in body.controls if x in awaited)]
        self.steps = {x.name: x for x in body.in_order(self.roots, follow_controls=True)}
        self.guards: dict[str, _Guard] = {}
        self.selectors: dict[str, Port] = {}
        self.output_counts: dict[Port, int] = {}
        for step in self.steps.values():
            if _is_switch(step):
                self.selectors[step.name] = selector = body.source_of(step.inputs[1], self.given)
                self.output_counts[selector] = _output_count(step)
            self.guards[step.name] = self._guard_of(step)
            check_depth(len(self.guards[step.name]) // 4)  # Some choices lead to no nesting.

    def _guard_of(self, step: GraphStep) -> _Guard:
        if _is_merge(step):
            guards = [self.of(port) for port in self.live_inputs(step).values()]
            return frozenset.intersection(*guards) if guards else frozenset()
        waits = (self.guards.get(name, frozenset()) for name in step.controls)
        return frozenset[_Choice]().union(*map(self.of, step.inputs), *waits)

    def of(self, port: Port) -> _Guard:
        if port in self.given:
            return frozenset()
        if port.step in self.selectors:
            return self.guards[port.step] | {_Choice(self.selectors[port.step], port.number)}
        return self.guards[port.step]

    def live_inputs(self, merge: GraphStep) -> dict[int, Port]:
        inputs = {n: port for n, port in enumerate(merge.inputs) if port != _DEAD}
        return {n: x for n, x in inputs.items() if _is_possible(self.of(x))} or inputs

    def decider(self, merge: GraphStep) -> Port | None:
        choices = [dict(self.of(port)) for port in self.live_inputs(merge).values()]
        for selector in sorted(choices[0] if choices else ()):
            outputs = {choice.get(selector) for choice in choices}
            if None not in outputs and len(outputs) > 1:
                return selector
        return None

    def outermost_merges(self) -> list[GraphStep]:
        """The Merges that the results need, other than by way of another's branch."""
        needed = {port.step for port in self.roots if port not in self.given}
        merges = []
        for step in reversed(self.steps.values()):
            if step.name in needed:
                reads, waits = step.inputs, step.controls
                if _is_merge(step):
                    merges.append(step)
                    if (selector := self.decider(step)) is not None:
                        inside, outside = self.before(step, reads)
                        reads, waits = (selector, *outside), (*waits, *self.waits(step, inside))
                needed |= self.awaited.intersection(waits)
                needed.update(port.step for port in reads if port not in self.given)
        return merges[::-1]

    def before(
        self, merge: GraphStep, ports: Sequence[Port]
    ) -> tuple[dict[str, GraphStep], list[Port]]:
        """The steps of a branch that ends in `ports`, and the tensors they take from outside."""
        inside: dict[str, GraphStep] = {}
        outside: dict[Port, None] = {}
        pending, guard = list(ports), self.guards[merge.name]
        while pending:
            port = pending.pop()
            if port == _DEAD:
                continue
            if self.of(port) <= guard:
                outside[port] = None
            elif port.step not in inside:
                inside[port.step] = step = self.steps[port.step]
                waits = [x for x in step.controls if not self.guards.get(x, guard) <= guard]
                pending += [*step.inputs, *map(Port, waits)]
        return inside, list(outside)

    def waits(self, merge: GraphStep, inside: Mapping[str, GraphStep]) -> list[str]:
        """The steps before a conditional that lead to a check, and that its branches wait for."""
        names = [name for step in inside.values() for name in step.controls]
        selectors = (step.inputs[1] for step in inside.values() if _is_switch(step))
        names += [port.step for port in selectors if port not in self.given]
        guard = self.guards[merge.name]
        return [x for x in dict.fromkeys(names) if x in self.awaited and self.guards[x] <= guard]

    def merges_by_shared_steps(self) -> list[list[GraphStep]]:
        """The results of one conditional, which are computed together."""
        groups: dict[str, list[GraphStep]] = {}
        owners: dict[tuple[Port, _Guard, str], GraphStep] = {}
        for merge in self.outermost_merges():
            groups[merge.name] = group = [merge]
            if (selector := self.decider(merge)) is None:
                continue
            for step in self.before(merge, merge.inputs)[0].values():
                if _is_switch(step) or step.op in ("Identity", "Const"):
                    continue  # These cost nothing, and may serve several conditionals.
                place = selector, self.guards[merge.name], step.name
                other = groups[owners.setdefault(place, merge).name]
                if other is not group:
                    other += group
                    groups.update(dict.fromkeys((x.name for x in group), other))
                    group = other
        return list({id(group): group for group in groups.values()}.values())

    def structured(self, groups: Sequence[Sequence[GraphStep]]) -> Body:
        steps = dict(self.steps)
        for switch in filter(_is_switch, self.steps.values()):
            steps[switch.name] = _settled(switch)  # One with no Merge after it decides nothing.
        for merges in groups:
            with blaming(merges[0].name, merges[0].op):
                steps.update({step.name: step for step in self._conditional(merges)})
        return replace(self.body, steps=steps)

    def _conditional(self, merges: Sequence[GraphStep]) -> Iterator[GraphStep]:
        """Build a step for each Merge's value and `value_index`, and steps that forward them."""
        first, selector = merges[0], self.decider(merges[0])
        if selector is None:
            if len(live := self.live_inputs(first)) != 1:
                raise UnsupportedError("its inputs must come from different outputs of a Switch")
            yield from _passing_on(first, *live)
            return
        arms = [
            self._branch(merges, _Choice(selector, output))
            for output in range(self.output_counts[selector])
        ]
        taken = tuple(dict.fromkeys(port for arm in arms for port in arm.parameters))
        branches = [replace(arm, parameters=taken) for arm in arms]
        name = f"{first.name}/branches"
        waits = [
            x for merge in merges for x in self.waits(merge, self.before(merge, merge.inputs)[0])
        ]
        yield GraphStep(
            name, "Merge", (selector, *taken), tuple(waits), bodies={"branches": branches}
        )
        for position, merge in enumerate(merges):
            yield merge.forwarding(Port(name, 2 * position), Port(name, 2 * position + 1))

    def _branch(self, merges: Sequence[GraphStep], choice: _Choice) -> Body:
        inputs = [
            {n: port for n, port in self.live_inputs(merge).items() if choice in self.of(port)}
            for merge in merges
        ]
        if not all(inputs):
            raise UnsupportedError("it must have an input for each output of its Switch")
        steps, taken = self.before(merges[0], [port for x in inputs for port in x.values()])
        for name, step in steps.items():
            if self.selectors.get(name) == choice.selector:
                step = _settled(step)
            elif _is_merge(step):
                step = _narrowed(step, self.live_inputs(step))
            steps[name] = replace(step, controls=tuple(x for x in step.controls if x in steps))
        for merge, live in zip(merges, inputs, strict=True):
            steps[merge.name] = _narrowed(merge, live)
        steps[_DEAD.step] = GraphStep(_DEAD.step, "NoOp", ())
        results = tuple(Port(merge.name, output) for merge in merges for output in (0, 1))
        return Body(steps, tuple(taken), results)


def _settled(switch: GraphStep) -> GraphStep:
    return switch.forwarding(*[switch.inputs[0]] * _output_count(switch))


def _narrowed(merge: GraphStep, live: dict[int, Port]) -> GraphStep:
    """A Merge of which only some inputs can be live. All keep their positions."""
    inputs = tuple(live.get(position, _DEAD) for position in range(len(merge.inputs)))
    return replace(merge, inputs=inputs, controls=())


def _passing_on(merge: GraphStep, position: int) -> Iterator[GraphStep]:
    assert merge.node is not None
    number = type(merge.node)(op="Const")
    number.attr["value"].tensor.dtype = _INT32
    number.attr["value"].tensor.int_val.append(position)
    yield (step := GraphStep(f"{merge.name}/value_index", "Const", (), node=number))
    yield merge.forwarding(merge.inputs[position], Port(step.name))
