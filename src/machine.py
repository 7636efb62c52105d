"""A processor as the schedule rules see it. Choosing a target needs this and no dialect."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Machine:
    """What the schedule rules know about a processor. Cache sizes are one core's share."""

    vector_bytes: int
    vector_registers: int
    l1_bytes: int
    l2_bytes: int
    threads: int

    def lanes(self, dtype: np.dtype[Any]) -> int:
        # Narrow types share loops with 32-bit ones, and a register tile is sized for those.
        return max(self.vector_bytes // max(dtype.itemsize, 4), 1)
