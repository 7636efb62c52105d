"""Asking LLVM what a processor's name and features mean.

LLVM only prints a warning for an unknown name, and ends the process on a combination that it
cannot compile for. So this file runs as a program of its own, which imports nothing of nnopt.
"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Sequence

import llvmlite.binding as llvm

_SAMPLE = """
define void @sample(ptr %p, float %x, double %y, i64 %n) {
  %vector = load <8 x float>, ptr %p
  %squares = fmul <8 x float> %vector, %vector
  store volatile <8 x float> %squares, ptr %p
  %wide = fpext float %x to double
  %ratio = fdiv double %wide, %y
  %whole = fptosi double %ratio to i64
  %rest = srem i64 %whole, %n
  store volatile i64 %rest, ptr %p
  ret void
}
define float @sum(float %x, float %y) {
  %sum = fadd float %x, %y
  ret float %sum
}
"""
_SOFT_ADDITIONS = (b"__addsf3", b"__aeabi_fadd")

FPU = "fpu"
"""This stands among the features if float32 is added by an instruction."""


def probe(triple: str, cpu: str, features: str, candidates: Sequence[str] = ()) -> list[str]:
    """Give the candidates that the processor has. `ValueError` holds any complaint of LLVM's."""
    done = subprocess.run(
        [sys.executable, "-P", "-W", "ignore", __file__, triple, cpu, features, *candidates],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode or done.stderr:
        complaint = done.stderr.strip().partition("\n")[0].partition(" (ignoring")[0]
        raise ValueError(complaint or f"it crashed with status {done.returncode}")
    found: list[str] = json.loads(done.stdout)
    return found


def _answer(triple: str, cpu: str, features: str, *candidates: str) -> list[str]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features)
    header = f'target triple = "{triple}"\n'
    code = machine.emit_object(llvm.parse_assembly(header + _SAMPLE))
    # LLVM has no query for this, but it inlines a function only if its caller has its features.
    pairs = (
        f'define internal void @"{name}"(ptr %p) '
        f'"target-features"="{",".join(filter(None, [features, f"+{name}"]))}" '
        "{ store i8 0, ptr %p\n ret void }\n"
        f'define void @"call {name}"(ptr %p) {{ call void @"{name}"(ptr %p)\n ret void }}\n'
        for name in candidates
    )
    module = llvm.parse_assembly(header + "".join(pairs))
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
    builder.getModulePassManager().run(module, builder)
    left = {function.name for function in module.functions}
    has_fpu = not any(name in code for name in _SOFT_ADDITIONS)
    return [name for name in candidates if name not in left] + [FPU] * has_fpu


if __name__ == "__main__":
    try:
        print(json.dumps(_answer(*sys.argv[1:])))
    except RuntimeError as error:
        sys.exit(str(error))
