"""Graph inputs, outputs and names."""

from onnx_graph import Graph, describe

from hard_cases.registry import case, exact


@case(opset=8, ir_version=3)
def initializers_listed_as_inputs(g: Graph) -> None:
    """Old files list weights among the inputs, here first, and the caller does not supply them."""
    weights = {"w": g.normal(4, 3), "b": g.normal(3)}
    for name, value in weights.items():
        g.inputs.append(describe(g.constant(value, name), value))
    g.output("y", "Gemm", g.input("x", g.normal(2, 4)), "w", "b")


@exact
def input_is_also_output(g: Graph) -> None:
    """An input may be returned untouched beside a result computed from it, or not used at all."""
    g.input("unused", g.normal(2))
    x = g.input("x", g.normal(2, 3))
    g.output("y", "Relu", x)
    g.outputs.append(x)


@exact
def duplicate_outputs(g: Graph) -> None:
    """Outputs that simplify to one value must all still be returned under their own names."""
    x = g.input("x", g.normal(2, 3))
    first = g.output("first", "Abs", x)
    g.output("copy", "Identity", first)
    g.output("again", "Abs", x)
    g.output("passed", "Identity", x)


@case()
def awkward_tensor_names(g: Graph) -> None:
    """Names that collide without their punctuation must stay distinct and keep their spelling."""
    a, b, c = (g.input(name, g.normal(2, 3)) for name in ("in:0", "in/0", "in_0"))
    weight = g.constant(g.normal(3), "layer.0-gewicht ü")
    scaled = g.op("Mul", g.op("Sub", a, b, name="42"), weight, name="%0")
    g.output('/head/"score" 出力:0', "Add", scaled, c)
