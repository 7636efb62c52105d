"""`nnopt.testing`, and `verify` on the passes of a plugin."""

import json
import shlex
import sys
from dataclasses import dataclass

import pytest
from onnx_graph import Graph, small_cnn
from xdsl.passes import ModulePass

import nnopt
from nnopt.dialects import nn
from nnopt.dialects.nn.builder import Tensor, maximum
from nnopt.dialects.stages import Stage
from nnopt.support import plugins
from nnopt.testing import assert_preserves
from nnopt.transforms.rewriting import rewrite


@rewrite
def relu_as_max(op: nn.ReluOp):
    return maximum(Tensor(op.input), 0)


@rewrite
def relu_as_abs(op: nn.ReluOp):
    return abs(Tensor(op.input))


@dataclass(frozen=True)
class Nothing(ModulePass):
    name = "nothing"

    def apply(self, ctx, op):
        pass


@pytest.mark.parametrize("passes", ["fold", relu_as_max, ["fold,fuse", "schedule"]])
def test_right_passes(passes):
    assert_preserves(passes, small_cnn().model(), must_change=True)


def test_the_result_is_the_module_after_the_pass():
    module = assert_preserves(relu_as_max, small_cnn().model())
    assert "nn.max " in str(module) and "nn.relu" not in str(module)


def test_a_wrong_rewrite_is_shown_on_the_ops_concerned():
    with pytest.raises(AssertionError) as failure:
        assert_preserves(["fold", relu_as_abs], small_cnn().model())
    head, before, after = str(failure.value).replace("They become", "These ops").split("These ops")
    assert f"'{relu_as_abs.name}' changes" in head and "'y' is wrong in" in head and "'act'" in head
    assert "nn.relu" in before and "nn.conv" not in before and "nn.abs" in after


@pytest.mark.parametrize("given", [Nothing, Nothing()])
def test_a_pass_that_changes_nothing(given):
    assert_preserves(given, small_cnn().model())
    with pytest.raises(AssertionError, match="'nothing' changed nothing"):
        assert_preserves(given, small_cnn().model(), must_change=True)


PLUGIN = """
from dataclasses import dataclass
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from nnopt.dialects import nn

@dataclass(frozen=True)
class Careless(ModulePass):
    name = "careless"

    def apply(self, ctx, module):
        for op in list(module.walk()):
            if isinstance(op, nn.SubOp):
                Rewriter.replace_op(op, nn.SubOp.of(op.rhs, op.lhs))
            elif op.name == "loop.compute" and op.function.data == "sub":
                op.operands = op.operands[::-1]
"""


@pytest.mark.parametrize(
    ("passes", "stage"),
    [("fold,careless,fuse", "graph pass"), ("fuse,nn-to-loop,careless,schedule", "loop pass")],
)
def test_a_plain_xdsl_pass_in_a_plugin(cli, tmp_path, monkeypatch, passes, stage):
    def run(*arguments):
        monkeypatch.setattr(plugins, "_registry", plugins.Registry())
        monkeypatch.setattr(sys, "path", [*sys.path])
        return json.loads(cli(*arguments, "--json", status=1).out)

    g = Graph()
    x = g.input("x", g.normal(4, 8))
    gap = g.op("Sub", g.op("Softmax", x), x, name="gap")
    g.output("y", "MatMul", gap, g.normal(8, 8))
    g.save(tmp_path / "model.onnx")
    (tmp_path / "plugin.py").write_text(PLUGIN)
    result = run("verify", "model.onnx", "--plugin", "plugin.py", "-p", passes)
    assert (result["pass"], result["stage"]) == ("careless", stage) and "gap" in result["nodes"]
    assert result["kernel"]["position"] == 0
    assert run(*shlex.split(result["reproducer"]["command"])[1:])["pass"] == "careless"


def test_a_plain_pass_runs_on_a_module_that_is_past_nn():
    seen = []

    class Look(ModulePass):
        name = "look"

        def apply(self, ctx, module):
            seen.append(Stage.of(module))

    module = nnopt.load(small_cnn().model())
    nnopt.optimize(module, [Look, "nn-to-loop", Look])
    nnopt.optimize(module, [Look])
    assert seen == [Stage.NN, Stage.LOOP, Stage.LOOP]
