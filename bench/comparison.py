"""Compares the runtimes on one model at one thread count: outputs first, then paired timing."""

import math
import os
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np

from bench.footprint import Footprint, measure_footprint
from bench.models import Arrays
from bench.runtimes import LOADERS, PEERS, BenchError, Setup
from nnopt.reports.timing import paired_rounds, speed_ratio

REFERENCE = "onnxruntime"
# A second instance of the reference. How far their ratio is from 1 shows the noise in the run.
CONTROL = "control"
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Score:
    """One runtime's figures. `seconds` is the median of `rounds`; `error` is relative L2."""

    seconds: float
    rounds: list[float]
    error: float
    footprint: Footprint


@dataclass(frozen=True)
class Comparison:
    """`speed` is nnopt's over the faster peer's, and `control` is the reference's over its own.

    The footprint in nnopt's score is that of a whole compilation; `warm` is with the cache filled.
    """

    model: str
    threads: int
    flops: int
    speed: float
    faster_peer: str
    control: float
    scores: dict[str, Score]
    warm: Footprint


def compare(setup: Setup, rounds: int, flops: int) -> Comparison:
    inputs = setup.model.inputs()
    # The first fresh process pays for a whole compilation, and the others find it in the cache.
    with empty_compile_cache():
        footprints = {runtime: measure_footprint(runtime, setup) for runtime in LOADERS}
        warm = measure_footprint("nnopt", setup)
        runners = {runtime: load(setup) for runtime, load in LOADERS.items()}
        runners[CONTROL] = LOADERS[REFERENCE](setup)
        expected = runners[REFERENCE](inputs)
        errors = {name: check_outputs(name, run(inputs), expected) for name, run in runners.items()}
        times = paired_rounds({name: partial(run, inputs) for name, run in runners.items()}, rounds)

    speeds = {peer: speed_ratio(times["nnopt"], times[peer]) for peer in PEERS}
    faster_peer = min(PEERS, key=speeds.__getitem__)
    return Comparison(
        model=setup.model.name,
        threads=setup.threads,
        flops=flops,
        speed=speeds[faster_peer],
        faster_peer=faster_peer,
        control=speed_ratio(times[REFERENCE], times[CONTROL]),
        scores={
            name: Score(statistics.median(times[name]), times[name], errors[name], footprints[name])
            for name in LOADERS
        },
        warm=warm,
    )


def check_outputs(
    runtime: str,
    actual: Arrays,
    expected: Arrays,
    reference: str = REFERENCE,
    tolerance: float = TOLERANCE,
) -> float:
    """Returns the largest relative L2 error of any output, or raises if one is wrong."""
    if actual.keys() != expected.keys():
        raise BenchError(f"{runtime} gives {list(actual)}, but {reference} gives {list(expected)}")
    errors = []
    for name, wanted in expected.items():
        got = actual[name]
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            raise BenchError(
                f"{runtime} gives '{name}' as {got.dtype}{list(got.shape)}, "
                f"but {reference} as {wanted.dtype}{list(wanted.shape)}"
            )
        # Not linalg.norm: it would wake the BLAS's own pool of spinning threads.
        exact = wanted.astype(np.float64)
        error = float(np.sqrt(np.square(got - exact).sum() / (np.square(exact).sum() or 1)))
        if np.isnan(error) or error > tolerance:
            raise BenchError(
                f"{runtime}'s '{name}' differs from {reference}'s by a relative L2 error of "
                f"{error:.1e}; the limit is {tolerance:.0e}"
            )
        errors.append(error)
    return max(errors)


def decibels(actual: list[Arrays], expected: list[Arrays]) -> float:
    """Returns the signal-to-noise ratio of all the outputs, over several inputs."""
    signal = noise = 0.0
    for got, wanted in zip(actual, expected, strict=True):
        for name, array in wanted.items():
            exact = array.astype(np.float64)
            signal += np.square(exact).sum()
            noise += np.square(got[name] - exact).sum()
    return 10 * math.log10(signal / noise) if noise else math.inf


@contextmanager
def empty_compile_cache() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory(prefix="nnopt-bench-") as folder,
        mock.patch.dict(os.environ, NNOPT_CACHE_DIR=folder, NNOPT_CACHE_SIZE=""),
    ):
        yield
