"""Measures this machine's float32 peak with a loop of independent vector multiply-adds."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import llvmlite.binding as llvm
from llvmlite import ir

# Two FMA units with a latency of up to five cycles need ten chains to stay busy. Twelve, and the
# two operands, still fit in AVX2's sixteen registers.
_X86_CHAINS = 12
# The widest Arm cores have four units with a latency of four, and all have 32 registers.
_ARM_CHAINS = 24
_ITERATIONS = 10_000_000
_TRIALS = 30


def measure_fma_peak(threads: int) -> float:
    """Operations per second on `threads` threads: the best trial, since noise only slows one."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    chains = _X86_CHAINS if features.get("sse2") else _ARM_CHAINS
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features.flatten(), opt=3
    )
    module = llvm.parse_assembly(str(_fma_loop(lanes, chains)))
    with llvm.create_mcjit_compiler(module, machine) as engine, ThreadPoolExecutor(threads) as pool:
        engine.finalize_object()
        # ctypes releases the interpreter's lock during a call, so the threads do run together.
        signature = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_int64, ctypes.c_float, ctypes.c_float)
        loop = signature(engine.get_function_address("fma_loop"))

        def trial() -> float:
            start = time.perf_counter()
            # Each chain converges on 2, so it never meets a slow subnormal or an infinity.
            list(pool.map(lambda _: loop(_ITERATIONS, 0.5, 1.0), range(threads)))
            return time.perf_counter() - start

        seconds = min(trial() for _ in range(_TRIALS))
    return 2 * lanes * chains * _ITERATIONS * threads / seconds


def _fma_loop(lanes: int, chains: int) -> ir.Module:
    """`fma_loop(iterations, scale, shift)` repeats `x = x * scale + shift` on `chains` vectors."""
    f32, i32, i64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
    vector = ir.VectorType(f32, lanes)
    module = ir.Module()
    fma = ir.Function(module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f32")
    function = ir.Function(module, ir.FunctionType(f32, [i64, f32, f32]), "fma_loop")
    entry, body, done = (function.append_basic_block() for _ in range(3))
    iterations, *scalars = function.args

    builder = ir.IRBuilder(entry)
    zeros, first_lane = vector(None), ir.VectorType(i32, lanes)(None)
    scale, shift = (
        builder.shuffle_vector(builder.insert_element(zeros, scalar, i32(0)), zeros, first_lane)
        for scalar in scalars
    )
    builder.branch(body)

    builder.position_at_end(body)
    index = builder.phi(i64)
    accumulators = [builder.phi(vector) for _ in range(chains)]
    results = [builder.call(fma, [accumulator, scale, shift]) for accumulator in accumulators]
    for chain, (accumulator, result) in enumerate(zip(accumulators, results, strict=True)):
        # Every lane starts from its own value, or LLVM could merge the chains.
        accumulator.add_incoming(vector([float(chain * lanes + i) for i in range(lanes)]), entry)
        accumulator.add_incoming(result, body)
    next_index = builder.add(index, i64(1))
    index.add_incoming(i64(0), entry)
    index.add_incoming(next_index, body)
    builder.cbranch(builder.icmp_unsigned("<", next_index, iterations), body, done)

    # Every lane reaches the result, or LLVM could drop the work behind it.
    builder.position_at_end(done)
    total = reduce(builder.fadd, results)
    builder.ret(
        reduce(builder.fadd, [builder.extract_element(total, i32(i)) for i in range(lanes)])
    )
    return module
