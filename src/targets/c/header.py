"""The header of a C library."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from nnopt.abi import STATE_ALIGNMENT, Manifest, TensorSpec
from nnopt.abi.quantization import LITERT
from nnopt.lowering.llvm.library import LibraryLayout
from nnopt.targets.boards.target import LibraryTarget
from nnopt.targets.c.compatibility import firmware_checks
from nnopt.targets.c.labels import label_macros, vocabulary_macros
from nnopt.targets.c.spelling import (
    c_type,
    distinct_identifiers,
    float_literal,
    string_literal,
    template,
)

_X86_FEATURES = (
    *("sse4.2", "avx", "avx2", "fma", "bmi", "bmi2"),
    *("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512vnni"),
)
"""Every recent gcc and clang can ask the processor about these features."""


@dataclass(frozen=True)
class CTensor:
    """An input or output, and the names that C has for it."""

    spec: TensorSpec
    layout: str
    prefix: str
    role: str
    identifier: str

    @property
    def variable(self) -> str:
        """It never starts with the prefix: `output.h` declares a function `output_output`."""
        name = f"{self.role}_{self.identifier}"
        return f"the_{name}" if name.startswith(f"{self.prefix}_") else name

    @property
    def macro(self) -> str:
        return f"{self.prefix}_{self.role}_{self.identifier}".upper()

    @property
    def element(self) -> str:
        return f"{self.prefix}_{self.role}_{self.identifier}_t"

    @property
    def place(self) -> str:
        """Name the function that finds it in a shared arena."""
        return f"{self.prefix}_arena_{self.role}_{self.identifier}"

    @property
    def count(self) -> int:
        return math.prod(map(int, self.spec.shape))

    @property
    def converter(self) -> str | None:
        """Write the function that converts it from or to floats, if its elements stand for any."""
        if self.spec.encoding is None and self.spec.dtype != np.float32:
            return None
        verb = "quantize" if self.role == "input" else "dequantize"
        return f"{self.prefix}_{verb}_{self.identifier}"

    def declarations(self) -> str:
        spec, encoding = self.spec, self.spec.encoding
        names = {"MACRO": self.macro, "element": self.element, "function": self.converter}
        text = template(
            "tensor.h",
            **names,
            name=string_literal(spec.name),
            dtype=spec.dtype.name,
            type=c_type(spec.dtype),
            rank=len(spec.shape),
            shape=", ".join(map(str, spec.shape)) or "1",
            layout=string_literal(self.layout),
            count=self.count,
            bytes=self.count * spec.dtype.itemsize,
            scale=float_literal(encoding.scale if encoding else 1),
            zero_point=encoding.zero_point if encoding else 0,
        )
        if encoding is None:
            return text + (template("copy.h", **names) if self.converter else "")
        if self.role == "output":
            return text + template("dequantize.h", **names)
        limits = np.iinfo(spec.dtype)
        return text + template("quantize.h", **names, low=limits.min, high=limits.max)

    def row(self) -> str:
        fields = "NAME DTYPE LAYOUT\nRANK SHAPE COUNT\nBYTES SCALE ZERO_POINT".splitlines()
        lines = (", ".join(f"{self.macro}_{field}" for field in line.split()) for line in fields)
        return "        {" + ",\n         ".join(lines) + "},\n"


def tensors(
    specs: Sequence[TensorSpec], prefix: str, role: str, layouts: Mapping[str, str]
) -> list[CTensor]:
    def layout(spec: TensorSpec) -> str:
        return (spec.encoding and spec.encoding.layout) or layouts.get(spec.name, "row-major")

    identifiers = distinct_identifiers(spec.name for spec in specs)
    pairs = zip(specs, identifiers, strict=True)
    return [CTensor(spec, layout(spec), prefix, role, name) for spec, name in pairs]


def header(
    prefix: str,
    target: LibraryTarget,
    manifest: Manifest,
    library: LibraryLayout,
    inputs: Sequence[CTensor],
    outputs: Sequence[CTensor],
    code: bytes,
    rounding: str,
) -> str:
    memories = [f"void *{name}" for name in memory_names(library)]
    parameters = [*memories, *(f"const {x.element} *{x.variable}" for x in inputs)]
    parameters += (f"{x.element} *{x.variable}" for x in outputs)
    names = {"prefix": prefix, "PREFIX": prefix.upper()}
    state = template("state.h", **names, state_bytes=library.state_bytes, alignment=STATE_ALIGNMENT)
    labels, forks = manifest.labels, target.is_bare and library.threads > 1
    declarations = (
        label_macros(x.macro, x.spec.name, x.role == "input", labels) + x.declarations()
        for x in (*inputs, *outputs)
    )
    return template(
        "model.h",
        **names,
        target=_target_name(target),
        rounding="" if rounding == LITERT else " * Its integers are those of TFLite Micro.\n",
        libraries=libraries(target, library),
        checks=firmware_checks(code, prefix, target.name) if target.is_bare else "",
        arena_bytes=library.arena_bytes,
        weight_bytes=library.weight_bytes,
        alignment=library.alignment,
        threads=library.threads,
        input_count=len(inputs),
        output_count=len(outputs),
        layer_count=len(manifest.kernels),
        tensors=vocabulary_macros(prefix.upper(), labels) + "".join(declarations).rstrip() + "\n",
        parameters=",".join(f"\n    {parameter}" for parameter in parameters),
        memories=", ".join(memories),
        tiles=template("tiles.h", **names, **asdict(library)) if library.l1_bytes else "",
        state=state if library.state_bytes else "",
        fork=template("fork.h", **names) if forks else "",
        shared=_shared_arena(prefix, library, inputs, outputs),
        support_checks=_support_checks(target),
        most_axes=max([1, *(len(x.spec.shape) for x in (*inputs, *outputs))]),
        input_rows="".join(x.row() for x in inputs),
        output_rows="".join(x.row() for x in outputs),
        layer_rows=_layer_rows(manifest, library),
        error_cases=_error_cases(manifest),
    )


def libraries(target: LibraryTarget, library: LibraryLayout) -> str:
    """Spell the linker's options for what the object calls."""
    return "-lm -pthread" if library.threads > 1 and not target.is_bare else "-lm"


