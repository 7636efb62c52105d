"""A pytest plugin that tells the scheduler of each case as it ends, in the file KIT_REPORTS.

All of a case's properties go to the results, and the one called `summary` also to their summary.
"""

import json
import os
from pathlib import Path

import pytest

IS_REHEARSAL = "KIT_STAND_IN" in os.environ

_phases, _unloaded = [], []


def _write(**report):
    with open(os.environ["KIT_REPORTS"], "a") as file:
        file.write(json.dumps(report) + "\n")


def pytest_collectreport(report):
    """A file that cannot be imported is listed as a case that has failed."""
    if report.failed:
        _unloaded.append(report)


def pytest_collection_finish(session):
    if session.config.option.collectonly:
        for report in _unloaded:
            _write(case=report.nodeid, text=report.longreprtext)
        for item in session.items:
            _write(case=item.nodeid)


def pytest_runtest_logreport(report):
    _phases.append(report)


def pytest_runtest_logfinish(nodeid):
    worst = min(_phases, key=lambda x: ("failed", "skipped", "passed").index(x.outcome))
    text = worst.longrepr[2] if isinstance(worst.longrepr, tuple) else worst.longreprtext
    seconds, facts = sum(x.duration for x in _phases), dict(_phases[-1].user_properties)
    _write(case=nodeid, outcome=worst.outcome, seconds=seconds, text=text, facts=facts)
    _phases.clear()


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error:internal error")
    if IS_REHEARSAL:
        from cuda_binding import Binding
        from cuda_stand_in import StandIn

        log = Path(os.environ["KIT_REPORTS"]).with_suffix(".calls")
        config.pluginmanager.register(
            Binding(StandIn(os.environ["KIT_STAND_IN"], log), assembles=True)
        )
