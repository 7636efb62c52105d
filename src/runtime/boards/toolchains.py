"""The compiler that links a C library for each target, and the emulator that runs the result."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, replace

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
    """The text that maps the board's memory. Hosted programs need none."""
    counter: str | None = None
    """This names the counter of instructions under the emulator."""

    @property
    def packages(self) -> tuple[str, ...]:
        return self.compiler.packages + (self.emulator.packages if self.emulator else ())

    def missing(self) -> list[str]:
        tools = filter(None, (self.compiler, self.emulator))
        return [tool.command[0] for tool in tools if shutil.which(tool.command[0]) is None]

    def not_installed(self, target: str, missing: str) -> UnsupportedError:
        advice = f"; on Debian or Ubuntu, run 'apt install {' '.join(self.packages)}'"
        return UnsupportedError(
            f"code for {target} runs here under QEMU, but {missing} is not installed"
            + advice * bool(self.packages)
        )

    def check_installed(self, target: str) -> None:
        if self.linker_script is not None and self.emulator is None:
            raise UnsupportedError(
                f"{target} was defined with no emulator, so its code cannot run here; "
                "`nnopt build --format c` makes a library for it"
            )
        if missing := self.missing():
            raise self.not_installed(target, missing[0])


LINKER_SCRIPT, GUARDS = "board.ld", "guards.h"

COUNTERS = {"riscv32": "rdinstret", "thumb": "SysTick, in steps of 40"}
"""Under QEMU, `counter.h` reads this counter on each family of boards."""

_MIB = 1 << 20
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


def bare_toolchain(compiler: Tool, qemu: Tool | None, memories: str, counter: str) -> Toolchain:
    """Complete a gcc for picolibc, and a QEMU machine for semihosting."""
    return Toolchain(
        replace(compiler, command=(*compiler.command, _PICOLIBC)),
        _BARE_LINK,
        qemu and replace(qemu, command=(*qemu.command, *_BARE_QEMU)),
        memories,
        counter,
    )


def memory_map(comment: str, flash: tuple[int, int], ram: tuple[int, int]) -> str:
    """Write a linker script for picolibc. A memory is an address and a size in bytes."""
    lines = [f"/* {comment} */"]
    for name, (address, size) in (("flash", flash), ("ram", ram)):
        spelled = size if size % _MIB else f"{size // _MIB}M"
        lines += [f"__{name} = {address:#010x};", f"__{name}_size = {spelled};"]
    stack = min(ram[1] // 64 * 16, 64 << 10)
    return "\n".join([*lines, f"__stack_size = {stack};", "", "INCLUDE picolibc.ld", ""])


def _cortex_m4(*float_flags: str) -> Toolchain:
    return bare_toolchain(
        Tool(
            ("arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", *float_flags),
            ("gcc-arm-none-eabi", "picolibc-arm-none-eabi"),
        ),
        Tool(("qemu-system-arm", "-M", "mps2-an386"), ("qemu-system-arm",)),
        memory_map(
            "QEMU's mps2-an386 board. Put your board's map here.",
            flash=(0x0000_0000, 4 * _MIB),
            ram=(0x2100_0000, 16 * _MIB),
        ),
        COUNTERS["thumb"],
    )


NATIVE = Toolchain(Tool(("cc",), ("gcc",)), _HOSTED_LINK)

_AARCH64 = Toolchain(
    Tool(("aarch64-linux-gnu-gcc",), ("gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross")),
    ("-static", *_HOSTED_LINK),
    Tool(("qemu-aarch64",), ("qemu-user",)),
)

EMULATED = {
    "riscv32": bare_toolchain(
        Tool(
            ("riscv64-unknown-elf-gcc", "-march=rv32imac", "-mabi=ilp32"),
            ("gcc-riscv64-unknown-elf", "picolibc-riscv64-unknown-elf"),
        ),
        Tool(
            ("qemu-system-riscv32", "-M", "virt", "-m", "512M", "-bios", "none"),
            ("qemu-system-misc",),
        ),
        memory_map(
            "QEMU's virt board, with part of its RAM standing in for flash. "
            "Put your board's map here.",
            flash=(0x8000_0000, 256 * _MIB),
            ram=(0x9000_0000, 256 * _MIB),
        ),
        COUNTERS["riscv32"],
    ),
    "cortex-m4": _cortex_m4("-mfloat-abi=soft"),
    "cortex-m4f": _cortex_m4("-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"),
    "aarch64": _AARCH64,
    "aarch64-dotprod": _AARCH64,
}
