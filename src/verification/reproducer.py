"""Writing a fault as files: a few ops, their inputs, and the command that shows them go wrong."""

from __future__ import annotations

import os
import shlex
import tempfile
from pathlib import Path

from nnopt.dialects import storage
from nnopt.passes.manager import Pipeline
from nnopt.reports.npz import write_arrays
from nnopt.support import plugins
from nnopt.support.atomic import writing
from nnopt.support.files import write_whole
from nnopt.support.overwriting import role_of
from nnopt.targets.target import Target
from nnopt.verification.blame import Fault

_FILES = ("reproducer.mlir", "inputs.npz", "expected.npz", "command.sh")
_AGAIN = "again"


def write_reproducer(fault: Fault, folder: Path | None, target: Target) -> dict[str, str]:
    """Writes to `folder`, to a subfolder if that holds other files, or to a temporary one."""
    with writing(folder or "a temporary folder"):
        folder = Path(tempfile.mkdtemp(prefix="nnopt-") if folder is None else folder).resolve()
        while not _is_available(folder):
            folder /= _AGAIN
        folder.mkdir(parents=True, exist_ok=True)
    case, model, inputs = fault.finding.case, folder / "reproducer.mlir", folder / "inputs.npz"
    storage.save(case.module, model)
    write_arrays(inputs, case.inputs)
    passes = str(Pipeline(tuple(fault.passes), target))
    words = [
        "nnopt",
        "verify",
        str(model),
        "-i",
        str(inputs),
        *(["-p", passes] if passes else ["-O0"]),
    ]
    if fault.expected is not None:
        write_arrays(folder / "expected.npz", fault.expected)
        words += ["--against", str(folder / "expected.npz")]
    words += ["--target", target.name, "--threads", str(target.threads)]
    for module in plugins.registry().modules:
        if module.__name__.startswith("nnopt_plugin_"):  # Installed ones load by themselves.
            words += ["--plugin", str(module.__file__)]
    command = shlex.join([*words, "--reproducer", str(folder / _AGAIN)])
    write_whole(
        {folder / "command.sh": lambda draft: draft.write_bytes(os.fsencode(f"{command}\n"))}
    )
    return {"folder": str(folder), "model": str(model), "inputs": str(inputs), "command": command}


def _is_available(folder: Path) -> bool:
    """Whether only an earlier reproducer would be replaced, and not the one being checked."""
    present = [folder / name for name in _FILES if (folder / name).exists()]
    is_reproducer = {folder / "reproducer.mlir", folder / "command.sh"} <= set(present)
    return not present or (is_reproducer and not any(map(role_of, present)))
