"""External data, source locations, node order, and choosing shapes and outputs."""

import onnx
import pytest
from onnx_graph import Graph, describe, small_cnn
from oracles import assert_same, run_onnxruntime

import nnopt
from nnopt.dialects.debug_info import provenance


def save_external(g, path, one_file=True):
    path.parent.mkdir(exist_ok=True)
    options = {"location": "weights.bin", "size_threshold": 0, "all_tensors_to_one_file": one_file}
    onnx.save(g.model(), path, save_as_external_data=True, **options)
    return path


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data(tmp_path, one_file):
    g = small_cnn()
    model = nnopt.compile(save_external(g, tmp_path / "net.onnx", one_file))
    assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


def test_external_data_behind_the_links_of_a_download_cache(tmp_path):
    g = small_cnn()
    save_external(g, tmp_path / "blobs" / "net.onnx")
    (tmp_path / "snapshot").mkdir()
    for name in ("net.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    got = nnopt.evaluate(nnopt.load(tmp_path / "snapshot" / "net.onnx"), g.feeds)
    assert_same(got, run_onnxruntime(g.model(), g.feeds))


@pytest.mark.parametrize("is_marked", [True, False])
def test_external_data_in_another_folder_of_the_shared_store(tmp_path, is_marked):
    g, snapshot, store = small_cnn(), tmp_path / "snapshot", tmp_path / "blobs"
    save_external(g, snapshot / "net.onnx")
    for name, folder in (("net.onnx", store / "aa"), ("weights.bin", store / "bb")):
        folder.mkdir(parents=True)
        (snapshot / name).symlink_to((snapshot / name).rename(folder / "blob"))
    if is_marked:
        (store / ".huggingface-shared-blobs").touch()
        got = nnopt.compile(snapshot / "net.onnx", 0).run(g.feeds)
        assert_same(got, run_onnxruntime(g.model(), g.feeds))
        (snapshot / "weights.bin").unlink()
        (snapshot / "weights.bin").symlink_to((store / "bb/blob").rename(tmp_path / "private"))
    with pytest.raises(nnopt.ModelError, match="outside the model's folder"):
        nnopt.load(snapshot / "net.onnx")


@pytest.mark.parametrize("kept", [0, 100])
def test_truncated_external_data(tmp_path, kept):
    path, weights = save_external(small_cnn(), tmp_path / "net.onnx"), tmp_path / "weights.bin"
    weights.write_bytes(weights.read_bytes()[:kept])
    with pytest.raises(nnopt.ModelError, match=r"weights\.bin is truncated"):
        nnopt.load(path)


def test_a_proto_cannot_find_its_external_data(tmp_path):
    proto = onnx.load(save_external(small_cnn(), tmp_path / "net.onnx"), load_external_data=False)
    with pytest.raises(nnopt.ModelError, match=r"weights\.bin.*path"):
        nnopt.load(proto)


def test_nodes_may_come_in_any_order():
    g = small_cnn()
    expected = run_onnxruntime(g.model(), g.feeds)
    g.nodes.reverse()
    assert_same(nnopt.evaluate(nnopt.load(g.model()), g.feeds), expected)


def test_ops_know_their_nodes():
    module = nnopt.load(small_cnn().model())
    sources = {op.name: provenance.sources(op) for op in module.walk()}
    assert sources["nn.conv"] == ("stem",)
    assert sources["nn.batch_norm"] == ("norm",)
    assert sources["nn.matmul"] == ("y",)


def test_a_node_without_a_name_goes_by_its_output():
    g = small_cnn()
    g.nodes[0].name, g.nodes[1].name = "", "/block/Norm"
    assert provenance.sources(*nnopt.load(g.model()).walk())[:2] == ("stem", "/block/Norm")


@pytest.mark.parametrize("level", range(4), ids="O{}".format)
def test_kernels_account_for_the_nodes_that_compute(level):
    kernels = nnopt.compile(small_cnn().model(), opt_level=level).kernels
    named = {name for kernel in kernels for name in kernel.sources}
    assert named - {"flat"} == {"stem", "norm", "act", "pool", "y"}


@pytest.fixture(params=["proto", "module"])
def source(request):
    """Sizes are fixed while importing a proto, but afterwards in a module."""
    proto = small_cnn("batch").model()
    return proto if request.param == "proto" else nnopt.load(proto)


@pytest.mark.parametrize("fixed", [{"shapes": {"x": (2, 3, 6, 5)}}, {"dims": {"batch": 2}}])
def test_fixing_sizes(source, fixed):
    g, model = small_cnn(), nnopt.compile(source, **fixed)
    assert [x.shape for x in (*model.inputs, *model.outputs)] == [(2, 3, 6, 5), (2, 4)]
    assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


@pytest.mark.parametrize(
    ("fixed", "cause"),
    [
        ({"shapes": {"z": (2, 3, 6, 5)}}, "no input 'z'.*'x'"),
        ({"shapes": {"x": (2, 3, 6)}}, r"'x'.*\[2, 3, 6\]"),
        ({"shapes": {"x": (2, 4, 6, 5)}}, r"'x'.*\[2, 4, 6, 5\]"),
        ({"shapes": {"x": (-1, 3, 6, 5)}}, "'x'.*-1"),
        ({"shapes": {"x": (1.5, 3, 6, 5)}}, "whole number"),
        ({"shapes": {"x": 2}}, "'x'"),
        ({"shapes": (2, 3, 6, 5)}, "shapes"),
        ({"shapes": {"x": (2, 3, 6, 5)}, "dims": {"batch": 3}}, "batch is already 3"),
        ({"dims": {"length": 2}}, "no dimension 'length'.*'batch'"),
        ({"outputs": ["nowhere"]}, "'nowhere'"),
        ({"outputs": []}, "output"),
    ],
)
def test_wrong_choices(source, fixed, cause):
    with pytest.raises(nnopt.Error, match=cause):
        nnopt.load(source, **fixed)


def test_any_tensor_can_be_an_output():
    g = small_cnn()
    model = nnopt.compile(g.model(), outputs=["pool", "stem"])
    g.outputs = ["pool", "stem"]
    assert_same(model.run(g.feeds), run_onnxruntime(g.model(), g.feeds))


def test_outputs_can_cut_off_an_unsupported_tail():
    g = small_cnn()
    expected = run_onnxruntime(g.model(), g.feeds)
    g.output("boxes", "DecodeBoxes", "y")
    assert_same(nnopt.compile(g.model(), outputs=["y"]).run(g.feeds), expected)


def test_a_weight_may_be_listed_twice_among_the_inputs():
    g = Graph()
    x, values = g.input("x", g.normal(2, 3)), g.normal(3, 3)
    g.inputs += [describe(g.constant(values, "w"), values)] * 2
    g.output("y", "MatMul", g.op("MatMul", x, "w"), "w")
    assert_same(nnopt.compile(g.model(), 0).run(g.feeds), run_onnxruntime(g.model(), g.feeds))
