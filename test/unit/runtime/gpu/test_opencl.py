"""Choosing an OpenCL device, and keeping within its limits."""

import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from gpu_target import TARGET, gpu_target
from onnx_graph import Graph, lookup
from processes import run_python

import nnopt
from nnopt.compilation.codegen import make_program
from nnopt.dialects.stages import Stage
from nnopt.errors import DeviceError
from nnopt.passes.manager import Pipeline
from nnopt.runtime.gpu import opencl
from nnopt.targets.target import find_target

cl = pytest.importorskip("pyopencl", reason="pip install 'pyopencl[pocl]'")
pytestmark = pytest.mark.skipif(not TARGET.startswith("opencl"), reason="for OpenCL")


@pytest.fixture
def three_devices(monkeypatch):
    def described(name, kind, platform, threads, local):
        return SimpleNamespace(
            name=name,
            type=kind,
            platform=SimpleNamespace(name=platform),
            max_compute_units=4,
            max_work_group_size=threads,
            max_work_item_sizes=[threads] * 3,
            local_mem_size=local,
            extensions="cl_khr_icd",
        )

    devices = [
        described("Xeon", cl.device_type.CPU, "PoCL", 4096, 1 << 21),
        described("Mali", cl.device_type.GPU, "ARM Platform", 64, 1 << 14),
        described("Arc A770", cl.device_type.GPU, "Intel Graphics", 1024, 1 << 16),
    ]
    monkeypatch.setattr(opencl, "_all_devices", devices.copy)


def test_a_device_is_chosen_by_number_kind_or_name(three_devices):
    choices = {"": "Mali", "1": "Arc A770", "cpu": "Xeon", "intel": "Arc A770", "XEON": "Xeon"}
    assert {choice: opencl.find_device(choice).name for choice in choices} == choices
    for choice in ("3", "accelerator", "radeon"):
        with pytest.raises(DeviceError, match="opencl:0 is Mali; opencl:1 is Arc A770; opencl:2"):
            nnopt.compile(lookup().model(), target=f"opencl:{choice}")


def program_for(name, g):
    target, module = find_target(name), nnopt.load(g.model())
    Pipeline.of(3, target).run(module, Stage.GPU)
    return make_program(module, target)


def test_kernels_keep_within_a_small_devices_limits(three_devices):
    g = Graph()
    product = g.op("MatMul", g.input("x", g.normal(512, 512)), g.normal(512, 512))
    g.output("y", "Softmax", product)
    assert 16_000 < find_target("opencl:mali").machine.shared_bytes < 1 << 14
    assert max(x.threads for x in program_for("opencl:mali", g).plan.launches) <= 64


def test_float64_is_refused_where_the_device_lacks_it(three_devices):
    g = Graph()
    g.output("y", "Sqrt", g.input("x", np.ones(3)))
    with pytest.raises(nnopt.UnsupportedError, match="float64"):
        program_for("opencl", g)


def test_a_program_for_a_larger_device_is_refused():
    program = program_for(gpu_target(), lookup())
    steps = tuple(replace(launch, threads=1 << 20) for launch in program.plan.launches)
    with pytest.raises(DeviceError, match=r"1048576 threads to a block.*compile the model for"):
        replace(program, plan=replace(program.plan, steps=steps)).load()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_does_not_hang():
    model = nnopt.compile(lookup().model(), target=gpu_target())
    if (child := os.fork()) == 0:
        try:
            model([1])
        except DeviceError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_child_forked_after_only_listing_devices_gets_an_error(tmp_path):
    script = """import os, signal, sys, nnopt
nnopt.inspect(sys.argv[1], target="opencl")
if os.fork() == 0:
    signal.alarm(60)
    nnopt.compile(sys.argv[1], target="opencl")([4])
os.wait()"""
    result = run_python("-c", script, lookup().save(tmp_path / "model.onnx"))
    assert "DeviceError: OpenCL was opened before this process forked" in result.stderr


def test_a_hit_in_the_cache_loads_no_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("NNOPT_CACHE_SIZE")
    monkeypatch.setenv("NNOPT_CACHE_DIR", str(tmp_path / "cache"))
    path = lookup().save(tmp_path / "model.onnx")
    expected = nnopt.compile(path, target=gpu_target())([4]).tolist()
    script = f"""import sys, nnopt
print(nnopt.compile(sys.argv[1], target='{TARGET}')([4]).tolist(), 'xdsl' in sys.modules)"""
    result = run_python("-c", script, path)
    assert result.stdout == f"{expected} False\n", result.stderr
