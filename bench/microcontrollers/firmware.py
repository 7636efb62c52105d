"""Links a model's C library into a program for a board, and measures that program under QEMU."""

import functools
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from nnopt.runtime.boards.toolchains import Toolchain

_HERE = Path(__file__).parent
_INSTRUCTION = re.compile(r"\s*([0-9a-f]+):\t(\S+)\s*([^@;]*)")
_FUNCTION = re.compile(r"[0-9a-f]+ <(.+)>:")
_FLOAT_ROUTINE = re.compile(
    r"__aeabi_(c?[fd][a-z2]+|\w+2[fd])|__\w+[sd]f(\d|[sd]i)?"
    r"|(exp|expm1|log|log1p|pow|tanh|sqrt|floor|ceil|round|roundeven|l?rint|nearbyint|fma)f?"
)


@dataclass
class Instruction:
    """One instruction of the program, with counts that cover all the frames."""

    address: int
    function: str
    mnemonic: str
    operands: str
    runs: int = 0
    jumps: int = 0


@dataclass(frozen=True)
class Firmware:
    outputs: bytes
    """The results of all the frames, end to end."""
    executed: list[Instruction]
    flash_bytes: int
    """The code, the constants and every library routine that they need."""
    ram_bytes: int
    """The arena with the tensors in it, the state, static variables and the stack."""
    stack_bytes: int
    float_routines: list[str]


def measure(folder: Path, toolchain: Toolchain, inputs: bytes, frames: int) -> Firmware:
    """Run the library `model` in `folder` on `inputs`, which holds the frames end to end."""
    assert toolchain.emulator is not None

    def output(*command: object) -> str:
        return _output(folder, *command)

    def link(*arguments: object) -> None:
        output(*toolchain.compiler.command, *arguments, "model.o", *toolchain.link_flags)

    tools = toolchain.compiler.command[0].removesuffix("gcc")
    link("-nostartfiles", "-Wl,-e,model_run", "-o", "alone")
    sections = re.findall(r"^\.(\w+)\S* +(\d+) ", output(f"{tools}size", "-A", "alone"), re.M)
    sizes = Counter[str]()
    for name, size in sections:
        sizes[name] += int(size)
    linked = output(f"{tools}nm", "--defined-only", "-j", "alone").split()

    counts = re.findall(r"#define MODEL_((?:IN|OUT)PUTS) (\d+)", (folder / "model.h").read_text())
    tensors = ",".join(f"{side.lower()}[{n}]" for side, count in counts for n in range(int(count)))
    link(
        "-O2",
        "-I.",
        f"-DFRAMES={frames}",
        f"-DTENSORS={tensors}",
        "-o",
        "frames",
        _HERE / "frames.c",
    )
    # Left alone, objdump takes Helium's instructions for a coprocessor's.
    machine = ["-marmv8.1-m.main"] * tools.startswith("arm")
    disassembly = output(f"{tools}objdump", "-d", "--no-show-raw-insn", *machine, "frames")
    listing = _instructions(disassembly)
    switch = next(x.address for x in listing.values() if x.function == "switch_counting")
    (folder / "inputs").write_bytes(inputs)
    qemu, *options = toolchain.emulator.command
    (folder / "plugin.so").write_bytes(_plugin(qemu))
    printed = output(qemu, "-plugin", f"./plugin.so,switch={switch}", *options, "frames")
    supplied, stack = map(int, re.findall(r"supplied (\d+) stack (\d+)", printed)[0])
    for line in (folder / "blocks").read_text().splitlines():
        runs, jumps, *addresses = map(int, line.split())
        for address in addresses:
            listing[address].runs += runs
        listing[addresses[-1]].jumps += jumps
    return Firmware(
        (folder / "outputs").read_bytes(),
        [x for x in listing.values() if x.runs],
        flash_bytes=sum(sizes[name] for name in ("init", "text", "rodata", "data")),
        ram_bytes=supplied + stack + sizes["data"] + sizes["bss"],
        stack_bytes=stack,
        float_routines=[name for name in linked if _FLOAT_ROUTINE.fullmatch(name)],
    )


def _instructions(disassembly: str) -> dict[int, Instruction]:
    found, function = {}, ""
    for line in disassembly.splitlines():
        if label := _FUNCTION.fullmatch(line):
            function = label[1]
        elif parts := _INSTRUCTION.match(line):
            address = int(parts[1], 16)
            found[address] = Instruction(address, function, parts[2], parts[3].strip())
    return found


@functools.cache
def _plugin(qemu: str) -> bytes:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        major = int(re.findall(r"version (\d+)", _output(folder, qemu, "--version"))[0])
        version = f"-DPLUGIN_VERSION={1 if major < 9 else 2}"
        _output(folder, "cc", "-O2", "-shared", "-fPIC", version, _HERE / "count_blocks.c")
        return (folder / "a.out").read_bytes()


def _output(folder: Path, *command: object) -> str:
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} ended with status {done.returncode}: {done.stderr}")
    return done.stdout
