"""The files of a C library's folder, made from a module that `loop-to-library` has converted."""

from __future__ import annotations

import itertools
import shlex
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import STATE_ALIGNMENT, Context
from nnopt.abi.entropy import FIXED_ENTROPY
from nnopt.dialects.nn.tflite_rounding import rounding_of
from nnopt.lowering.llvm.library import LibraryLayout
from nnopt.lowering.manifest import lowered_weights, stored_manifest, take_weights
from nnopt.runtime.boards.program import BoardProgram
from nnopt.runtime.boards.toolchains import GUARDS, HARTS, LINKER_SCRIPT
from nnopt.runtime.memory import Weights
from nnopt.targets.boards.target import LibraryTarget
from nnopt.targets.c.footprint import Footprint, footprint_of
from nnopt.targets.c.golden import Golden, Vector
from nnopt.targets.c.header import CTensor, header, libraries, memory_names, tensors
from nnopt.targets.c.objects import ModelObject, data_object, model_object
from nnopt.targets.c.spelling import cmake_target, template

Files = dict[str, bytes]

_RULES = {"profile": "profile.c laps.h counter.h", "selftest": "selftest.c golden.o"}
"""Each program beside the example is built from these files."""

OPTIONAL_FILES = (*" ".join(_RULES.values()).split(), GUARDS, HARTS, LINKER_SCRIPT)
EDITABLE_FILES = ("main.c", "Makefile", "CMakeLists.txt", "counter.h", LINKER_SCRIPT)
"""A user is meant to change these files."""

FLOAT_TOLERANCE = 1e-4
"""The tolerance is this share of a tensor's largest element."""
INT16_TOLERANCE = 4e-3


