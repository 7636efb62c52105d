"""Records how a model's inputs and outputs are quantized, and the report of its quantization.

Each is an attribute of the module, so it lasts through every stage to the compiled program.
"""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import TensorSpec
from nnopt.abi.quantization import QuantParams
from nnopt.dialects import syntax
from nnopt.dialects.nn.signature import describe_tensor
from nnopt.dialects.nn.unread_inputs import unread_inputs
from nnopt.dialects.quantization_report import REPORT_ATTRIBUTE, Report
from nnopt.dialects.records import RecordAttr
from nnopt.errors import ModelError
from nnopt.support.serialization import to_json

ENCODINGS_ATTRIBUTE = "nn.encodings"

Side = Literal["input", "output"]


def state_encodings(module: ModuleOp, encodings: Mapping[tuple[Side, str], QuantParams]) -> None:
    entries = [
        {"side": side, "name": name, **to_json(encoding)}
        for (side, name), encoding in {**stated_encodings(module), **encodings}.items()
    ]
    if entries:
        module.attributes[ENCODINGS_ATTRIBUTE] = RecordAttr.of(entries)


def stated_encodings(module: ModuleOp) -> dict[tuple[Side, str], QuantParams]:
    """The attribute holds no element types, so these all say int8. `TensorSpec` corrects that."""
    record = module.attributes.get(ENCODINGS_ATTRIBUTE)
    try:
        encodings = {
            (x["side"], x["name"]): QuantParams(
                float(x["scale"]), int(x["zero_point"]), layout=x.get("layout")
            )
            for x in (record.value if isinstance(record, RecordAttr) else ())
        }
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"the module's attribute {ENCODINGS_ATTRIBUTE} is damaged") from error
    if not all(0 < encoding.scale < math.inf for encoding in encodings.values()):
        raise ModelError(f"the scales in {ENCODINGS_ATTRIBUTE} must be positive and finite")
    return encodings


def describe_tensors(
    module: ModuleOp, side: Side, tensors: Mapping[str, syntax.ShapedType]
) -> tuple[TensorSpec, ...]:
    encodings, unread = stated_encodings(module), unread_inputs(module) if side == "input" else {}
    return tuple(
        replace(
            describe_tensor(name, x), encoding=encodings.get((side, name)), unread=unread.get(name)
        )
        for name, x in tensors.items()
    )


def attach_report(module: ModuleOp, report: Report) -> None:
    module.attributes[REPORT_ATTRIBUTE] = RecordAttr.of(to_json(report))


def report_as_metadata(module: ModuleOp, nodes: Iterable[bytes]) -> dict[str, str]:
    """Encodes the report for export. Other tools' edits keep metadata, so it names `nodes`."""
    report = Report.of(module)
    if report is None or not report.method:
        return {}
    return {REPORT_ATTRIBUTE: json.dumps({_checksum(nodes): to_json(report)})}


def adopt_report(module: ModuleOp, metadata: Mapping[str, str], nodes: Iterable[bytes]) -> None:
    """A report that is damaged, or is about other nodes, is no reason to refuse the model."""
    with suppress(KeyError, TypeError, ValueError, RecursionError, ModelError):
        plain = json.loads(metadata[REPORT_ATTRIBUTE])[_checksum(nodes)]
        attach_report(module, Report.parse(plain))


def _checksum(nodes: Iterable[bytes]) -> str:
    return f"{zlib.crc32(b''.join(nodes)):08x}"
