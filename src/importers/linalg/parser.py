"""Parses a file of upstream MLIR, in custom or generic form, into a syntax tree.

xDSL's parser cannot serve here. It lacks many of linalg's named ops and semi-affine maps, and it
builds a checked attribute of every weight.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from nnopt.dialects.dtypes import U8, Array
from nnopt.dialects.text.document import ALIGNMENT_BYTES, Document
from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.diagnostics import MAX_NESTING
from nnopt.importers.linalg.attributes import ALIAS, SYMBOL, AttributeParser, Signature
from nnopt.importers.linalg.scanner import INTEGER, WORD
from nnopt.importers.linalg.tree import DYNAMIC, Op, Region, SourceFile, Type

T = TypeVar("T")

_VALUE = re.compile(r"%[\w$.-]+(#\d+)?")
_LABEL = re.compile(r"\^[\w$.-]+")
_DEFINITION = re.compile(rf"{ALIAS.pattern}\s*=")
_KEYED = re.compile(r"(?!attrs\b)\w+\s*=")
_PAYLOAD = re.compile(r"\{\s*\w+\.[\w.]+\s*[{}]")
_BODY = re.compile(r"\{\s*\^")
_FLAG = re.compile(r"\w+(<[^>]*>)?")

_WITH_PAYLOAD = ("linalg.map", "linalg.reduce")

_FORMATS = {
    "func.return": "{} %* :T*",
    "func.call": "@callee ( %* ) {} : F",
    "cf.assert": "% , =msg {}",
    "arith.constant": "{} =value",
    "affine.apply": "=map ( %* ) [%] {}",
    "affine.min": "=map ( %* ) [%] {}",
    "affine.max": "=map ( %* ) [%] {}",
    "builtin.unrealized_conversion_cast": "% : T to R {}",
    "linalg.index": "#dim {} : R",
    "linalg.yield": "%* {} :T*",
    "scf.yield": "{} %* :T*",
    "scf.condition": "( % ) {} %* :T*",
    "tensor.yield": "% {} : T",
    "tensor.empty": "( %* ) {} : R",
    "tensor.dim": "{} % , % : T",
    "tensor.rank": "% {} : T",
    "tensor.cast": "% {} : T to R",
    "tensor.bitcast": "% {} : T to R",
    "tensor.extract": "% [%] {} : T",
    "tensor.insert": "% into % [%] {} : R",
    "tensor.splat": "% [%] {} : R",
    "tensor.from_elements": "%* {} : R",
    "tensor.generate": "%* region {} : R",
    "tensor.reshape": "% ( % ) {} : F",
    "tensor.concat": "dim ( #dim ) %* {} : F",
    "tensor.collapse_shape": "% =reassociation {} : T into R",
    "tensor.expand_shape": "% =reassociation output_shape *static_output_shape {} : T into R",
    "tensor.pad": "% nofold? low *static_low high *static_high region {} : T to R",
    "tensor.extract_slice": "% *static_offsets *static_sizes *static_strides {} : T to R",
    "tensor.insert_slice": "% into % *static_offsets *static_sizes *static_strides {} : T into R",
}
"""The custom syntax of the simple ops. `_Parser.directive` says what each part stands for."""


def parse_file(document: Document) -> SourceFile:
    parser = _Parser(document.text, document.name, document.first_line)
    try:
        return parser.file(document.decoded)
    except RecursionError:
        parser.fail("brackets nest too deeply", UnsupportedError)


class _Parser(AttributeParser):
    depth = 0

    def file(self, decoded: Mapping[str, bytearray]) -> SourceFile:
        ops: list[Op] = []
        resources: dict[str, Array] = {}
        while not self.is_done:
            if self.take("{-#"):
                resources |= self.resources(decoded, "#-}")
            elif self.sees(_DEFINITION):
                alias = self.require(ALIAS, "an alias")
                self.expect("=")
                self.aliases[alias] = self.attribute()
            else:
                ops.append(self.op())
        found = (inner for op in ops for inner in op.walk() if inner.name == "func.func")
        functions: dict[str, Op] = {}
        for function in found:
            name = str(function.attributes.get("sym_name"))
            if functions.setdefault(name, function) is not function:
                raise ModelError(f"{self.name}:{function.line}: @{name} is defined twice")
        locations = {name: x for name, x in self.aliases.items() if isinstance(x, str)}
        return SourceFile(self.name, functions, resources, locations)

    def resources(self, decoded: Mapping[str, bytearray], end: str) -> dict[str, Array]:
        found: dict[str, Array] = {}
        while not self.take(end):
            name = self.string() if self.sees('"') else self.require(SYMBOL, "a resource's name")
            self.expect(":")
            if self.take("{"):
                found |= self.resources(decoded, "}")
            else:
                is_inline = self.text.startswith('"0x', self.position)
                data = self.hexadecimal() if is_inline else decoded.get(str(self.attribute()))
                found[name] = np.frombuffer(data or b"", U8)[ALIGNMENT_BYTES:]
            self.take(",")
        return found

    def op(self) -> Op:
        op = Op("", self.line)
        while name := self.match(_VALUE):
            count = int(self.require(INTEGER, "a number of results")) if self.take(":") else 1
            if not 0 < count <= len(self.text):
                self.fail("the number of results is wrong")
            op.results += [name, *(f"{name}#{number}" for number in range(1, count))]
            if not self.take(","):
                self.expect("=")
                break
        if self.sees('"'):
            op.name = self.string()
            self.generic_form(op)
        else:
            name = self.require(WORD, "an op")
            default = "func" if name in ("return", "call") else "builtin"
            op.name = name if "." in name else f"{default}.{name}"
            self.custom_form(op)
        op.location = self.location()
        return op

    def generic_form(self, op: Op) -> None:
        op.operands = self.items("()", self.value)
        if self.sees("["):
            self.skip_brackets()
        if self.take("<"):
            op.attributes |= self.dictionary()
            self.expect(">")
        op.regions = self.items("()", self.region) if self.sees("(") else []
        op.attributes |= self.dictionary()
        self.expect(":")
        op.types = self.signature().results

    def custom_form(self, op: Op) -> None:
        special: dict[str, Callable[[Op], None]] = {
            "builtin.module": self.module,
            "func.func": self.function,
            "scf.if": self.branch,
            "scf.for": self.counted_loop,
            "scf.while": self.while_loop,
            "linalg.pack": self.packing,
            "linalg.unpack": self.packing,
            "linalg": self.structured,
            "arith": self.arithmetic,
            "math": self.arithmetic,
        }
        if op.name in _FORMATS:
            self.follow(op, _FORMATS[op.name])
        elif "winograd" in op.name or not (
            parse := special.get(op.name) or special.get(op.name.partition(".")[0])
        ):
            self.skip_unknown()
        else:
            parse(op)

    def skip_unknown(self) -> None:
        """Pass over an op that has no converter, so that one error can list all of them."""
        start = self.text.rfind("\n", 0, self.position) + 1
        if self.text[start : self.position].strip():  # Otherwise its name was all of it.
            self.skip_line()

    def follow(self, op: Op, syntax: str) -> None:
        for part in syntax.split():
            self.directive(op, part)

    def directive(self, op: Op, part: str) -> None:
        match part, part[0], part[1:]:
            case "%", _, _:
                op.operands.append(self.value())
            case "%*", _, _:
                op.operands += self.separated(self.value) if self.sees("%") else []
            case "[%]", _, _:
                op.operands += self.items("[]", self.value) if self.sees("[") else []
            case "{}", _, _:
                op.attributes |= self.dictionary()
            case "region", _, _:
                op.regions.append(self.region())
            case "T", _, _:  # An operand's type.
                self.type()
            case ":T*", _, _:
                if self.take(":"):
                    self.separated(self.type)
            case "R", _, _:
                op.types = [self.type()]
            case "F", _, _:
                op.types = self.signature().results
            case _, "=" | "@", name if name:
                op.attributes[name] = self.attribute()
            case _, "#", name:
                op.attributes[name] = int(self.require(INTEGER, "a number"))
            case _, "*", name:
                op.attributes[name] = self.items("[]", lambda: self.number_or_operand(op))
            case _ if part.endswith("?"):
                self.take(part[:-1])
            case _:
                self.expect(part)

    # Pieces

    def value(self) -> str:
        return self.require(_VALUE, "a value").removesuffix("#0")

    def number_or_operand(self, op: Op) -> int:
        if number := self.match(INTEGER):
            return int(number)
        op.operands.append(self.value())
        return DYNAMIC

    def separated(self, item: Callable[[], T]) -> list[T]:
        found = [item()]
        while self.take(","):
            found.append(item())
        return found

    def location(self) -> str:
        return self.skip_brackets()[1:-1] if self.take("loc") else ""

    def argument(self) -> tuple[str, Type | None]:
        name = self.value()
        self.expect(":")
        kind = self.type()
        self.location()
        return name, kind

    def region(self, args: Sequence[tuple[str, Type | None]] = ()) -> Region:
        if self.depth > MAX_NESTING:
            self.fail(f"regions nest over {MAX_NESTING} deep", UnsupportedError)
        self.expect("{")
        self.depth += 1
        region = Region(list(args))
        while not self.take("}"):
            if not self.match(_LABEL):
                region.ops.append(self.op())
                continue
            if region.ops:
                advice = "convert it to scf with mlir-opt --lift-cf-to-scf"
                self.fail(
                    f"a region of several blocks is not supported; {advice}", UnsupportedError
                )
            region.args += self.items("()", self.argument) if self.sees("(") else []
            self.expect(":")
        self.depth -= 1
        return region

    def assignments(self, op: Op) -> list[tuple[str, Type | None]]:
        """Read `(%argument = %initial, ...)`."""

        def assignment() -> tuple[str, Type | None]:
            name = self.value()
            self.follow(op, "= %")
            return name, None

        return self.items("()", assignment) if self.sees("(") else []

    # Ops with a syntax of their own

    def module(self, op: Op) -> None:
        if self.sees("@"):
            self.symbol()
        if self.take("attributes"):
            self.skip_brackets()
        op.regions = [self.region()]

    def function(self, op: Op) -> None:
        def typed() -> tuple[str, Type, dict[str, Any]]:
            if name := self.match(_VALUE):
                self.expect(":")
            entry = name or "", self.type(), self.dictionary()
            self.location()
            return entry

        op.attributes = {"sym_visibility": self.match(WORD) or "public", "sym_name": self.symbol()}
        inputs, results = self.items("()", typed), []
        if self.take("->"):
            results = self.items("()", typed) if self.sees("(") else [("", self.type(), {})]
        if self.take("attributes"):
            self.skip_brackets()
        op.attributes |= {
            "function_type": Signature([x[1] for x in inputs], [x[1] for x in results]),
            "arg_attrs": [x[2] for x in inputs],
            "res_attrs": [x[2] for x in results],
        }
        args = [(name, kind) for name, kind, _ in inputs]
        op.regions = [self.region(args) if self.sees("{") and not self.sees("{-#") else Region()]

    def arithmetic(self, op: Op) -> None:
        if op.name in ("arith.cmpi", "arith.cmpf"):
            op.attributes["predicate"] = self.require(WORD, "a predicate")
            self.expect(",")
        self.follow(op, "% to [%]" if op.name == "math.clampf" else "%*")
        while flag := self.match(_FLAG):
            if op.name == "arith.truncf" and "<" not in flag:
                op.attributes["roundingmode"] = int(flag != "to_nearest_even")
        self.follow(op, "{} :T*")
        if self.take("to"):
            op.types = [self.type()]

    def structured(self, op: Op) -> None:
        """Read any op of linalg that has `ins` and `outs`. Their clauses come in many orders."""
        payload = None
        while True:
            if self.take("ins") or self.take("outs"):
                self.follow(op, "( %*")
                types = self.separated(self.type) if self.take(":") else []
                op.types = types or op.types
                self.expect(")")
            elif self.take("dimension"):
                self.follow(op, "( #dimension )")
            elif self.take("attrs"):
                self.follow(op, "= {}")
            elif self.sees(_KEYED):
                self.follow(op, f"= ={self.match(WORD)}")
            elif self.sees(_BODY):
                op.regions = [self.region()]
            elif self.sees(_PAYLOAD) and not op.operands and op.name in _WITH_PAYLOAD:
                self.expect("{")
                payload = Op(self.require(WORD, "an op"), self.line, attributes=self.dictionary())
                self.expect("}")
            elif self.sees("{"):
                op.attributes |= self.dictionary()
            elif self.sees("("):
                op.regions = [self.region(self.items("()", self.argument))]
            elif self.take("->"):
                op.types = self.types() if self.sees("(") else self.separated(self.type)
            else:
                break
        if payload is not None:
            op.regions = [_payload_region(op, payload)]

    def packing(self, op: Op) -> None:
        self.follow(op, "%")
        fill = Op("", op.line)
        if self.take("padding_value"):
            self.follow(fill, "( % : T )")
        if self.take("outer_dims_perm"):
            self.follow(op, "= =outer_dims_perm")
        self.follow(op, "inner_dims_pos = =inner_dims_pos inner_tiles = *static_inner_tiles into")
        op.operands[1:1] = [self.value(), *fill.operands]
        self.follow(op, "{} : T -> R")

    def branch(self, op: Op) -> None:
        self.follow(op, "%")
        op.types = self.types() if self.take("->") else []
        op.regions = [self.region(), self.region() if self.take("else") else Region()]
        self.dictionary()

    def counted_loop(self, op: Op) -> None:
        if self.take("unsigned"):
            op.attributes["unsignedCmp"] = True
        counter = self.value()
        self.follow(op, "= % to % step % iter_args?")
        carried = self.assignments(op)
        op.types = self.types() if self.take("->") else []
        self.follow(op, ":T*")
        op.regions = [self.region([(counter, None), *carried])]
        self.dictionary()

    def while_loop(self, op: Op) -> None:
        carried = self.assignments(op)
        self.follow(op, ": F")
        op.regions = [self.region(carried)]
        self.follow(op, "do region")
        if self.take("attributes"):
            self.dictionary()


def _payload_region(op: Op, payload: Op) -> Region:
    """Spell out `linalg.map { arith.addf }`. A reduction's payload takes the accumulator first."""
    args = [f"%#{number}" for number in range(len(op.operands))]
    payload.operands = args[::-1] if op.name == "linalg.reduce" else args[:-1]
    payload.results, payload.types = ["%#"], [Type(x.dtype) for x in op.types]
    last = Op("linalg.yield", op.line, operands=payload.results)
    return Region([(name, None) for name in args], [payload, last])
