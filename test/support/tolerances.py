"""The floor of a tolerance that is relative to each element."""

import numpy as np


def small_magnitude(values):
    """The lower quartile of the finite magnitudes other than 0. No large value can raise it."""
    sizes = np.abs(np.asarray(values, np.float64))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, 0.25, method="lower")) if sizes.size else 0.0
