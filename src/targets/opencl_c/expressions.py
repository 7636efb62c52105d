"""Types, numbers, primitives and indices in OpenCL C."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnopt.dialects import dtypes, index
from nnopt.dialects.dtypes import DType, Number
from nnopt.dialects.index import Atom, Extents, Index

HELPERS = {
    "floor_div": "long floor_div(long a, long b) { return a / b - (a % b < 0); }",
    "floor_mod": "long floor_mod(long a, long b) { return a % b + (a % b < 0 ? b : 0); }",
    # Only bytes may alias a half. Through a ushort, a compiler may drop the store, and PoCL does.
    "from_half": """\
float from_half(ushort bits) {
  const uchar2 bytes = as_uchar2(bits);
  return vload_half(0, (const half *)&bytes);
}""",
    "to_half": """\
ushort to_half(float x) {
  uchar2 bytes;
  vstore_half_rte(x, 0, (half *)&bytes);
  return as_ushort(bytes);
}""",
    "checked": """\
// A position counted from the start. The first one that is out of range is reported.
long checked(long given, long extent, global long *fault, int status) {
  const long position = given < 0 ? given + extent : given;
  if (0 <= position && position < extent) return position;
  if (atomic_cmpxchg((volatile global int *)fault, 0, status) == 0) {
    fault[1] = given;
    fault[2] = extent;
  }
  return 0;
}""",
}
"""A program defines these functions if it calls them."""

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}

_FOR_ALL = {
    "eq": "{0} == {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "select": "{0} ? {1} : {2}",
}
_FOR_FLOATS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "max": "{0} > {1} || isnan({0}) ? {0} : {1}",
    "min": "{0} < {1} || isnan({0}) ? {0} : {1}",
    "abs": "fabs({0})",
    "rem": "fmod({0}, {1})",
    "round": "rint({0})",
}
"""The others are called by their own names."""

_FOR_UNSIGNED = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "({wrapping}){0} * {1}",
    "div": "{1} == 0 ? 0 : {0} / {1}",
    "rem": "{1} == 0 ? 0 : {0} % {1}",
    "neg": "-{0}",
    "abs": "{0}",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "({wrapping}){0} << ({1} & {last_bit})",
    "shr": "{0} >> ({1} & {last_bit})",
}
# Signed overflow is undefined in C, so what may overflow is done unsigned.
_FOR_SIGNED = _FOR_UNSIGNED | {
    "add": "({wrapping}){0} + {1}",
    "sub": "({wrapping}){0} - {1}",
    "div": "{1} == 0 ? 0 : {1} == -1 ? ({type})-({wrapping}){0} : {0} / {1}",
    "rem": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}",
    "neg": "-({wrapping}){0}",
    "abs": "{0} < 0 ? ({type})-({wrapping}){0} : {0}",
}
_FORMS = {"f": _FOR_FLOATS, "i": _FOR_SIGNED, "u": _FOR_UNSIGNED, "b": _FOR_UNSIGNED, "n": {}}

_RESERVED = re.compile(
    r"auto|break|case|const|continue|default|do|else|enum|extern|for|goto|if|inline|register|"
    r"restrict|return|signed|sizeof|static|struct|switch|typedef|typeof|union|unsigned|void|asm|"
    r"volatile|while|true|false|global|local|constant|private|generic|kernel|uniform|pipe|complex|"
    r"imaginary|(read|write)_(only|write)|vec_step|barrier|isnan|min|max|fabs|fmod|rint|linux|unix|"
    r"(bool|u?char|u?short|u?int|u?long|half|float|double|quad)\d*(x\d+)?|\w+_t|"
    r"(cl|cles|as|convert|get|vload|vstore)(_\w*|\d+)"
)


def is_reserved(name: str) -> bool:
    return name in HELPERS or _RESERVED.fullmatch(name) is not None


def type_name(dtype: DType) -> str:
    """A value of a narrow type is its bits."""
    kind = dtypes.kind_of(dtype)
    if kind in "bf":
        return "bool" if kind == "b" else "float" if dtype.itemsize == 4 else "double"
    return "u" * (kind != "i") + _INTEGERS[dtype.itemsize]


def stored_name(dtype: DType) -> str:
    return "uchar" if dtype == dtypes.BOOL else type_name(dtype)


def number_text(value: Number, dtype: DType) -> str:
    """Write a constant of exactly that type, which needs no brackets around it."""
    kind, name = dtypes.kind_of(dtype), type_name(dtype)
    if kind == "b":
        return "true" if value else "false"
    if kind == "f" and math.isfinite(value):
        text = str(dtype.type(value)) + "f" * (name == "float")
    elif kind == "f":
        text = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
        text = text if name == "float" else f"(double){text}"
    elif kind == "i" and dtype.itemsize >= 4 and value == dtypes.lowest(dtype):
        text = f"{name.upper()}_MIN"
    else:
        suffix = {"int": "", "uint": "u", "long": "L", "ulong": "uL"}.get(name)
        text = f"({name}){int(value)}" if suffix is None else f"{int(value)}{suffix}"
    return f"({text})" if text.startswith("-") else text


def primitive_text(name: str, args: Sequence[str], dtype: DType, result: DType) -> str:
    """`dtype` is that of the last argument. The text is for assigning to a `result`."""
    if name == "bitcast":
        return f"as_{type_name(result)}({args[0]})"
    if name == "cast":
        return _cast(args[0], dtype, result)
    form = _FOR_ALL.get(name) or _FORMS[dtypes.kind_of(dtype)].get(name)
    if form is None:
        return f"{name}({', '.join(args)})"
    wrapping = "ulong" if dtype.itemsize == 8 else "uint"
    return form.format(
        *args, type=type_name(dtype), wrapping=wrapping, last_bit=8 * dtype.itemsize - 1
    )


def _cast(value: str, source: DType, target: DType) -> str:
    if source in dtypes.WIDER or target in dtypes.WIDER:
        return f"{'from' if target == dtypes.F32 else 'to'}_half({value})"
    if target == dtypes.BOOL:
        return f"{value} != 0"
    if source.kind == "f" and target.kind != "f":
        return f"isnan({value}) ? 0 : convert_{type_name(target)}_sat({value})"
    return f"({type_name(target)}){value}"


@dataclass(frozen=True)
class IndexPrinter:
    names: Mapping[str, str]
    """This maps the text of each variable and symbol to the identifier that holds it."""
    extents: Extents
    type: str

    def text(self, value: Index) -> str:
        if isinstance(value, int):
            return str(value)
        return value.spelled(lambda atom, is_term: self._atom(atom, bracketed=not is_term))

    def factor(self, value: Index) -> str:
        if (atom := index.as_atom(value)) is not None:
            return self._atom(atom, bracketed=True)
        return str(value) if isinstance(value, int) else f"({self.text(value)})"

    def is_positive(self, value: Index) -> str:
        """`0 < value`, with the terms that it subtracts moved to the left."""
        atom = index.as_atom(value)
        if atom is not None and atom.kind == "min":
            doubtful = (x for x in atom.args if not index.at_most(1, x, self.extents))
            return " && ".join(map(self.is_positive, doubtful)) or "true"
        left = -index.total(x for x in index.addends(value) if index.at_most(x, 0, self.extents))
        return f"{self.text(left)} < {self.text(value + left)}"

    def is_inside(self, position: Index, size: Index) -> list[str]:
        tests = [] if index.at_most(0, position, self.extents) else [f"0 <= {self.text(position)}"]
        if not index.at_most(position + 1, size, self.extents):
            tests.append(f"{self.text(position)} < {self.text(size)}")
        return tests

    def _atom(self, atom: Atom, bracketed: bool) -> str:
        if not atom.args:
            return self.names[atom]
        if atom.kind in ("min", "max"):
            *others, text = map(self._typed, atom.args)
            for other in reversed(others):
                text = f"{atom.kind}({other}, {text})"
            return text
        # The divisor is 0 only where a tensor is empty, but the division might still trap.
        a, b = atom.args[0], index.maximum(atom.args[1], 1)
        if not index.at_most(0, a, self.extents):
            helper = "floor_div" if atom.kind == "floordiv" else "floor_mod"
            return f"({self.type}){helper}({self.text(a)}, {self.text(b)})"
        text = f"{self.factor(a)} {'/' if atom.kind == 'floordiv' else '%'} {self.factor(b)}"
        return f"({text})" if bracketed else text

    def _typed(self, value: Index) -> str:
        """Overloaded functions want arguments of one type."""
        return self.text(value) + "L" * (isinstance(value, int) and self.type == "long")
