"""Converters are imported on demand, which is sound only while each operator has one module."""

from processes import run_python

SCRIPT = """
import sys
from nnopt.importers.onnx import registry

class Watched(dict):
    def setdefault(self, op_type, default):
        frame = sys._getframe()
        while frame.f_code.co_name != "<module>":
            frame = frame.f_back
        module = frame.f_globals["__name__"]
        assert homes.setdefault(op_type, module) == module, op_type
        return super().setdefault(op_type, default)

homes, registry.CONVERTERS.versions = {}, Watched()
registry.load_standard_converter("Relu")
assert "Relu" in homes and "LSTM" not in homes
registry.load_standard_converter("LSTM")
assert "LSTM" in homes
registry.load_converters()
assert max(map(max, registry.CONVERTERS.former.values())) <= registry.FIRST_MODERN_OPSET
"""


def test_each_operator_has_one_module():
    done = run_python("-c", SCRIPT)
    assert done.returncode == 0, done.stderr


INTERRUPTED = """
import contextlib
from nnopt.importers.onnx import registry

class Interrupting(dict):
    def __setitem__(self, opset, converter):
        if len(self) == 1 and not interrupts:
            interrupts.append(opset)
            raise KeyboardInterrupt
        super().__setitem__(opset, converter)

interrupts = []
versions = registry.CONVERTERS.versions["Clip"] = Interrupting()
with contextlib.suppress(KeyboardInterrupt):
    registry.load_converters()
registry.load_standard_converter("Clip")
assert interrupts and interrupts[0] in versions
"""


def test_ctrl_c_leaves_no_operator_with_only_some_of_its_versions():
    done = run_python("-c", INTERRUPTED)
    assert done.returncode == 0, done.stderr
