"""The compiler that links a C library for each target, and the emulator that runs the result."""

from __future__ import annotations

import shutil
from dataclasses import dataclass

from nnopt.errors import UnsupportedError


@dataclass(frozen=True)
class Tool:
    command: tuple[str, ...]
    packages: tuple[str, ...]
    """These are the Debian packages that the command needs."""


@dataclass(frozen=True)
class Toolchain:
    compiler: Tool
    link_flags: tuple[str, ...]
    emulator: Tool | None = None
    """The program's path follows its command."""
    linker_script: str | None = None
    """The template that maps the emulated board's memory. Hosted programs need none."""
    counter: str | None = None
    """This names the counter of instructions under the emulator."""

    @property
    def packages(self) -> tuple[str, ...]:
        return self.compiler.packages + (self.emulator.packages if self.emulator else ())

    def missing(self) -> list[str]:
        tools = filter(None, (self.compiler, self.emulator))
        return [tool.command[0] for tool in tools if shutil.which(tool.command[0]) is None]

    def not_installed(self, target: str, missing: str) -> UnsupportedError:
        return UnsupportedError(
            f"code for {target} runs here under QEMU, but {missing} is not installed; on Debian "
            f"or Ubuntu, run 'apt install {' '.join(self.packages)}'"
        )

    def check_installed(self, target: str) -> None:
        if missing := self.missing():
            raise self.not_installed(target, missing[0])


LINKER_SCRIPT, GUARDS = "board.ld", "guards.h"

_PICOLIBC = "--specs=picolibc.specs"
_BARE_LINK = (
    "--picolibc-buildtype=release",  # Otherwise memcpy moves one byte at a time.
    "--oslib=semihost",
    "--crt0=semihost",
    f"-T{LINKER_SCRIPT}",
    "-Wl,-znoexecstack",
    "-lm",
)
_HOSTED_LINK = ("-lm", "-pthread")
_BARE_QEMU = (
    *("-display", "none", "-serial", "none", "-monitor", "none", "-nic", "none"),
    # Left alone, semihosting would print to standard error.
    *("-chardev", "stdio,id=out", "-semihosting-config", "enable=on,chardev=out"),
    *("-icount", "shift=0", "-kernel"),  # The clock then advances 1 ns with each instruction.
)


def _cortex_m4(*float_flags: str) -> Toolchain:
    return Toolchain(
        Tool(
            ("arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", *float_flags, _PICOLIBC),
            ("gcc-arm-none-eabi", "picolibc-arm-none-eabi"),
        ),
        _BARE_LINK,
        Tool(("qemu-system-arm", "-M", "mps2-an386", *_BARE_QEMU), ("qemu-system-arm",)),
        "mps2.ld",
        "SysTick, in steps of 40",
    )


NATIVE = Toolchain(Tool(("cc",), ("gcc",)), _HOSTED_LINK)

_AARCH64 = Toolchain(
    Tool(("aarch64-linux-gnu-gcc",), ("gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross")),
    ("-static", *_HOSTED_LINK),
    Tool(("qemu-aarch64",), ("qemu-user",)),
)

EMULATED = {
    "riscv32": Toolchain(
        Tool(
            ("riscv64-unknown-elf-gcc", "-march=rv32imac", "-mabi=ilp32", _PICOLIBC),
            ("gcc-riscv64-unknown-elf", "picolibc-riscv64-unknown-elf"),
        ),
        _BARE_LINK,
        Tool(
            ("qemu-system-riscv32", "-M", "virt", "-m", "512M", "-bios", "none", *_BARE_QEMU),
            ("qemu-system-misc",),
        ),
        "virt.ld",
        "rdinstret",
    ),
    "cortex-m4": _cortex_m4("-mfloat-abi=soft"),
    "cortex-m4f": _cortex_m4("-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"),
    "aarch64": _AARCH64,
    "aarch64-dotprod": _AARCH64,
}
