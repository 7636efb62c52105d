"""Compares nnopt's `InferenceSession` with its peers on a file, at the shapes that it declares."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from bench.comparison import REFERENCE, check_outputs, empty_compile_cache
from bench.isolation import summary
from bench.runtimes import LOADERS, Setup, load_session
from nnopt.reports.timing import TURN_SECONDS, paired_rounds, speed_ratio

FIXED = "nnopt, fixed"


@dataclass(frozen=True)
class Trial:
    """What to compare. `fixed_sizes` adds nnopt with the dynamic dimensions fixed to those."""

    setup: Setup
    peers: Sequence[str]
    tolerance: float
    rounds: int
    turn_seconds: float = TURN_SECONDS
    fixed_sizes: Mapping[str, int] | None = None


@dataclass(frozen=True)
class Timing:
    """`rounds` holds each contender's seconds a call, and `absent` why a peer has none."""

    model: str
    threads: int
    load_seconds: float
    rounds: dict[str, list[float]]
    absent: dict[str, str]

    @property
    def speed(self) -> float | None:
        """nnopt's speed over the faster peer's, if a peer could run the model."""
        peers = self.rounds.keys() - {"nnopt", FIXED}
        return min((speed_ratio(self.rounds["nnopt"], self.rounds[x]) for x in peers), default=None)

    @property
    def slowdown(self) -> float:
        """The time with dynamic shapes over that with fixed ones."""
        return speed_ratio(self.rounds[FIXED], self.rounds["nnopt"])

    def milliseconds(self, contender: str) -> float | None:
        rounds = self.rounds.get(contender)
        return 1e3 * statistics.median(rounds) if rounds else None


def run_trial(trial: Trial) -> Timing:
    """Check the outputs, and then time. A peer that fails is left out, but nnopt must not fail."""
    setup, inputs = trial.setup, trial.setup.model.inputs()
    with empty_compile_cache():
        start = time.perf_counter()
        runners = {"nnopt": load_session(setup)}
        runners["nnopt"](inputs)
        load_seconds = time.perf_counter() - start
        if trial.fixed_sizes is not None:
            fixed = replace(setup.model, dimensions=trial.fixed_sizes)
            runners[FIXED] = load_session(replace(setup, model=fixed))
        ours = {name: run(inputs) for name, run in runners.items()}

    expected, absent = None, {}
    for peer in sorted(trial.peers, key=lambda peer: peer != REFERENCE):
        try:
            results = (run := LOADERS[peer](setup))(inputs)
            if peer == REFERENCE:
                expected = results
            elif expected is not None:
                # OpenVINO keeps the outputs' order, but may give one the name of an earlier tensor.
                renamed = dict(zip(expected, results.values(), strict=True))
                check_outputs(peer, renamed, expected, tolerance=trial.tolerance)
            runners[peer] = run
        except Exception as error:
            absent[peer] = summary(error)
    if expected is not None:
        for name, results in ours.items():
            check_outputs(name, results, expected, tolerance=trial.tolerance)

    calls = {name: partial(run, inputs) for name, run in runners.items()}
    rounds = paired_rounds(calls, trial.rounds, trial.turn_seconds)
    return Timing(setup.model.name, setup.threads, load_seconds, rounds, absent)
