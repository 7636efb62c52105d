"""Each kind of op, in each form that mlir-opt prints, against upstream's own runner."""

import numpy as np
import pytest
from linalg_cases import CASES, function, generic, t
from oracles import assert_same
from upstream import mlir_opt
from upstream_runner import random_inputs, run_upstream

import nnopt

FORMS = (
    ["--mlir-print-debuginfo"],
    ["--mlir-print-op-generic", "--mlir-print-debuginfo"],
)
REWRITTEN = (
    ["--linalg-generalize-named-ops", "--linalg-fuse-elementwise-ops"],
    ["--linalg-generalize-named-ops", "--linalg-fold-unit-extent-dims", "--canonicalize"],
)


def numbered(stem, arrays):
    return {f"{stem}{number}": array for number, array in enumerate(arrays)}


def expectation(text):
    arrays = random_inputs(text)
    return numbered("input", arrays), numbered("output", run_upstream(text, arrays))


@pytest.mark.parametrize("name", CASES)
def test_an_op_gives_upstreams_values_and_is_raised(name, tmp_path):
    (text, raised), path = CASES[name], tmp_path / "model.mlir"
    inputs, expected = expectation(text)
    for form in FORMS:
        path.write_text(mlir_opt(text, *form))
        module = nnopt.load(path)
        assert_same(nnopt.evaluate(module, inputs), expected)
        found = {op.name.removeprefix("nn.") for op in module.walk()}
        assert found.issuperset(raised)
        assert (
            not raised
            or ("generic" in found) == ("generic" in raised)
            or "for" in raised
            or "gather" in raised
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_an_op_compiles_after_upstreams_rewrites(name, tmp_path):
    text, path = CASES[name][0], tmp_path / "model.mlir"
    inputs, expected = expectation(text)
    for passes in ([], *REWRITTEN):
        path.write_text(mlir_opt(text, *passes))
        assert_same(nnopt.compile(path).run(inputs), expected)


def imported(tmp_path, text):
    (path := tmp_path / "model.mlir").write_text(text)
    return nnopt.compile(path)


def test_softmax(tmp_path):
    text = """func.func @main(%x: tensor<3x5x2xf32>) -> tensor<3x5x2xf32> {
      %y = linalg.softmax dimension(1) ins(%x : tensor<3x5x2xf32>) outs(%x : tensor<3x5x2xf32>)
        -> tensor<3x5x2xf32>
      return %y : tensor<3x5x2xf32>
    }"""
    (x,) = random_inputs(text)
    expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    np.testing.assert_allclose(imported(tmp_path, text)(x), expected, 1e-5)


@pytest.mark.parametrize("element", ["f32", "f64"])
def test_logarithms_and_roots_are_exact_at_powers(element, tmp_path):
    kind, n = t("3x10", element), np.arange(10)
    names = ("log2", "log10", "cbrt")
    body = "".join(f"%r{row} = math.{name} %a : {kind}\n" for row, name in enumerate(names))
    powers = np.array([2.0 ** (13 * n - 39), 10.0**n, (5.0 - n) ** 3], f"float{element[1:]}")
    results = imported(tmp_path, function([kind], [kind] * 3, body))(powers)
    for row, expected in enumerate((13 * n - 39, n, 5 - n)):
        np.testing.assert_array_equal(results[row][row], expected)


@pytest.mark.parametrize("element", ["f32", "f16", "i1"])
def test_a_concatenation_by_branches_may_have_an_empty_part(element, tmp_path):
    kind = t("?x2", element)
    body = f"""%i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %is_first = arith.cmpi ult, %i, %n : index
    %y = scf.if %is_first -> {element} {{
      %x = tensor.extract %a[%i, %j] : {kind}
      scf.yield %x : {element}
    }} else {{
      %rest = arith.subi %i, %n : index
      %x = tensor.extract %b[%rest, %j] : {kind}
      scf.yield %x : {element}
    }}
    linalg.yield %y : {element}"""
    sizes = f"""%c0 = arith.constant 0 : index
    %n = tensor.dim %a, %c0 : {kind}
    %m = tensor.dim %b, %c0 : {kind}
    %total = arith.addi %n, %m : index
    %place = tensor.empty(%total) : {kind}
    """
    text = function(
        [kind] * 2, [kind], sizes + generic("i, j", ["i, j"], {}, {"%place": kind}, body)
    )
    model, (whole, _) = imported(tmp_path, text), random_inputs(text, dynamic=5)
    for split in (0, 2, 5):
        np.testing.assert_array_equal(model(whole[:split], whole[split:]), whole, strict=True)


@pytest.mark.parametrize("form", FORMS)
def test_pack_and_unpack(form, tmp_path):
    layout = "outer_dims_perm = [1, 0] inner_dims_pos = [1, 0] inner_tiles = [2, 4]"
    plain, packed = "tensor<7x6xf32>", "tensor<3x2x2x4xf32>"
    text = f"""func.func @main(%x: {plain}) -> ({packed}, {plain}) {{
      %fill = arith.constant 9.0 : f32
      %place = tensor.empty() : {packed}
      %y = linalg.pack %x padding_value(%fill : f32) {layout} into %place : {plain} -> {packed}
      %z = linalg.unpack %y {layout} into %x : {packed} -> {plain}
      return %y, %z : {packed}, {plain}
    }}"""
    (x,) = random_inputs(text)
    y, z = imported(tmp_path, mlir_opt(text, *form))(x)
    padded = np.pad(x, [(0, 1), (0, 0)], constant_values=9)
    np.testing.assert_array_equal(y, padded.reshape(2, 4, 3, 2).transpose(2, 0, 3, 1))
    np.testing.assert_array_equal(z, x)
