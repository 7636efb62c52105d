"""Looking for failing trials, shrinking them with hypothesis and writing them out.

A trial is made from `Choices`. It has a `file`, and the methods `attempt(sandbox)` and
`save(folder)`. The search draws the choices uniformly and hands only failures to hypothesis:
about half of the graphs that hypothesis would generate itself repeat an earlier one's operators,
and their tensors are a sixth of the size.
"""

import contextlib
import hashlib
import pickle
import random
import time
from collections import Counter
from dataclasses import dataclass, field

import hypothesis
from choices import Choices
from hypothesis import strategies
from hypothesis.database import InMemoryExampleDatabase, choices_to_bytes
from sandbox import Failure, Sandbox


@dataclass
class Findings:
    passed: int = 0
    counts: Counter = field(default_factory=Counter)
    failures: list[tuple[Failure, object]] = field(default_factory=list)
    """Each with the trial that gave it."""

    @property
    def tried(self):
        return self.passed + len(self.failures)

    def note(self, trial, result):
        if isinstance(result, Failure):
            self.failures.append((result, trial))
        else:
            self.add(Findings(1, result))

    def add(self, other):
        self.passed += other.passed
        self.counts += other.counts
        self.failures += other.failures


def try_each(trials):
    findings = Findings()
    with Sandbox() as sandbox:
        for trial in trials:
            findings.note(trial, trial.attempt(sandbox))
    return findings


def try_and_shrink(make_trial, seeds, shrink_seconds):
    """One trial for each seed."""
    findings = Findings()
    with Sandbox() as sandbox:
        for seed in seeds:
            trial, choices = _recorded(make_trial, seed)
            result = trial.attempt(sandbox)
            if isinstance(result, Failure):
                shrinker = _Shrinker(make_trial, sandbox, trial, result)
                trial, result = shrinker.shrink(choices, shrink_seconds)
            findings.note(trial, result)
    return findings


def _recorded(make_trial, seed):
    rng, choices = random.Random(seed), []

    def integer(low, high):
        choices.append(rng.randint(low, high))
        return choices[-1]

    return make_trial(Choices(integer)), choices


class _StartingPoint(InMemoryExampleDatabase):
    """Presents some choices to hypothesis as a failure from an earlier run."""

    def __init__(self, choices):
        super().__init__()
        # Without the spare choice, hypothesis would take the failure to be shrunk already.
        self._example = choices_to_bytes([*choices, 0])

    def fetch(self, key):
        return [self._example]


class _StillFailsError(Exception):
    pass


class _OutOfTime(BaseException):
    """Passes through hypothesis, which has no setting for how long it shrinks."""


@dataclass
class _Shrinker:
    make_trial: object
    sandbox: Sandbox
    trial: object
    failure: Failure

    def shrink(self, choices, seconds):
        deadline = time.monotonic() + seconds

        @hypothesis.given(strategies.data())
        def passes(data):
            if time.monotonic() >= deadline:
                raise _OutOfTime
            choose = Choices(lambda low, high: data.draw(strategies.integers(low, high)))
            if self._still_fails(self.make_trial(choose)):
                raise _StillFailsError

        settings = hypothesis.settings(
            database=_StartingPoint(choices),
            derandomize=False,
            deadline=None,
            phases=[hypothesis.Phase.reuse, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        with contextlib.suppress(_OutOfTime, _StillFailsError, hypothesis.errors.Flaky):
            settings(passes)()
        return self.trial, self.failure

    def _still_fails(self, trial):
        result = trial.attempt(self.sandbox)
        if not isinstance(result, Failure) or result.kind != self.failure.kind:
            return False
        if len(trial.file) <= len(self.trial.file):
            self.trial, self.failure = trial, result
        return True


def write_out(failure, trial, parent):
    folder = parent / hashlib.sha256(trial.file).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    trial.save(folder)
    (folder / "failure.txt").write_text(f"{failure.kind}\n{failure.detail}\n")
    (folder / "trial.pickle").write_bytes(pickle.dumps(trial))
    return folder


def replay(folder):
    """Try again a trial that `write_out` saved."""
    return try_each([pickle.loads((folder / "trial.pickle").read_bytes())])
