"""Running code for any family of dot instructions on this processor.

The compiler selects the real intrinsics. Each is then defined in plain LLVM, lane by lane, as the
Intel and Arm manuals describe its instruction, saturation included.
"""

import re
from dataclasses import dataclass, replace

from nnopt.compilation.codegen import make_program
from nnopt.dialects.stages import Stage
from nnopt.passes.manager import Pipeline
from nnopt.targets.cpu import Cpu, host

_DECLARATION = re.compile(
    r'declare <(\d+) x (i\d+)> @"?llvm\.((?:x86|aarch64)\.[\w.]+)"?'
    r"\((?:<\d+ x i32>, )?<(\d+) x (i\d+)>.*"
)
_SIGNS = {"pmadd.wd": "ss", "pmaddw.d": "ss", "pmadd.ub": "zs", "pmaddubs": "zs"}
_SIGNS |= {"vpdpbusd.": "zs", "vpdpwssd.": "ss", "sdot": "ss", "udot": "zz"}


def _definition(match):
    lanes, result, name, count, element = match.groups()
    lanes, count = int(lanes), int(count)
    signs = next(signs for part, signs in _SIGNS.items() if part in name)
    factor, wide, sums = f"<{count} x {element}>", f"<{count} x i32>", f"<{lanes} x i32>"
    accumulates = "madd" not in name
    lines = [
        f'define internal <{lanes} x {result}> @"llvm.{name}"('
        + f"{sums} %s0, " * accumulates
        + f"{factor} %a, {factor} %b) {{",
        f"%x = {signs[0]}ext {factor} %a to {wide}",
        f"%y = {signs[1]}ext {factor} %b to {wide}",
        f"%p = mul {wide} %x, %y",
        *[f"%s0 = add {sums} zeroinitializer, zeroinitializer"] * (not accumulates),
    ]
    depth = count // lanes
    for n in range(depth):
        picks = ", ".join(f"i32 {depth * lane + n}" for lane in range(lanes))
        lines += [
            f"%t{n} = shufflevector {wide} %p, {wide} %p, {sums} <{picks}>",
            f"%s{n + 1} = add {sums} %s{n}, %t{n}",
        ]
    if result == "i32":
        return "\n".join([*lines, f"ret {sums} %s{depth} }}"])
    for n, (test, bound) in enumerate([("sgt", 32767), ("slt", -32768)], depth):
        lines += [
            f"%c{n} = icmp {test} {sums} %s{n}, splat (i32 {bound})",
            f"%s{n + 1} = select <{lanes} x i1> %c{n}, {sums} splat (i32 {bound}), {sums} %s{n}",
        ]
    words = f"<{lanes} x i16>"
    return "\n".join([*lines, f"%r = trunc {sums} %s{depth + 2} to {words}", f"ret {words} %r }}"])


@dataclass(frozen=True)
class _Emulator(Cpu):
    def object_code(self, text):
        defined = _DECLARATION.sub(_definition, text)
        return super().object_code(re.sub(r"llvm\.(x86|aarch64)\.", r"emulated.\1.", defined))


def compiled_as(module, machine, level=2):
    """The model as it is compiled for `machine`, or for this very processor if that is None."""
    cpu = host() if machine is None else _Emulator(**vars(replace(host(), machine=machine)))
    module = module.clone()
    Pipeline.of(level, cpu).run(module, Stage.LLVM)
    return make_program(module, cpu).load()
