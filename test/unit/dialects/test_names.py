"""Names from a source model come back from the IR text as they went in."""

import pytest
from ir_text import optimized, parse, tensor, tensor_ops, traced

import nnopt
from nnopt.dialects import loop, nn, storage
from nnopt.dialects.debug_info import provenance

NAMES = ["input:0", "/a.b/c", 'say "hi"', "back\\slash", "two\nlines", "größe", "入力", "0", "mod"]

pytestmark = pytest.mark.parametrize("name", NAMES)


def named_module(name):
    """`name` is that of a dimension, of a node and of the output."""
    module = traced(lambda x: -x, tensor(name))
    graph = nn.Graph.of(module)
    (op,) = tensor_ops(module)
    op.location = provenance.location_of([name])
    graph.set_outputs({name: op.result})
    return module


def test_nn_stage(name):
    module = parse(storage.to_text(named_module(name)))
    graph = nn.Graph.of(module)
    assert provenance.sources(*tensor_ops(module)) == (name,)
    assert graph.inputs["x0"].type == tensor(name)
    assert list(graph.outputs) == [name]


def test_loop_stage(name):
    text = storage.to_text(optimized(named_module(name), "nn-to-loop"))
    program = loop.ProgramOp.within(parse(text))
    assert program.outputs.value == [name]
    assert program.calls[0].ops.value[0]["sources"] == [name]


def test_llvm_stage(name):
    text = storage.to_text(optimized(named_module(name), "loop-to-llvm"))
    results = nnopt.compile(parse(text)).run({"x0": [1.0, -2.0]})
    assert {key: value.tolist() for key, value in results.items()} == {name: [-1.0, 2.0]}
