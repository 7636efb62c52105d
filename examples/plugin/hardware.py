"""Two targets: an older x86 processor, and a RISC-V board with floating point."""

from nnopt.extend import define_board, define_processor

define_processor("nehalem", architecture="x86_64", cpu="nehalem", l2_bytes=256 << 10)

define_board(
    "rv32-float",
    triple="riscv32-unknown-none-elf",
    cpu="generic-rv32",
    features="+m,+a,+f,+c,+zba,+zbb",
    registers=21,
    compiler="riscv64-unknown-elf-gcc -march=rv32imafc -mabi=ilp32f",
    flash=(0x8000_0000, 16 << 20),
    ram=(0x8100_0000, 16 << 20),
    emulator="qemu-system-riscv32 -M virt -bios none",
)
