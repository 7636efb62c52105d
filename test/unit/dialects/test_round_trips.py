"""Every op has a lit test. Those of the verifiers are in `test/filecheck/dialects/invalid/`."""

import re

from ir_text import FILECHECK

from nnopt.dialects.loop import LOOP
from nnopt.dialects.nn import NN


def test_every_op_has_a_round_trip_test():
    text = "".join(path.read_text() for path in (FILECHECK / "dialects").rglob("*.mlir"))
    checked = {name for line in re.findall("// CHECK.*", text) for name in line.split()}
    assert {op.name for dialect in (NN, LOOP) for op in dialect.operations} - checked == set()
