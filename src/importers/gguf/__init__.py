"""The GGUF importer. A GGUF file holds settings and weights but no graph, so this builds one."""

from nnopt.importers.gguf.decoder import import_gguf

__all__ = ["import_gguf"]
