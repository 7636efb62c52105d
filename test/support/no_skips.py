"""A pytest plugin that fails a test which skips for want of a tool or a package.

`.ci/run` installs all that the tests need, and loads this with `-p no_skips`. Two kinds of skip
remain, since no installation cures them: a `skipif` mark, which is for another platform or target,
and any skip in a test that is marked `needs_hardware`.
"""

import pytest


def _reason(report):
    _file, _line, message = report.longrepr
    return message.removeprefix("Skipped: ")


def _fail(report):
    report.longrepr = f"CI allows no skip for a missing tool or package: {_reason(report)}"
    report.outcome = "failed"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped:
        _fail(report)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail"):
        declared = {mark.kwargs.get("reason") for mark in item.iter_markers("skipif")}
        if _reason(report) not in declared and not item.get_closest_marker("needs_hardware"):
            _fail(report)
    return report
