"""Dataclasses come back from JSON as they were, under the keys that stored files have."""

import json
from pathlib import Path

import pytest

from nnopt.abi import Manifest
from nnopt.artifacts.artifact import Build
from nnopt.runtime.container import Container
from nnopt.support.serialization import from_json, to_json

RELEASED = Path(__file__).parents[2] / "fixtures" / "nnx1" / "net.nnx"


@pytest.mark.parametrize(("section", "kind"), [("manifest", Manifest), ("build", Build)])
def test_what_earlier_releases_stored_is_written_again(section, kind):
    with RELEASED.open("rb") as file:
        stored = json.loads(Container(file).read(section))
    value = from_json(kind, stored)
    written = json.loads(json.dumps(to_json(value)))
    assert from_json(kind, written) == value
    for key in stored.keys() - {"kind", "weight_offsets"}:
        assert written[key] == stored[key]


def test_a_missing_key_is_an_error():
    with pytest.raises(TypeError, match="inputs"):
        from_json(Manifest, {})
