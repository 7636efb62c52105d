"""Computing index expressions, each part in the outermost loop where it can be."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial, reduce
from operator import itemgetter
from typing import Any, TypeVar

from nnopt.dialects import index, loop
from nnopt.dialects.index import Atom, Expr, Index
from nnopt.lowering.llvm.code import Value
from nnopt.lowering.llvm.function import IrBuilder
from nnopt.lowering.llvm.linkage import Linkage
from nnopt.lowering.llvm.types import Type, i32, i64

T = TypeVar("T")


def index_type(kernel: loop.KernelOp, bits: int) -> Type:
    """Chooses 32-bit indices if `bits` asks for them and every index of the kernel fits."""
    if bits == 64:
        return i64
    indexed = (op for op in kernel.walk() if isinstance(op, loop.IndexedOp))
    wholes = {x for op in indexed for x in op.indices} | set(kernel.extents.values())
    wholes |= {loop.buffer_type(buffer).bytes for buffer in kernel.args}
    parts = {part for whole in wholes for atom in index.atoms(whole) for part in atom.args}
    extents = kernel.extents
    ranges = (index.bounds(x, extents) for x in wholes | parts)
    fits = not index.symbols(*wholes) and all(max(-x.low, x.high) < 2**30 for x in ranges)
    return i32 if fits else i64


class Indices:
    """Emits index expressions over the counters of real loops and a vector's lane number."""

    def __init__(
        self, function: IrBuilder, linkage: Linkage, context: Value, symbol: Callable[[str], Value]
    ) -> None:
        """`symbol` gives a symbol's value as a word."""
        self._symbol = symbol
        self.function, self.linkage, self.context = function, linkage, context
        self.extents: dict[str, Index] = {}
        self._variables: dict[str, tuple[Value, int]] = {}
        self._answers: dict[Hashable, Any] = {}
        self._depths: dict[frozenset[str], int] = {}

    def remembered(self, question: Callable[..., T], *args: Hashable) -> T:
        """Asks only once, for as long as the same variables are in scope."""
        if (answer := self._answers.get((question, args))) is None:
            answer = self._answers[question, args] = question(*args)
        return answer

    def substitute(self, expression: Index, values: tuple[tuple[str, Index], ...]) -> Index:
        if (answer := self._answers.get(key := (expression, values))) is None:
            answer = self._answers[key] = index.substitute(expression, dict(values), self.extents)
        return answer

    def bounds(self, expression: Index) -> index.Interval:
        return index.bounds(expression, self.extents)

    def at_most(self, a: Index, b: Index) -> bool:
        if isinstance(a, int) and isinstance(b, int):
            return a <= b
        return self.remembered(self._at_most, a, b)

    def depth(self, expression: Index) -> int:
        """Gives the depth of the innermost scope that an expression depends on."""
        return 0 if isinstance(expression, int) else self._depth_of(expression.variables)

    def _at_most(self, a: Index, b: Index) -> bool:
        return index.at_most(a, b, self.extents)

    def _is_inside(self, position: Index, size: Index) -> bool:
        return self._at_most(0, position) and self._at_most(position + 1, size)

    def _is_outside(self, position: Index, size: Index) -> bool:
        return self._at_most(position, -1) or self._at_most(size, position)

    @contextmanager
    def bound(self, name: str, value: Value, extent: Index) -> Iterator[None]:
        """Let a variable, defined in the current scope, have a value."""
        self._variables[name], self.extents[name] = (value, self.function.depth), extent
        outer, self._answers, self._depths = (self._answers, self._depths), {}, {}
        yield
        del self._variables[name], self.extents[name]
        self._answers, self._depths = outer

    def lane_number(self, lanes: int) -> Expr:
        """A variable that is 0, 1, 2 and so on across a vector."""
        name = f"#{lanes}"
        if name not in self._variables:
            self._variables[name] = (self.function.vector(range(lanes), self.function.index), 0)
            self.extents[name] = lanes
        return index.variable(name)

    def value(self, expression: Index) -> Value:
        if isinstance(expression, int):
            return self.function.integer(expression)
        return self.function.known(expression) or self.function.once(
            expression, lambda: self._sum(expression), self._depth_of(expression.variables)
        )

    def is_inside(self, position: Index, size: Index) -> bool:
        """Whether `0 <= position < size` is sure to hold."""
        return self.remembered(self._is_inside, position, size)

    def is_outside(self, position: Index, size: Index) -> bool:
        """Whether `0 <= position < size` is sure to fail."""
        return self.remembered(self._is_outside, position, size)

    def is_below(self, expression: Index, limit: Index) -> Value:
        """Emits the test `0 <= expression < limit`, for a limit that is not negative."""

        def compare() -> Value:
            return self.function.compare("ult", self.value(expression), self.value(limit))

        return self.function.known(key := ("below", expression, limit)) or self.function.once(
            key, compare, max(self.depth(expression), self.depth(limit))
        )

    def _sum(self, expression: Expr) -> Value:
        """Adds outer terms first and the constant last, so that partial sums are shared."""
        terms = sorted(((self._product(x), factor) for x, factor in expression.terms), key=_depth)
        integer, total, depth = self.function.integer, None, 0
        for (term, depth), factor in terms:
            opcode = "sub" if factor < 0 and total is not None else "add"
            if (scale := -factor if opcode == "sub" else factor) != 1:
                term = self._shared("mul", term, integer(scale), depth)
            total = term if total is None else self._shared(opcode, total, term, depth)
        assert total is not None
        constant = expression.constant
        return self._shared("add", total, integer(constant), depth) if constant else total

    def _product(self, monomial: tuple[Atom, ...]) -> tuple[Value, int]:
        """Gives the product of some atoms, and the depth of the scope that it depends on."""
        if len(monomial) == 1:
            return self._atom(monomial[0]), self._depth_of(monomial[0].variables)
        factors = [(self._atom(atom), self._depth_of(atom.variables)) for atom in monomial]
        (product, depth), *others = sorted(factors, key=itemgetter(1))
        for factor, depth in others:
            product = self._shared("mul", product, factor, depth)
        return product, depth

    def _shared(self, opcode: str, a: Value, b: Value, depth: int) -> Value:
        return self.function.once((opcode, a, b), lambda: self.function.binary(opcode, a, b), depth)

    def _depth_of(self, names: frozenset[str]) -> int:
        if (depth := self._depths.get(names)) is None:
            depth = self._depths[names] = max([self._variables[x][1] for x in names], default=0)
        return depth

    def _atom(self, atom: Atom) -> Value:
        if atom.kind == "variable":
            return self._variables[atom.name][0]
        return self.function.known(atom) or self.function.once(
            atom, lambda: self._compute(atom), self._depth_of(atom.variables)
        )

    def _compute(self, atom: Atom) -> Value:
        function = self.function
        if atom.kind == "symbol":
            return function.as_index(self._symbol(atom.name))
        if atom.kind in ("min", "max"):
            pick = partial(function.uniform_intrinsic, f"s{atom.kind}")
            return reduce(pick, map(self.value, atom.args))
        # A hoisted division may run although its loop, over an empty tensor, does not.
        a, b = self.value(atom.args[0]), self.value(index.maximum(atom.args[1], 1))
        if self.at_most(0, atom.args[0]) or _is_never_negative(atom.args[0]):
            return function.binary("udiv" if atom.kind == "floordiv" else "urem", a, b)
        remainder = function.binary("srem", a, b)
        sign_bit = function.integer(function.index.bits - 1)
        sign = function.binary("ashr", remainder, sign_bit)
        if atom.kind == "floordiv":
            return function.binary("add", function.binary("sdiv", a, b), sign)
        return function.binary("add", remainder, function.binary("and", sign, b))


def _depth(term: tuple[tuple[Value, int], int]) -> int:
    return term[0][1]


@lru_cache(maxsize=1024)
def _is_never_negative(expression: Index) -> bool:
    """Sees what bounds miss in the start of an overlapped tile, `min(n - min(8, n), 8 * i)`."""
    if isinstance(expression, int):
        return expression >= 0
    for monomial, factor in expression.terms:
        if factor < 0 and len(monomial) == 1 and (least := monomial[0]).kind == "min":
            rest = expression - factor * index.of_atom(least)
            return any(_is_never_negative(rest + factor * arg) for arg in least.args)
    return expression.constant >= 0 and all(
        factor > 0 and all(map(_is_natural, monomial)) for monomial, factor in expression.terms
    )


def _is_natural(atom: Atom) -> bool:
    if atom.kind in ("min", "max"):
        return (all if atom.kind == "min" else any)(map(_is_never_negative, atom.args))
    return atom.kind != "floordiv" or _is_never_negative(atom.args[0])
