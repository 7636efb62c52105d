"""Check a compiled model's results, and find the kernel and the pass behind a difference."""

from __future__ import annotations

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnopt.abi import TensorSpec
from nnopt.cli import arrays
from nnopt.cli.choices import add_inputs, add_model, chosen_options, chosen_source, note
from nnopt.cli.preparing import choose_inputs
from nnopt.errors import InputError
from nnopt.runtime.inputs import SEED
from nnopt.verification import PEERS


def grammar(parser: ArgumentParser) -> None:
    add_model(parser)
    add_inputs(parser)
    add = parser.add_argument
    peers = f"{', '.join(PEERS)} or an .npz file of outputs (default: reference)"
    add("--against", type=_peer, default="reference", metavar="PEER", help=peers)
    add(
        "--reproducer",
        "-o",
        type=Path,
        default=Path("nnopt-reproducer"),
        metavar="DIR",
        help="where a mismatch leaves its files (default: nnopt-reproducer)",
    )
    add("--json", action="store_true", help="print the result as one JSON object")


def main(arguments: Namespace) -> int:
    from nnopt.verification.procedure import verify_model
    from nnopt.verification.verdict import as_text

    options, against = chosen_options(arguments), arguments.against
    given = None if arguments.inputs is None else arrays.read_arrays(arguments.inputs)
    if isinstance(against, Path) and not isinstance(against := arrays.read_arrays(against), dict):
        raise InputError(f"{arguments.against} must hold named arrays")
    inputs: dict[str, Any] = {}

    def choose(specs: Sequence[TensorSpec]) -> dict[str, Any]:
        inputs.update(choose_inputs(given, specs, arguments))
        return inputs

    try:
        result = verify_model(
            chosen_source(arguments), options, choose, against, arguments.reproducer
        )
    finally:
        if given is None and inputs:
            shown = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
            note(f"no -i given, so the inputs are seeded random data (seed {SEED}): {shown}")
    for text in result["notes"]:
        note(text)
    print(json.dumps(result, indent=2) if arguments.json else as_text(result))
    return 0 if result["ok"] else 1


def _peer(text: str) -> str | Path:
    if text not in PEERS and not text.endswith(".npz"):
        raise ArgumentTypeError(f"choose from {', '.join(PEERS)} or an .npz file, not '{text}'")
    return text if text in PEERS else Path(text)
