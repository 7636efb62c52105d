"""`nnopt.inspect`: what a model compiles to."""

from __future__ import annotations

import difflib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nnopt.abi import Manifest
from nnopt.artifacts.artifact import read_build
from nnopt.errors import InputError, UnsupportedError
from nnopt.machine import HIGHEST
from nnopt.names import spelled
from nnopt.reports.description import Plain, describe
from nnopt.reports.page import write_page
from nnopt.reports.subjects import (
    SourceOrModel,
    file_of,
    manifest_of,
    options_of,
    subject_of,
    title_of,
)
from nnopt.runtime.callable import Model
from nnopt.sources import Source
from nnopt.support.api_calls import api_call
from nnopt.support.overwriting import sparing


@api_call()
def inspect(
    model: Source | Model,
    *,
    node: str | None = None,
    html: str | os.PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Returns a model's kernels, source nodes and memory, as `nnopt inspect --json` does.

    `model` is a compiled model, or a source to compile with the `options` of `nnopt.compile`.
    With `node`, the result is about that one source node. `html` names a page to write.
    """
    subject = subject_of(model)
    manifest = manifest_of(subject, options_of(subject, options), listings=html is not None)
    with sparing(file_of(subject)):
        report = report_on(manifest, title_of(subject), node, None if html is None else Path(html))
    return report if options else with_build(report, subject)


def with_build(report: Plain, subject: SourceOrModel) -> Plain:
    """Adds to the report of an `.nnx` file how that was built."""
    if isinstance(subject, Model) or not subject.is_artifact:
        return report
    build = read_build(subject.given)
    made = asdict(build.provenance) if build.provenance else {}
    made |= made.pop("fixed", {})
    processor = build.processor and asdict(build.processor)
    made |= {"target": build.target, "processor": processor, "threads": build.threads}
    made |= {"precision": build.precision} if build.precision != HIGHEST else {}
    return {**report, "build": json.loads(json.dumps(made))}


def report_on(manifest: Manifest | None, title: str, node: str | None, html: Path | None) -> Plain:
    if manifest is None:
        raise UnsupportedError(
            "the model's structure depends on its inputs, so it has no kernels until it has run; "
            "give it inputs with -i, or call the compiled model once and inspect that"
        )
    report = describe(manifest)
    result = report if node is None else _about(report, node)
    if html is not None:
        write_page(html, title, manifest)
    return result


def _about(report: Plain, name: str) -> Plain:
    nodes = {node["name"]: node for node in report["nodes"]}
    if (node := nodes.get(spelled(name, nodes))) is None:
        near = difflib.get_close_matches(name, nodes, 3) or [x for x in nodes if name in x][:3]
        hint = " or ".join(f"'{x}'" for x in near)
        advice = f"did you mean {hint}?" if near else "without --node, inspect lists them all"
        raise InputError(f"the model has no node '{name}'; {advice}")
    readers = [
        {**entry, "reader_kernel": kernel["index"]}
        for kernel in report["kernels"]
        for entry in kernel["not_fused"]
        if node["name"] in entry["sources"] and kernel["index"] not in node["kernels"]
    ]
    kernels = [report["kernels"][number] for number in node["kernels"]]
    return {"node": node, "kernels": kernels, "not_fused": readers}
