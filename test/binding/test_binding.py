"""The calls that the CUDA runtime makes, through real pycuda, as a stand-in driver records them."""

import ctypes
import ctypes.util
import gc
import subprocess
import textwrap
from collections import Counter
from types import SimpleNamespace

import gpu_tile_cases as tiles
import numpy as np
import pytest
from cuda_stand_in import HEADERS, PYCUDA
from onnx_graph import Graph, f32, i64, lookup, small_cnn
from oracles import assert_same, run_onnxruntime
from processes import run_python

import nnopt
from nnopt.errors import DeviceError
from nnopt.runtime.gpu import cuda_calls
from nnopt.targets.target import find_target

ILLEGAL_ADDRESS = 700


def names(calls):
    return [name.removesuffix("_v2") for name, *_ in calls]


def check(model, g):
    assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


def test_weights_go_up_once_and_the_third_run_is_one_graph_launch(driver):
    g = small_cnn()
    with driver.recording() as loading:
        model = nnopt.compile(g.model(), target="cuda")
    runs = []
    for _ in range(3):
        with driver.recording() as calls:
            check(model, g)
        runs.append(calls)
    assert names(loading).count("cuMemAlloc") == names(loading).count("cuModuleLoadDataEx") == 1
    assert "cuMemcpyHtoDAsync" in names(loading)
    first, second = (Counter(names(calls)) for calls in runs[:2])
    assert (first["cuMemAlloc"], first["cuMemcpyHtoDAsync"], first["cuGraphLaunch"]) == (1, 1, 0)
    assert first["cuLaunchKernel"] == second["cuGraphAddKernelNode"] >= len(model.kernels)
    assert second["cuGraphLaunch"] == 1
    # A capture would make another thread's wait for the whole device fail.
    assert not [name for name in second if "Capture" in name or name == "cuLaunchKernel"]
    replay = ["cuMemcpyHtoDAsync", "cuGraphLaunch", "cuMemcpyDtoHAsync", "cuStreamSynchronize"]
    assert names(runs[2]) == replay
    assert int(runs[2][0][1]) == g.feeds["x"].nbytes


def test_a_larger_batch_moves_the_arena_and_ends_the_graphs_that_point_into_it(driver):
    g = small_cnn("batch")
    model = nnopt.compile(g.model(), target="cuda")
    for _ in range(2):
        check(model, g)
    g.feeds["x"] = g.normal(5, 3, 6, 5)
    with driver.recording() as calls:
        check(model, g)
    wanted = ["cuGraphExecDestroy", "cuMemFree", "cuMemAlloc"]
    assert [name for name in names(calls) if name in wanted] == wanted


def test_new_sizes_replace_only_the_launches_that_depend_on_them(driver):
    g = Graph()
    g.output("y", "Neg", g.input("x", g.normal(300), ["n"]))
    g.output("z", "Softmax", g.input("fixed", g.normal(2, 9)))
    model = nnopt.compile(g.model(), target="cuda")
    for size in (300, 299, 298, 200):
        g.feeds["x"] = g.normal(size)
        with driver.recording() as calls:
            check(model, g)
    launching = [name for name in names(calls) if "Graph" in name or "Kernel" in name]
    assert launching == ["cuGraphExecKernelNodeSetParams", "cuGraphLaunch"]


def test_a_launch_asks_for_shared_memory_beyond_48_kb(driver):
    with tiles.case_with(tiles.largest_in_shared_memory(), tiles.product, 1) as case:
        source, (feeds,) = case.graph()
        model = nnopt.compile(source, target="cuda")
    with driver.recording() as calls:
        for _ in range(2):
            case.assert_close(model.run(feeds)["y"], run_onnxruntime(source, feeds)["y"])
    (launch,) = (words for words in calls if words[0] == "cuLaunchKernel")
    assert int(launch[4]) > 48 << 10


def test_steps_that_depend_on_data_make_no_graph(driver):
    g = Graph()
    g.output("y", "NonZero", g.input("x", f32([0, 2, 3])))
    model = nnopt.compile(g.model(), target="cuda")
    with driver.recording() as calls:
        for _ in range(3):
            check(model, g)
    assert "cuGraphCreate" not in names(calls)


def test_a_graph_holds_copies_and_fills_in_their_order(driver):
    g = Graph()
    body = g.inner("body", total=(np.float32, [3]), row=(np.float32, [3]))
    added = body.op("Add", "total", "row")
    scan = {"body": body.giving(added, added), "num_scan_inputs": 1}
    g.outputs += g.ops(
        "last sums", "Scan", g.normal(3), g.input("x", g.normal(4, 3), ["n", 3]), **scan
    )
    model = nnopt.compile(g.model(), target="cuda")
    with driver.recording() as calls:
        for _ in range(3):
            g.feeds["x"] = g.normal(4, 3)
            check(model, g)
    assert {"cuGraphAddKernelNode", "cuGraphAddMemcpyNode", "cuGraphAddMemsetNode"} < {
        *names(calls)
    }


