"""Building one LLVM function: instructions, structured control flow and hoisting.

Loops and branches open nested scopes. An instruction can be emitted into any open scope, and
each scope remembers what it has computed. That is all the code motion and value numbering that
the kernels need, so LLVM's own optimiser does not have to run.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from nnopt.dialects.dtypes import Number
from nnopt.lowering.llvm.code import Block, Edge, Function, Value, lanes_of
from nnopt.lowering.llvm.types import POINTER, VOID, Type, i1, i64, vector_type

State = list[Value]
"""The values that a loop carries from one iteration to the next."""


@dataclass
class _Scope:
    block: Block
    keys: list[Hashable] = field(default_factory=list)
    """These name the values that are forgotten when the scope ends."""


class IrBuilder:
    def __init__(
        self,
        name: str,
        parameters: Sequence[Type],
        result: Type | None = None,
        exported: bool = False,
        index: Type = i64,
    ) -> None:
        self.index = index
        """The type of loop counters and offsets. Positions that are data always have 64 bits."""
        entry = Block.taking(parameters)
        self.built = Function(name, parameters, result or VOID, exported, [entry])
        self.name, self.args = name, entry.args
        self.depth = 0
        """Instructions go into the scope at this depth."""
        self._scopes = [_Scope(entry)]
        self._known: dict[Hashable, tuple[Value, int]] = {}
        self._constants: dict[Hashable, Value] = {}

    # Scopes

    @contextmanager
    def at_depth(self, depth: int) -> Iterator[None]:
        outer, self.depth = self.depth, min(depth, self.depth)
        yield
        self.depth = outer

    def known(self, key: Hashable) -> Value | None:
        """The value that `once` has made under `key`, if the current scope can use it."""
        known = self._known.get(key)
        return known[0] if known is not None and known[1] <= self.depth else None

    def once(self, key: Hashable, make: Callable[[], Value], depth: int | None = None) -> Value:
        """The value remembered under `key`, made in the scope at `depth` if there is none."""
        current, known = self.depth, self._known.get(key)
        if known is not None and known[1] <= current:
            return known[0]
        if depth is not None and depth < current:
            self.depth = depth
        value = make()
        self._known[key] = value, self.depth
        self._scopes[self.depth].keys.append(key)
        self.depth = current
        return value

    @contextmanager
    def _scope(self, block: Block) -> Iterator[None]:
        assert self.depth == len(self._scopes) - 1, "control flow cannot be hoisted"
        self.built.blocks.append(block)
        self._scopes.append(_Scope(block))
        self.depth += 1
        yield
        for key in self._scopes.pop().keys:
            if key in self._known and self._known[key][1] == self.depth:
                del self._known[key]
        self.depth -= 1

    def emit(
        self, opcode: str, operands: Sequence[Value], result: Type, detail: object = None
    ) -> Value:
        value = Value(opcode, result, operands, detail)
        self._scopes[self.depth].block.instructions.append(value)
        return value

    # Control flow

    def loop(
        self,
        start: Value,
        stop: Value,
        state: State,
        body: Callable[[Value, State], State],
        runs_once: bool = False,
        goes_on: Callable[[State], Value] | None = None,
    ) -> State:
        """Count from `start` to `stop`. With `runs_once` there is no test before the first trip.

        `goes_on` sees the state after each trip, and may end the loop early.
        """
        types = [value.type for value in state]
        first, after = Block.taking([self.index, *types]), Block.taking([] if runs_once else types)
        if runs_once:
            self._jump(Edge(first, [start, *state]))
        else:
            entered = self.compare("slt", start, stop)
            self._fork(entered, Edge(first, [start, *state]), Edge(after, state))
        with self._scope(first):
            carried = body(first.args[0], first.args[1:])
            following = self.binary("add", first.args[0], self.integer(1))
            again = self.compare("slt", following, stop)
            if goes_on is not None:
                again = self.binary("and", again, goes_on(carried))
            leaving = Edge(after, [] if runs_once else carried)
            self._fork(again, Edge(first, [following, *carried]), leaving)
        self._continue_in(after)
        return carried if runs_once else list(after.args)

    def branch(
        self, condition: Value, if_true: Callable[[], State], if_false: Callable[[], State]
    ) -> State:
        arms, after = (Block(), Block()), Block()
        self._fork(condition, Edge(arms[0]), Edge(arms[1]))
        for block, arm in zip(arms, (if_true, if_false), strict=True):
            with self._scope(block):
                state = arm()
                after.args += [Value("argument", x.type) for x in state[len(after.args) :]]
                self._jump(Edge(after, state))
        self._continue_in(after)
        return list(after.args)

    def loop_while(self, condition: Callable[[], Value], body: Callable[[], object]) -> None:
        test, inside, after = Block(), Block(), Block()
        self._jump(Edge(test))
        with self._scope(test):
            self._fork(condition(), Edge(inside), Edge(after))
            self._continue_in(inside)
            body()
            self._jump(Edge(test))
        self._continue_in(after)

    def return_if(self, condition: Value, status: Value | int) -> None:
        returned = self.integer(status) if isinstance(status, int) else status
        leave, stay = Block(terminator=Value("return", VOID, [returned])), Block()
        self.built.blocks.append(leave)
        self._fork(condition, Edge(leave), Edge(stay))
        self._continue_in(stay)

    def finish(self, value: Value | None = None) -> Function:
        self._end(Value("return", VOID, [] if value is None else [value]))
        self.built.blocks[0].instructions[:0] = self._constants.values()
        return self.built

    def _jump(self, edge: Edge) -> None:
        self._end(Value("br", detail=(edge,)))

    def _fork(self, condition: Value, if_true: Edge, if_false: Edge) -> None:
        self._end(Value("cond_br", VOID, [condition], (if_true, if_false)))

    def _end(self, terminator: Value) -> None:
        self._scopes[self.depth].block.terminator = terminator

    def _continue_in(self, block: Block) -> None:
        self.built.blocks.append(block)
        self._scopes[self.depth].block = block

    # Values

    def _in_entry(self, key: Hashable, opcode: str, kind: Type, detail: object = None) -> Value:
        if key not in self._constants:
            self._constants[key] = Value(opcode, kind, (), detail)
        return self._constants[key]

    def constant(self, value: Number, kind: Type) -> Value:
        key = int(value) if kind.is_integer else repr(float(value))  # 0.0 equals -0.0.
        return self._in_entry((key, kind), "constant", kind, value)

    def integer(self, value: int) -> Value:
        key = value, self.index
        return self._constants.get(key) or self._in_entry(key, "constant", self.index, value)

    def as_index(self, word: Value) -> Value:
        """A 64-bit position that is known to lie in a buffer, fit to compute offsets with."""
        return word if self.index is i64 else self.convert("trunc", word, self.index)

    def as_word(self, index: Value) -> Value:
        return index if self.index is i64 else self.convert("sext", index, i64)

    def number_of(self, value: Value) -> Number | None:
        """The value of a scalar constant."""
        return value.detail if value.opcode == "constant" and value.type.lanes is None else None

    def vector(self, values: Sequence[Number], element: Type) -> Value:
        lanes, kind = tuple(values), vector_type(element, len(values))
        return self._in_entry((repr(lanes), kind), "constant", kind, lanes)

    def undefined(self, kind: Type) -> Value:
        return self._in_entry(kind, "undef", kind)

    def null(self) -> Value:
        return self._in_entry(None, "zero", POINTER)

    def address_of(self, name: str, kind: Type = POINTER) -> Value:
        return self._in_entry(name, "addressof", kind, name)

    def stack_words(self, count: int) -> Value:
        memory = Value("alloca", POINTER, [self.constant(count, i64)], (i64, 8))
        self._constants[memory] = memory
        return memory

    def splat(self, value: Value, lanes: int | None) -> Value:
        if lanes is None or value.type.lanes is not None:
            return value

        def make() -> Value:
            if value.opcode == "constant":
                return self.vector([value.detail] * lanes, value.type)
            empty = self.undefined(vector_type(value.type, lanes))
            return self.shuffle(self.insert(empty, value, 0), [0] * lanes)

        return self.once((value, lanes, "splat"), make)

    def matched(self, *values: Value) -> Sequence[Value]:
        """The values, all as vectors if any of them is one."""
        if (lanes := lanes_of(*values)) is None:
            return values
        return [value if value.type.lanes else self.splat(value, lanes) for value in values]

    def insert(self, vector: Value, value: Value, lane: int) -> Value:
        return self.emit("insertelement", [vector, value, self.integer(lane)], vector.type)

    def extract(self, vector: Value, lane: int) -> Value:
        return self.emit("extractelement", [vector, self.integer(lane)], vector.type.element)

    def shuffle(self, vector: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
        """The lanes of `second` are numbered after those of `vector`."""
        kind = vector_type(vector.type.element, len(lanes))
        return self.emit("shufflevector", [vector, second or vector], kind, tuple(lanes))

    def binary(self, opcode: str, a: Value, b: Value) -> Value:
        operands = (a, b) if a.type is b.type else self.matched(a, b)
        return self.emit(opcode, operands, operands[0].type)

    def convert(self, opcode: str, value: Value, element: Type) -> Value:
        return self.emit(opcode, [value], vector_type(element, value.type.lanes))

    def compare(self, predicate: str, a: Value, b: Value) -> Value:
        operands, opcode = self.matched(a, b), "icmp" if a.type.element.is_integer else "fcmp"
        return self.emit(opcode, operands, vector_type(i1, operands[0].type.lanes), predicate)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        lanes = lanes_of(condition, a, b)
        a, b = self.splat(a, lanes), self.splat(b, lanes)
        return self.emit("select", [condition, a, b], a.type)

    def both(self, a: Value | None, b: Value | None) -> Value | None:
        """The conjunction of two conditions, where None means true."""
        return self.binary("and", a, b) if a is not None and b is not None else a or b

    def intrinsic(
        self, name: str, args: Sequence[Value], result: Type | None, *overloads: Type
    ) -> Value:
        """Call `llvm.NAME`."""
        full_name = ".".join(["llvm", name, *[kind.suffix for kind in overloads]])
        return self.emit("call_intrinsic", args, result or VOID, full_name)

    def uniform_intrinsic(self, name: str, *args: Value) -> Value:
        """An intrinsic whose operands and result all have one type."""
        operands = self.matched(*args)
        kind = operands[0].type
        return self.emit("call_intrinsic", operands, kind, f"llvm.{name}.{kind.suffix}")

    def call(self, name: str, args: Sequence[Value], result: Type | None = None) -> Value:
        return self.emit("call", args, result or VOID, name)

    def call_pointer(self, callee: Value, *args: Value) -> Value:
        """Call a function that returns an i64."""
        return self.emit("call", [callee, *args], i64)

    # Memory

    def advance(self, pointer: Value, count: Value | int, element: Type) -> Value:
        if count == 0:
            return pointer
        offset = self.integer(count) if isinstance(count, int) else count
        kind = vector_type(POINTER, offset.type.lanes)
        return self.emit("getelementptr", [pointer, offset], kind, (element, (None,)))

    def load(self, pointer: Value, kind: Type, alignment: int = 8) -> Value:
        return self.emit("load", [pointer], kind, alignment)

    def store(self, value: Value, pointer: Value, alignment: int = 8) -> None:
        self.emit("store", [value, pointer], VOID, alignment)

    def load_word(self, table: Value, position: int, kind: Type = i64) -> Value:
        return self.load(self.advance(table, position, i64), kind)

    def store_word(self, value: Value, table: Value, position: int) -> None:
        self.store(value, self.advance(table, position, i64))
