"""Checking a compiled model against a reference, and finding where a difference comes from."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnopt.abi import StateRequest
from nnopt.artifacts.artifact import read_build
from nnopt.options import Fixed, Options
from nnopt.runtime.inputs import seeded_inputs
from nnopt.sources import Source
from nnopt.sources.resolved import resolve
from nnopt.support.api_calls import api_call
from nnopt.support.overwriting import sparing
from nnopt.verification.procedure import verify_model


@api_call()
def verify(
    source: Source,
    inputs: Mapping[str, object] | None = None,
    against: str | Mapping[str, Any] = "reference",
    *,
    opt_level: int = 3,
    target: str | None = None,
    threads: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    passes: str | Sequence[object] | None = None,
    dims: Mapping[str, int] | None = None,
    signature: str | None = None,
    schedules: Mapping[str, str] | None = None,
    memory: str | Mapping[str, int | str] | None = None,
    state: StateRequest | None = None,
    typical: Mapping[str, int] | None = None,
    rounding: str | None = None,
    precision: str = "highest",
    reproducer: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Compile a model as `compile` does, run it, and compare every element of its results.

    `against` is "reference", "onnxruntime", "tensorflow", "litert", "tflite-micro" or a dict of
    expected outputs. A runtime of `.tflite` files implies its own `rounding`.
    With no `inputs`, they are seeded random data. The result's "ok" says whether all matched. If
    not, "kernel" is the first that goes wrong, "pass" and "stage" tell what made it so, and
    "reproducer" describes the files written to that folder, or else to a temporary one.
    A model with state runs for several frames, of which `inputs` are the first.
    """
    fixed = Fixed.checked(shapes, dims, outputs, signature, state, typical, rounding)
    resolved = resolve(source)
    build = read_build(source) if resolved.is_artifact else None
    chosen = target if target is not None else build.built_for() if build else "cpu"
    if build and target in (None, build.target):  # What is not chosen stays as it was built.
        threads = build.options().threads if threads is None else threads
        passes = build.later_passes if passes is None and opt_level == 3 else passes
    options = Options.checked(
        opt_level, passes, chosen, threads, fixed, 0, schedules or {}, precision
    )
    options = build.with_precision_kept(options) if build else options
    choose = seeded_inputs if inputs is None else lambda specs: inputs
    folder = None if reproducer is None else Path(reproducer)
    with sparing(resolved.path):
        return verify_model(resolved, options.within(memory), choose, against, folder)
