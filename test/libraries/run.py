"""Runs libraries on onnxruntime and, after `patch_onnxruntime`, on nnopt, and compares them.

Each case has its own process. A session that is older than the patch stays on onnxruntime, so the
two copies of a library can take turns for timing. The times are reported, and never fail a case.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from unittest import mock

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")

import numpy as np
from library_cases import CASES

import nnopt
from nnopt.reports.timing import paired_rounds, speed_ratio
from nnopt.runtime.cpu.model import CompiledModel
from nnopt.verification.onnxruntime_peer import relative_error

TOLERANCE = 1e-4
"""This bounds the relative L2 error of real numbers. All else must be equal."""


def counting(call):
    """Return the call's answers, and how often a model ran on nnopt and on onnxruntime."""
    from onnxruntime.capi.onnxruntime_pybind11_state import InferenceSession as Native

    counts = {CompiledModel: 0, Native: 0}

    def spy(owner, name):
        def counted(*arguments, original=getattr(owner, name)):  # noqa: B008
            counts[owner] += 1
            return original(*arguments)

        return mock.patch.object(owner, name, counted)

    with spy(CompiledModel, "run_reusing"), spy(Native, "run"), spy(Native, "run_with_iobinding"):
        return call(), *counts.values()


def largest_error(ours, theirs):
    errors = [0.0]
    for name, answer in theirs.items():
        got, expected = np.asarray(ours[name]), np.asarray(answer)
        assert expected.size, f"onnxruntime gave no {name}"
        if expected.dtype.kind == "f":
            errors.append(relative_error(got, expected))
            assert errors[-1] <= TOLERANCE, f"the {name} differ by {errors[-1]:.1e}"
        else:
            np.testing.assert_array_equal(got, expected, name, strict=True)
    return max(errors)


def check(name, rounds):
    theirs = CASES[name]()
    expected, on_nnopt, their_runs = counting(theirs)
    assert on_nnopt == 0 < their_runs, "the reference did not run on onnxruntime alone"

    nnopt.patch_onnxruntime()
    started = time.perf_counter()
    ours = CASES[name]()
    answers, our_runs, on_onnxruntime = counting(ours)
    first = time.perf_counter() - started
    assert on_onnxruntime == 0, f"{on_onnxruntime} runs went to onnxruntime"
    error = largest_error(answers, expected)
    assert our_runs == their_runs, f"nnopt ran {our_runs} times, and onnxruntime {their_runs}"

    seconds = paired_rounds({"ours": ours, "theirs": theirs}, rounds)
    times = " | ".join(f"{1e3 * statistics.median(each):.1f}" for each in seconds.values())
    ratio = speed_ratio(*seconds.values())
    print(f"| {name} | {our_runs} | {error:.0e} | {first:.1f} | {times} | {ratio:.2f}x |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=11, help="of timing")
    arguments = parser.parse_args()
    names = arguments.names or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no case '{min(unknown)}'")
    if len(names) == 1:
        return check(names[0], arguments.rounds)
    print("| Case | Runs | Error | Load and first call, s | nnopt, ms | onnxruntime, ms | Speed |")
    print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
    command = [sys.executable, __file__, "--rounds", str(arguments.rounds)]
    failed = [name for name in names if subprocess.run([*command, name]).returncode]
    return f"failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
