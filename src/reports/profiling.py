"""`nnopt.profile`: what each kernel of a model costs."""

from __future__ import annotations

import json
import os
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nnopt.abi import Manifest
from nnopt.errors import UsageError
from nnopt.options import Options
from nnopt.reports.description import Plain, describe
from nnopt.reports.page import write_page
from nnopt.reports.sizes import Sizes
from nnopt.reports.subjects import file_of, options_of, runnable, subject_of, title_of
from nnopt.reports.trace import trace_events
from nnopt.runtime.callable import Model
from nnopt.runtime.inputs import seeded_inputs
from nnopt.runtime.measurement import Measurement
from nnopt.sources import Source
from nnopt.support.api_calls import api_call
from nnopt.support.files import write_whole
from nnopt.support.overwriting import sparing

SECONDS = 0.5
FEWEST_RUNS, MOST_RUNS = 5, 2000

SORT_KEYS = {"order": None, "time": "share", "operations": "operations", "bytes": "bytes"}


@dataclass(frozen=True)
class Ranking:
    """The order in which a profile lists its kernels, and how many it lists."""

    sort: str
    top: int | None

    @staticmethod
    def checked(sort: str | None, top: int | None) -> Ranking:
        if sort not in (None, *SORT_KEYS):
            raise UsageError(f"cannot sort by {sort!r}; choose from {', '.join(SORT_KEYS)}")
        if top is not None and (not isinstance(top, int) or top < 1):
            raise UsageError(f"top is a number of kernels, at least 1, and not {top!r}")
        return Ranking(sort or ("order" if top is None else "time"), top)

    def apply(self, kernels: list[Plain]) -> list[Plain]:
        if key := SORT_KEYS[self.sort]:
            kernels = sorted(kernels, key=lambda kernel: -(kernel[key] or 0))
        return kernels if self.top is None else [x for x in kernels if x["calls"]][: self.top]


