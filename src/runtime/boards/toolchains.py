"""The compiler that links a C library for each target, and the emulator that runs the result."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, field, replace

from nnopt.errors import UnsupportedError
from nnopt.support.serialization import OPTIONAL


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
    harts: int = field(default=1, metadata=OPTIONAL)
    """The emulator can have this many cores, which `harts.c` starts."""

    @property
    def packages(self) -> tuple[str, ...]:
        return self.compiler.packages + (self.emulator.packages if self.emulator else ())

    def for_threads(self, threads: int) -> Toolchain:
        """Give the emulator a core for each thread, as far as it can have them."""
        harts = min(self.harts, threads)
        if harts == 1 or self.emulator is None:
            return replace(self, harts=1)
        program, *options = self.emulator.command
        emulator = replace(self.emulator, command=(program, "-smp", str(harts), *options))
        # Every hart starts at the first address, so our code goes before the C library's.
        start = ("-nostartfiles", HARTS, "-l:crt0-semihost.o")
        return replace(self, emulator=emulator, link_flags=(*start, *self.link_flags), harts=harts)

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


LINKER_SCRIPT, GUARDS, HARTS = "board.ld", "guards.h", "harts.c"

COUNTERS = {"riscv32": "rdinstret", "thumb": "SysTick"}
"""Under QEMU, `counter.h` reads this counter on each family of boards."""

_MIB = 1 << 20
_PICOLIBC = "--specs=picolibc.specs"
_BARE_LINK = (
    "--picolibc-buildtype=release",  # Otherwise memcpy moves one byte at a time.
    "--oslib=semihost",
    "--crt0=semihost",
    f"-T{LINKER_SCRIPT}",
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


def memory_map(
    comment: str, flash: tuple[int, int], ram: tuple[int, int], sections: str = ""
) -> str:
    """Write a linker script for picolibc. A memory is an address and a size in bytes."""
    lines = [f"/* {comment} */"]
    for name, (address, size) in (("flash", flash), ("ram", ram)):
        spelled = size if size % _MIB else f"{size // _MIB}M"
        lines += [f"__{name} = {address:#010x};", f"__{name}_size = {spelled};"]
    stack = min(ram[1] // 64 * 16, 64 << 10)
    return "\n".join([*lines, f"__stack_size = {stack};", sections, "INCLUDE picolibc.ld", ""])


_AT_ZERO = 0x0000_0000, 4 * _MIB

_ARM_MACHINES = {
    "microbit": (_AT_ZERO, (0x2000_0000, 16 * _MIB)),
    "mps2-an385": (_AT_ZERO, (0x2100_0000, 16 * _MIB)),
    "mps2-an386": (_AT_ZERO, (0x2100_0000, 16 * _MIB)),
    "mps2-an500": (_AT_ZERO, (0x6000_0000, 16 * _MIB)),
    "mps2-an505": ((0x1000_0000, 4 * _MIB), (0x8000_0000, 16 * _MIB)),
    "mps3-an547": ((0x2800_0000, 8 * _MIB), (0x6000_0000, 16 * _MIB)),
}
"""Each of QEMU's machines has this flash and this RAM."""

_VECTORS_IN_ITCM = """
/* The core starts from a table in its ITCM, which is too small to hold a model as well. */
SECTIONS { .vectors 0 : { KEEP (*(.data.init.enter)) } :text }
"""


def _cortex_m(core: str, machine: str, fpu: str = "", abi: str = "soft") -> Toolchain:
    flash, ram = _ARM_MACHINES[machine]
    floats = [f"-mfloat-abi={abi}", *[f"-mfpu={fpu}"] * (abi != "soft")]
    qemu = ["qemu-system-arm", "-M", machine]
    if machine == "microbit":  # Its own memories hold no model of any size.
        qemu += ["-global", f"nrf51-soc.flash-size={flash[1]}"]
        qemu += ["-global", f"nrf51-soc.sram-size={ram[1]}"]
    return bare_toolchain(
        Tool(
            ("arm-none-eabi-gcc", f"-mcpu={core}", "-mthumb", *floats),
            ("gcc-arm-none-eabi", "picolibc-arm-none-eabi"),
        ),
        Tool(tuple(qemu), ("qemu-system-arm",)),
        memory_map(
            f"QEMU's {machine} board. Put your board's map here.",
            flash,
            ram,
            _VECTORS_IN_ITCM if machine == "mps3-an547" else "",
        ),
        COUNTERS["thumb"],
    )


def _riscv32(architecture: str, abi: str) -> Toolchain:
    toolchain = bare_toolchain(
        Tool(
            ("riscv64-unknown-elf-gcc", f"-march={architecture}", f"-mabi={abi}"),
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
    )
    return replace(toolchain, harts=16)


NATIVE = Toolchain(Tool(("cc",), ("gcc",)), _HOSTED_LINK)

_AARCH64 = Toolchain(
    Tool(("aarch64-linux-gnu-gcc",), ("gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross")),
    ("-static", *_HOSTED_LINK),
    Tool(("qemu-aarch64",), ("qemu-user",)),
)

EMULATED = {
    "riscv32": _riscv32("rv32imac", "ilp32"),
    "riscv32f": _riscv32("rv32imafc", "ilp32f"),
    # QEMU has no Cortex-M0+. The micro:bit's Cortex-M0 has the same instructions.
    "cortex-m0plus": _cortex_m("cortex-m0plus", "microbit"),
    "cortex-m3": _cortex_m("cortex-m3", "mps2-an385"),
    "cortex-m4": _cortex_m("cortex-m4", "mps2-an386"),
    **{
        name + suffix: _cortex_m(core, machine, fpu, suffix.removeprefix(":") or "hard")
        for name, core, machine, fpu in (
            ("cortex-m4f", "cortex-m4", "mps2-an386", "fpv4-sp-d16"),
            ("cortex-m7", "cortex-m7", "mps2-an500", "fpv5-sp-d16"),
            ("cortex-m33", "cortex-m33", "mps2-an505", "fpv5-sp-d16"),
            ("cortex-m55", "cortex-m55", "mps3-an547", "auto"),
        )
        for suffix in ("", ":hard", ":softfp", ":soft")
    },
    "aarch64": _AARCH64,
    "aarch64-dotprod": _AARCH64,
}
