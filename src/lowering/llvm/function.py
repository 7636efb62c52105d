"""Building one LLVM function: instructions, structured control flow and hoisting.

Loops and branches open nested scopes. An instruction can be emitted into any open scope, and
each scope remembers what it has computed. That is all the code motion and value numbering that
the kernels need, so LLVM's own optimiser does not have to run.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache

from xdsl.dialects import builtin, llvm
from xdsl.dialects.builtin import (
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    FloatAttr,
    IntegerAttr,
    IntegerType,
    StringAttr,
    SymbolRefAttr,
    VectorType,
    i1,
    i32,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from nnopt.dialects import llvmx
from nnopt.dialects.dtypes import DType, Number, kind_of
from nnopt.dialects.llvmx import POINTER as POINTER

State = list[SSAValue]
"""The values that a loop carries from one iteration to the next."""


@cache
def scalar_type(dtype: DType) -> Attribute:
    if kind_of(dtype) == "f":
        return builtin.f32 if dtype.itemsize == 4 else builtin.f64
    return i1 if dtype.kind == "b" else IntegerType(8 * dtype.itemsize)


@cache
def vector_type(element: Attribute, lanes: int | None) -> Attribute:
    return element if lanes is None else VectorType(element, [lanes])


def lanes_of(*values: SSAValue) -> int | None:
    """The number of lanes, or None if all the values are scalars."""
    for value in values:
        if isinstance(value.type, VectorType):
            return int(value.type.shape.data[0].data)
    return None


def element_of(value: SSAValue) -> Attribute:
    return value.type.element_type if isinstance(value.type, VectorType) else value.type


@cache
def _intrinsic_name(name: str, overloads: tuple[Attribute, ...]) -> Attribute:
    return StringAttr(".".join(["llvm", name, *map(llvmx.type_suffix, overloads)]))


@lru_cache(maxsize=64)
def _symbol(name: str) -> Attribute:
    return SymbolRefAttr(name)


@cache
def _default_properties(op: type[Operation]) -> dict[str, Attribute]:
    definitions = op.get_irdl_definition().properties.items()  # type: ignore[attr-defined]
    return {name: d.default_value for name, d in definitions if d.default_value is not None}


@cache
def _i64_attribute(value: Number) -> Attribute:
    return number_attribute(value, i64)


@cache
def _i32_array(*values: int) -> Attribute:
    return DenseArrayBase.from_list(i32, values)


def number_attribute(value: Number, kind: Attribute) -> IntegerAttr | FloatAttr:
    if isinstance(kind, IntegerType):
        return IntegerAttr(int(value), kind, truncate_bits=True)
    assert isinstance(kind, builtin.Float32Type | builtin.Float64Type)
    return FloatAttr(float(value), kind)


@dataclass
class _Scope:
    block: Block
    known: dict[Hashable, SSAValue] = field(default_factory=dict)


class IrBuilder:
    def __init__(
        self,
        name: str,
        parameters: Sequence[Attribute],
        result: Attribute | None = None,
        exported: bool = False,
        index: IntegerType = i64,
    ) -> None:
        self.index = index
        """The type of loop counters and offsets. Positions that are data always have 64 bits."""
        self._entry = Block(arg_types=parameters)
        signature = llvm.LLVMFunctionType(parameters, result)
        linkage = llvm.LinkageAttr("external" if exported else "internal")
        self.op = llvm.FuncOp(name, signature, linkage, body=Region(self._entry))
        self.name, self.args = name, self._entry.args
        self._scopes = [_Scope(self._entry)]
        self._constants: dict[Hashable, SSAValue] = {}
        self._numbers: dict[SSAValue, Number] = {}

    # Scopes

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    @contextmanager
    def at_depth(self, depth: int) -> Iterator[None]:
        scopes = self._scopes
        self._scopes = scopes[: depth + 1]
        yield
        self._scopes = scopes

    def once(
        self, key: Hashable, make: Callable[[], SSAValue], depth: int | None = None
    ) -> SSAValue:
        """The value remembered under `key`, made in the scope at `depth` if there is none."""
        for scope in reversed(self._scopes):
            if key in scope.known:
                return scope.known[key]
        with self.at_depth(self.depth if depth is None else depth):
            value = self._scopes[-1].known[key] = make()
        return value

    def add(self, op: Operation) -> Operation:
        block = self._scopes[-1].block
        last = block.last_op
        if isinstance(last, llvm.BrOp | llvm.CondBrOp):
            block.insert_op_before(op, last)
        else:
            block.add_op(op)
        return op

    def emit(
        self,
        kind: type[Operation],
        operands: Sequence[SSAValue],
        result: Attribute,
        **properties: Attribute,
    ) -> SSAValue:
        # Op.create is three times faster than the ops' own constructors.
        properties = _default_properties(kind) | properties
        op = kind.create(operands=operands, result_types=[result], properties=properties)
        return self.add(op).results[0]

    # Control flow

    def loop(
        self,
        start: SSAValue,
        stop: SSAValue,
        state: State,
        body: Callable[[SSAValue, State], State],
        runs_once: bool = False,
        goes_on: Callable[[State], SSAValue] | None = None,
    ) -> State:
        """Count from `start` to `stop`. With `runs_once` there is no test before the first trip.

        `goes_on` sees the state after each trip, and may end the loop early.
        """
        types = [value.type for value in state]
        first = self._new_block([self.index, *types])
        after = Block(arg_types=[] if runs_once else types)
        if runs_once:
            self.add(llvm.BrOp(first, start, *state))
        else:
            entered = self.compare("slt", start, stop)
            self.add(llvm.CondBrOp(entered, first, [start, *state], after, state))
        self._scopes.append(_Scope(first))
        carried = body(first.args[0], list(first.args[1:]))
        following = self.binary(llvm.AddOp, first.args[0], self.integer(1))
        again = self.compare("slt", following, stop)
        if goes_on is not None:
            again = self.binary(llvm.AndOp, again, goes_on(carried))
        self.add(
            llvm.CondBrOp(again, first, [following, *carried], after, [] if runs_once else carried)
        )
        self._scopes.pop()
        self._continue_in(after)
        return carried if runs_once else list(after.args)

    def branch(
        self, condition: SSAValue, if_true: Callable[[], State], if_false: Callable[[], State]
    ) -> State:
        arms, after = (Block(), Block()), Block()
        self.add(llvm.CondBrOp(condition, arms[0], [], arms[1], []))
        for block, arm in zip(arms, (if_true, if_false), strict=True):
            self.op.body.add_block(block)
            self._scopes.append(_Scope(block))
            state = arm()
            for value in state[len(after.args) :]:
                after.insert_arg(value.type, len(after.args))
            self.add(llvm.BrOp(after, *state))
            self._scopes.pop()
        self._continue_in(after)
        return list(after.args)

    def loop_while(self, condition: Callable[[], SSAValue], body: Callable[[], object]) -> None:
        test, inside, after = self._new_block([]), Block(), Block()
        self.add(llvm.BrOp(test))
        self._scopes.append(_Scope(test))
        self.add(llvm.CondBrOp(condition(), inside, [], after, []))
        self._continue_in(inside)
        body()
        self.add(llvm.BrOp(test))
        self._scopes.pop()
        self._continue_in(after)

    def return_if(self, condition: SSAValue, status: SSAValue | int) -> None:
        leave, stay = self._new_block([]), Block()
        self.add(llvm.CondBrOp(condition, leave, [], stay, []))
        leave.add_op(llvm.ReturnOp(self.integer(status) if isinstance(status, int) else status))
        self._continue_in(stay)

    def finish(self, value: SSAValue | None = None) -> llvm.FuncOp:
        self.add(llvm.ReturnOp(value))
        return self.op

    def _new_block(self, types: Sequence[Attribute]) -> Block:
        self.op.body.add_block(block := Block(arg_types=types))
        return block

    def _continue_in(self, block: Block) -> None:
        self.op.body.add_block(block)
        self._scopes[-1].block = block

    # Values

    def _in_entry(self, op: Operation) -> SSAValue:
        if self._entry.first_op is None:
            self._entry.add_op(op)
        else:
            self._entry.insert_op_before(op, self._entry.first_op)
        return op.results[0]

    def constant(self, value: Number, kind: Attribute) -> SSAValue:
        key = value if kind is i64 else (repr(value), kind)  # Types are slow to hash.
        if key not in self._constants:
            number = _i64_attribute(value) if kind is i64 else number_attribute(value, kind)
            op = llvm.ConstantOp.create(result_types=[kind], properties={"value": number})
            self._constants[key] = self._in_entry(op)
            self._numbers[op.result] = value
        return self._constants[key]

    def integer(self, value: int) -> SSAValue:
        return self.constant(value, self.index)

    def as_index(self, word: SSAValue) -> SSAValue:
        """A 64-bit position that is known to lie in a buffer, fit to compute offsets with."""
        return word if self.index is i64 else self.convert(llvm.TruncOp, word, self.index)

    def as_word(self, index: SSAValue) -> SSAValue:
        return index if self.index is i64 else self.convert(llvm.SExtOp, index, i64)

    def number_of(self, value: SSAValue) -> Number | None:
        """The value of a scalar constant."""
        return self._numbers.get(value)

    def vector(self, values: Sequence[Number], element: Attribute) -> SSAValue:
        key = (repr(list(values)), element)
        if key not in self._constants:
            kind = vector_type(element, len(values))
            if isinstance(element, IntegerType):
                values = [element.normalized_value(int(x), truncate_bits=True) or 0 for x in values]
            dense = DenseIntOrFPElementsAttr.from_list(kind, values)  # type: ignore[call-overload]
            self._constants[key] = self._in_entry(llvm.ConstantOp(dense, kind))
        return self._constants[key]

    def undefined(self, kind: Attribute) -> SSAValue:
        if kind not in self._constants:
            self._constants[kind] = self._in_entry(llvm.UndefOp(kind))
        return self._constants[kind]

    def null(self) -> SSAValue:
        if None not in self._constants:
            self._constants[None] = self._in_entry(llvm.ZeroOp.create(result_types=[POINTER]))
        return self._constants[None]

    def stack_words(self, count: int) -> SSAValue:
        size = llvm.ConstantOp(IntegerAttr(count, i64), i64)
        memory = self._in_entry(llvm.AllocaOp(size, i64, alignment=8))
        self._in_entry(size)
        return memory

    def splat(self, value: SSAValue, lanes: int | None) -> SSAValue:
        if lanes is None or isinstance(value.type, VectorType):
            return value

        def make() -> SSAValue:
            if value in self._numbers:
                return self.vector([self._numbers[value]] * lanes, value.type)
            empty = self.undefined(vector_type(value.type, lanes))
            return self.shuffle(self.insert(empty, value, 0), [0] * lanes)

        return self.once(("splat", value, lanes), make)

    def matched(self, *values: SSAValue) -> list[SSAValue]:
        """The values, all as vectors if any of them is one."""
        lanes = lanes_of(*values)
        return [self.splat(value, lanes) for value in values]

    def insert(self, vector: SSAValue, value: SSAValue, lane: int) -> SSAValue:
        return self.emit(llvm.InsertElementOp, [vector, value, self.integer(lane)], vector.type)

    def extract(self, vector: SSAValue, lane: int) -> SSAValue:
        return self.emit(llvmx.ExtractElementOp, [vector, self.integer(lane)], element_of(vector))

    def shuffle(
        self, vector: SSAValue, lanes: Sequence[int], second: SSAValue | None = None
    ) -> SSAValue:
        """The lanes of `second` are numbered after those of `vector`."""
        kind = vector_type(element_of(vector), len(lanes))
        return self.emit(
            llvm.ShuffleVectorOp, [vector, second or vector], kind, mask=_i32_array(*lanes)
        )

    def binary(self, kind: type[Operation], a: SSAValue, b: SSAValue) -> SSAValue:
        operands = self.matched(a, b)
        return self.emit(kind, operands, operands[0].type)

    def convert(self, kind: type[Operation], value: SSAValue, element: Attribute) -> SSAValue:
        return self.emit(kind, [value], vector_type(element, lanes_of(value)))

    def compare(self, predicate: str, a: SSAValue, b: SSAValue) -> SSAValue:
        operands, result = self.matched(a, b), vector_type(i1, lanes_of(a, b))
        if isinstance(element_of(a), IntegerType):
            code = _i64_attribute(llvm.ICmpPredicateFlag(predicate).to_int())
            return self.emit(llvm.ICmpOp, operands, result, predicate=code)
        code = _i64_attribute(llvm.FCmpPredicateFlag(predicate).to_int())
        return self.emit(llvmx.FCmpOp, operands, result, predicate=code)

    def select(self, condition: SSAValue, a: SSAValue, b: SSAValue) -> SSAValue:
        lanes = lanes_of(condition, a, b)
        a, b = self.splat(a, lanes), self.splat(b, lanes)
        return self.emit(llvmx.SelectOp, [condition, a, b], a.type)

    def both(self, a: SSAValue | None, b: SSAValue | None) -> SSAValue | None:
        """The conjunction of two conditions, where None means true."""
        return self.binary(llvm.AndOp, a, b) if a is not None and b is not None else a or b

    def intrinsic(
        self, name: str, args: Sequence[SSAValue], result: Attribute | None, *overloads: Attribute
    ) -> SSAValue:
        """Call `llvm.NAME`. Without a result, the return value is the first argument."""
        kind = llvm.CallIntrinsicOp
        properties = _default_properties(kind) | {
            "intrin": _intrinsic_name(name, overloads),
            "operandSegmentSizes": _i32_array(len(args), 0),
        }
        results = [] if result is None else [result]
        op = self.add(kind.create(operands=args, result_types=results, properties=properties))
        return op.results[0] if op.results else args[0]

    def uniform_intrinsic(self, name: str, *args: SSAValue) -> SSAValue:
        """An intrinsic whose operands and result all have one type."""
        operands = self.matched(*args)
        return self.intrinsic(name, operands, operands[0].type, operands[0].type)

    def call(
        self, name: str, args: Sequence[SSAValue], result: Attribute | None = None
    ) -> Operation:
        properties = {"callee": _symbol(name), "operandSegmentSizes": _i32_array(len(args), 0)}
        results = [] if result is None else [result]
        return self.add(
            llvm.CallOp.create(operands=args, result_types=results, properties=properties)
        )

    def call_pointer(self, callee: SSAValue, *args: SSAValue) -> SSAValue:
        """Call a function that returns an i64."""
        return self.add(llvmx.call_pointer(callee, args, i64)).results[0]

    def address_of(self, name: str) -> SSAValue:
        if name not in self._constants:
            self._constants[name] = self._in_entry(llvm.AddressOfOp(name, POINTER))
        return self._constants[name]

    # Memory

    def advance(self, pointer: SSAValue, count: SSAValue | int, element: Attribute) -> SSAValue:
        if count == 0:
            return pointer
        offset = self.integer(count) if isinstance(count, int) else count
        kind, indices = vector_type(POINTER, lanes_of(offset)), llvmx.GEPOp.BY_ONE_OPERAND
        return self.emit(
            llvmx.GEPOp, [pointer, offset], kind, elem_type=element, rawConstantIndices=indices
        )

    def load(self, pointer: SSAValue, kind: Attribute, alignment: int = 8) -> SSAValue:
        return self.emit(llvm.LoadOp, [pointer], kind, alignment=_i64_attribute(alignment))

    def store(self, value: SSAValue, pointer: SSAValue, alignment: int = 8) -> None:
        properties = {"alignment": _i64_attribute(alignment)}
        self.add(llvm.StoreOp.create(operands=[value, pointer], properties=properties))

    def load_word(self, table: SSAValue, position: int, kind: Attribute = i64) -> SSAValue:
        return self.load(self.advance(table, position, i64), kind)

    def store_word(self, value: SSAValue, table: SSAValue, position: int) -> None:
        self.store(value, self.advance(table, position, i64))
