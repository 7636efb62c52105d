"""A file in upstream's dialects as a MODEL: its signature, the commands, and its errors."""

import json
import pickle
import random
import re

import numpy as np
import onnx
import pytest
from gpu_target import gpu_target
from linalg_cases import CASES, M, function, generic, t
from oracles import read_npz, run_onnxruntime

import nnopt
from nnopt.dialects import formula, nn
from nnopt.dialects.dtypes import BY_NAME
from nnopt.errors import InputError, ModelError, UnsupportedError, UsageError

LAYER = """#map = affine_map<(d0, d1) -> (d0, d1)>
module attributes {vendor.note = #vendor.odd<"}" -> (a)>} {
  ml_program.global private mutable @seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @forward(%x: tensor<?x4xf32> {nn.name = "x"}, %skip: tensor<?x2xf32>)
      -> (tensor<?x2xf32> {nn.name = "y"}, tensor<?x2xf32>) {
    %w = arith.constant dense<[[1.0, -1.0], [2.0, 0.5], [0.0, 3.0], [-2.0, 1.0]]> : tensor<4x2xf32>
    %0 = linalg.matmul ins(%x, %w : tensor<?x4xf32>, tensor<4x2xf32>)
        outs(%skip : tensor<?x2xf32>) -> tensor<?x2xf32> loc(#dense)
    %1 = math.tanh %0 : tensor<?x2xf32>  // A comment.
    return %1, %0 : tensor<?x2xf32>, tensor<?x2xf32>
  }
}
#dense = loc("dense \\C3\\A9"("model.py":3:1))
"""
WEIGHTS = np.float32([[1, -1], [2, 0.5], [0, 3], [-2, 1]])
X, SKIP = (np.random.default_rng(0).standard_normal((3, n), np.float32) for n in (4, 2))
FEEDS, Y = {"x": X, "input1": SKIP}, np.tanh(X @ WEIGHTS + SKIP)


@pytest.fixture
def write(tmp_path):
    def written(text, encoding="utf-8"):
        (path := tmp_path / "model.mlir").write_text(text, encoding)
        return path

    return written


def test_sizes_that_must_be_equal_share_a_symbol(write):
    model = nnopt.compile(write(LAYER))
    assert [x.name for x in (*model.inputs, *model.outputs)] == ["x", "input1", "y", "output1"]
    assert len({x.shape[0] for x in (*model.inputs, *model.outputs)}) == 1
    np.testing.assert_allclose(model.run(FEEDS)["y"], Y, 1e-5)
    with pytest.raises(InputError):
        model(X, SKIP[:2])


def test_shapes_and_outputs_can_be_chosen(write):
    model = nnopt.compile(write(LAYER), shapes={"x": (3, 4)}, outputs=["y"])
    assert [x.shape for x in (*model.inputs, *model.outputs)] == [(3, 4), (3, 2), (3, 2)]
    np.testing.assert_allclose(model(X, SKIP), Y, 1e-5)


def test_an_output_can_be_state(write):
    stream = nnopt.compile(write(LAYER), shapes={"x": (3, 4)}, state={"output1": "input1"}).stream()
    stream(X)
    np.testing.assert_allclose(stream(X), np.tanh(2 * X @ WEIGHTS), 1e-5)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_a_file_from_windows(write, encoding):
    path = write(LAYER.replace("\n", "\r\n"), encoding)
    np.testing.assert_allclose(nnopt.evaluate(path, FEEDS)["y"], Y, 1e-5)


def test_scalars_are_tensors_of_rank_0(write):
    text = """func.func @main(%a: f32, %n: index) -> (f32, tensor<?xf32>) {
      %b = arith.mulf %a, %a : f32
      %c = tensor.splat %b[%n] : tensor<?xf32>
      return %b, %c : f32, tensor<?xf32>
    }"""
    square, row = nnopt.compile(write(text))(np.float32(3), np.int64(2))
    assert (square.tolist(), row.tolist()) == (9, [9, 9])


def test_the_commands(cli, write):
    path = write(LAYER)
    np.savez("in.npz", **FEEDS)
    cli("run", path, "-i", "in.npz", "-o", "out.npz")
    np.testing.assert_allclose(read_npz("out.npz")["y"], Y, 1e-5)
    cli("verify", path, "-i", "in.npz")
    assert "dense é" in json.dumps(
        json.loads(cli("inspect", path, "--json").out), ensure_ascii=False
    )
    cli(path, "-o", "layer.onnx")
    np.testing.assert_allclose(run_onnxruntime(onnx.load("layer.onnx"), FEEDS)["y"], Y, 1e-5)


