"""Where a model spends its time on a GPU, as a few lines to keep with a measurement."""

from collections.abc import Mapping
from typing import Any


def slowest_kernels(model: Any, feeds: Mapping[str, object], count: int) -> list[str]:
    runs = [model.measure(feeds).seconds for _ in range(3)]
    seconds = [min(times) for times in zip(*runs, strict=True)]
    ranked = sorted(zip(seconds, model.kernels, strict=True), key=lambda pair: -pair[0])
    return [f"{sum(seconds) * 1e6:.0f} us in {len(seconds)} kernels"] + [
        f"{time * 1e6:.1f} us {kernel.name}"
        + (f", {kernel.operations / time / 1e9:,.0f} GFLOP/s" if kernel.operations and time else "")
        for time, kernel in ranked[:count]
    ]
