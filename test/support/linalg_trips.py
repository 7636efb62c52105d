"""Taking a module out to linalg, through upstream's tools, and back."""

from upstream import mlir_opt
from upstream_runner import run_upstream

from nnopt.dialects import nn
from nnopt.exporters.linalg import export_text

FUSED = ("--linalg-fuse-elementwise-ops",)
GENERALIZED = ("--linalg-generalize-named-ops", *FUSED, "--canonicalize", "--cse")


def exported(module):
    return "".join(export_text(module))


def through_upstream(text, folder, passes=FUSED):
    """The file that mlir-opt writes."""
    (path := folder / "upstream.mlir").write_text(mlir_opt(text, *passes), "utf-8")
    return path


def run_exported(module, text, feeds):
    """The outputs that upstream's runner gives for a module's text, with their names and signs."""
    graph = nn.Graph.of(module)
    results = run_upstream(text, [feeds[name] for name in graph.inputs])
    pairs = zip(graph.outputs.items(), results, strict=True)
    return {name: array.view(nn.type_of(value).dtype) for (name, value), array in pairs}
