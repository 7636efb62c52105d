"""Respelling our LLVM assembly for LLVM 20, which llvmlite 0.45 to 0.47 hold.

All stored IR uses the forms of LLVM 22. Only the text that LLVM parses differs.
"""

from __future__ import annotations

import re

import llvmlite.binding as llvm

_CALL = r'^((?:declare|  (?:%\w+ = )?call) [^@\n]*@"?llvm\.'
_MASKED = re.compile(_CALL + r"masked\.(?:(?!, i32 )[^\n])*?)(, <\d+ x i1>)", re.M)
_BARRIER = re.compile(_CALL + r"nvvm\.)barrier\.cta\.sync\.aligned\.all", re.M)
_VNNI = re.compile(
    _CALL + r'x86\.avx512\.vpdp\w+\.\d+"?\((<\d+ x i32>)[^,]*), '
    r"(<\d+ x i(?:8|16)>.*), (<\d+ x i(?:8|16)>.*)\)$",
    re.M,
)
_KERNEL = re.compile(r'^define ptx_kernel void (@"?\w+"?)\(.*', re.M)
_ANNOTATIONS = {"nvvm.reqntid": "reqntidx", "nvvm.minctasm": "minctasm"}


def for_installed_llvm(text: str) -> str:
    return text if llvm.llvm_version_info >= (22,) else for_llvm_20(text)


def for_llvm_20(text: str) -> str:
    """Text that is already in the old forms stays as it is."""
    text = _BARRIER.sub(r"\1bar.sync", _MASKED.sub(_with_alignment, text))
    return _VNNI.sub(_on_words, text) + _kernel_annotations(text)


def _with_alignment(access: re.Match[str]) -> str:
    """A masked access took its alignment as an operand."""
    return f"{access[1]}, {'i32 immarg' if access[1].startswith('declare') else 'i32 1'}{access[2]}"


def _on_words(dot: re.Match[str]) -> str:
    """The VNNI instructions took their factors as vectors of i32."""
    start, words, *factors = dot.groups()
    if start.startswith("declare"):
        return f"{start}, {words}, {words})"
    names = [f"{start.split()[0]}.words{n}" for n in range(2)]
    casts = (f"  {name} = bitcast {x} to {words}\n" for name, x in zip(names, factors, strict=True))
    return f"{''.join(casts)}{start}, {words} {names[0]}, {words} {names[1]})"


def _kernel_annotations(text: str) -> str:
    """A GPU kernel's launch bounds were metadata, and not attributes."""
    nodes = [
        f'!{{ptr {kernel[1]}, !"{_ANNOTATIONS[name]}", i32 {value}}}'
        for kernel in _KERNEL.finditer(text if "!nvvm.annotations" not in text else "")
        for name, value in re.findall(r'"(nvvm\.\w+)"="(\d+)"', kernel[0])
    ]
    listed = ", ".join(f"!{n}" for n in range(len(nodes)))
    lines = [f"!nvvm.annotations = !{{{listed}}}", *(f"!{n} = {x}" for n, x in enumerate(nodes))]
    return "\n" + "\n".join(lines) if nodes else ""
