"""Deciding whether a result differs from the reference by more than rounding can explain.

The reference computes each operator in float64. A result close to that one passes. Otherwise the
reference runs many more times, with errors of the size that float32 arithmetic may make put into
every inexact operator, and the spread of each element becomes its tolerance. So an element that
is ill-conditioned, or lies at the edge of a comparison, is excused, and its neighbours are not.
"""

from dataclasses import dataclass

import numpy as np

RTOL, ATOL = 2e-5, 2e-6
NOISE = 1e-6
"""Relative, for each operand and result: about eight units in the last place of a float32."""
NOISY_RUNS = 24
SPREADS = 4

HUGE, TINY = 1e18, 1e-18
"""Beyond these, a square overflows or underflows, and the order of operations decides the rest."""


class Exact:
    """The hooks that a reference calls around inexact operators. These ones change nothing."""

    def relative(self, x):
        return x

    def absolute(self, x):
        """For a result that is the small difference of terms near 1."""
        return x

    def zero_sign(self, x):
        """For any result. Whether a sum or a maximum gives 0 or -0 depends on the order."""
        return x


@dataclass(frozen=True)
class Noisy(Exact):
    rng: np.random.Generator

    def relative(self, x):
        x = x * (1 + NOISE * self.rng.standard_normal(x.shape))
        if self.rng.random() < 0.5:
            return x
        overflowed = self.rng.choice([np.nan, np.inf, -np.inf, 0.0])
        x = np.where(np.isfinite(x) & (abs(x) > HUGE), overflowed, x)
        return np.where(abs(x) < TINY, x * 0, x)

    def absolute(self, x):
        return x + NOISE * self.rng.standard_normal(x.shape)

    def zero_sign(self, x):
        return np.where(x == 0, self.rng.choice([0.0, -0.0], x.shape), x)


class Expectation:
    """What one run of a case must give."""

    def __init__(self, case, feeds):
        self.case, self.feeds = case, feeds
        self.outputs = case.reference(feeds, Exact())
        self._noisy_runs = []

    @property
    def needed_noise(self):
        return bool(self._noisy_runs)

    def complaint(self, outputs):
        """The first thing that is wrong with the outputs, or None."""
        if list(outputs) != list(self.outputs):
            return f"the outputs are {list(outputs)}, not {list(self.outputs)}"
        for name, want in self.outputs.items():
            got = outputs[name]
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                return f"'{name}' is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
            wrong = ~_is_close(got, want)
            if wrong.any():
                wrong &= ~_is_explained(got, want, self._samples(name))
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                return (
                    f"'{name}' is wrong in {wrong.sum()} of {wrong.size} elements; "
                    f"at {list(at)} it is {got[at]}, not {want[at]}"
                )
        return None

    def _samples(self, name):
        if not self._noisy_runs:
            noise = Noisy(np.random.default_rng(0))
            self._noisy_runs = [self.case.reference(self.feeds, noise) for _ in range(NOISY_RUNS)]
        return np.stack([run[name] for run in self._noisy_runs])


def _is_close(got, want):
    if want.dtype.kind != "f":
        return np.asarray(got == want)
    return np.asarray(np.isclose(got, want, RTOL, ATOL, equal_nan=True))


@np.errstate(all="ignore")
def _is_explained(got, want, samples):
    same = (samples == want) | (samples != samples) & (want != want)
    if want.dtype.kind != "f":
        return ~same.all(0)
    spread = np.where(same, 0, abs(samples.astype(np.float64) - want)).max(0)
    has_no_digits = ~np.isfinite(spread) | ~np.isfinite(got) & (spread > abs(want) / 2)
    return has_no_digits | (abs(got - want) <= SPREADS * spread + RTOL * abs(want) + ATOL)
