"""All that is particular to an operating system: its memory calls, its limits and its paths."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")

_LIBC = ctypes.CDLL(None)

_AT_HWCAP = 16
_ARM_CAPABILITIES = {"neon": 1 << 1, "dotprod": 1 << 20}
"""These are Linux's HWCAP_ASIMD and HWCAP_ASIMDDP. LLVM never reports the second there."""

_USUAL_MOUNTS = {"": [("/", "/sys/fs/cgroup")], "cpu": [("/", "/sys/fs/cgroup/cpu")]}
"""This maps each cgroup controller ("" in version 2) to the group that is mounted, and where."""


def advise_huge_pages(memory: mmap.mmap, wanted: bool = True) -> None:
    if HAS_HUGE_PAGES:
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE)


def library_path(function: object) -> str | None:
    """Return the file that a function of a `ctypes` library came from, if the system tells."""
    found = (ctypes.c_char_p * 4)()  # This is a Dl_info, whose first field is the path.
    if hasattr(_LIBC, "dladdr") and _LIBC.dladdr(function, found) and (path := found[0]):
        return os.fsdecode(path)
    return None


def trim_heap() -> None:
    """Return freed memory to the system. glibc keeps blocks of up to 32 MiB unless it is asked."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(ctypes.c_size_t(0))


def anonymous_file() -> IO[bytes]:
    """Open a file that has no name. On Linux it is in memory, and needs no writable folder."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("nnopt"), "w+b")
    import tempfile

    return tempfile.TemporaryFile()


def user_cache_folder() -> Path:
    if os.path.isabs(caches := os.environ.get("XDG_CACHE_HOME", "")):
        return Path(caches)
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")


def arm_features() -> dict[str, bool]:
    """Return the processor features that Linux reports on AArch64, by LLVM's names."""
    if (sys.platform, platform.machine()) != ("linux", "aarch64"):
        return {}
    capabilities = _LIBC.getauxval(ctypes.c_ulong(_AT_HWCAP))
    return {name: True for name, bit in _ARM_CAPABILITIES.items() if capabilities & bit}


def data_cache_sizes() -> dict[int, int]:
    """Return the bytes of one core's data caches by level, where Linux reports them."""
    sizes = {}
    for entry in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        level, kind, size = (_text(entry / name).strip() for name in ("level", "type", "size"))
        with suppress(ValueError):
            if kind != "Instruction" and (kibibytes := int(size.removesuffix("K"))) > 0:
                sizes[int(level)] = kibibytes * 1024
    return sizes


def usable_cores() -> int:
    """Count the cores that this process may use, within its affinity mask and its cgroup quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return min(cores, cpu_quota() or cores)


def cpu_quota(root: Path = Path("/")) -> int | None:
    """Return the least quota of this process's cgroup and its parents, rounded up to cores."""
    return min(filter(None, map(_quota_of, set(_groups(root)))), default=None)


def _groups(root: Path) -> Iterator[Path]:
    member_of = dict.fromkeys(_USUAL_MOUNTS, "/")
    for controllers, group in re.findall(
        r"(?m)^\d+:([^:]*):(.*)", _text(root / "proc/self/cgroup")
    ):
        member_of |= dict.fromkeys(controllers.split(","), group)
    mounts = {controller: list(usual) for controller, usual in _USUAL_MOUNTS.items()}
    pattern = r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)"
    for top, place, kind, options in re.findall(pattern, _text(root / "proc/self/mountinfo")):
        if kind == "cgroup2" or "cpu" in options.split(","):
            mounts["" if kind == "cgroup2" else "cpu"].append((_unescaped(top), _unescaped(place)))
    for controller, places in mounts.items():
        own = PurePosixPath(member_of[controller])
        for top, place in places:
            yield (folder := root / place.lstrip("/"))
            inside = (group for group in (own, *own.parents) if group.is_relative_to(top))
            yield from (folder / group.relative_to(top) for group in inside)


def _quota_of(group: Path) -> int | None:
    names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    with suppress(ValueError):  # No limit is "max" in version 2, and -1 in version 1.
        quota, period = map(int, " ".join(_text(group / name) for name in names).split())
        return -(-quota // period) if min(quota, period) > 0 else None
    return None


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""
