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

WINOGRAD_NOISE = 1e-5
WINOGRAD_REACH = 5
"""A tile of F(4, 3) mixes inputs that lie this far apart."""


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

    def winograd_image(self, x):
        """For the channels-first input of a convolution that Winograd's method could compute."""
        return x


@dataclass(frozen=True)
class Noisy(Exact):
    rng: np.random.Generator
    allows_winograd: bool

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

    def winograd_image(self, x):
        """The error follows the largest input nearby, and an infinity there may become NaN."""
        if not self.allows_winograd or self.rng.random() < 0.25:
            return x
        nearby = abs(x)
        for axis in (2, 3):
            pads = [(WINOGRAD_REACH * (axis == other),) * 2 for other in range(4)]
            windows = np.lib.stride_tricks.sliding_window_view(
                np.pad(nearby, pads), 2 * WINOGRAD_REACH + 1, axis
            )
            nearby = windows.max(-1)
        return x + WINOGRAD_NOISE * nearby * self.rng.standard_normal(x.shape)


class Expectation:
    """What one run of a case must give."""

    def __init__(self, case, feeds):
        self.case, self.feeds = case, feeds
        self.outputs = case.reference(feeds, Exact())
        self._noisy_runs = {}

    @property
    def needed_noise(self):
        return bool(self._noisy_runs)

    def complaint(self, outputs, allows_winograd=False):
        """The first thing that is wrong with the outputs, or None."""
        if list(outputs) != list(self.outputs):
            return f"the outputs are {list(outputs)}, not {list(self.outputs)}"
        for name, want in self.outputs.items():
            got = outputs[name]
            if (got.dtype, got.shape) != (want.dtype, want.shape):
                return f"'{name}' is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
            wrong = ~_is_close(got, want)
            if wrong.any():
                wrong &= ~_is_explained(got, want, self._samples(name, allows_winograd))
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                return (
                    f"'{name}' is wrong in {wrong.sum()} of {wrong.size} elements; "
                    f"at {list(at)} it is {got[at]}, not {want[at]}"
                )
        return None

    def _samples(self, name, allows_winograd):
        if allows_winograd not in self._noisy_runs:
            noise = Noisy(np.random.default_rng(0), allows_winograd)
            runs = [self.case.reference(self.feeds, noise) for _ in range(NOISY_RUNS)]
            self._noisy_runs[allows_winograd] = runs
        return np.stack([run[name] for run in self._noisy_runs[allows_winograd]])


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