def test_a_formula_that_stays_generic_goes_everywhere(cli, write):
    path, rng = write(CASES["distances"][0]), np.random.default_rng(0)
    a, b, c = (rng.standard_normal(shape, np.float32) for shape in ((3, 5), (4, 5), (3, 4)))
    expected = abs(a[:, None] - b).sum(2) + c
    cli(path, "-O2", "-o", "stored.mlir")
    assert "nn.generic" in (path.parent / "stored.mlir").read_text()
    cli(path, "--emit", "linalg", "-o", "again.mlir")
    cli("build", path, "-o", "built.nnx")
    cli("verify", path)
    assert "generic" in cli("inspect", path).out
    assert ".entry" in cli(path, "-O2", "--emit", "ptx").out
    models = [nnopt.compile(name) for name in ("stored.mlir", "again.mlir", "built.nnx")]
    models += [pickle.loads(pickle.dumps(models[0])), nnopt.compile(path, target=gpu_target())]
    for model in models:
        np.testing.assert_allclose(model(a, b, c), expected, 1e-5)


def test_fixing_a_size_reaches_into_a_formula(cli, write):
    cli(write(CASES["pooling_nwc_min"][0].replace("<1x", "<?x")), "-o", "stored.mlir")
    x, start = np.arange(42, dtype="f4").reshape(2, 7, 3) % 11, np.full((2, 5, 3), 4, "f4")
    model = nnopt.compile("stored.mlir", shapes={"input0": (2, 7, 3)})
    expected = np.minimum.reduce([x[:, :5], x[:, 1:6], x[:, 2:], start])
    np.testing.assert_array_equal(model(x, np.zeros(3, "f4"), start), expected)


def test_a_function_is_chosen_by_signature(write):
    texts = [
        function([M], [M], f"%r0 = math.{x} %a : {M}").replace("main", x) for x in ("sin", "cos")
    ]
    path = write("".join(texts))
    with pytest.raises(UsageError, match="'sin', 'cos'; choose one with --signature"):
        nnopt.load(path)
    np.testing.assert_allclose(nnopt.compile(path, signature="cos")(X), np.cos(X), 1e-5)


def test_checks_stop_a_run(write):
    body = """%limit = arith.constant 10 : i32
    %ok = arith.cmpi slt, %e0, %limit : i32
    cf.assert %ok, "too large"
    %i = arith.index_cast %e0 : i32 to index
    %x = tensor.extract %b[%i] : tensor<2xf32>
    linalg.yield %x : f32"""
    lookup = generic("i", "ii", {"%a": t("2", "i32")}, {"%b": t("2")}, body)
    model = nnopt.compile(write(function([t("2", "i32"), t("2")], [t("2")], lookup)))
    table = np.float32([5, 6])
    assert model(np.int32([1, 0]), table).tolist() == [6, 5]
    for position, message in ((12, "too large"), (2, "out of range")):
        with pytest.raises(InputError, match=message):
            model(np.int32([0, position]), table)


def test_a_loop_that_fills_rows_does_not_carry_them(write):
    (loop,) = (x for x in nnopt.load(write(CASES["control_flow"][0])).walk() if x.name == "nn.for")
    assert (len(loop.operands), len(loop.results)) == (1, 2)


def test_an_argmax_needs_no_size_from_data(write):
    """A C library has no heap, so it refuses any such size."""
    assert "nn.bind" not in {op.name for op in nnopt.load(write(CASES["argmax"][0])).walk()}


def test_a_long_body(write):
    steps = "".join(f"%e{n + 1} = math.sin %e{n} : f32\n" for n in range(1, 1500))
    chain = generic("i, j", ["i, j"] * 2, {"%a": M}, {"%b": M}, f"{steps}linalg.yield %e1500 : f32")
    expected = X.astype(np.float64)
    for _ in range(1499):
        expected = np.sin(expected)
    got = nnopt.evaluate(write(function([M, M], [M], chain)), {"input0": X, "input1": X})
    np.testing.assert_allclose(got["output0"], expected, 1e-4)


def test_a_long_chain_of_additions_is_a_reduction_or_is_refused_as_too_long(write):
    def total(count):
        steps = "".join(f"%e{n + 2} = arith.addf %e{n + 1}, %e0 : f32\n" for n in range(count))
        body = f"{steps}linalg.yield %e{count + 1} : f32"
        op = generic("i, K", ["i, K", "i"], {"%a": M}, {"%b": t("3")}, body)
        return nnopt.load(write(function([M, t("3")], [t("3")], op)))

    module = total(50)
    assert "nn.reduce" in {op.name for op in module.walk()}
    got = nnopt.evaluate(module, {"input0": X, "input1": X[:, 0]})
    np.testing.assert_allclose(got["output0"], X[:, 0] + 50 * X.sum(1), 1e-4)
    with pytest.raises(UnsupportedError, match=r"model\.mlir:2: .*too long a chain"):
        total(2000)


