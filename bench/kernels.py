"""Where a model's time goes: each kernel beside its bound, the FMA peak or memory bandwidth.

python -m bench.kernels resnet18 --threads 2
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from xdsl.ir import Operation

import nnopt
from bench.fma_peak import measure_fma_peak
from bench.models import MODELS
from nnopt.compilation.tuning import compile_timed
from nnopt.dialects import index, loop
from nnopt.dialects.stages import Stage
from nnopt.options import choose_target
from nnopt.passes.manager import Pipeline

_SECONDS = 2
_FAR_BYTES = 256 << 20


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.kernels", description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--target", default="cpu")
    arguments = parser.parse_args()
    model, cpu = MODELS[arguments.name], choose_target(arguments.target, arguments.threads)
    module = nnopt.load(model.path(), shapes=dict(model.shapes))
    unscheduled, _ = Pipeline.of(3, cpu).cut_at_scheduling(module)
    unscheduled.run(module, Stage.LOOP)
    compiled, inputs = compile_timed(module, cpu, {}), model.inputs()

    runs: list[list[float]] = []
    deadline = time.monotonic() + _SECONDS
    while len(runs) < 5 or time.monotonic() < deadline:
        runs.append(compiled.kernel_seconds(inputs))
    calls = defaultdict(list)
    for call, seconds in zip(compiled.kernels, np.median(runs, axis=0), strict=True):
        calls[call.name].append(seconds)

    peak, bandwidth = measure_fma_peak(compiled.threads), _bandwidth(compiled.threads)
    print(f"FMA peak {peak / 1e9:.0f} GFLOP/s, main memory {bandwidth / 1e9:.0f} GB/s.")
    print("A kernel whose data is in cache can pass 100% of the memory bound.\n")
    print("     ms  calls  GFLOP/s   GB/s  % of bound  kernel")
    kernels = {op.sym_name.data: op for op in module.ops if isinstance(op, loop.KernelOp)}
    for name, times in sorted(calls.items(), key=lambda item: -sum(item[1])):
        seconds, operations = max(np.mean(times), 1e-9), _operations(kernels[name].body.block.ops)
        size = sum(index.size_hint(loop.buffer_type(x).bytes) for x in kernels[name].args)
        share, bound = max((operations / peak, "FMA"), (size / bandwidth, "mem"))
        print(
            f"{1e3 * sum(times):7.3f} {len(times):6} {operations / seconds / 1e9:8.0f} "
            f"{size / seconds / 1e9:6.0f} {100 * share / seconds:7.0f} {bound}  {name}"
        )
    print(f"{1e3 * sum(map(sum, calls.values())):7.3f} in all")


def _operations(ops: Iterable[Operation]) -> int:
    """Two for each multiply-add that the sums of products carry out."""
    total = 0
    for op in ops:
        if isinstance(op, loop.LoopOp):
            term = op.term.owner if isinstance(op, loop.ReduceOp) else None
            multiplies = isinstance(term, loop.ComputeOp) and term.function.data == "mul"
            trips = index.size_hint(index.product(axis.extent for axis in op.axes.data))
            total += trips * (2 * multiplies + _operations(op.body.block.ops))
    return total


def _bandwidth(threads: int) -> float:
    """Bytes a second at which the threads together read an array larger than any cache."""
    parts = np.array_split(np.ones(_FAR_BYTES // 4, np.int32), threads)
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - started)
    return _FAR_BYTES / min(times)


if __name__ == "__main__":
    main()
