"""Records which inputs a model leaves unread, so that any placeholder will do for them.

The IR cannot tell this, since reading a tensor's shape leaves only a symbol that other inputs
share. So the importer states it, in an attribute of the module that lasts through every stage.
"""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import Unread
from nnopt.dialects.records import RecordAttr
from nnopt.errors import ModelError

UNREAD_ATTRIBUTE = "nn.unread"


def declare_unread(module: ModuleOp, inputs: Mapping[str, Unread]) -> None:
    if inputs:
        module.attributes[UNREAD_ATTRIBUTE] = RecordAttr.of(
            [{"input": name, "flag": x.flag, "value": int(x.value)} for name, x in inputs.items()]
        )


def unread_inputs(module: ModuleOp) -> dict[str, Unread]:
    record = module.attributes.get(UNREAD_ATTRIBUTE)
    try:
        entries = record.value if isinstance(record, RecordAttr) else ()
        return {str(x["input"]): Unread(str(x["flag"]), bool(x["value"])) for x in entries}
    except (KeyError, TypeError) as error:
        raise ModelError(f"the module's attribute {UNREAD_ATTRIBUTE} is damaged") from error
