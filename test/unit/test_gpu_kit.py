"""How the GPU kit isolates cases, keeps to its time and resumes."""

import importlib
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

FOLDER = Path(__file__).parents[1] / "gpu_kit"

CASES = """
import os, time, pytest
poisoned = []
def test_good(record_property): record_property("summary", "a figure")
def test_poisons(): poisoned.append(1); assert False, "illegal address"
def test_needs_a_clean_process(): assert not poisoned
def test_crashes(): os._exit(9)
def test_skips(): pytest.skip("not here")
def test_hangs(): time.sleep(600)
"""


@pytest.fixture
def kit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.chdir(tmp_path)
    Path("cases.py").write_text(CASES)
    names = ("unpack", "results", "scheduler", "stages", "run")
    yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for name in names:
        del sys.modules[name]


def run(kit, names, time_left=600, **settings):
    """Return the results, and the outcome of each case."""
    results = kit.results.Results(Path("out"), None, "first", is_rehearsal=False)
    cases = [f"cases.py::test_{name}" for name in names]
    stage = kit.stages.Stage("stage", (), (), batch=len(cases), **settings)
    environment = os.environ | {"PYTHONPATH": str(FOLDER), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment["PYTEST_ADDOPTS"] = ""
    command, deadline = [*kit.run.PYTEST, "-x"], time.monotonic() + time_left
    kit.scheduler.Scheduler(command, environment, Path(), results, 1, deadline).run({stage: cases})
    return results.summarize({"stage": cases}), [results.outcome("stage", x) for x in cases]


def test_a_failure_or_a_crash_costs_only_its_own_case(kit):
    names = ("good", "poisons", "needs_a_clean_process", "crashes", "skips")
    summary, outcomes = run(kit, names)
    assert outcomes == ["passed", "failed", "passed", "failed", "skipped"]
    for line in ("poisons: AssertionError: illegal address", "ended with status 9", "a figure"):
        assert line in summary


def test_a_case_that_hangs_fails_but_one_that_the_slice_cuts_off_is_left(kit):
    assert run(kit, ["hangs"], time_left=0.3, seconds=(0, 600))[1] == [None]
    assert run(kit, ["hangs"], seconds=(0, 0.3))[1] == ["failed"]


@pytest.mark.parametrize(
    ("finding", "outcome"),
    [("Error: Race reported", "failed"), ("Error: Device not supported.", "skipped")],
)
def test_the_sanitizer_overrules_a_case_that_passes(kit, monkeypatch, finding, outcome):
    tool = Path("compute-sanitizer").absolute()
    tool.write_text(f'#!/bin/sh\nshift 8; "$@"; echo "========= {finding}"; exit 1')
    tool.chmod(0o755)
    monkeypatch.setattr(kit.scheduler, "find_sanitizer", lambda: tool)
    assert run(kit, ["good"], sanitizer="racecheck")[1] == [outcome]


def test_results_resume_elsewhere_and_another_kit_tries_the_failures_again(kit):
    first = kit.results.Results(Path("first"), None, "a", is_rehearsal=False)
    first.add("stage", "good", "passed")
    first.add("stage", "bad", "failed")
    carried = Path("first/results.jsonl")
    carried.write_text(carried.read_text() + '{"stage": "stage", "case": "cut o')
    for digest, expected in (("a", ["passed", "failed", None]), ("b", ["passed", None, None])):
        later = kit.results.Results(Path(digest), carried, digest, is_rehearsal=False)
        assert [later.outcome("stage", x) for x in ("good", "bad", "new")] == expected
    assert "1 passed with an earlier kit" in later.summarize({"stage": ["good"]})
    with pytest.raises(kit.unpack.KitError, match="cannot mix"):
        kit.results.Results(Path("c"), carried, "a", is_rehearsal=True)


@pytest.mark.parametrize("version", [None, "0.44.0", "0.45.1", "0.51.0rc1"])
def test_a_missing_or_old_llvmlite_is_named(kit, monkeypatch, version):
    monkeypatch.setattr(kit.unpack, "installed", lambda x: version if x == "llvmlite" else "1.0")
    contents = {"python": "{}.{}".format(*sys.version_info), "llvmlite": "llvmlite>=0.45,<0.51"}
    if version in (None, "0.44.0"):
        with pytest.raises(kit.unpack.KitError, match=f"needs llvmlite.* has {version or 'none'}"):
            kit.unpack.check_machine(Path(), contents)
    else:
        assert kit.unpack.check_machine(Path(), contents) == "llvmlite>=0.45"
