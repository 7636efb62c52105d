"""In CI a missing tool or package fails a test. Elsewhere it skips."""

import re

import pytest
from processes import run_python

TESTS = """
import pytest

@pytest.fixture
def tool():
    pytest.skip("install the tool")

def test_tool(tool): ...

def test_package():
    pytest.importorskip("no_such_package")

@pytest.mark.skipif(False, reason="for Linux")
def test_tool_on_this_platform(tool): ...

@pytest.mark.skipif(True, reason="for macOS")
def test_other_platform(): ...

@pytest.mark.needs_hardware
def test_hardware():
    pytest.skip("there is no GPU")
"""


@pytest.mark.parametrize(
    ("options", "failures"),
    [
        ("", set()),
        ("-p no_skips", {"test_tool", "test_package", "test_tool_on_this_platform", "test_b.py"}),
    ],
)
def test_which_skips_fail(tmp_path, monkeypatch, options, failures):
    (tmp_path / "test_a.py").write_text(TESTS)
    (tmp_path / "test_b.py").write_text("import pytest; pytest.importorskip('no_such_package')")
    monkeypatch.setenv("PYTEST_ADDOPTS", options)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    done = run_python("-m", "pytest", "--continue-on-collection-errors", cwd=tmp_path)
    assert set(re.findall(r"^(?:FAILED|ERROR) (?:\S+::)?(\S+)", done.stdout, re.M)) == failures
    assert f"{6 - len(failures)} skipped" in done.stdout
