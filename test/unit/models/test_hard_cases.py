"""The small models that compilers get wrong, at every level and through the reference."""

from functools import cache

import pytest
from hard_cases import CASES
from oracles import assert_same

import nnopt

NOT_IMPORTED_YET = {
    "convtranspose_output_padding",
    "convtranspose_groups",
    "resize_nearest_half_pixel_floor",
    "resize_linear_fractional_scale",
    "quantize_ties_and_saturation",
    "quantize_pair_is_not_identity",
    "qdq_conv_pads_with_zero_point",
    "matmul_u8_s8_full_range",
}
SUPPORTED = [name for name in CASES if name not in NOT_IMPORTED_YET]


@cache
def expected(name):
    return CASES[name].expected()


@pytest.mark.parametrize("level", range(4), ids="O{}".format)
@pytest.mark.parametrize("name", SUPPORTED)
def test_compiled(name, level):
    case, graph = CASES[name], CASES[name].graph()
    got = nnopt.compile(graph.model(), opt_level=level).run(graph.feeds)
    assert_same(got, expected(name), case.rtol, case.atol)


@pytest.mark.parametrize("name", SUPPORTED)
def test_evaluated(name):
    case, graph = CASES[name], CASES[name].graph()
    got = nnopt.evaluate(nnopt.load(graph.model()), graph.feeds)
    assert_same(got, expected(name), case.rtol, case.atol)


@pytest.mark.parametrize("name", sorted(NOT_IMPORTED_YET))
def test_refusal_names_the_operator_and_its_node(name):
    graph = CASES[name].graph()
    missing = {"ConvTranspose", "Resize", "QuantizeLinear", "DequantizeLinear", "MatMulInteger"}
    node = next(node for node in graph.nodes if node.op_type in missing)
    with pytest.raises(nnopt.UnsupportedError, match=rf"{node.op_type} \(nodes? '{node.name}'"):
        nnopt.load(graph.model())
