"""The attribute of a module that says which inputs and outputs stand for strings and for maps."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from nnopt.abi import TensorSpec
from nnopt.abi.labels import Labels
from nnopt.dialects.dtypes import I64
from nnopt.dialects.records import RecordAttr
from nnopt.errors import ModelError
from nnopt.support.serialization import from_json, to_json

LABELS_ATTRIBUTE = "nn.labels"


def declare_labels(module: ModuleOp, labels: Labels) -> None:
    """These take the place of any that the module had."""
    module.attributes.pop(LABELS_ATTRIBUTE, None)
    if labels:
        module.attributes[LABELS_ATTRIBUTE] = RecordAttr.of(to_json(labels))


def declared_labels(module: ModuleOp) -> Labels:
    record = module.attributes.get(LABELS_ATTRIBUTE, RecordAttr.of({}))
    try:
        labels = from_json(Labels, record.value if isinstance(record, RecordAttr) else None)
        texts = (*labels.vocabulary, *labels.string_inputs, *labels.string_outputs)
        keys = (key for zipped in labels.maps for key in (zipped.output, *zipped.keys))
        if all(isinstance(x, str) for x in texts) and all(isinstance(x, int | str) for x in keys):
            return labels
    except TypeError:
        pass
    raise ModelError(f"the module's attribute {LABELS_ATTRIBUTE} is damaged")


def labels_for(module: ModuleOp, outputs: Iterable[TensorSpec]) -> Labels:
    """Return the labels of the outputs that a module still has, which must suit them."""
    labels, specs = declared_labels(module), {spec.name: spec for spec in outputs}
    strings = tuple(name for name in labels.string_outputs if name in specs)
    maps = tuple(zipped for zipped in labels.maps if zipped.output in specs)
    misfits = [name for name in strings if specs[name].dtype != I64]
    misfits += [x.output for x in maps if specs[x.output].shape[1:] != (len(x.keys),)]
    if misfits:
        raise ModelError(f"output '{misfits[0]}' does not suit the attribute {LABELS_ATTRIBUTE}")
    return replace(labels, string_outputs=strings, maps=maps)
