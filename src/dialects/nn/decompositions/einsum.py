"""Einstein summation, as matrix products of two operands at a time."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from nnopt.dialects import index, nn
from nnopt.dialects.index import Index
from nnopt.dialects.nn.builder import Tensor, iota, size_value
from nnopt.dialects.nn.decompositions.addressing import with_shape
from nnopt.dialects.syntax import listed
from nnopt.errors import ModelError

Labels = tuple[str, ...]
"""A letter for each axis. Those under an ellipsis are numbers, counted from its end."""

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

_CANDIDATES = 8
"""How many operands are considered for the next product, so that the search stays linear."""


@dataclass(frozen=True)
class _Term:
    tensor: Tensor
    labels: Labels

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """An axis for each group of labels. A label that the term lacks has size 1."""
        sizes = dict(zip(self.labels, self.tensor.shape, strict=True))
        order = [self.labels.index(label) for group in groups for label in group if label in sizes]
        shape = [index.product(sizes.get(label, 1) for label in group) for group in groups]
        return self.tensor.transpose(order).reshape(shape)

    def summed_except(self, kept: Container[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        labels = tuple(label for label in self.labels if label in kept)
        return _Term(self.tensor.reduce("sum", axes).squeeze(axes), labels)


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    nn.Requirements().same_dtype(*(nn.type_of(x.value) for x in operands), kinds="fiu")
    terms, output = _parse(equation, operands)
    terms, sizes = _broadcast([_diagonal(term) for term in terms])
    uses = Counter(itertools.chain(output, *(term.labels for term in terms)))
    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms))[-_CANDIDATES:], 2)
        i, j = min(pairs, key=lambda pair: _work(terms[pair[0]], terms[pair[1]], sizes))
        b, a = terms.pop(j), terms.pop(i)
        if output and output[-1] in a.labels and output[-1] not in b.labels:
            a, b = b, a  # The product's columns then lie as the output wants them.
        uses.subtract(a.labels + b.labels)
        terms.append(_multiply(a, b, +uses, sizes))
        uses.update(terms[-1].labels)
    return terms[0].summed_except(output).arranged(*_singly(output))


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[_Term], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(operands):
        raise ModelError(f"the equation has {len(texts)} operands, not {len(operands)}")
    terms = []
    for text, x in zip(texts, operands, strict=True):
        labels = _labels(text, x.rank - len(text.replace("...", "")))
        if len(labels) != x.rank:
            raise ModelError(f"'{text}' does not suit an operand of shape {listed(x.shape)}")
        terms.append(_Term(x, labels))
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(x for x in counts if x.isalpha() and counts[x] == 1))
    output = _labels(right, sum(label.isdigit() for label in counts))
    if len(set(output)) != len(output) or not counts.keys() >= set(output):
        raise ModelError(f"the letters of the output '{right}' must differ, and be in the inputs")
    return terms, output


def _labels(text: str, ellipsis_rank: int) -> Labels:
    match = _TERM.fullmatch(text)
    if match is None:
        raise ModelError(f"'{text}' must consist of letters and at most one ellipsis")
    before, ellipsis, after = match.groups()
    return (*before, *map(str, range(ellipsis_rank if ellipsis else 0, 0, -1)), *after)


def _singly(labels: Sequence[str]) -> list[Labels]:
    return [(label,) for label in labels]


def _diagonal(term: _Term) -> _Term:
    """Keep the elements at which the axes that share a label have the same position."""
    x, labels = term.tensor, term.labels
    for label in dict.fromkeys(label for label in labels if labels.count(label) > 1):
        same = [axis for axis in range(x.rank) if labels[axis] == label]
        others = [axis for axis in range(x.rank) if labels[axis] != label]
        x, size = x.transpose(others + same), x.shape[same[0]]
        lead, cube = x.shape[: len(others)], (size,) * len(same)
        x = with_shape(x, lead + cube, f"operand that repeats '{label}'")
        step = index.total(index.row_major_strides(cube))
        x = x.reshape([*lead, index.product(cube)]).take(iota(size) * size_value(step), -1)
        labels = (*(labels[axis] for axis in others), label)
    return _Term(x, labels)


def _broadcast(terms: Sequence[_Term]) -> tuple[list[_Term], dict[str, Index]]:
    """The size of each label, and terms that either lack a label or have it at that size."""
    sizes: dict[str, Index] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            (sizes[label],) = nn.Requirements().broadcast((size,), (sizes.get(label, 1),))

    def fit(term: _Term) -> _Term:
        axes = zip(term.labels, term.tensor.shape, strict=True)
        labels = tuple(label for label, size in axes if size != 1 or sizes[label] == 1)
        x = term.tensor.squeeze(n for n, label in enumerate(term.labels) if label not in labels)
        return _Term(x.broadcast(sizes[label] for label in labels), labels)

    return [fit(term) for term in terms], sizes


def _work(a: _Term, b: _Term, sizes: Mapping[str, Index]) -> tuple[bool, int]:
    """Ranks a contraction: outer products come last, and the others go by their cost."""
    unrelated = set(a.labels).isdisjoint(b.labels)
    return unrelated, index.size_hint(index.product(sizes[x] for x in {*a.labels, *b.labels}))


def _multiply(a: _Term, b: _Term, needed: Mapping[str, int], sizes: Mapping[str, Index]) -> _Term:
    """The product, summed over the labels that are not `needed` later."""
    a, b = a.summed_except({*needed, *b.labels}), b.summed_except({*needed, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = (*batch, *rows, *columns)
    if not summed:
        return _Term(a.arranged(*_singly(labels)) * b.arranged(*_singly(labels)), labels)
    # With one matrix on the right, the rows keep their axes, and what follows can be an epilogue.
    lead = _singly(batch)
    left = a.arranged(*lead, *(_singly(rows) if rows and not batch else [rows]), summed)
    product = left @ b.arranged(*lead, summed, columns)
    return _Term(product.reshape(sizes[label] for label in labels), labels)
