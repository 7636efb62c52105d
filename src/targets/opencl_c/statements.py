"""One `gpu.func` as an OpenCL kernel: a statement for each op, and a `for` for each axis."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from xdsl.dialects import gpu
from xdsl.ir import Block, Operation, SSAValue

from nnopt.abi.gpu import VECTOR_BYTES
from nnopt.dialects import gpux, index, loop
from nnopt.dialects.index import Index
from nnopt.dialects.loop import Axis, AxisKind
from nnopt.dialects.loop.nesting import MAX_TILE
from nnopt.dialects.primitives import PRIMITIVES, REDUCTIONS
from nnopt.errors import UnsupportedError
from nnopt.lowering.analysis.contractions import fused_product
from nnopt.lowering.gpu import accesses
from nnopt.targets.opencl_c.expressions import (
    IndexPrinter,
    is_reserved,
    number_text,
    primitive_text,
    stored_name,
    type_name,
)


class KernelPrinter:
    def __init__(self, entry: gpux.KernelEntry) -> None:
        self._entry = entry
        self._lines: list[str] = []
        self._depth = 1
        self._taken = {"fault", "status", *PRIMITIVES}
        self._values: dict[SSAValue, str] = {}
        self._lanes: dict[Operation, tuple[str, str]] = {}
        """Each access that is part of a vector has a private array, and an axis along it."""
        self._names: dict[str, str] = {}
        self._extents: dict[str, Index] = {}
        word = "int" if entry.ids.bits.data == 32 else "long"
        self._indices = IndexPrinter(self._names, self._extents, word)
        self._count = 0
        self._printers: dict[type[Operation], Callable[[Any], None]] = {
            gpu.BarrierOp: self._barrier,
            gpux.GuardOp: self._guard,
            gpux.LetOp: self._let,
            loop.AllocOp: self._alloc,
            loop.CheckOp: self._check,
            loop.ChooseOp: self._choose,
            loop.ComputeOp: self._compute,
            loop.ForOp: self._for,
            loop.IndexOp: lambda op: self._define(op.result, self._indices.text(op.value.data)),
            loop.IterateOp: self._iterate,
            loop.LiteralOp: self._literal,
            loop.LoadOp: self._load,
            loop.ReduceOp: self._reduce,
            loop.StoreOp: self._store,
        }

    def text(self) -> str:
        entry, ids = self._entry, self._entry.ids
        parameters = [self._buffer_parameter(buffer) for buffer in entry.buffers]
        for name in entry.symbol_names:
            identifier = self._names[str(index.symbol(name))] = self._identifier(name)
            parameters.append(f"long {identifier}")
        if entry.is_checked:
            parameters += ["global long *fault", "int status"]
        for axis, source in zip(ids.axes.data, ("get_group_id", "get_local_id"), strict=True):
            self._write(f"const {self._indices.type} {self._declare(axis)} = {source}(0);")
        self._block(ids.body.block)
        listed = ",".join(f"\n    {parameter}" for parameter in parameters)
        head = f"kernel __attribute__((reqd_work_group_size({entry.threads}, 1, 1)))"
        return "\n".join([head, f"void {entry.name}({listed}) {{", *self._lines, "}"])

    def _buffer_parameter(self, buffer: SSAValue) -> str:
        kind = loop.buffer_type(buffer)
        name = self._values[buffer] = self._identifier(buffer.name_hint or "buffer")
        shape = re.sub(r"[^\w@\[\](), +*-]|\*(?! )", "_", str(kind.data), flags=re.ASCII)
        pointee = "const " * (buffer not in self._entry.written) + stored_name(kind.dtype)
        restrict = "restrict " * self._entry.may_restrict(buffer)
        return f"global {pointee} *{restrict}{name} /* {shape} */"

    # Names and lines

    def _identifier(self, wish: str) -> str:
        stem = re.sub(r"^(?![a-z])", "n", re.sub(r"[^a-z0-9_]", "_", wish.lower()).strip("_"))
        name = loop.unused_name(f"my_{stem}_" if is_reserved(stem) else stem, self._taken)
        self._taken.add(name)
        return name

    def _numbered(self, stem: str) -> str:
        self._count += 1
        return self._identifier(f"{stem}{self._count}")

    def _declare(self, axis: Axis) -> str:
        self._names[axis.name], self._extents[axis.name] = self._identifier(axis.name), axis.extent
        return self._names[axis.name]

    def _write(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    def _define(self, value: SSAValue, text: str) -> None:
        name = self._values[value] = self._numbered("v")
        self._write(f"const {type_name(loop.dtype_of(value))} {name} = {text};")

    @contextmanager
    def _braces(self, head: str) -> Iterator[None]:
        self._write(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._write("}")

    # Control

    def _block(self, block: Block, skipped: Sequence[Operation | None] = ()) -> None:
        for op in block.ops:
            if op in skipped or any(x in self._values or x.first_use is None for x in op.results):
                continue
            if type(op) not in self._printers:
                raise UnsupportedError(
                    f"OpenCL C has no form of {op.name}; lower the model for the target opencl"
                )
            self._printers[type(op)](op)

    def _barrier(self, op: gpu.BarrierOp) -> None:
        self._write("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")

    def _guard(self, op: gpux.GuardOp) -> None:
        with self._braces(f"if ({self._indices.is_positive(op.limit.data - op.position.data)})"):
            self._block(op.body.block)

    def _let(self, op: gpux.LetOp) -> None:
        for axis, value in zip(op.axes.data, op.values, strict=True):
            text = self._indices.text(value)
            self._write(f"const {self._indices.type} {self._declare(axis)} = {text};")
        self._block(op.body.block)

    def _for(self, op: loop.ForOp) -> None:
        with self._loops(op):
            self._block(op.body.block)

    @contextmanager
    def _loops(self, op: loop.LoopOp) -> Iterator[None]:
        with ExitStack() as scopes:
            for axis in op.axes.data:
                if axis is op.axes.data[-1]:
                    scopes.enter_context(self._vectors(op.body.block, axis))
                scopes.enter_context(self._loop(axis))
            yield

    @contextmanager
    def _loop(self, axis: Axis) -> Iterator[None]:
        indices, extent = self._indices, axis.extent
        largest = index.bounds(extent, self._extents).high
        with ExitStack() as scopes:
            if largest <= 1:
                self._names[axis.name], self._extents[axis.name] = f"({indices.type})0", 1
                if extent != 1:
                    scopes.enter_context(self._braces(f"if ({indices.is_positive(extent)})"))
                yield
                return
            marked = axis.in_registers or axis.kind in (AxisKind.INLINE, AxisKind.MMA)
            name, unrolled = self._declare(axis), marked and largest <= MAX_TILE
            if unrolled:
                self._write("#pragma unroll")
            stop = indices.text(int(largest) if unrolled else extent)
            head = f"for ({indices.type} {name} = 0; {name} < {stop}; {name}++)"
            scopes.enter_context(self._braces(head))
            if unrolled and extent != largest:
                test = indices.is_positive(extent - index.variable(axis.name))
                scopes.enter_context(self._braces(f"if ({test})"))
            yield

    def _reduce(self, op: loop.ReduceOp) -> None:
        function, dtype = op.function.data, loop.dtype_of(op.result)
        total = self._values[op.result] = self._numbered("total")
        start = number_text(REDUCTIONS[function](dtype), dtype)
        if (running := accesses.running_total(op)) is not None:
            start, self._values[running[1]] = self._values[running[0]], total
        self._write(f"{type_name(dtype)} {total} = {start};")
        product = fused_product(op)
        with self._loops(op):
            self._block(op.body.block, skipped=(op.body.block.last_op, product))
            terms = [self._values[x] for x in ([op.term] if product is None else product.args)]
            step = primitive_text("fma" if product else function, [*terms, total], dtype, dtype)
            self._write(f"{total} = {step};")

    def _iterate(self, op: loop.IterateOp) -> None:
        carried = self._values[op.result] = self._values[op.carried] = self._numbered("carried")
        step, kind = self._numbered("step"), type_name(loop.dtype_of(op.result))
        self._write(f"{kind} {carried} = {self._values[op.initial]};")
        with self._braces(f"for (long {step} = 0; {step} < {op.count.data}; {step}++)"):
            self._block(op.body.block, skipped=[op.advance])
            self._write(f"if (!{self._values[op.advance.moving]}) break;")
            self._write(f"{carried} = {self._values[op.advance.following]};")

    # Values

    def _literal(self, op: loop.LiteralOp) -> None:
        self._values[op.result] = number_text(op.value.data, loop.dtype_of(op.result))

    def _compute(self, op: loop.ComputeOp) -> None:
        args = [self._values[arg] for arg in op.args]
        types = loop.dtype_of(op.args[-1]), loop.dtype_of(op.result)
        self._define(op.result, primitive_text(op.function.data, args, *types))

    def _choose(self, op: loop.ChooseOp) -> None:
        position = self._indices.text(op.position.data)
        *options, last = (self._values[option] for option in op.options)
        tests = (f"{position} == {number} ? {option} : " for number, option in enumerate(options))
        self._define(op.result, "".join(tests) + last)

    def _check(self, op: loop.CheckOp) -> None:
        given, extent = self._values[op.position], self._indices.text(op.extent.data)
        self._define(op.result, f"checked({given}, {extent}, fault, status)")

    # Memory

    def _alloc(self, op: loop.AllocOp) -> None:
        buffer, shared = loop.buffer_type(op.result), gpux.space_of(op.result) == "shared"
        wish = op.result.name_hint or ("tile" if shared else "kept")
        name = self._values[op.result] = self._identifier(wish)
        array = f"{stored_name(buffer.dtype)} {name}[{index.maximum(buffer.size, 1)}]"
        aligned = f"__attribute__((aligned({VECTOR_BYTES})))"
        self._write(f"local {array} {aligned};" if shared else f"{array};")

    def _offset(self, op: loop.AccessOp, offset: Index) -> str:
        strides = index.row_major_strides(loop.buffer_type(op.buffer).shape)
        steps = (x for x, at in zip(strides, op.at.data, strict=True) if at.index is None)
        terms = [
            self._values[lookup] + ("" if step == 1 else f" * {self._indices.factor(step)}")
            for lookup, step in zip(op.lookups, steps, strict=True)
        ]
        return " + ".join(terms if terms and offset == 0 else [*terms, self._indices.text(offset)])

    def _condition(self, op: loop.AccessOp, first_of: str = "") -> str:
        guards = accesses.guards_of(op, self._extents)
        tests = (self._indices.is_inside(index.substitute(x, {first_of: 0}), n) for x, n in guards)
        return " && ".join(test for pair in tests for test in pair)

    def _element(self, op: loop.AccessOp) -> str:
        if op in self._lanes:
            array, axis = self._lanes[op]
            return f"{array}[{self._names[axis]}]"
        return f"{self._values[op.buffer]}[{self._offset(op, op.offset)}]"

    def _load(self, op: loop.LoadOp) -> None:
        text = self._element(op)
        if op not in self._lanes and (condition := self._condition(op)):
            fill = number_text(accesses.fill_of(op), loop.dtype_of(op.result))
            text = f"{condition} ? {text} : {fill}"
        self._define(op.result, text)

    def _store(self, op: loop.StoreOp) -> None:
        guard = f"if ({condition}) " if (condition := self._condition(op)) else ""
        self._write(f"{guard}{self._element(op)} = {self._values[op.value]};")

    @contextmanager
    def _vectors(self, body: Block, axis: Axis) -> Iterator[None]:
        """Around the loop over an axis: whole vectors are loaded before it, and stored after."""
        inner = [op for op in body.walk() if isinstance(op, loop.AccessOp)]
        stored = {op.buffer for op in inner if isinstance(op, loop.StoreOp)}
        chosen = [
            op
            for op in inner
            if op.parent is body
            and 1 < accesses.vector_width(op, axis) == axis.extent
            and (op.buffer not in stored or sum(x.buffer is op.buffer for x in inner) == 1)
        ]
        stores = []
        for op in chosen:
            dtype, width = loop.buffer_type(op.buffer).dtype, axis.extent
            lanes = self._numbered("lanes")
            first = self._indices.factor(op.offset - index.variable(axis.name))
            kind, is_load = f"{type_name(dtype)}{width}", isinstance(op, loop.LoadOp)
            space = "local" if gpux.space_of(op.buffer) == "shared" else "global"
            # `vload` promises only an element's alignment, and some drivers split it for that.
            vector = f"*({space} {'const ' * is_load}{kind} *)({self._values[op.buffer]} + {first})"
            self._write(f"{type_name(dtype)} {lanes}[{width}];")
            self._lanes[op] = lanes, axis.name
            if not isinstance(op, loop.LoadOp):
                stores.append(f"{vector} = vload{width}(0, {lanes});")
                continue
            if condition := self._condition(op, first_of=axis.name):
                fill = number_text(accesses.fill_of(op), dtype)
                vector = f"{condition} ? {vector} : ({kind})({fill})"
            self._write(f"vstore{width}({vector}, 0, {lanes});")
        yield
        for line in stores:
            self._write(line)
