"""The smoke test, and the cases of schedules and of the driver that only a GPU can settle."""

import platform
import threading
from importlib import metadata

import gpu_schedule_cases
import gpu_tile_cases as tiles
import numpy as np
import pytest
from gpu_host import lowered
from onnx_graph import Graph, small_cnn
from oracles import assert_same, run_onnxruntime
from processes import run_python
from reporter import IS_REHEARSAL

import nnopt
from nnopt.compilation.codegen import make_program
from nnopt.runtime.gpu import cuda, cuda_driver
from nnopt.targets.target import find_target


def negation():
    g = Graph()
    g.output("y", "Neg", g.input("x", g.normal(1000)))
    return g


def test_smoke_one_kernel(record_property):
    packages = ("llvmlite", "numpy", "onnx", "onnxruntime", "pycuda", "torch", "transformers")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    software = f"Python {platform.python_version()}, {versions}"
    record_property("summary", software)
    device, target = cuda_driver.find_device(0), find_target("cuda")
    driver = cuda_driver.pycuda().get_driver_version()
    record_property(
        "summary",
        f"{device.name()}, {target.architecture}, {target.machine.processors} multiprocessors, "
        f"CUDA {driver // 1000}.{driver % 1000 // 10}; {software}",
    )
    g = negation()
    np.testing.assert_array_equal(
        nnopt.compile(g.model(), target="cuda")(g.feeds["x"]), -g.feeds["x"]
    )


# Only this case insists on a graph, so that a driver which refuses them hides no other fault.
@pytest.mark.filterwarnings("error:kernels are launched one by one")
def test_smoke_a_small_network_is_launched_and_then_replayed_as_a_graph():
    g = small_cnn()
    model = nnopt.compile(g.model(), target="cuda")
    for _ in range(3):
        g.feeds["x"] = g.normal(*g.feeds["x"].shape)
        assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


def check_schedule(case):
    """The host harness runs the same cases, but only follows the manual on shuffles and `mma`."""
    target = find_target("cuda")
    source, inputs = case.graph()
    model = make_program(lowered(case.scheduled(), target="cuda"), target).load()
    for feeds in inputs:
        expected = run_onnxruntime(source, feeds)["y"]
        for _ in range(2):
            case.assert_close(model.run(feeds)["y"], expected)


@pytest.mark.parametrize("name", gpu_schedule_cases.CASES)
def test_schedule(name):
    check_schedule(gpu_schedule_cases.CASES[name])


@pytest.mark.parametrize(("build", "slices"), [(tiles.product, 1), (tiles.convolution, 2)])
@pytest.mark.parametrize("name", tiles.TILES)
def test_tile(name, build, slices):
    with tiles.case_with(name, build, slices) as case:
        check_schedule(case)


def test_driver_lets_a_worker_that_is_forked_after_asking_for_providers_run(tmp_path):
    script = """if True:
        import os, sys, nnopt
        assert nnopt.get_available_providers()[0] == "CUDAExecutionProvider"
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        nnopt.compile(sys.argv[1], target="cuda")
    """
    result = run_python("-c", script, negation().save(tmp_path / "model.onnx"))
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(IS_REHEARSAL, reason="PyTorch cannot use the stand-in")
def test_driver_lets_pytorch_wait_for_the_device_while_graphs_are_made():
    import torch

    g, failures, done = small_cnn("batch"), [], threading.Event()
    model = nnopt.compile(g.model(), target="cuda")

    def wait_again_and_again():
        try:
            while not done.wait(1e-5):
                torch.cuda.synchronize()
        except RuntimeError as error:
            failures.append(error)

    torch.cuda.synchronize()
    (waiter := threading.Thread(target=wait_again_and_again)).start()
    try:
        for batch in range(40, 0, -1):
            x = g.normal(batch, *g.feeds["x"].shape[1:])
            np.testing.assert_array_equal(model(x), model(x))
    finally:
        done.set()
        waiter.join()
    assert not failures


@pytest.mark.parametrize("name", list(gpu_schedule_cases.CASES)[::3])
def test_sanitized(name, monkeypatch):
    """Each buffer is allocated apart and not rounded up, or an overrun would stay in the arena."""
    allocate = cuda.CudaDevice.allocate
    monkeypatch.setattr(cuda, "ALIGNMENT", 1)
    monkeypatch.setattr(
        cuda.CudaDevice, "allocate", lambda self, sizes: [allocate(self, [x])[0] for x in sizes]
    )
    check_schedule(gpu_schedule_cases.CASES[name])