class Project:
    def __init__(
        self,
        module: ModuleOp,
        target: LibraryTarget,
        prefix: str,
        layouts: Mapping[str, str] | None = None,
    ) -> None:
        self.module, self.target, self.prefix = module, target, prefix
        self.library, self.manifest = LibraryLayout.of(module), stored_manifest(module)
        self.toolchain = target.toolchain.for_threads(self.library.threads)
        shown = self.manifest.without_state()
        self.inputs = tensors(shown.inputs, prefix, "input", layouts or {})
        self.outputs = tensors(shown.outputs, prefix, "output", layouts or {})

    @cached_property
    def _object(self) -> ModelObject:
        weights = [blob.array for blob in lowered_weights(self.module)]
        return model_object(self.module, weights, self.target, self.prefix)

    def footprint(self) -> Footprint | None:
        """Only a board has one."""
        if not self.target.is_bare:
            return None
        return footprint_of(*self._object, self.library, self.manifest)

    def library_files(self) -> Files:
        prefix, target, code = self.prefix, self.target, self._object.code
        text = header(
            prefix,
            target,
            self.manifest,
            self.library,
            self.inputs,
            self.outputs,
            code,
            rounding_of(self.module),
        )
        files = {f"{prefix}.o": code, f"{prefix}.h": text.encode()}
        if script := target.toolchain.linker_script:
            files[LINKER_SCRIPT] = script.encode()
        if self.toolchain.harts > 1:
            files |= self._filled(HARTS, harts=self.toolchain.harts)
        return files

    def example_files(self, programs: Sequence[str]) -> Files:
        """`main.c`, a Makefile for it and the other `programs`, and a file for CMake."""
        everything = (*self.inputs, *self.outputs)
        converted = [x.count for x in everything if x.spec.encoding is not None]
        main = self._filled(
            "main.c",
            float_buffer=f"static float values[{max(*converted, 1)}];\n" if converted else "",
            fill_inputs="".join(map(_fill, self.inputs)),
            arguments=", ".join([*memory_names(self.library), *(x.variable for x in everything)]),
            show_outputs="".join(map(_show, self.outputs)),
        )
        cmake = self._filled(
            "CMakeLists.txt",
            target=self.target.name,
            library=cmake_target(self.prefix),
            libraries=libraries(self.target, self.library),
        )
        return main | self._makefile(programs) | cmake

    def profile_files(self) -> Files:
        is_repeatable = self.target.is_bare or self.target.toolchain.emulator is not None
        runs, harts = 1 if is_repeatable else 20, self.toolchain.harts
        return self._filled("profile.c", runs=runs, harts=harts) | self._counter_files()

    def runner_files(self) -> Files:
        runner = self._filled(
            "runner.c",
            fault_index=int(Context.FAULT_INDEX),
            fault_extent=int(Context.FAULT_EXTENT),
            state_alignment=STATE_ALIGNMENT,
        )
        return runner | self._counter_files() | self._guard_files()

    def self_test_files(self, frames: Sequence[Golden]) -> Files:
        groups = [x.inputs for x in frames], [x.outputs for x in frames], [x.layers for x in frames]
        vectors = [x for group in groups for row in group for x in row if x is not None]
        arrays = [vector.stored() for vector in vectors]
        *offsets, size = itertools.accumulate((x.nbytes for x in arrays), initial=0)
        remaining = iter(offsets)

        def row(vectors: Sequence[Vector | None]) -> str:
            found = ("NONE" if x is None else next(remaining) for x in vectors)
            return f"{{{_list([*found, 'NONE'])}}}"

        inputs, outputs, layers = (", ".join(map(row, group)) for group in groups)

        dtypes = dict.fromkeys([np.dtype(np.float32), *(x.values.dtype for x in vectors)])
        source = self._filled(
            "selftest.c",
            tolerance=INT16_TOLERANCE if frames[0].is_coarse else FLOAT_TOLERANCE,
            seed=FIXED_ENTROPY,
            frames=len(frames),
            golden_inputs=inputs,
            golden_outputs=outputs,
            golden_layers=layers,
            types=", ".join(f'{{"{dtype.name}", {dtype.itemsize}}}' for dtype in dtypes),
        )
        symbol = f"{self.prefix}_golden"
        data = data_object(self.target.cpu, symbol, arrays, offsets, size)
        return source | {"golden.o": data} | self._guard_files()

    def _guard_files(self) -> Files:
        return self._filled(GUARDS) if self.library.l1_bytes else {}

    def _counter_files(self) -> Files:
        return self._filled("laps.h") | self._filled("counter.h")

    def _makefile(self, programs: Sequence[str]) -> Files:
        toolchain, qemu = self.toolchain, ""
        rules = _RULES | {"selftest": " ".join([_RULES["selftest"], *self._guard_files()])}
        compiler, *flags = toolchain.compiler.command
        if toolchain.emulator is not None:
            qemu = template("emulator.mk", command=shlex.join(toolchain.emulator.command))
        return self._filled(
            "Makefile",
            target=self.target.name,
            programs=" ".join(["example", *programs]),
            how_run=" under QEMU" if qemu else "",
            packages=" ".join(toolchain.packages),
            compiler=shlex.quote(compiler),
            archiver=shlex.quote(compiler.removesuffix("cc").removesuffix("g") + "ar"),
            target_flags="".join(f" {shlex.quote(flag)}" for flag in flags),
            link_flags=" ".join(toolchain.link_flags),
            qemu=qemu,
            linker_script=f" {LINKER_SCRIPT}" if toolchain.linker_script else "",
            rules="".join(f"\n{name}: {rules[name]} $(MODEL)\n\t$(LINK)\n" for name in programs),
        )

    def _filled(self, name: str, **values: object) -> Files:
        """The tensors lie in the arena, except in the example, and under the guards of an L2."""
        upper, memories = self.prefix.upper(), memory_names(self.library)
        names = {"prefix": self.prefix, "PREFIX": upper}
        sizes = {x: f"{upper}_{x.upper()}_BYTES" for x in memories}
        if name == "main.c" or self.library.l1_bytes or not self.library.shared_arena_bytes:
            names |= {"buffers": self._buffers(), "place_tensors": ""}
        else:
            sizes["arena"] = f"{upper}_SHARED_ARENA_BYTES"
            names |= {
                "buffers": f"static const void *inputs[{upper}_INPUTS + 1];\n"
                f"static void *outputs[{upper}_OUTPUTS + 1];",
                "place_tensors": template("place_tensors.h", **names),
            }
        declared = (f"static unsigned char {x}[{size}];" for x, size in sizes.items())
        names["arena_bytes"] = sizes["arena"]
        names |= {"memories": ", ".join(memories), "memory_buffers": "\n".join(declared)}
        names |= {"needs_entropy": str(int(self.manifest.needs_entropy))}
        names["reset"] = f"    {self.prefix}_reset(state);\n" if self.library.state_bytes else ""
        return {name: template(name, **names, **values).encode()}

    def _buffers(self) -> str:
        """Declare the tensors of one run. C has no empty arrays."""
        lines = [
            f"static {x.element} {x.variable}[{f'{x.macro}_COUNT' if x.count else 1}];"
            for x in (*self.inputs, *self.outputs)
        ]
        inputs, outputs = (
            _list([x.variable for x in group] or ["NULL"]) for group in (self.inputs, self.outputs)
        )
        lines.append(f"static const void *const inputs[] = {{{inputs}}};")
        lines.append(f"static void *const outputs[] = {{{outputs}}};")
        return "\n".join(lines)


def _list(items: Iterable[object]) -> str:
    text = ", ".join(map(str, items))
    return text if len(text) < 56 else "\n    " + "\n    ".join(textwrap.wrap(text, 96))


def _fill(tensor: CTensor) -> str:
    """Other integers stay zero, which suits an index or a mask."""
    if tensor.converter is None:
        return ""
    floats = tensor.variable if tensor.spec.encoding is None else "values"
    line = f"    for (size_t i = 0; i != {tensor.macro}_COUNT; i++) {floats}[i] = MADE_UP(i);\n"
    if tensor.spec.encoding is None:
        return line
    return f"{line}    {tensor.converter}(values, {tensor.variable});\n"


def _show(tensor: CTensor) -> str:
    if tensor.spec.encoding is None:
        return f"    SHOW({tensor.macro}, {tensor.variable});\n"
    return (
        f"    {tensor.converter}({tensor.variable}, values);\n    SHOW({tensor.macro}, values);\n"
    )


def emulated_program(module: ModuleOp, target: LibraryTarget) -> BoardProgram:
    """Make a program that runs the library under QEMU."""
    project = Project(module, target, "model")
    files = project.library_files() | project.runner_files()
    weights = Weights.place(take_weights(module))
    return BoardProgram(
        project.manifest, weights, target.name, project.library.threads, files, target.toolchain
    )
