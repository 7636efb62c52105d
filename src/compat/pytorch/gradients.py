"""Compiled code has no backward pass, so asking for gradients through it must be an error.

The forward pass still runs, as many programs infer without `torch.no_grad()`. Its results require
gradients as they would in eager mode, and the error comes if `backward` reaches them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from nnopt.errors import UnsupportedError


def no_gradients() -> UnsupportedError:
    return UnsupportedError(
        "gradients are needed through a graph that nnopt compiled, but nnopt only does inference; "
        "train without it, or run this part under torch.no_grad() to treat it as frozen"
    )


def needing_gradients(operands: Iterable[object]) -> list[torch.Tensor]:
    return [x for x in operands if getattr(x, "requires_grad", False)]


def guarded(result: torch.Tensor, sources: Sequence[torch.Tensor]) -> torch.Tensor:
    """Give a tensor that shares the result's memory, and that autograd traces to the sources."""
    return _NoBackward.apply(None, [result], *sources)


def guard_in_place(updated: torch.Tensor, sources: Sequence[torch.Tensor]) -> None:
    _NoBackward.apply(updated, None, *sources)


class _NoBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, updated: Any, result: Any, *sources: torch.Tensor) -> torch.Tensor:
        if updated is None:
            return result[0].detach()  # Had it been an argument, it would come back as a view.
        ctx.mark_dirty(updated)
        return updated

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise no_gradients()
