"""Walks over a source graph before it is converted: a topological sort, and the operator scan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from nnopt.errors import ModelError, UnsupportedError
from nnopt.importers.diagnostics import MAX_NODES, check_depth

Key = TypeVar("Key", bound=Hashable)


def topological_order(
    roots: Sequence[Key], needs: Callable[[Key], Sequence[Key]], name: Callable[[Key], str] = str
) -> list[Key]:
    """List the nodes that `roots` depend on, depth first, each after those that it needs."""
    finished: dict[Key, None] = {}
    begun: set[Key] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            finished[node] = None
        elif node not in finished:
            if node in begun:
                raise ModelError(f"the graph has a cycle through node '{name(node)}'")
            begun.add(node)
            stack += [(node, True), *((x, False) for x in reversed(needs(node)))]
    return list(finished)


def scan_operators(
    main: Key, nodes_of: Callable[[Key], Iterable[tuple[str, str | None, Iterable[Key]]]]
) -> dict[str, list[str]]:
    """Return the nodes of each unsupported operator, and refuse a model that is past the limits.

    `nodes_of(body)` gives, for each node: its name, its operator if that is unsupported, and the
    bodies that it calls.
    """
    unsupported: dict[str, list[str]] = defaultdict(list)
    sizes: dict[Key, int] = {}

    def size(body: Key, depth: int) -> int:
        if body not in sizes:
            check_depth(depth)
            total = 0
            for name, op, callees in nodes_of(body):
                if op is not None:
                    unsupported[op].append(name)
                total += 1 + sum(size(callee, depth + 1) for callee in callees)
            sizes[body] = total
        return sizes[body]

    if size(main, 0) > MAX_NODES:
        raise UnsupportedError(f"the model has over {MAX_NODES:,} nodes, counting function calls")
    return dict(unsupported)