@pytest.mark.parametrize(("element", "add"), [("f32", "addf"), ("i32", "addi")])
def test_readers_of_a_chain_of_scalars_do_not_each_repeat_it(write, monkeypatch, element, add):
    kind, count, lengths = t("1", element), 60, []
    steps = "".join(
        f"%s{n + 1} = arith.{add} %s{n}, %s0 : {element}\n%r{n} = tensor.splat %s{n + 1} : {kind}\n"
        for n in range(count)
    )
    path = write(function([element], [kind] * count, steps).replace("%a:", "%s0:"))
    computing = nn.GenericOp.computing

    def measured(axes, root):
        lengths.append(len([*formula.nodes(root)]))
        return computing(axes, root)

    monkeypatch.setattr(nn.GenericOp, "computing", measured)
    got = nnopt.evaluate(path, {"input0": np.array(3, BY_NAME[element])})
    assert [x.item() for x in got.values()] == [3 * (n + 2) for n in range(count)]
    assert max(lengths) < count / 2


REFUSED = {
    f"%r0 = arith.constant sparse<[[0, 1]], [2.0]> : {M}": "a sparse constant is not supported",
    f"%r0 = tosa.abs %a : ({M}) -> {M}\n%b = other.op %a {{\n}}": (
        r":2: tosa.abs is not supported, nor is other.op \(line 3\); .*tosa-to-linalg"
    ),
    f'%r0 = "stablehlo.abs"(%a) : ({M}) -> {M}': ":2: stablehlo.abs .*legalize-to-linalg",
    "%r0 = tensor.empty() : memref<3x4xf32>": r":2:\d+: the type memref .*before bufferization",
    '%r0 = "torch.none"() : () -> !torch.vtensor<[3],f32>': "!torch.vtensor .*linalg-on-tensors",
    "%r0 = tensor.empty() : tensor<*xf32>": "unknown rank",
    "%r0 = tensor.empty() : tensor<3xcomplex<f32>>": "the type complex",
    "%r0 = tensor.empty() : tensor<3xf32, #sparse>": "with an encoding",
    f"%r0 = arith.constant dense_resource<__elided__> : {M}": ":2: .*does not hold the weights",
    f'%r0 = arith.constant dense<"0x000000"> : {M}': "has 3 bytes, but its type needs 48",
    f'%r0 = arith.constant dense<"0x0Z"> : {M}': "hexadecimal string is damaged",
    f"%r0 = arith.constant dense<[1.0, 2.0]> : {M}": "has 2 elements, not 12",
    f"%r0 = math.exp %missing : {M}": ":2: .*%missing is not defined",
    f"%r0 = func.call @main(%a) : ({M}) -> {M}": "a function calls itself",
    f"%r0 = func.call @absent(%a) : ({M}) -> {M}": "does not define the function @absent",
    f"%r0 = tensor.cast %a : {M} to {t('3x5')}": r"f32\[3, 4\] cannot have the type f32\[3, 5\]",
    f"%r0 = linalg.matmul ins(%a, %a : {M}, {M}) outs(%a : {M}) -> {M}": "the sizes 4 and 3",
    "%r0 = arith.negf %a : f32\n^next:": "several blocks .*--lift-cf-to-scf",
    generic("i, j", ["i + 1, j", "i, j"], {"%a": M}, {"%a": M}, "linalg.yield %e0 : f32"): (
        r"an index reaches outside the shape \[3, 4\]"
    ),
    generic("i, j", ["i, j", "i, i"], {"%a": M}, {"%a": M}, "linalg.yield %e0 : f32"): "loop d0",
}


@pytest.mark.parametrize("body", REFUSED, ids=range(len(REFUSED)))
def test_an_error_names_the_place_and_the_cause(write, body):
    with pytest.raises(ModelError, match=r"model\.mlir:\d+:") as error:
        nnopt.load(write(function([M], [M], body)))
    assert re.search(REFUSED[body], str(error.value)), error.value


def test_an_op_on_tensors_inside_a_body_is_refused(write):
    body = f"%t = tensor.empty() : {M}\nlinalg.yield %e0 : f32"
    text = function([M], [M], generic("i, j", ["i, j"] * 2, {"%a": M}, {"%a": M}, body))
    with pytest.raises(UnsupportedError, match=r"tensor\.empty on line 4: .* inside a structured"):
        nnopt.load(write(text))


@pytest.mark.parametrize("count", [150, pytest.param(4000, marks=pytest.mark.slow)])
def test_a_damaged_file_gives_a_message(write, count):
    rng, texts, refused = random.Random(0), [LAYER, *(text for text, _ in CASES.values())], 0
    for _ in range(count):
        tokens = re.findall(r"\s+|\w+|.", rng.choice([x for x in texts if len(x) < 4000]))
        at = rng.randrange(len(tokens))
        tokens[at : at + rng.choice([1, 1, 2, 10**6])] = rng.choices(tokens, k=rng.randrange(2))
        try:
            nnopt.load(write("".join(tokens)))
        except nnopt.Error:
            refused += 1
    assert refused > count // 2
