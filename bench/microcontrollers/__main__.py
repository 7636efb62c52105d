"""The MLPerf Tiny models on boards under QEMU, checked bit for bit against their reference.

python -m bench.microcontrollers FOLDER --models kws vww --boards cortex-m4 --kernels
"""

import argparse
import statistics
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import nnopt
from bench.microcontrollers.cycles import cycles
from bench.microcontrollers.firmware import Firmware, measure
from nnopt.abi import TensorSpec
from nnopt.abi.quantization import LITERT, ROUNDINGS
from nnopt.importers.tflite import Interface, read_model
from nnopt.sources.resolved import resolve
from nnopt.targets.boards.target import BOARDS
from nnopt.targets.signatures import feedback_of
from nnopt.verification.litert_peer import litert_runner
from nnopt.verification.tflite_micro_peer import tflite_micro_runner

M4, M55 = "cortex-m4", "cortex-m55"
FRAMES, FRAMES_WITH_STATE = 3, 20


@dataclass(frozen=True)
class Recorded:
    instructions: int
    flash_bytes: int
    ram_bytes: int


CMSIS_NN = {
    "kws": Recorded(7_310_000, 53_652, 18_108),
    "vww": Recorded(23_070_000, 269_104, 69_444),
    "resnet8": Recorded(28_550_000, 101_888, 53_344),
    "anomaly": Recorded(570_000, 276_436, 1_988),
}
MODELS = (*CMSIS_NN, "dtln")

NOTES = """
Instructions are QEMU's count for one run. Cycles are a model: those instructions, weighted by the
Cortex-M4's published timings. RAM is the shared arena, the state, statics and the measured stack.
CMSIS-NN's figures are recorded, and not measured here: commit 99f736a on a Cortex-M4 under QEMU,
gcc 12 at -O3, no interpreter, and for the instructions its faster inline requantization."""


@dataclass(frozen=True)
class Result:
    firmware: Firmware
    frames: int
    is_exact: bool

    @property
    def instructions(self) -> int:
        return sum(x.runs for x in self.firmware.executed) // self.frames


def frame_of(specs: tuple[TensorSpec, ...], seed: int) -> dict[str, np.ndarray]:
    """Draw noise over the whole range of each input, or on later frames over a part of it."""
    random, frame = np.random.default_rng(seed), {}
    for spec in specs:
        shape = [size if isinstance(size, int) else 1 for size in spec.shape]
        is_integer = spec.dtype.kind in "iu"
        low, high = (np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max) if is_integer else (-1, 1)
        if seed % 3:
            low, high = np.sort(random.uniform(low, high, 2))
        frame[spec.name] = random.uniform(low, high, shape).round(6 * (not is_integer))
        frame[spec.name] = frame[spec.name].astype(spec.dtype)
    return frame


def run(path: Path, board: str, keep: Path | None = None, rounding: str = LITERT) -> Result:
    specs = feedback_of(nnopt.load(path)).inputs
    with tempfile.TemporaryDirectory() as temporary:
        folder = keep / f"{path.stem}-{board}" if keep else Path(temporary)
        built = nnopt.build_c(path, folder, target=board, name="model", rounding=rounding)
        count = FRAMES_WITH_STATE if built.state_bytes else FRAMES
        frames = [frame_of(specs, seed) for seed in range(count)]
        inputs = b"".join(x.tobytes() for frame in frames for x in frame.values())
        firmware = measure(folder, BOARDS[board].toolchain, inputs, count)
    names = list(Interface.of(read_model(path), None, None).outputs)
    if rounding == LITERT:
        reference = litert_runner(resolve(path), None, frames[0], names)
    else:
        reference = tflite_micro_runner(resolve(path), None, names)
    expected = b"".join(x.tobytes() for frame in frames for x in reference(frame))
    result = Result(firmware, count, firmware.outputs == expected)
    if keep:
        (folder / "executed.txt").write_text(listing(result))
    return result


def listing(result: Result) -> str:
    """List the executed instructions, each with how often one run executes it."""
    return "".join(
        f"{x.function:40} {x.address:8x} {x.runs // result.frames:9,}  {x.mnemonic} {x.operands}\n"
        for x in result.firmware.executed
    )


