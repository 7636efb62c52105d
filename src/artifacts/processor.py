"""The processor features that stored machine code requires."""

from __future__ import annotations

from dataclasses import dataclass

from nnopt.errors import UnsupportedError
from nnopt.targets.cpu import Cpu, host

_NEVER_GENERATED = frozenset(
    """adx aes amx-bf16 amx-fp16 amx-int8 amx-tile cldemote clflushopt clwb clzero cmpccxadd cx16
    enqcmd fsgsbase hreset invpcid kl lwp movdir64b movdiri mwaitx pconfig pku ptwrite rdpid rdpru
    rdrnd rdseed rtm serialize sgx sha sha2 sha512 shstk sm3 sm4 tsxldtrk uintr vaes waitpkg
    wbnoinvd widekl xsavec xsaveopt xsaves rand avx512vp2intersect""".split()  # noqa: SIM905
)
"""Only intrinsics that we never emit use these features, and virtual machines differ in them."""


@dataclass(frozen=True)
class Processor:
    system: str
    """The architecture and the operating system, as in `x86_64 linux`."""
    name: str
    features: tuple[str, ...]

    @staticmethod
    def of(cpu: Cpu) -> Processor:
        architecture, _, system, *_ = cpu.triple.split("-")
        enabled = (x[1:] for x in cpu.features.split(",") if x.startswith("+"))
        features = cpu.needs or sorted(set(enabled) - _NEVER_GENERATED)
        return Processor(
            f"{architecture} {system.rstrip('0123456789.')}", cpu.llvm_cpu, (*features,)
        )

    def obstacle(self) -> str | None:
        """Return why this machine cannot run the code, if it cannot."""
        here = Processor.of(host())
        if here.system != self.system:
            return f"its code is for {self.system}, and this machine is {here.system}"
        if missing := [name for name in self.features if name not in here.features]:
            return f"its code is for {self.name}, and this processor lacks {', '.join(missing)}"
        # Only on x86 does LLVM list every feature. Elsewhere a processor's name implies more.
        if not here.system.startswith("x86") and self.name not in ("generic", here.name):
            return f"its code is for {self.name}, and this processor is {here.name}"
        return None

    def check_runs_here(self, what: str) -> None:
        if obstacle := self.obstacle():
            raise UnsupportedError(
                f"cannot run {what}: {obstacle}; "
                "nnopt.compile, or --target cpu, compiles it again from its IR"
            )
