"""Times functions against one another on a machine whose speed does not hold still.

A shared machine can speed up or slow down by half within seconds, so the times of two long runs
cannot be compared. Here the contenders take short turns in shuffled order, and only times from
the same round are divided.
"""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

# Several scheduler ticks, since the CPU time of another thread is only updated at a tick.
_NAP_SECONDS = 0.02
# A pool that never stops spinning must not stall the measurement.
_MOST_NAPS = 15
# After the pause the pool is asleep and the caches hold another contender's weights.
_WARM_UP_SECONDS = 0.02
TURN_SECONDS = 0.05


def paired_rounds(
    contenders: Mapping[str, Callable[[], object]], rounds: int, turn_seconds: float = TURN_SECONDS
) -> dict[str, list[float]]:
    """Gives each contender one turn per round; returns its seconds per call in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    shuffler = random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            _pause_until_idle()
            _call_for(_WARM_UP_SECONDS, contenders[name])
            seconds[name].append(statistics.median(_call_for(turn_seconds, contenders[name])))
    return seconds


def speed_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median over the rounds of their time divided by ours: above 1, ours is faster."""
    return statistics.median(their / our for our, their in zip(ours, theirs, strict=True))


def _pause_until_idle() -> None:
    """Waits out the last contender's threads, which would take cores from the next one.

    An idle pool spins before it sleeps: onnxruntime's for some 60 ms, others hardly at all.
    """
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 10:
            return


def _call_for(seconds: float, function: Callable[[], object]) -> list[float]:
    """Calls `function` until `seconds` have passed, so at least once; returns each call's time."""
    durations = []
    start = time.perf_counter()
    deadline = start + seconds
    while start < deadline:
        function()
        end = time.perf_counter()
        durations.append(end - start)
        start = end
    return durations
