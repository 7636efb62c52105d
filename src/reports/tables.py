"""The reports of `inspect` and `profile` as text for a terminal."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from nnopt.dialects import index
from nnopt.reports.description import Plain
from nnopt.reports.sizes import Size, Sizes
from nnopt.reports.terminal import fitted, printable, width

SHORTEST_REMARK = 24
LONGEST_EXPRESSION = 60
NOT_MEASURED = "n/a"

_NOT_PARAMETERS = {"op", "sources", "value", "operations", "dtype", "shape", "layout", "operands"}
_REMARKS = {
    "replaced": "computed by the ops that follow",
    "padded_earlier": "an earlier kernel adds the padding",
    "fallback": "only for an input that is unsafe for Winograd",
    "attention": "shares below 1.7e-38 count as 0",
    "channels_last": None,
}
_FATES = {
    "input": "inputs",
    "constant": "folded into constants or shapes",
    "view": "views, which move no data",
    "identity": "identities",
    "removed": "removed, as the results are the same without them",
    "inlined": "calls and branches whose nodes took their place",
    "control": "control flow",
    "dead": "dead: no output depends on their values",
}


def inspection_text(report: Plain) -> str:
    kernels, nodes = report["kernels"], report["nodes"]
    lines = [line for kernel in kernels for line in (*_kernel(kernel), "")]
    by_fate = defaultdict(list)
    for node in nodes:
        by_fate[node["fate"]].append(node["name"])
    for fate in (fate for fate in _FATES if fate in by_fate):
        lines += [f"Nodes with no code of their own ({_FATES[fate]}):"]
        lines += [*_field("", by_fate[fate], indent=2), ""]
    if report["int16_layers"]:
        lines += [
            "Layers that multiply in int16:",
            *_field("", report["int16_layers"], indent=2),
            "",
        ]
    if report["states"]:
        specs = {spec["name"]: spec for spec in report["inputs"]}
        kept = (specs[state["input"]] for state in report["states"])
        shown = [f"{x['name']} {x['dtype']}[{', '.join(map(str, x['shape']))}]" for x in kept]
        lines += ["State between calls:", *_field("", shown, indent=2), ""]
    if report["quantization"] is not None:
        from nnopt.dialects.quantization_report import Report

        lines += [*Report.parse(report["quantization"]).text().splitlines(), ""]
    computed = len(by_fate["computed"])
    totals = {
        "kernels": f"{len(kernels)}, for {computed} of {len(nodes)} source nodes",
        "operations": _amount(report["operations"]),
        "weights": f"{_bytes(report['weight_bytes'])} in {len(report['weights'])} tensors",
        "peak activation memory": _bytes(report["peak_activation_bytes"]),
        "scratch for each thread": _bytes(report["scratch_bytes"]),
    }
    if memory := report["memory"]:
        del totals["scratch for each thread"]
        for level in ("l1", "l2"):
            used, budget = memory[f"{level}_bytes"], memory[f"{level}_budget"]
            totals[level.upper()] = f"{used:,} of {budget:,} bytes"
    totals |= _build(report["build"]) if "build" in report else {}
    lines += [f"{name:<25}{value}" for name, value in totals.items()]
    return fitted(lines)


def _build(build: Plain) -> dict[str, str]:
    passes, shapes, processor = build.get("passes"), build.get("shapes", {}), build["processor"]
    options = [f"-O{passes}"] if isinstance(passes, int) else [f"-p '{passes}'"] * bool(passes)
    options += [f"--target {build['target']}", f"--threads {build['threads']}"]
    options += [f"--shape {name}={'x'.join(map(str, shape))}" for name, shape in shapes.items()]
    options += [f"--dim {name}={size}" for name, size in build.get("dims", {}).items()]
    typical = build.get("typical") or {}
    options += [f"--typical {name}={size}" for name, size in typical.items()]
    options += [f"--outputs {','.join(build['outputs'])}"] if build.get("outputs") else []
    options += [
        f"--{key} {build[key]}"
        for key in ("signature", "rounding", "memory", "precision")
        if build.get(key)
    ]
    rows = {
        "built from": build.get("source"),
        "its SHA-256": build.get("sha256"),
        "built by": build.get("nnopt") and f"nnopt {build['nnopt']}",
        "options": " ".join(options),
        "processor": processor and f"{processor['name']} ({processor['system']})",
    }
    return {name: value for name, value in rows.items() if value}


def node_text(report: Plain) -> str:
    node = report["node"]
    where = ", ".join(f"#{kernel['index']} {kernel['name']}" for kernel in report["kernels"])
    lines = [f"node '{node['name']}' ({node['op']}): {node['fate']}; {node['reason']}"]
    if where:
        lines.append(f"{'it is in' if node['fate'] == 'computed' else 'it belongs to'} {where}")
    for entry in report["not_fused"]:
        reader = _op_label(entry["reader"], entry["reader_sources"])
        lines.append(f"not fused into #{entry['reader_kernel']} {reader}: {entry['reason']}")
    return fitted([*lines, *(x for kernel in report["kernels"] for x in ("", *_kernel(kernel)))])


def profile_text(report: Plain) -> str:
    unit = "instructions" if report["instructions"] is not None else "cycles"
    per_count = "ops/cycle" if unit == "cycles" else "ops/instr"

    def row(number: object, entry: Plain, name: str, remark: str = "") -> list[str]:
        rate, share = entry[f"operations_per_{unit[:-1]}"], entry.get("share")
        return [
            str(number),
            _time(entry["seconds"]),
            _whole(entry[unit]),
            _whole(entry["operations"]),
            NOT_MEASURED if rate is None else f"{rate:.3g}",
            _whole(entry["bytes"]) if "bytes" in entry else "",
            "" if share is None else "<0.1%" if share < 0.0005 else f"{share:.1%}",
            name + (f" ({entry['calls']} calls)" if entry.get("calls", 1) != 1 else ""),
            printable(remark),
        ]

    titles = ["#", "time", unit, "operations", per_count, "bytes", "share", "kernel", "sources"]
    ran = [kernel for kernel in report["kernels"] if kernel["calls"]]
    rows = [titles, *(row(x["index"], x, x["name"], _main_source(x)) for x in ran)]
    rows += [[], ["", *titles[1:7], "totals by op", "kernels"]]
    rows += [row("", x, x["op"], str(x["kernels"])) for x in report["by_op"]]
    rows.append(row("", report, "whole run"))
    spare = ("bytes", unit if report["seconds"] else "time", "operations", per_count)
    table, dropped = _table(rows, spare)
    notes = list(_how_measured(report, unit))
    if idle := len(report["kernels"]) - len(ran):
        notes.append(f"Kernels that did not run are left out: {idle}.")
    if dropped:
        notes.append(f"A wider terminal, or --json, also shows {', '.join(dropped)}.")
    return fitted([*table, "", *notes])


def _how_measured(report: Plain, unit: str) -> Iterator[str]:
    if report["kernel_seconds"] and report["seconds"]:
        share = report["kernel_seconds"] / report["seconds"]
        # A GPU's whole run is the sum of its launches.
        part = "" if math.isclose(share, 1) else f", {share:.1%} of the whole run"
        yield f"The kernels take {_time(report['kernel_seconds'])}{part}."
        runs = f"averaged over the {report['runs']} fastest runs"
        runs = "in the fastest run" if report["runs"] == 1 else runs
        yield f"Times are from {report['clock']}, {runs}."
        yield f"Host threads: {report['threads']}."
    if report["counter"]:
        yield f"The {unit} are from the counter: {report['counter']}."
    else:
        yield "This target has no counter of cycles that the model can read."
    if report["sizes"]:
        yield f"Sizes: {', '.join(f'{name} = {n}' for name, n in report['sizes'].items())}."


def _kernel(kernel: Plain) -> Iterator[str]:
    within = f"  (inside: {', '.join(kernel['within'])})" if kernel["within"] else ""
    yield f"#{kernel['index']} {kernel['name']}{within}"
    yield from _field("sources", _own_sources(kernel) or ["none: the compiler added it"])
    yield from _field("absorbed", [_few(kernel["absorbed"], 6)] if kernel["absorbed"] else [])
    for position, op in enumerate(kernel["ops"]):
        yield from _field("" if position else "ops", _op_words(op), separator="")
    yield from _field("reads", [_tensor(x) for x in kernel["inputs"]])
    yield from _field("writes", [_tensor(kernel["output"])] if kernel["output"] else [])
    yield from _field("layout", [kernel["layout"]])
    yield from _field("schedule", kernel["schedule"] or ["none: the loops run as written"])
    if tiles := kernel["tiles"]:
        loops = [f"{name} < {count}" for name, count in tiles["loops"].items()] or ["one tile"]
        yield from _field("tiles", [*loops, f"{tiles['l1_bytes']:,} bytes of L1"])
    cost = f"{_amount(kernel['operations'])} operations", f"{_bytes(kernel['bytes'])} of data"
    yield from _field("cost", cost)
    yield from _field("slow", kernel["slow"])
    for entry in kernel["not_fused"]:
        producer = _op_label(entry["op"], entry["sources"])
        text = f"with #{entry['kernel']} {producer}: {entry['reason']}"
        yield from _field("not fused", [text])


def _own_sources(kernel: Plain) -> list[str]:
    sources: list[str] = kernel["sources"]
    return sources[: len(sources) - len(kernel["absorbed"])]


def _op_label(kind: str, sources: Sequence[str]) -> str:
    return f"{kind} ({_few(sources, 1)})" if sources else kind


def _op_words(op: Plain) -> list[str]:
    hidden = _NOT_PARAMETERS | _REMARKS.keys()
    words = [op["op"], *(f"{key}={_value(x)}" for key, x in op.items() if key not in hidden)]
    words += [f"-> {_tensor(op)}"] if "dtype" in op else []
    return words + [f"({remark})" for key, remark in _REMARKS.items() if remark and op.get(key)]


def _value(value: Any) -> str:
    if isinstance(value, list):
        shown = [*map(_value, value[:8]), *([f"... {len(value)} in all"] if len(value) > 8 else [])]
        return f"[{', '.join(shown)}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _tensor(tensor: Plain) -> str:
    text = f"{tensor['dtype']}[{', '.join(map(str, tensor['shape']))}]"
    return f"{text} '{tensor['name']}'" if "name" in tensor else text


def _field(label: str, items: Iterable[str], separator: str = ",", indent: int = 13) -> list[str]:
    """Breaks lines between items, so that a search finds any name that fits on a line."""
    lines: list[str] = []
    for item in items:
        if not lines:
            lines.append(f"  {label}".ljust(indent) + item)
        elif len(lines[-1]) + len(item) + 2 < width():
            lines[-1] += f"{separator} {item}"
        else:
            lines[-1] += separator
            lines.append(" " * (indent + (0 if separator else 2)) + item)
    return lines


def _table(rows: Sequence[Sequence[str]], spare: Sequence[str]) -> tuple[list[str], list[str]]:
    """Lays out columns of numbers, then a name and a remark. Also returns the titles left out.

    The `spare` columns go, in their order, until the remarks have room. A remark that is still too
    long loses its start, since the end of a node's name tells more.
    """
    *widths, longest = (max(map(len, column)) for column in zip(*filter(None, rows), strict=True))
    shown, dropped = dict(enumerate(widths)), list[str]()
    room, name = width() - sum(size + 2 for size in widths), len(widths) - 1
    for title in spare:
        if room < min(longest, SHORTEST_REMARK):
            room += shown.pop(rows[0].index(title)) + 2
            dropped.append(title)
    room = max(room, 8)

    def line(row: Sequence[str]) -> str:
        cells = (row[n].ljust(x) if n == name else row[n].rjust(x) for n, x in shown.items())
        return "  ".join([*cells, row[-1] if len(row[-1]) <= room else f"...{row[-1][3 - room :]}"])

    return [line(row) if row else "" for row in rows], dropped


def _main_source(kernel: Plain) -> str:
    others = len(_own_sources(kernel)) - 1
    return (kernel["node"] or "") + (f" +{others}" if others > 0 else "")


def _few(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _whole(number: int | None) -> str:
    return NOT_MEASURED if number is None else f"{number:,}"


def _amount(size: Size | None) -> str:
    return _symbolic(size, _whole) if isinstance(size, str) else _whole(size)


def _symbolic(size: str, number: Callable[[int], str], unit: str = "") -> str:
    """Shows a long expression as its value at the size hints, which tells more."""
    if len(size) <= LONGEST_EXPRESSION:
        return size + unit
    value = Sizes()[size]
    example = dict.fromkeys(sorted(index.symbols(value)), index.DEFAULT_SIZE_HINT)
    given = ", ".join(f"{name} = {n}" for name, n in example.items())
    return f"(at {given}) {number(index.size_hint(Sizes(example)[size]))}"


def _bytes(size: Size | None) -> str:
    if not isinstance(size, int):
        return NOT_MEASURED if size is None else _symbolic(size, _bytes, " bytes")
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"


def _time(seconds: float | None) -> str:
    if seconds is None:
        return NOT_MEASURED
    unit, scale = (
        ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6) if seconds >= 1e-6 else ("ns", 1e9)
    )
    return f"{seconds * scale:.2f} {unit}"