def test_a_graph_that_cannot_be_made_leaves_launches_and_a_warning(driver):
    model = nnopt.compile(lookup().model(), target="cuda")
    with (
        driver.having("refuses_graphs", 1),
        driver.recording() as calls,
        pytest.warns(RuntimeWarning, match="launched one by one.*out of memory"),
    ):
        for _ in range(4):
            check(model, lookup())
    counts = Counter(names(calls))
    assert (counts["cuGraphCreate"], counts["cuGraphDestroy"], counts["cuGraphLaunch"]) == (1, 1, 0)


def test_the_calls_and_structures_are_those_of_the_header(tmp_path):
    """`cuda.h` maps a name to its newest version by a macro, and a version has its own layout."""
    structures = {
        "CUDA_KERNEL_NODE_PARAMS": cuda_calls.KernelNode,
        "CUDA_MEMCPY3D": cuda_calls.CopyNode,
        "CUDA_MEMSET_NODE_PARAMS": cuda_calls.FillNode,
    }
    spelt = {"srcReserved": "reserved0", "dstReserved": "reserved1"}
    facts = [f"sizeof({name}) == {ctypes.sizeof(kind)}" for name, kind in structures.items()]
    facts += [
        f"offsetof({name}, {spelt.get(field, field)}) == {getattr(kind, field).offset}"
        for name, kind in structures.items()
        for field, _ in kind._fields_
    ]
    facts += [f"&{name.removesuffix('_v2')} == &{name}" for name in cuda_calls.SIGNATURES]
    lines = ["#include <stddef.h>", "#include <cuda.h>", *(f"static_assert({x});" for x in facts)]
    (source := tmp_path / "facts.cpp").write_text("\n".join(lines))
    subprocess.check_call(["c++", "-std=c++17", "-fsyntax-only", "-w", f"-I{HEADERS}", source])


def test_the_drivers_complaint_about_the_code_is_passed_on(driver):
    message = r"Unsupported \.version 7\.8.*update the driver"
    with driver.having("newest_ptx", 70), pytest.raises(DeviceError, match=message):
        nnopt.compile(lookup().model(), target="cuda")


def test_a_model_that_fails_to_load_gives_its_kernels_back(driver):
    gc.collect()
    with driver.having("free_bytes", 0), driver.recording() as calls:
        with pytest.raises(nnopt.InputError, match="memory"):
            nnopt.compile(lookup().model(), target="cuda")
        gc.collect()
    assert names(calls).count("cuModuleUnload") == 1


def test_empty_tensors_launch_and_copy_nothing(driver):
    g = Graph()
    g.output("y", "Neg", g.input("x", g.normal(0, 3), ["n", 3]))
    model = nnopt.compile(g.model(), target="cuda")
    with driver.recording() as calls:
        for _ in range(3):
            check(model, g)
    assert set(names(calls)) <= {"cuMemAlloc", "cuStreamSynchronize"}


def test_more_blocks_than_a_grids_y_or_z_allow(driver):
    g = Graph()
    g.output("y", "Softmax", g.input("x", np.zeros((70_000, 1, 600), np.float32), ["n", 1, 600]))
    model = nnopt.compile(g.model(), target="cuda")
    with driver.having("skips_kernels", 1), driver.recording() as calls:
        model.run(g.feeds)
    launches = [words for words in calls if words[0] == "cuLaunchKernel"]
    assert max(int(blocks) * int(threads) for _, _, blocks, threads, _ in launches) > 65_535 * 32


def test_the_threads_own_context_is_left_as_it_was(driver):
    def current():
        driver.library.cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p()))
        return context.value

    model = nnopt.compile(lookup().model(), target="cuda")
    assert current() is None
    driver.library.cuCtxPushCurrent_v2(ctypes.c_void_p(1234))
    check(model, lookup())
    with pytest.raises(nnopt.InputError):
        model([10])
    assert current() == 1234
    driver.library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def test_a_dropped_model_gives_everything_back(driver):
    gc.collect()
    model = nnopt.compile(lookup().model(), target="cuda")
    for _ in range(3):
        check(model, lookup())
    with driver.recording() as calls:
        del model
        gc.collect()
    counts = Counter(names(calls))
    assert [counts[x] for x in ("cuMemFree", "cuModuleUnload", "cuGraphExecDestroy")] == [2, 1, 1]


def negation_and_input():
    import pycuda.driver as cuda

    g = Graph()
    g.output("y", "Neg", g.input("x", g.normal(4)))
    model = nnopt.compile(g.model(), target="cuda")
    with model.device.active():
        memory = cuda.mem_alloc(16)

    interface = {"shape": (4,), "typestr": "<f4", "data": (int(memory), False), "version": 2}
    return model, SimpleNamespace(__cuda_array_interface__=interface, memory=memory)


