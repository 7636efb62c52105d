"""Running the GPU schedule cases on OpenCL. As a script it runs those that it is given by name.

Oclgrind must start the process that it watches, which is why there is a script.
"""

import sys
from dataclasses import replace

from gpu_schedule_cases import CASES
from oracles import run_onnxruntime

from nnopt.compilation.codegen import make_program
from nnopt.dialects import loop
from nnopt.dialects.parameters import Dim
from nnopt.dialects.stages import Stage
from nnopt.lowering.memory_plan import allocations
from nnopt.passes.manager import Pipeline
from nnopt.targets.target import find_target


def program_of(case):
    """No two buffers share memory, so an access just past the end of any is out of bounds."""
    # OpenCL C has no shuffles, tensor cores or dp4a. The host harness for NVPTX covers those.
    machine = replace(case.machine, warp_size=0, tensor_cores=False, tf32=False, dot="")
    target, module = find_target("opencl"), replace(case, machine=machine).scheduled()
    Pipeline.of("", target).run(module, Stage.GPU)
    for number, alloc in enumerate(allocations(loop.ProgramOp.within(module))):
        if alloc.offset is not None:
            alloc.offset = Dim(number)
    return make_program(module, target)


def check(case, program):
    source, runs = case.graph()
    for feeds in runs:
        # A model keeps the buffers of its largest inputs, so each run gets a new one.
        got, want = program.load().run(feeds)["y"], run_onnxruntime(source, feeds)["y"]
        assert got.dtype == want.dtype
        case.assert_close(got, want)


def without_barriers(program):
    assert b"barrier(" in program.code
    return replace(program, code=program.code.replace(b"barrier(", b"(void)("))


def with_a_short_weight(program):
    first, *rest = program.plan.weights
    return replace(program, plan=replace(program.plan, weights=(first // 2, *rest)))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        check(CASES[name], program_of(CASES[name]))
