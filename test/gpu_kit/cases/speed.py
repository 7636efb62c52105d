"""The benchmark. A rehearsal cuts it down, runs PyTorch on the CPU, and keeps no time."""

import fcntl
import json
import os
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from reporter import IS_REHEARSAL

from nnopt.runtime.gpu import cuda_driver

PATIENCE_SECONDS = 240


@contextmanager
def locked(name, mode):
    with open(Path(os.environ["KIT_SCRATCH"], f"{name}.lock"), "w") as file:
        fcntl.flock(file, mode)
        yield


@contextmanager
def alone(deadline):
    """Wait until no other case is compiling or being timed, and tell whether that came about."""
    with locked("timing", fcntl.LOCK_EX), ExitStack() as stack:
        is_alone = False
        while not is_alone:
            with suppress(BlockingIOError):
                stack.enter_context(locked("compiling", fcntl.LOCK_EX | fcntl.LOCK_NB))
                is_alone = True
            if time.monotonic() > deadline:  # One case that hangs must not cost the others.
                break
            time.sleep(0.2)
        yield is_alone


@pytest.mark.parametrize("precision", ["float32", "tf32"])
@pytest.mark.parametrize("name", ["resnet50", "minilm", "product"])
def test_speed(name, precision, record_property):
    """The cases compile side by side, and are then timed one at a time."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    with locked("compiling", fcntl.LOCK_SH):
        from bench import gpu

        settings = gpu.Settings(tf32=precision == "tf32")
        if IS_REHEARSAL:
            settings = replace(settings, torch_device="cpu", cut_down=True, size=192, rounds=1)
        contest = gpu.prepare(name, settings)
    with alone(deadline) as is_alone:
        figures = contest.measure()
    first, *rest = figures.lines()
    rest += ["  another case was compiling meanwhile"] * (not is_alone)
    summary = "\n".join([f"{first}, on {cuda_driver.find_device(0).name()}", *rest])
    facts = json.loads(json.dumps({"summary": summary, "figures": asdict(figures)}))
    if IS_REHEARSAL:  # The figures have been through all their steps, and are not a GPU's.
        peers = " and ".join(figures.peers)
        facts = {"summary": f"{name}, {precision}, cut down, agrees with {peers} on the CPU"}
    for key, value in facts.items():
        record_property(key, value)
