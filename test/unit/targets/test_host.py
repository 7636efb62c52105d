"""What nnopt finds out about the machine, from stand-ins for what Linux tells."""

from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest

from nnopt.artifacts.processor import Processor
from nnopt.errors import UnsupportedError
from nnopt.support import system
from nnopt.targets import cpu

V2 = "30 24 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "33 25 0:29 {} /sys/fs/cgroup/cpu,cpuacct ro master:11 - cgroup cgroup rw,cpu,cpuacct\n"
CPUSET = "34 25 0:30 / /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"


def v1(group, quota):
    folder = f"cpu,cpuacct/{group}"
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "cores"),
    [
        ("0::/", V2.format("/"), {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", V2.format("/"), {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b", V2.format("/"), {"a/cpu.max": "3 1", "a/b/cpu.max": "max 1"}, 3),
        ("0::/a/b", V2.format("/"), {"a/cpu.max": "3 1", "a/b/cpu.max": "1 9"}, 1),
        ("0::/a", V2.format("/"), {"b/cpu.max": "1 1"}, None),
        ("3:cpuset:/x\n2:cpu,cpuacct:/a/b", CPUSET + V1.format("/"), v1("a", 400000), 4),
        ("2:cpu,cpuacct:/a", V1.format("/"), v1("a", -1), None),
        ("2:cpu,cpuacct:/docker/1", V1.format("/docker/1"), v1(".", 50000), 1),
        ("2:cpu,cpuacct:/a b/c\n0::/", V1.format(r"/a\040b"), v1(".", 800000) | v1("c", 200000), 2),
        ("", "", {"cpu.max": "5 1"}, 5),
        ("nonsense", "nonsense", {"cpu.max": "0 0"}, None),
    ],
)
def test_the_quota_is_the_least_of_the_groups_around(tmp_path, groups, mounts, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": groups, "proc/self/mountinfo": mounts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.cpu_quota(tmp_path) == cores


def test_the_quota_bounds_the_threads(monkeypatch):
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.setattr(system, "cpu_quota", lambda: 3)
    assert system.usable_cores() == 3


@pytest.fixture
def on_arm(monkeypatch):
    def pretend(hwcap):
        libc = SimpleNamespace(getauxval=lambda key: {16: hwcap}[key.value])
        monkeypatch.setattr(system, "_LIBC", libc)
        monkeypatch.setattr(system.sys, "platform", "linux")
        monkeypatch.setattr(system.platform, "machine", lambda: "aarch64")
        monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap(neon=True))
        monkeypatch.setattr(llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
        forget()

    def forget():
        cpu.host.cache_clear()
        cpu._host_features.cache_clear()

    yield pretend
    forget()


def test_arm_has_dot_products_if_the_kernel_says_so(on_arm):
    target = cpu.find_cpu("aarch64-dotprod")
    on_arm(0x10119FFF)  # A Neoverse N1.
    assert cpu.host().machine.dot == "sdot" and "+dotprod" in cpu.host().features
    assert Processor.of(target).obstacle() is None
    target.check_runs_here()
    on_arm(0x887)  # A Cortex-A72.
    assert cpu.host().machine.dot == "smlal"
    assert "lacks dotprod" in Processor.of(target).obstacle()
    with pytest.raises(UnsupportedError, match="lacks dotprod"):
        target.check_runs_here()
