"""Intercepting `cross_entropy` and `nll_loss` as whole calls, before torch decomposes them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tracefit.compat import private
from tracefit.patching import replaced

_REDUCTIONS = ("none", "mean", "sum")


@dataclass(frozen=True)
class LossCall:
    """The arguments of one call of `cross_entropy`, or of `nll_loss` if `is_nll`."""

    is_nll: bool
    input: torch.Tensor
    target: torch.Tensor
    weight: torch.Tensor | None
    reduction: str
    ignore_index: int
    label_smoothing: float = 0.0


@contextlib.contextmanager
def intercepted(compute: Callable[[LossCall], torch.Tensor]) -> Iterator[None]:
    """In this block, `F.cross_entropy` and `F.nll_loss` return what `compute` makes of their arguments."""

    def instead(is_nll: bool) -> Callable[..., torch.Tensor]:
        def loss(input: Any, target: Any, weight: Any, reduction: int, *rest: Any) -> torch.Tensor:
            return compute(LossCall(is_nll, input, target, weight, _REDUCTIONS[reduction], *rest))

        return loss

    functions = private.nn_functions
    with replaced(functions, "cross_entropy_loss", instead(False)), replaced(functions, "nll_loss_nd", instead(True)):
        yield
