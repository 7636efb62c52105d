"""The tutorial and the reference say what the code does."""

import dataclasses
import inspect
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_graph import Graph
from oracles import assert_same, run_onnxruntime
from toolchains import require_tools

import nnopt
from nnopt import extend, testing
from nnopt.extend import nn
from nnopt.options import choose_target

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples"
TUTORIAL, REFERENCE = ((ROOT / "docs" / x).read_text() for x in ("extending.md", "plugin-api.md"))


def blocks(language, page=TUTORIAL):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The plugins, and the `model.onnx` that the tutorial speaks of."""
    shutil.copytree(EXAMPLES / "plugin", tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["Output"])
    monkeypatch.chdir(tmp_path)
    g = Graph()
    x = g.input("x", g.normal(6, 8))
    hidden = g.op("Add", *(g.op("MatMul", x, g.normal(8, 8)) for _ in range(2)))
    swish = g.op("Mul", hidden, g.op("Sigmoid", hidden))
    g.output("y", "Relu", g.op("MatMul", swish, g.normal(8, 20), name="classifier"))
    g.save(tmp_path / "model.onnx")
    return tmp_path


def test_each_block_of_code_is_part_of_an_example_or_runs(folder):
    texts = [x.read_text() for kind in ("py", "mlir") for x in EXAMPLES.rglob(f"*.{kind}")]
    shown = blocks("python") + blocks("mlir")
    (own,) = [block for block in shown if not any(block in text for text in texts)]
    assert len(shown) > 10 and "assert_preserves" in own
    exec(own, {})
    (op,) = blocks("python", REFERENCE)
    assert "class UnitRowsOp" in op  # test_tutorial.py runs it.


@pytest.mark.parametrize("command", "".join(blocks("sh")).splitlines())
def test_each_command_runs(cli, folder, command):
    if "rv32" in command:
        require_tools("riscv32")
    program, *arguments = shlex.split(command)
    assert program == "nnopt"
    assert "later stage" not in cli(*arguments).err  # Then a pass in the list did not run.


def test_the_reference_has_every_public_name_and_no_other():
    spans = re.findall(r"`([^`\n]+)`", re.sub(r"```.*?```", "", REFERENCE, flags=re.DOTALL))
    leading = {m[1] for span in spans if (m := re.match(r"(?:@|with )?(\w+)", span))}
    public = {*extend.__all__, *testing.__all__}
    assert public <= leading
    called = {m[1] for span in spans if (m := re.match(r"(?:@|with )?(\w+)\(", span))}
    methods = {"transform", "choose", "schedule", "schedule_for_gpu", "apply", "of", "lanes"}
    assert called - public <= methods | {"loops", "walk", "element", "where", "isinstance", "abs"}
    assert {name for name in vars(extend) if name[0] != "_"} - public <= {
        name for name, value in vars(extend).items() if inspect.ismodule(value)
    }


@pytest.mark.parametrize(
    ("prefix", "owners"),
    [
        ("nn", [nn]),
        ("loop", [extend.loop]),
        ("index", [extend.index]),
        ("graph", [nn.Graph]),
        ("op", [nn.MatmulOp]),
        ("tensor|x", [extend.Tensor]),
        ("state", [extend.ScheduleState]),
        ("plan", [extend.CpuPlan, extend.GpuPlan]),
    ],
)
def test_the_members_in_the_reference_exist(prefix, owners):
    known = {"layer_norm", "bind"}  # Ops by their names in the IR.
    for owner in owners:
        fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
        known |= {*dir(owner), *(x.name for x in fields)}
    shown = set(re.findall(rf"`(?:{prefix})\.(\w+)", REFERENCE))
    assert shown and shown <= known


def test_the_table_of_ops_names_their_operands_and_parameters():
    rows = re.findall(r"^\| (`nn\..*?) \|(.*?)\|(.*?)\|$", REFERENCE, re.MULTILINE)
    assert len(rows) > 10
    for classes, operands, parameters in rows:
        for name in set(re.findall(r"nn\.(\w+)", classes)) - {"UnaryOp", "BinaryOp"}:
            definition = getattr(nn, name).get_irdl_definition()
            assert re.findall(r"\w+", operands) == [x for x, _ in definition.operands]
            assert set(re.findall(r"\w+", parameters)) <= definition.properties.keys()
            required = {
                x for x, kind in definition.properties.items() if kind.default_value is None
            }
            assert set(re.findall(r"`(\w+)`", parameters)) == required - {"value"}, name


@pytest.mark.parametrize("dtype", ["float64", np.float64, np.dtype("float64")])
def test_lanes_takes_any_spelling_of_a_type(dtype):
    assert choose_target("x86-64-v3", None).machine.lanes(dtype) == 4


def test_the_lit_suite_runs_outside_the_repository(folder):
    lit = Path(sys.executable).with_name("lit")
    done = subprocess.run([lit, "--verbose", "tests"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("PASS: ") == len([*folder.glob("tests/*.mlir")]) > 0


def test_a_lit_test_may_call_filecheck_by_llvms_name(folder):
    for name, word in (("right", "one"), ("wrong", "two")):
        Path(f"tests/{name}.mlir").write_text(
            f"// RUN: echo one | FileCheck %s\n// CHECK: {word}\n"
        )
    command = [Path(sys.executable).with_name("lit"), "-a", "tests/right.mlir", "tests/wrong.mlir"]
    shown = subprocess.run(command, capture_output=True, text=True).stdout
    assert "PASS: tests :: right.mlir" in shown and "FAIL: tests :: wrong.mlir" in shown


def test_the_model_from_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = runpy.run_path(str(EXAMPLES / "build_model.py"))

    def expected(x):
        value, gate = np.split(x @ made["weights"], 2, -1)
        hidden = value / (1 + np.exp(-gate))
        return {"mean": hidden.mean(1), "last": hidden[:, -1]}

    assert_same(made["outputs"], expected(made["inputs"]["x"]))
    other = {"x": Graph().normal(3, 9, 16)}
    assert_same(nnopt.compile("gated.mlir").run(other), expected(other["x"]))
    assert_same(run_onnxruntime("gated.onnx", other), expected(other["x"]))
    report = nnopt.inspect(made["module"], dims={"batch": 1, "length": 4})
    assert {"project", "gate"} <= {node["name"] for node in report["nodes"]}