def row(name: str, board: str, result: Result, on_m4: Result | None) -> str:
    firmware, recorded = result.firmware, CMSIS_NN.get(name) if board == M4 else None
    modelled = f"{sum(cycles(firmware.executed)) // result.frames:,}" if _is_m4(board) else ""
    cells = f"{name:10}{result.instructions:13,}{modelled:>13}"
    cells += f"{firmware.flash_bytes:10,}{firmware.ram_bytes:9,}{firmware.stack_bytes:7,}  "
    notes = [f"{'bit-exact' if result.is_exact else 'WRONG'} on {result.frames} frames"]
    if firmware.float_routines:
        notes.append(f"links {len(firmware.float_routines)} float routines")
    else:
        notes.append("no float routine")
    if board == M55 and on_m4:
        notes.append(f"{result.instructions / on_m4.instructions:.3f} of {M4}'s instructions")
    lines = [cells + ", ".join(notes)]
    if recorded:
        lines.append(
            f"{' CMSIS-NN':10}{recorded.instructions:13,}{'':13}{recorded.flash_bytes:10,}"
            f"{recorded.ram_bytes:9,}{'':7}  recorded; ours are "
            f"{result.instructions / recorded.instructions:.3f}, "
            f"{firmware.flash_bytes / recorded.flash_bytes:.3f} and "
            f"{firmware.ram_bytes / recorded.ram_bytes:.3f} of these"
        )
    return "\n".join(lines)


def kernel_rows(board: str, result: Result) -> str:
    executed, counts, modelled = result.firmware.executed, Counter[str](), Counter[str]()
    for instruction, spent in zip(executed, cycles(executed), strict=True):
        counts[instruction.function] += instruction.runs
        modelled[instruction.function] += spent
    return "\n".join(
        f"{'':10}{count // result.frames:13,}"
        f"{f'{modelled[name] // result.frames:,}' if _is_m4(board) else '':>13}  {name}"
        for name, count in counts.items()
    )


def _is_m4(board: str) -> bool:
    return board.removesuffix("f") == M4


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.microcontrollers", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds NAME.tflite for each model")
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="NAME")
    emulated = [name for name, board in BOARDS.items() if board.toolchain.emulator]
    boards = [name for name in (M4, M55, "riscv32") if name in emulated]
    parser.add_argument("--boards", nargs="+", default=boards, choices=emulated)
    parser.add_argument("--rounding", default=LITERT, choices=ROUNDINGS, help="and the reference")
    parser.add_argument("--kernels", action="store_true", help="show each function's share")
    parser.add_argument("--keep", type=Path, help="leave the programs and their listings here")
    arguments = parser.parse_args()
    paths = {name: arguments.folder / f"{name}.tflite" for name in arguments.models}
    if missing := [str(path) for path in paths.values() if not path.is_file()]:
        parser.error(f"cannot find {', '.join(missing)}; --models picks the models to run")

    results: dict[tuple[str, str], Result] = {}
    for board in arguments.boards:
        print(f"\n{board:11}instructions  cycle model     flash      RAM  stack")
        for name, path in paths.items():
            result = results[board, name] = run(path, board, arguments.keep, arguments.rounding)
            print(row(name, board, result, results.get((M4, name))), flush=True)
            if arguments.kernels:
                print(kernel_rows(board, result))
        if board == M4 and (compared := [name for name in paths if name in CMSIS_NN]):
            shares = [results[M4, x].instructions / CMSIS_NN[x].instructions for x in compared]
            mean = statistics.geometric_mean(shares)
            print(f"geometric mean of {len(shares)}: {mean:.3f} of CMSIS-NN's instructions")
    print(NOTES)
    if not all(result.is_exact for result in results.values()):
        raise SystemExit(f"some results differ from those of {arguments.rounding}")
    if any(x.firmware.float_routines for (_, name), x in results.items() if name in MODELS):
        raise SystemExit("an int8 model links float routines")


if __name__ == "__main__":
    main()
