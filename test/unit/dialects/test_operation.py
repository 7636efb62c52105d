"""Our quicker walks and clones give what xDSL's own do."""

import pytest
from onnx_graph import Graph
from xdsl.ir import Operation

import nnopt
from nnopt.dialects.operation import DialectOp, walk


@pytest.fixture(params=["layout,winograd,fuse", "nn-to-loop"])
def module(request, tmp_path):
    g = Graph()
    x = g.input("x", g.normal(1, 32, 32, 32))
    g.output("y", "Relu", g.op("Conv", x, g.constant(g.normal(32, 32, 3, 3))))
    loaded = nnopt.load(g.save(tmp_path / "model.onnx"))
    nnopt.optimize(loaded, request.param)
    return loaded


def test_a_walk_has_xdsls_order(module, monkeypatch):
    ours = list(walk(module))
    monkeypatch.setattr(DialectOp, "walk", Operation.walk)
    assert ours == list(module.walk())


def test_a_clone_has_the_fields_of_xdsls(module):
    for op in [op for op in walk(module) if isinstance(op, DialectOp)]:
        ours, theirs = op.clone(), Operation.clone(op)
        assert ours.is_structurally_equivalent(theirs)
        for a, b in zip(walk(ours), walk(theirs), strict=True):
            assert all(hasattr(a, name) for name in vars(b))
            assert a.location == b.location
            assert (a.prev_op is None, a.next_op is None) == (b.prev_op is None, b.next_op is None)
            for x, y in zip(a.results, b.results, strict=True):
                assert (x.name_hint, x.uses.get_length()) == (y.name_hint, y.uses.get_length())