def test_an_array_on_another_device_is_refused(driver, monkeypatch):
    monkeypatch.setattr("nnopt.runtime.gpu.cuda._opened", {})
    with driver.having("devices", 2):
        model, array = negation_and_input()
        assert model(array).shape == (4,)
        message = "'x' is on CUDA device 1, and the model is on 0"
        with driver.having("device_of_pointers", 1), pytest.raises(nnopt.InputError, match=message):
            model(array)


def test_device_arrays_never_pass_through_the_host(driver):
    model, like_pytorch = negation_and_input()
    model(like_pytorch)
    with driver.recording() as calls:
        model(like_pytorch)
    assert names(calls)[0] == "cuCtxSynchronize"
    assert {name for name in names(calls) if "Mem" in name} == {"cuMemcpyDtoDAsync"}


def test_events_time_each_kernel():
    g = small_cnn()
    measured = nnopt.compile(g.model(), 0, "cuda").measure(g.feeds)
    assert all(seconds >= 1e-3 for seconds in measured.seconds)
    assert measured.total_seconds == pytest.approx(sum(measured.seconds))


@pytest.mark.parametrize(("present", "chosen"), [(75, 75), (86, 86), (103, 100)])
def test_cuda_compiles_for_the_device_that_is_there(driver, present, chosen):
    with driver.having("architecture", present):
        target = find_target("cuda")
    assert (target.sm, target.machine.processors) == (chosen, 12)


def test_no_device_or_one_too_old(driver):
    model = lookup().model()
    with driver.having("devices", 0), pytest.raises(DeviceError, match="no usable CUDA device"):
        nnopt.compile(model, target="cuda")
    with pytest.raises(DeviceError, match="no CUDA device 1; this process sees 1"):
        nnopt.compile(model, target="cuda:1")
    with driver.having("architecture", 80), pytest.raises(DeviceError, match="is an sm_80"):
        nnopt.compile(model, target="cuda:sm_90")


def test_no_memory_is_an_error_from_which_the_model_recovers(driver):
    model = nnopt.compile(lookup().model(), target="cuda")
    check(model, lookup())
    gc.collect()
    message = r"needs [\d,]+ bytes of memory on Stand-in 0, and [\d,]+ are free"
    with driver.having("free_bytes", 0), pytest.raises(nnopt.InputError, match=message):
        model(i64([0] * 100_000))
    check(model, lookup())


def test_a_failure_of_the_device_is_reported(driver):
    model = nnopt.compile(lookup().model(), target="cuda")
    with (
        driver.having("sticky_error", ILLEGAL_ADDRESS),
        pytest.raises(DeviceError, match="illegal"),
    ):
        model([1])


def in_new_process(script, tmp_path):
    prelude = f"import sys; sys.path += [{str(PYCUDA)!r}]\n"
    path = lookup().save(tmp_path / "model.onnx")
    return run_python("-c", prelude + textwrap.dedent(script), path, cwd=tmp_path)


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_no_driver(tmp_path):
    script = """
        from nnopt.cli.main import main
        sys.exit(main(["run", sys.argv[1], "--target", "cuda"]))
    """
    result = in_new_process(script, tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith("error: cannot load NVIDIA's driver")


def test_a_process_whose_worker_thread_opened_the_device_exits_quietly(driver, tmp_path):
    script = f"""
        import pathlib, concurrent.futures, nnopt, cuda_stand_in
        driver = cuda_stand_in.StandIn("{driver.path}", pathlib.Path("calls.log"))
        driver.variable("skips_kernels").value = 1
        with concurrent.futures.ThreadPoolExecutor(1) as worker:
            model = worker.submit(nnopt.compile, sys.argv[1], target="cuda").result()
        for _ in range(3):
            model([1])
    """
    result = in_new_process(script, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    log = (tmp_path / "calls.log").read_text()
    assert "VIOLATION" not in log
    assert log.count("cuDevicePrimaryCtxRetain") == log.count("cuStreamCreate 1") == 1


def test_asking_for_the_providers_leaves_cuda_to_forked_workers(driver, tmp_path):
    script = f"""
        import os, pathlib, nnopt, nnopt.backend, cuda_stand_in
        driver = cuda_stand_in.StandIn("{driver.path}", pathlib.Path("calls.log").absolute())
        driver.variable("skips_kernels").value = 1
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        assert nnopt.get_available_providers() == ["CPUExecutionProvider"]
        del os.environ["CUDA_VISIBLE_DEVICES"]
        assert nnopt.get_available_providers()[0] == "CUDAExecutionProvider"
        assert nnopt.get_device() == "GPU"
        assert [nnopt.backend.supports_device(x) for x in ("CUDA", "CUDA:1")] == [True, False]
        assert f"cuInit {{os.getpid()}}\\n" not in pathlib.Path("calls.log").read_text()
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        nnopt.compile(sys.argv[1], target="cuda")([1])
    """
    result = in_new_process(script, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "cuLaunchKernel" in (tmp_path / "calls.log").read_text()
