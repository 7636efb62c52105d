"""Writes upstream MLIR as text: types, constants, sizes, and the ops that only move elements."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from nnopt.abi import FIRST_RUN
from nnopt.dialects import index, nn, syntax
from nnopt.dialects.blob import INLINE_LIMIT
from nnopt.dialects.dtypes import BOOL, NAMES, Array, DType, Number, kind_of, unsigned_like, widened
from nnopt.dialects.index import Atom, Index, Shape
from nnopt.errors import ModelError, UnsupportedError

_CHUNK = 1 << 20


def signless(dtype: DType) -> str:
    return NAMES[dtype].removeprefix("u")


def tensor_type(dtype: DType, shape: Shape) -> str:
    sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in shape)
    return f"tensor<{sizes}{signless(dtype)}>"


def number_text(value: Number, dtype: DType) -> str:
    """Spell a number as MLIR does: an integer with a sign, and an infinity or NaN by its bits."""
    if widened(dtype).kind == "u":
        bits = int(signless(dtype)[1:])
        return str(int(value) - (int(value) >> (bits - 1) << bits))
    if widened(dtype).kind == "f" and not math.isfinite(value := syntax.rounded(value, dtype)):
        return f"0x{np.asarray(value, dtype).view(unsigned_like(dtype)).item():X}"
    return syntax.format_number(value, dtype)


@dataclass(frozen=True)
class Value:
    """A tensor that has been written."""

    name: str
    dtype: DType
    shape: Shape

    @property
    def type(self) -> str:
        return tensor_type(self.dtype, self.shape)


def typed(values: Sequence[Value]) -> str:
    """Give `%a, %b : type, type`."""
    if not values:
        return ""
    return f"{', '.join(x.name for x in values)} : {', '.join(x.type for x in values)}"


class Writer:
    def __init__(self) -> None:
        self.location = ""
        """Follows each op on tensors."""
        self._parts: list[str | Array] = []
        self._numbers, self._depth = itertools.count(), 0
        self._known: ChainMap[object, str] = ChainMap()
        """The scalars that the present region can use, by their text or their index."""

    def text(self) -> Iterator[str]:
        """Yield the text in pieces, so that the weights are never all in memory as digits."""
        for part in self._parts:
            if isinstance(part, str):
                yield part
                continue
            for start in range(0, part.size, _CHUNK):
                yield part.flat[start : start + _CHUNK].tobytes().hex().upper()

    # Lines

    def fresh(self) -> str:
        return f"%{next(self._numbers)}"

    def line(self, text: str) -> None:
        self._parts.append(f"{'  ' * self._depth}{text.rstrip()}\n")

    def op(self, text: str) -> str:
        self.line(f"{(name := self.fresh())} = {text}")
        return name

    def scalar(self, text: str) -> str:
        """Write an op without side effects, unless an equal one is in scope."""
        if text not in self._known:
            self._known[text] = self.op(text)
        return self._known[text]

    def tensor(self, text: str, dtype: DType, shape: Shape) -> Value:
        """Write an op whose text ends just before the type of its result."""
        return Value(self.op(f"{text} {tensor_type(dtype, shape)}{self.location}"), dtype, shape)

    @contextmanager
    def region(self, opening: str, closing: str = "}") -> Iterator[None]:
        if opening:
            self.line(opening)
        self._depth, self._known = self._depth + 1, self._known.new_child()
        yield
        self._depth, self._known = self._depth - 1, self._known.parents
        if closing:
            self.line(closing)

    def results(self, types: Sequence[nn.TensorType | Value]) -> tuple[str, list[Value]]:
        """Name the results of an op that is about to be written. The text goes in front of it."""
        values = [Value(self.fresh(), x.dtype, x.shape) for x in types]
        return f"{', '.join(x.name for x in values)} = " * bool(values), values

    # Constants

    def literal(self, value: Number, dtype: DType) -> str:
        suffix = "" if dtype == BOOL else f" : {signless(dtype)}"
        return self.scalar(f"arith.constant {number_text(value, dtype)}{suffix}")

    def constant(self, array: Array) -> Value:
        result = Value(self.fresh(), array.dtype, array.shape)
        self._parts.append(f"{'  ' * self._depth}{result.name} = arith.constant dense<")
        # The raw form of booleans differs between MLIR's releases, and narrow integers have none.
        has_raw_form = kind_of(array.dtype) in "iu" or widened(array.dtype).kind == "f"
        if array.size > INLINE_LIMIT and has_raw_form:
            self._parts += ['"0x', array, '"']
        elif array.size:
            self._parts.append(_nested(array.astype(widened(array.dtype)).tolist(), array.dtype))
        self._parts.append(f"> : {result.type}\n")
        return result

    # Sizes

    def define(self, atom: Index, name: str) -> None:
        """Say which value of type `index` a symbol or a loop variable is, in this region."""
        self._known[atom] = name

    def size(self, value: Index) -> str:
        """Give a value of type `index`."""
        if isinstance(value, int):
            return self.scalar(f"arith.constant {value} : index")
        terms = [
            self._chain("muli", [*map(self._atom, monomial), *self._unless(coefficient, 1)])
            for monomial, coefficient in value.terms
        ]
        return self._chain("addi", [*terms, *self._unless(value.constant, 0)])

    def mixed(self, values: Sequence[Index]) -> str:
        """Give a list in which the sizes that are known are numbers."""
        return syntax.listed(x if isinstance(x, int) else self.size(x) for x in values)

    def on_indices(self, op: str, a: str, b: str) -> str:
        return self.scalar(f"arith.{op} {a}, {b} : index")

    def _unless(self, number: int, neutral: int) -> list[str]:
        return [] if number == neutral else [self.size(number)]

    def _chain(self, op: str, parts: Sequence[str]) -> str:
        return reduce(partial(self.on_indices, op), parts)

    def _atom(self, atom: Atom) -> str:
        if not atom.args:
            key = (index.symbol if atom.kind == "symbol" else index.variable)(atom.name)
            if atom.name in FIRST_RUN:
                raise UnsupportedError("it draws new random numbers in each run, as linalg cannot")
            if key not in self._known:
                raise ModelError(f"nothing gives the size {key} a value")
            return self._known[key]
        if atom.kind in ("min", "max"):
            return self._chain(f"{atom.kind}si", [*map(self.size, atom.args)])
        whole, divisor = self.size(atom.args[0]), self.size(index.maximum(atom.args[1], 1))
        if index.at_most(0, atom.args[0]):
            return self.on_indices("remui" if atom.kind == "mod" else "divui", whole, divisor)
        quotient = self.on_indices("floordivsi", whole, divisor)
        if atom.kind == "floordiv":
            return quotient
        return self.on_indices("subi", whole, self.on_indices("muli", quotient, divisor))

    def check(self, holds: str, message: str) -> None:
        if (text := f"cf.assert {holds}, {index.quoted(message)}") not in self._known:
            self._known[text] = ""
            self.line(text)

    # Tensors

    def empty(self, dtype: DType, shape: Shape) -> Value:
        sizes = ", ".join(self.size(size) for size in shape if not isinstance(size, int))
        return Value(self.op(f"tensor.empty({sizes}) : {tensor_type(dtype, shape)}"), dtype, shape)

    def filled(self, value: Number, dtype: DType, shape: Shape) -> Value:
        source, place = self.literal(value, dtype), self.empty(dtype, shape)
        text = f"linalg.fill ins({source} : {signless(dtype)}) outs({typed([place])}) ->"
        return self.tensor(text, dtype, shape)

    def extract(self, x: Value, at: Sequence[str] = ()) -> str:
        return self.scalar(f"tensor.extract {x.name}{syntax.listed(at)} : {x.type}")

    def cast(self, x: Value, shape: Shape) -> Value:
        """Give a tensor under another spelling of its shape."""
        if tensor_type(x.dtype, shape) == x.type:
            return Value(x.name, x.dtype, shape)
        return self.tensor(f"tensor.cast {typed([x])} to", x.dtype, shape)

    def slice(self, x: Value, starts: Sequence[Index], sizes: Shape, steps: Sequence[int]) -> Value:
        if sizes == x.shape and all(start == 0 for start in starts) and {*steps} <= {1}:
            return x
        place = " ".join(map(self.mixed, (starts, sizes, steps)))
        return self.tensor(f"tensor.extract_slice {x.name}{place} : {x.type} to", x.dtype, sizes)

    def insert(
        self, part: Value, whole: Value, starts: Sequence[Index], steps: Sequence[int]
    ) -> Value:
        place = " ".join(map(self.mixed, (starts, part.shape, steps)))
        text = f"tensor.insert_slice {part.name} into {whole.name}{place} : {part.type} into"
        return self.tensor(text, whole.dtype, whole.shape)

    def pad(self, x: Value, low: Shape, high: Shape, fill: Number) -> Value:
        if all(pad == 0 for pad in low + high):
            return x
        shape = tuple(a + size + b for a, size, b in zip(low, x.shape, high, strict=True))
        if 0 in x.shape:  # Upstream's bufferization would reject the empty slice at the end.
            return self.filled(fill, x.dtype, shape)
        # Upstream infers a dynamic size from any dynamic term, even if the terms cancel.
        pairs = zip(shape, low, x.shape, high, strict=True)
        stated = tuple(index.symbol("") if index.symbols(*terms) else terms[0] for terms in pairs)
        value, result = self.literal(fill, x.dtype), Value(self.fresh(), x.dtype, stated)
        header = (
            f"{result.name} = tensor.pad {x.name} low{self.mixed(low)} high{self.mixed(high)} {{"
        )
        with self.region(header, f"}} : {x.type} to {result.type}{self.location}"):
            self.line(f"^bb0({', '.join(f'{self.fresh()}: index' for _ in shape)}):")
            self.line(f"tensor.yield {value} : {signless(x.dtype)}")
        return self.cast(result, shape)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        place = self.empty(x.dtype, tuple(x.shape[axis] for axis in order))
        operands = f"ins({typed([x])}) outs({typed([place])})"
        name = self.op(f"linalg.transpose {operands} permutation = {list(order)}{self.location}")
        return Value(name, x.dtype, place.shape)

    def reshape(self, x: Value, shape: Shape) -> Value:
        """Collapse the axes that change, and then expand them."""
        if x.shape == shape:
            return x
        if 0 in (*x.shape, *shape):
            return self.empty(x.dtype, shape)
        if not x.shape or not shape:
            x = self.cast(x, (1,) * len(x.shape))
            return self.cast(self._regrouped(x, [], (1,) * len(shape)), shape)
        old, new = _groups(x.shape, shape)
        if any(sum(not isinstance(shape[axis], int) for axis in run) > 1 for run in new):
            # MLIR 22 cannot lower an expansion into several dynamic sizes.
            vector = f"tensor<{len(shape)}xindex>"
            sizes = self.op(f"tensor.from_elements {', '.join(map(self.size, shape))} : {vector}")
            text = f"tensor.reshape {x.name}({sizes}) : ({x.type}, {vector}) ->"
            return self.tensor(text, x.dtype, shape)
        flat = self._regrouped(x, old, tuple(index.product(x.shape[a] for a in run) for run in old))
        flat = self.cast(flat, tuple(index.product(shape[a] for a in run) for run in new))
        return self._regrouped(flat, new, shape)

    def _regrouped(self, x: Value, groups: list[list[int]], shape: Shape) -> Value:
        if len(shape) == len(x.shape):
            return x
        if len(shape) < len(x.shape):
            return self.tensor(
                f"tensor.collapse_shape {x.name} {groups} : {x.type} into", x.dtype, shape
            )
        sizes = f"output_shape {self.mixed(shape)}"
        return self.tensor(
            f"tensor.expand_shape {x.name} {groups} {sizes} : {x.type} into", x.dtype, shape
        )


def _groups(old: Shape, new: Shape) -> tuple[list[list[int]], list[list[int]]]:
    """Pair up runs of axes that have equal sizes. No run is empty."""
    before: list[list[int]] = [[]]
    after: list[list[int]] = [[]]
    for a, b in nn.matching_runs(old, new):
        left, right = list(range(len(old))[a]), list(range(len(new))[b])
        if left and right and before[-1] and after[-1]:
            before.append([])
            after.append([])
        before[-1] += left
        after[-1] += right
    return before, after


def _nested(items: object, dtype: DType) -> str:
    if isinstance(items, list):
        return syntax.listed(_nested(item, dtype) for item in items)
    assert isinstance(items, int | float)
    return number_text(items, dtype)
