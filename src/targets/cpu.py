"""Processors: what the schedules and LLVM need to know about each, and making code for one."""

from __future__ import annotations

import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import llvmlite.binding as llvm

from nnopt.errors import ModelError, UnsupportedError
from nnopt.machine import HIGH, Machine
from nnopt.support.system import arm_features, data_cache_sizes
from nnopt.targets.llvm_backend import CodeGenerator, target_machine
from nnopt.targets.older_llvm import for_installed_llvm
from nnopt.targets.target import Target, unknown_target

KIB = 1024

SSE = Machine(
    vector_bytes=16,
    vector_registers=16,
    l1_bytes=32 * KIB,
    l2_bytes=256 * KIB,
    threads=1,
    dot="pmadd",
)
AVX2 = replace(SSE, vector_bytes=32, l2_bytes=512 * KIB, converts_f16=True)
AVX512 = replace(AVX2, vector_bytes=64, vector_registers=32, l2_bytes=1024 * KIB)
NEON = replace(
    SSE, vector_registers=32, l1_bytes=64 * KIB, l2_bytes=512 * KIB, dot="smlal", converts_f16=True
)


@dataclass(frozen=True)
class Cpu(Target):
    name: str
    triple: str
    llvm_cpu: str
    machine: Machine
    features: str = ""
    needs: tuple[str, ...] = ()
    """The features that a host must have to run the code."""

    @property
    def threads(self) -> int:
        return self.machine.threads

    def with_threads(self, threads: int) -> Self:
        return replace(self, machine=replace(self.machine, threads=threads))

    def with_high_precision(self) -> Self:
        return replace(self, machine=replace(self.machine, precision=HIGH))

    def extended(self, suffix: str, feature: str, dot: str) -> Self:
        """Add one feature to the processor, which brings a family of dot instructions."""
        return replace(
            self,
            name=f"{self.name}-{suffix}",
            machine=replace(self.machine, dot=dot),
            features=",".join(filter(None, [self.features, f"+{feature}"])),
            needs=(*self.needs, feature),
        )

    def check_runs_here(self) -> None:
        here = llvm.get_process_triple().partition("-")[0]
        if self.triple.partition("-")[0] != here:
            raise UnsupportedError(f"this {here} machine cannot run code for {self.name}")
        if missing := [name for name in self.needs if not _host_features().get(name)]:
            raise UnsupportedError(f"this processor cannot run {self.name}: it lacks {missing[0]}")

    @property
    def generator(self) -> CodeGenerator:
        # LLVM would split `vpdpwssd` in two to shorten a chain, but a tile has many chains.
        features = self.features + ",+fast-dpwssd" * (self.machine.dot == "vnni")
        # It would guard each division with a test for 32 bits, which Zen's divider makes itself.
        features += ",-idivq-to-divl" * self.llvm_cpu.startswith("znver")
        return CodeGenerator(self.triple, self.llvm_cpu, features)

    def parse(self, text: str) -> llvm.ModuleRef:
        with reporting_rejection():
            return self.generator.parse(for_installed_llvm(text))

    def assembly(self, text: str) -> str:
        return str(target_machine(self.generator).emit_assembly(self.parse(text)))

    def object_code(self, text: str) -> bytes:
        with reporting_rejection():
            return self.generator.object_code(for_installed_llvm(text))


@contextmanager
def reporting_rejection() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ModelError(f"LLVM rejects the module: {error}") from error


_V3_NEEDS = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_V4_NEEDS = (*_V3_NEEDS, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

TRIPLES = {"x86_64": "x86_64-unknown-linux-gnu", "aarch64": "aarch64-unknown-linux-gnu"}
_X86 = TRIPLES["x86_64"]

CODE_FEATURES = {
    "x86_64": """sse2 sse3 ssse3 sse4.1 sse4.2 sse4a popcnt avx avx2 fma fma4 xop tbm f16c bmi bmi2
        lzcnt movbe gfni avx512f avx512bw avx512cd avx512dq avx512vl avx512vnni avx512vbmi
        avx512vbmi2 avx512ifma avx512bitalg avx512vpopcntdq avx512bf16 avx512fp16 avxvnni avxifma
        avxneconvert avxvnniint8 avxvnniint16 avx10.1 avx10.2 egpr ndd ccmp nf zu ppx
        push2pop2""".split(),  # noqa: SIM905
    "aarch64": ["neon", "dotprod", "lse", "sve", "sve2"],
}
"""LLVM may use these features in our code, and a host reports them. The first is required."""

NAMED_CPUS = {
    cpu.name: cpu
    for cpu in (
        Cpu("x86-64-v3", _X86, "x86-64-v3", AVX2, needs=_V3_NEEDS),
        Cpu("x86-64-v4", _X86, "x86-64-v4", AVX512, needs=_V4_NEEDS),
        Cpu("aarch64", TRIPLES["aarch64"], "generic", NEON, "+neon"),
    )
}
NAMED_CPUS |= {
    cpu.name: cpu
    for cpu in (
        NAMED_CPUS["x86-64-v3"].extended("vnni", "avxvnni", dot="vnni"),
        NAMED_CPUS["x86-64-v4"].extended("vnni", "avx512vnni", dot="vnni"),
        NAMED_CPUS["aarch64"].extended("dotprod", "dotprod", dot="sdot"),
    )
}


def find_cpu(name: str) -> Cpu:
    if name == "cpu":
        return host()
    if name not in NAMED_CPUS:
        raise unknown_target(name)
    return NAMED_CPUS[name]


@cache
def _host_features() -> llvm.FeatureMap:
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on some systems; the processor's name then decides.
        features = llvm.FeatureMap()
    features.update(arm_features())
    return features


@cache
def host() -> Cpu:
    features = _host_features()
    machine = machine_for(platform.machine().lower(), features)
    caches = data_cache_sizes()
    machine = replace(
        machine,
        l1_bytes=caches.get(1, machine.l1_bytes),
        l2_bytes=caches.get(2, machine.l2_bytes),
        dot=dot_family(features, machine.vector_bytes),
        spare_adders=llvm.get_host_cpu_name() == "znver5" and machine.vector_bytes == 64,
    )
    return Cpu(
        "cpu", llvm.get_process_triple(), llvm.get_host_cpu_name(), machine, features.flatten()
    )


def machine_for(architecture: str, features: Mapping[str, bool]) -> Machine:
    if architecture in ("aarch64", "arm64"):
        return NEON
    machine = AVX512 if features.get("avx512f") else AVX2 if features.get("avx") else SSE
    return replace(machine, converts_f16=bool(features.get("f16c")))


_DOT_NEEDS: dict[int, dict[str, tuple[str, ...]]] = {
    16: {"sdot": ("dotprod",), "smlal": ("neon",), "pmadd": ("ssse3",)},
    32: {"vnni": ("avx2", "avxvnni"), "pmadd": ("avx2",)},
    64: {"vnni": ("avx512bw", "avx512vl", "avx512vnni"), "pmadd": ("avx512bw",)},
}
"""Each register width has these families, best first, which need these features."""


def dot_family(features: Mapping[str, bool], vector_bytes: int) -> str:
    options = _DOT_NEEDS[vector_bytes].items()
    return next((family for family, needs in options if all(map(features.get, needs))), "")