@api_call()
def profile(
    model: Source | Model,
    inputs: Mapping[str, object] | None = None,
    *,
    sort: str | None = None,
    top: int | None = None,
    trace: str | os.PathLike[str] | None = None,
    html: str | os.PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Returns each kernel's time, cycles, FLOPs and bytes, as `nnopt profile --json` does.

    `model` is a compiled model, or a source to compile with the `options` of `nnopt.compile`.
    Without `inputs` it runs on seeded data. `trace` and `html` name files to write.
    `sort` is "order", "time", "operations" or "bytes", and `top` keeps only so many kernels.
    """
    subject = subject_of(model)
    ranking = Ranking.checked(sort, top)
    title, file, chosen = title_of(subject), file_of(subject), options_of(subject, options)
    model = runnable(subject, chosen)
    given = seeded_inputs(model.inputs) if inputs is None else inputs
    paths = (None if path is None else Path(path) for path in (trace, html))
    with sparing(file):
        return report_on(model, given, title, chosen, ranking, *paths)


def report_on(
    model: Model,
    inputs: Mapping[str, object],
    title: str,
    options: Options | None,
    ranking: Ranking,
    trace: Path | None,
    html: Path | None,
) -> Plain:
    timed = model.with_timers()
    runs = measure(timed, inputs)
    assert timed.manifest is not None
    manifest = _better_informed(model.manifest, timed.manifest)
    report: Plain = summarize(manifest, runs) | {"threads": timed.threads}
    if trace is not None:
        text = json.dumps(trace_events(title, report))
        write_whole({trace: lambda draft: draft.write_text(text, encoding="utf-8")})
    if html is not None:
        from nnopt.reports.roofline import measure_roofline

        roofline = measure_roofline(options) if options and runs[0].seconds else None
        write_page(html, title, manifest, report | asdict(ranking), roofline)
    return report | {"kernels": ranking.apply(report["kernels"])}


def measure(model: Model, inputs: Mapping[str, object]) -> list[Measurement]:
    """Returns the faster half of many runs, less any that took 1.5 times the fastest.

    The others met cold caches, or waited for another process.
    """
    first = model.measure(inputs)
    if first.total_seconds is None:
        return [first]  # An emulator counts the same each time.
    runs: list[Measurement] = []
    deadline = time.monotonic() + SECONDS
    while len(runs) < FEWEST_RUNS or (len(runs) < MOST_RUNS and time.monotonic() < deadline):
        runs.append(model.measure(inputs))
    runs.sort(key=_duration)
    limit = 1.5 * _duration(runs[0])
    return [run for run in runs[: (len(runs) + 1) // 2] if _duration(run) <= limit]


def _duration(run: Measurement) -> float:
    return run.total_seconds or 0


def summarize(manifest: Manifest, runs: Sequence[Measurement]) -> Plain:
    first, count = runs[0], len(manifest.kernels)
    sizes = {name: size for name, size in first.sizes.items() if "#" not in name}
    unit = first.counter.unit if first.counter else None
    seconds = _means([run.seconds for run in runs], count)
    counts = [x and max(round(x), 1) for x in _means([run.counts for run in runs], count)]
    weights = seconds if first.seconds else counts
    whole = _sum(weights)
    kernels = []
    for number, kernel in enumerate(describe(manifest, Sizes(first.sizes))["kernels"]):
        calls = 1 if first.calls is None else first.calls[number]
        whole_calls = calls // (kernel.get("bands") or 1)  # The figures are for all the bands.
        operations, size = (
            whole_calls * x if isinstance(x, int) else None
            for x in (kernel["operations"], kernel["bytes"])
        )
        kernels.append(
            {
                **{
                    key: kernel[key]
                    for key in ("index", "name", "op", "node", "sources", "absorbed")
                },
                "calls": calls,
                **_costs(seconds[number], counts[number], unit, operations),
                "bytes": size,
                "share": _ratio(weights[number], whole),
            }
        )
    (total_seconds,) = _means([[_duration(run)] for run in runs], 1)
    work = [kernel["operations"] for kernel in kernels]
    total_count = first.total_count or _sum(counts)
    return {
        "kernels": kernels,
        "by_op": _totals_by_op([x for x in kernels if x["calls"]], unit),
        **_costs(total_seconds, total_count, unit, None if None in work else sum(work)),
        "kernel_seconds": _sum(seconds),
        "counter": first.counter.name if first.counter else None,
        "clock": first.clock,
        "runs": len(runs),
        "sizes": sizes,
    }


def _totals_by_op(kernels: Sequence[Plain], unit: str | None) -> list[Plain]:
    """Sums kernels by their main op, and puts the slowest op first."""

    def total(op: str) -> Plain:
        group = [kernel for kernel in kernels if kernel["op"] == op]

        def of(key: str) -> Any:
            return sum(known) if (known := [x[key] for x in group if x[key] is not None]) else None

        costs = _costs(of("seconds"), of(unit or "cycles"), unit, of("operations"))
        return {"op": op, "kernels": len(group), **costs} | {x: of(x) for x in ("bytes", "share")}

    totals = map(total, dict.fromkeys(kernel["op"] for kernel in kernels))
    return sorted(totals, key=lambda entry: -(entry["share"] or 0))


def _costs(
    seconds: float | None, count: float | None, unit: str | None, operations: int | None
) -> Plain:
    cycles = count if unit == "cycles" else None
    instructions = count if unit == "instructions" else None
    return {
        "seconds": seconds,
        "cycles": cycles,
        "instructions": instructions,
        "operations": operations,
        "operations_per_cycle": _ratio(operations, cycles),
        "operations_per_instruction": _ratio(operations, instructions),
    }


def _means(runs: Sequence[Sequence[float] | None], count: int) -> list[float | None]:
    """A reading of zero means that the kernel did not run, or that the clock could not tell."""
    measured = [run for run in runs if run is not None]
    if not measured:
        return [None] * count
    means = map(statistics.fmean, zip(*measured, strict=True))
    return [mean if mean > 0 else None for mean in means]


def _sum(values: Iterable[float | None]) -> float | None:
    return sum(filter(None, values)) or None


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part and whole else None


def _better_informed(original: Manifest | None, timed: Manifest) -> Manifest:
    """Timers may have been added by compiling the optimised IR again, which has no history."""
    if original is None or not original.explanation:
        return timed
    same = [x.name for x in original.kernels] == [x.name for x in timed.kernels]
    return original if same else timed
