"""`.pt2` files, and the compile cache from one process to the next."""

import json
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import nnopt
from nnopt.cli.main import main


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(4, 3), torch.tensor([1.0, -2, 3])

    def forward(self, x):
        y = self.layer(x) * self.scale
        return {"y": y if x.shape[0] % 2 == 0 else -y}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    net, path = Net().requires_grad_(False), tmp_path_factory.mktemp("pt2") / "net.pt2"
    program = torch.export.export(net, (torch.ones(4, 4),), dynamic_shapes=({0: Dim.AUTO},))
    torch.export.save(program, path)
    return net, path


def test_a_file_is_called_like_its_module(saved):
    net, path = saved
    model, x = nnopt.compile(path), torch.randn(6, 4)
    assert_close(model(x), net(x))
    with pytest.raises(nnopt.InputError, match=r"where \(x.size\(\)\[0\] % 2\) == 0"):
        model(x[:5])
    with pytest.raises(nnopt.UsageError, match="the model itself"):
        model.save(path)


def test_a_file_is_a_model_for_the_commands(saved, tmp_path, capsys):
    net, path = saved
    assert main(["build", str(path), "-o", str(tmp_path / "net.nnx")]) == 0
    model, x = nnopt.load_compiled(tmp_path / "net.nnx"), torch.randn(2, 4)
    assert_close(model(x.numpy()), net(x)["y"].numpy())
    with pytest.raises(nnopt.InputError, match="exported only for"):
        model(np.ones((3, 4), np.float32))
    assert main(["verify", str(path), "--dim", "x_0=2"]) == 0
    assert main([str(path)]) == 0
    assert "nn.matmul" in capsys.readouterr().out


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def edited(path, folder, changes):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(folder / "edited.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, changes.get(name.partition("/")[2], bytes)(old.read(name)))
    return folder / "edited.pt2"


def test_pickles_are_never_opened(saved, tmp_path):
    net, path = saved
    marker, x = tmp_path / "marker", torch.randn(2, 4)

    def pickled(data):
        return pickle.dumps(Touch(marker))

    model = nnopt.compile(edited(path, tmp_path, {"data/sample_inputs/model.pt": pickled}))
    assert_close(model(x), net(x))
    changes = {
        "data/weights/weight_0": pickled,
        "data/weights/model_weights_config.json": lambda data: data.replace(
            b'"use_pickle": false', b'"use_pickle": true'
        ),
    }
    with pytest.raises(nnopt.UnsupportedError, match="unpickling can run any code"):
        nnopt.compile(edited(path, tmp_path, changes))
    assert not marker.exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Symbol(", "CODE or Symbol(", "not an expression of sizes"),
        ("torch.ops.aten.mul.Tensor", "torch.load", "not an operator on tensors"),
        ('"name": "x"', '"name": "x=CODE"', "not a valid name"),
        ('"graph_module"', '"graph"', "is damaged"),
    ],
)
def test_code_in_the_graph_is_refused(saved, tmp_path, old, new, message):
    new = new.replace("CODE", f"open('{tmp_path / 'marker'}', 'w')")
    changes = {"models/model.json": lambda data: data.replace(old.encode(), new.encode())}
    with pytest.raises(nnopt.ModelError, match=message):
        nnopt.compile(edited(saved[1], tmp_path, changes))
    assert not (tmp_path / "marker").exists()


def test_code_cannot_hide_behind_the_name_of_a_field(saved, tmp_path):
    def renamed(data):
        code = f"open('{tmp_path / 'marker'}', 'w') or Symbol("
        return data.replace(b'"x"', b'"as_string"').replace(b"Symbol(", code.encode(), 1)

    with pytest.raises(nnopt.ModelError, match="not an expression of sizes"):
        nnopt.compile(edited(saved[1], tmp_path, {"models/model.json": renamed}))
    assert not (tmp_path / "marker").exists()


def test_a_guard_is_never_evaluated(saved, tmp_path):
    def with_guard(data):
        guard = f"open('{tmp_path / 'marker'}', 'w')"
        return json.dumps({**json.loads(data), "guards_code": [guard]})

    with pytest.warns(UserWarning, match="cannot check that open"):
        nnopt.compile(edited(saved[1], tmp_path, {"models/model.json": with_guard}))
    assert not (tmp_path / "marker").exists()


def test_a_truncated_file_is_reported(saved, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(saved[1].read_bytes()[:900])
    with pytest.raises(nnopt.ModelError, match=r"cut\.pt2 is damaged"):
        nnopt.compile(tmp_path / "cut.pt2")


PROGRAM = """
import sys, torch
torch.manual_seed(int(sys.argv[1]))
net, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Softmax(1)), torch.randn(2, 4)
torch.testing.assert_close(torch.compile(net, backend="nnopt")(x), net(x))
import nnopt
torch.testing.assert_close(nnopt.compile(net, example_inputs=(x,))(x), net(x))
print(*(name for name in ("onnxscript", "xdsl") if name in sys.modules))
"""


def test_a_second_process_neither_exports_nor_compiles(tmp_path):
    def loaded(seed):
        environment = {**os.environ, "NNOPT_CACHE_DIR": str(tmp_path), "NNOPT_CACHE_SIZE": ""}
        command = [sys.executable, "-c", PROGRAM, str(seed)]
        return subprocess.check_output(command, env=environment, text=True).split()

    assert loaded(0) == ["onnxscript", "xdsl"]
    assert loaded(0) == []
    assert loaded(1) == ["xdsl"]


def test_importing_nnopt_does_not_import_pytorch():
    program = "import sys, nnopt; nnopt.compile; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
