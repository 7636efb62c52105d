"""Runs a series of trials, and reports each one and their geometric mean."""

import json
import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from bench.comparison import REFERENCE
from bench.isolation import isolated
from bench.report import markdown_table
from bench.runtimes import BenchError
from bench.sessions import FIXED, Timing, Trial, run_trial

_SECONDS_PER_TRIAL = 600


def report_trials(trials: Iterable[Trial], json_file: Path | None) -> int:
    """Print progress to standard error and the table to standard output. Return the exit status."""
    timings, rows, failures = [], [], []
    for trial in trials:
        try:
            timings.append(isolated(partial(run_trial, trial), _SECONDS_PER_TRIAL))
        except BenchError as error:
            failures.append(
                f"error: {_label(trial.setup.model.name, trial.setup.threads)}: {error}"
            )
            print(failures[-1], file=sys.stderr)
            continue
        rows.append(_row(timings[-1], trial.peers))
        print(*rows[-1].values(), file=sys.stderr)
        if json_file:  # After every trial, so that an interrupted run leaves its figures.
            records = [asdict(timing) | {"speed": timing.speed} for timing in timings]
            json_file.write_text(json.dumps(records, indent=2) + "\n")
    if timings:
        print(markdown_table(rows), "", *_conclusions(timings), sep="\n", flush=True)
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


def _label(model: str, threads: int) -> str:
    return f"{model} on {_threads(threads)}"


def _threads(count: int) -> str:
    return f"{count} thread{'s' if count > 1 else ''}"


def _row(timing: Timing, peers: Sequence[str]) -> dict[str, str]:
    row = {
        "Model": timing.model,
        "Threads": str(timing.threads),
        "Load s": f"{timing.load_seconds:.1f}",
        **{f"{x} ms": _cell("{:.4g}", timing.milliseconds(x)) for x in ("nnopt", *peers)},
        "Speed": _cell("{:.2f}x", timing.speed),
    }
    if FIXED in timing.rounds:
        row["Fixed ms"] = _cell("{:.4g}", timing.milliseconds(FIXED))
        row["Dynamic over fixed"] = f"{timing.slowdown:.2f}"
    return row


def _cell(form: str, figure: float | None) -> str:
    return "-" if figure is None else form.format(figure)


def _conclusions(timings: Sequence[Timing]) -> list[str]:
    rounds = len(timings[0].rounds["nnopt"])
    lines = [
        f"Speed is nnopt's over the faster peer's, the median of {rounds} paired rounds.",
        "Load is from the file to the first result, with an empty compile cache.",
    ]
    for timing in timings:
        for peer, reason in timing.absent.items():
            unchecked = ", so its outputs are unchecked" if peer == REFERENCE else ""
            label = _label(timing.model, timing.threads)
            lines.append(f"{label} has no figure for {peer}{unchecked}: {reason}")
    for threads in dict.fromkeys(timing.threads for timing in timings):
        alike = [timing for timing in timings if timing.threads == threads]
        if speeds := {x.model: speed for x in alike if (speed := x.speed) is not None}:
            spread = _spread(speeds, min(speeds, key=speeds.__getitem__))
            slower = sum(speed < 1 for speed in speeds.values())
            lines.append(
                f"Speed on {_threads(threads)}: {spread}; {slower} of {len(speeds)} under 1."
            )
        if ratios := {x.model: x.slowdown for x in alike if FIXED in x.rounds}:
            spread = _spread(ratios, max(ratios, key=ratios.__getitem__))
            lines.append(f"Dynamic over fixed on {_threads(threads)}: {spread}.")
    return lines


def _spread(figures: Mapping[str, float], worst: str) -> str:
    mean = statistics.geometric_mean(figures.values())
    return f"geometric mean {mean:.2f}, worst {figures[worst]:.2f} ({worst})"