def _shared_arena(
    prefix: str, library: LibraryLayout, inputs: Sequence[CTensor], outputs: Sequence[CTensor]
) -> str:
    if not library.shared_arena_bytes:  # A stored module at the llvm stage may have no such plan.
        return ""

    def cases(tensors: Sequence[CTensor]) -> str:
        return "".join(f"    case {n}: return {x.place}(arena);\n" for n, x in enumerate(tensors))

    places = (
        template("place.h", prefix=prefix, element=x.element, function=x.place, offset=offset)
        for x, offset in zip((*inputs, *outputs), library.tensor_offsets, strict=True)
    )
    return template(
        "shared.h",
        prefix=prefix,
        PREFIX=prefix.upper(),
        shared_arena_bytes=library.shared_arena_bytes,
        places="".join(places),
        input_cases=cases(inputs),
        output_cases=cases(outputs),
    )


def memory_names(library: LibraryLayout) -> list[str]:
    """Name the blocks of memory that are the first parameters of a run."""
    return ["arena", *["l1"] * bool(library.l1_bytes), *["state"] * bool(library.state_bytes)]


def _target_name(target: LibraryTarget) -> str:
    return target.cpu.llvm_cpu if target.name == "cpu" else target.name


def _support_checks(target: LibraryTarget) -> str:
    cpu = target.cpu
    needs = {*cpu.needs, *(name[1:] for name in cpu.features.split(",") if name.startswith("+"))}
    checks = "".join(
        f'    if (!__builtin_cpu_supports("{name}")) return 0;\n'
        for name in _X86_FEATURES
        if name in needs
    )
    return checks and f"#if defined(__GNUC__) && defined(__x86_64__)\n{checks}#endif\n"


def _layer_rows(manifest: Manifest, library: LibraryLayout) -> str:
    return "".join(
        f"        {{{string_literal(call.name)}, {string_literal(', '.join(call.sources))}, "
        f'{call.operations or 0}u, "{np.dtype(result.dtype).name}", {result.count}}},\n'
        for call, result in zip(manifest.kernels, library.results, strict=True)
    )


def _error_cases(manifest: Manifest) -> str:
    messages = enumerate(manifest.conditions, start=1)
    return "".join(f"    case {-n}: return {string_literal(text)};\n" for n, text in messages)
