"""What verification found, as plain data and as text."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import KernelCall
from nnopt.dialects.debug_info import provenance
from nnopt.reports.description import Plain
from nnopt.reports.terminal import fitted
from nnopt.verification.blame import Fault, kernel_of, members
from nnopt.verification.cases import Arrays
from nnopt.verification.expectation import Difference, distance, unchecked

_PLACES = {
    "importer": "the importer: the reference evaluator differs from {against} before any pass",
    "graph pass": "the graph pass '{pass}'",
    "lowering": "the lowering to loops, '{pass}'",
    "loop pass": "the loop pass '{pass}'",
    "code generation": "code generation, '{pass}': the loops before it are right",
}


def _finite(number: float | None) -> float | None:
    """JSON has no infinity."""
    return number if number is not None and math.isfinite(number) else None


def describe_outputs(got: Arrays, wanted: Arrays, wrong: Sequence[Difference]) -> list[Plain]:
    problems = {difference.output: difference for difference in wrong}

    def describe(name: str) -> Plain:
        ours, problem = got.get(name), problems.get(name) or problems.get("")
        fits = ours is not None and ours.shape == wanted[name].shape
        error = float(distance(got[name], wanted[name]).max(initial=0)) if fits else None
        return {
            "name": name,
            "ok": problem is None,
            "elements": int(wanted[name].size),
            "wrong": problem.wrong if problem else 0,
            "unchecked": 0 if problem else unchecked(got[name], wanted[name]),
            "error": _finite(error),
            "problem": problem and problem.problem,
        }

    return [describe(name) for name in wanted]


def describe_fault(fault: Fault, optimized: ModuleOp, kernels: Sequence[KernelCall]) -> Plain:
    culprit, difference = fault.finding.culprit, fault.finding.difference
    position = None if culprit is None else kernel_of(culprit, optimized, kernels)
    kernel = None
    if position is not None:
        call = kernels[position]
        kernel = {"name": call.name, "position": position, "sources": list(call.sources)}
        kernel["error"] = _finite(difference.error)
    return {
        "stage": fault.stage,
        "pass": fault.step,
        "kernel": kernel,
        "nodes": [] if culprit is None else list(provenance.sources(*members(culprit))),
        "problem": difference.problem,
    }


def as_text(result: Mapping[str, Any]) -> str:
    lines = []
    for output in result["outputs"]:
        if not output["ok"]:
            lines.append(f"{output['name']}: {output['problem'].removeprefix('is ')}")
            continue
        size = "" if output["error"] is None else f", largest error {output['error']:.1e}"
        lines.append(f"{output['name']}: matches{size}")
        if output["unchecked"]:
            lines[-1] += (
                f"; {output['unchecked']:,} elements hang on ties or on rounding, and differ"
            )
    if result["ok"]:
        return fitted([*lines, f"ok: the compiled model matches {result['against']}"])
    lines.append(f"MISMATCH: the compiled model differs from {result['against']}")
    if result["pass"] is None:
        return fitted([*lines, "  the fault does not show when the model is compiled again"])
    if kernel := result["kernel"]:
        lines.append(f"  first wrong kernel  {kernel['name']} (number {kernel['position']})")
        lines.append(f"  its source nodes    {', '.join(kernel['sources'])}")
    if result["nodes"] and (not kernel or result["nodes"] != kernel["sources"]):
        lines.append(f"  first wrong nodes   {', '.join(result['nodes'])}")
    lines.append(f"  error               {result['problem'].removeprefix('is ')}")
    lines.append(f"  introduced by       {_PLACES[result['stage']].format_map(result)}")
    # The command stays on one line, so that it can be pasted.
    return f"{fitted(lines)}\n  reproducer          {result['reproducer']['command']}"
