"""Every GPU schedule gives onnxruntime's values on OpenCL, with no race and no stray access.

PoCL runs a block's threads one after another, and can be right with a barrier missing. Oclgrind
tracks each access, but exits with 0 whatever it finds, so its log must be empty.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import opencl_schedules
import pytest
from gpu_schedule_cases import CASES
from gpu_target import TARGET, gpu_target

pytestmark = pytest.mark.skipif(not TARGET.startswith("opencl"), reason="for OpenCL")

SCRIPT = Path(opencl_schedules.__file__)
IN_EVERY_RUN = (
    *("attention", "matmul_ragged", "matmul_split_k", "conv_padded", "matrix_times_vector"),
    *("long_sum", "softmax_teams", "softmax_symbolic", "layer_norm_blocks", "transpose"),
    *("depthwise_odd", "elementwise_vectors", "scatter"),
)
"""At least one for each rule, and for the fallback."""


@pytest.fixture
def oclgrind(tmp_path):
    pytest.importorskip("pyopencl", reason="pip install pyopencl")
    if not shutil.which("oclgrind"):
        pytest.skip("apt install oclgrind")

    def run(*arguments):
        log = tmp_path / "oclgrind.log"
        checks = ["--data-races", "--uniform-writes", "--max-errors", "5"]
        limits = ["--local-mem-size", str(99 << 10)]  # As on CUDA, whose tiles the cases have.
        result = subprocess.run(
            ["oclgrind", *checks, *limits, "--log", log, sys.executable, *arguments],
            env=os.environ | {"PYOPENCL_NO_CACHE": "1"},
            cwd=SCRIPT.parent,
            capture_output=True,
            text=True,
        )
        return result, log.read_text()

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_values(name):
    gpu_target()
    opencl_schedules.check(CASES[name], opencl_schedules.program_of(CASES[name]))


def test_the_zeros_that_pad_a_tile_of_halves_are_written():
    """The first kernel leaves other values in the memory that the second gets."""
    gpu_target()
    for name in ("matmul_tf32", "matmul_f16"):
        opencl_schedules.check(CASES[name], opencl_schedules.program_of(CASES[name]))


@pytest.mark.parametrize(
    "names", [IN_EVERY_RUN, pytest.param(CASES, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_no_race_and_no_stray_access(oclgrind, names):
    result, log = oclgrind(SCRIPT, *names)
    assert log == ""
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("damage", "finding"),
    [("without_barriers", "data race at local memory"), ("with_a_short_weight", "Invalid read")],
)
def test_oclgrind_notices(oclgrind, damage, finding):
    script = f"""from opencl_schedules import *
case = CASES["matmul_modest_device"]
{damage}(program_of(case)).load().run(case.graph()[1][0])"""
    result, log = oclgrind("-c", script)
    assert finding in log, result.stderr
