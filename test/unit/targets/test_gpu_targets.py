"""What the names of the GPU targets choose, and what is said when the device is not there."""

import sys

import pytest
from onnx_graph import lookup

import nnopt
from nnopt.errors import DeviceError
from nnopt.targets.target import find_target


@pytest.fixture
def no_bindings(monkeypatch):
    for name in ("pycuda", "pycuda.driver", "pyopencl"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("cuda", (80, 0, False, True)),
        ("cuda:sm_90", (90, 0, False, True)),
        ("cuda:tf32", (80, 0, True, True)),
        ("cuda:tf32:2:sm_86", (86, 2, True, True)),
        ("cuda:sm_75", (75, 0, False, False)),
    ],
)
def test_cuda_takes_an_architecture_a_device_and_tf32(no_bindings, name, chosen):
    target = find_target(name)
    assert (target.sm, target.ordinal, target.machine.tf32, target.machine.tensor_cores) == chosen


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cuda:sm_99", "the architectures are sm_50"),
        ("cuda:fast", "as in cuda:sm_90"),
        ("cuda:0:1", "as in cuda:sm_90"),
        ("cuda:sm_75:tf32", "needs sm_80"),
        ("opencl:tf32", "only the target cuda"),
    ],
)
def test_wrong_names(name, message):
    with pytest.raises(nnopt.UsageError, match=message):
        find_target(name)


@pytest.mark.parametrize(
    ("target", "form", "entry"), [("cuda", "ptx", ".entry"), ("opencl", "opencl", "kernel")]
)
def test_code_prints_without_the_binding_and_running_asks_for_it(
    no_bindings, cli, tmp_path, target, form, entry
):
    path = lookup().save(tmp_path / "model.onnx")
    assert entry in cli(path, "--target", target, "--emit", form).out
    assert f"pip install py{target}" in cli("run", path, "--target", target, status=1).err
    with pytest.raises(DeviceError):
        nnopt.compile(path, target=target)


@pytest.mark.parametrize(
    ("complaint", "message"),
    [
        ("libcurand.so.10: cannot open shared object file", "^pycuda cannot load libcurand.so.10,"),
        ("libcuda.so.1: cannot open shared object file", "^cannot load NVIDIA's driver"),
        ("_driver.so: undefined symbol: cuCtxCreate_v4", "^pycuda was built for a newer CUDA"),
        ("version `GLIBCXX_3.4.32' not found", "^pycuda is installed, but cannot.*GLIBCXX"),
    ],
)
def test_what_keeps_pycuda_from_loading_is_named(tmp_path, monkeypatch, complaint, message):
    (tmp_path / "pycuda").mkdir()
    (tmp_path / "pycuda/__init__.py").write_text(f"raise ImportError({complaint!r})")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("pycuda", "pycuda.driver"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(DeviceError, match=message):
        find_target("cuda").check_runs_here()
    assert nnopt.get_available_providers() == ["CPUExecutionProvider"]
