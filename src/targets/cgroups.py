"""The limit that Linux's control groups put on this process's processor time."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_USUAL_MOUNTS = {"": [("/", "/sys/fs/cgroup")], "cpu": [("/", "/sys/fs/cgroup/cpu")]}
"""By controller, which version 2 does not name: the group that is mounted, and where."""


def cpu_quota(root: Path = Path("/")) -> int | None:
    """In whole cores, rounded up: the least of this process's group and of those around it."""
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
