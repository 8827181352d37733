"""The chunked cross entropy when each rank has some of the classes. The ranks exchange two numbers for each row."""

from collections.abc import Sequence
from typing import Any

import torch

from tracefit.executors.collectives import Link, finish, start_all_gather
from tracefit.executors.loss import Gradients, Recipe, in_chunks, summed_dtype
from tracefit.executors.parallel import own_indices
from tracefit.executors.symbols import Operator


def _from_all(numbers: torch.Tensor, link: Link) -> torch.Tensor:
    gathered = finish(start_all_gather(numbers[None], link.group.size(), link.group))
    link.rounds += 1
    return gathered


def _over_own_classes(
    recipe: Recipe,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    extras: Sequence[torch.Tensor],
    target: torch.Tensor,
    class_weights: torch.Tensor | None,
    wanted: Sequence[bool],
    row_gradients: torch.Tensor | None,
    first: int,
    classes: int,
    link: Link,
) -> tuple[torch.Tensor, Gradients]:
    """A row's loss is `scale * logsumexp(logits) - linear(logits)`, and both parts add up over the ranks."""
    dtype, count, smoothing = summed_dtype(recipe.dtype), weight.size(1), recipe.options["label_smoothing"]
    weights = hidden.new_ones(classes, dtype=dtype) if class_weights is None else class_weights.to(dtype)

    def losses(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        logits, counts = logits.to(dtype), target != recipe.options["ignore_index"]
        own, is_foreign = own_indices(target * counts, first, count, classes)
        scale = (1 - smoothing) * weights[target * counts]
        linear = scale * logits.gather(1, own[:, None])[:, 0].masked_fill(is_foreign, 0)
        if smoothing:
            scale = scale + smoothing * weights.mean()
            linear = linear + smoothing / classes * (logits @ weights[first : first + count])
        parts = _from_all(torch.stack([logits.detach().logsumexp(1), linear.detach()]), link)
        normaliser = parts[:, 0].logsumexp(0)
        own_share = scale * (logits - normaliser[:, None]).exp_().sum(1) - linear  # It has this rank's gradient.
        return _WithValue.apply(own_share, scale * normaliser - parts[:, 1].sum(0)).masked_fill(~counts, 0)

    results = in_chunks(recipe, losses, hidden, weight, extras, target, wanted, row_gradients)
    link.started, link.rounds = link.started + 1, 0
    return results


class _WithValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, differentiated: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None


def send_zeros(recipe: Recipe, hidden: Sequence[int], device: torch.device, link: Link) -> None:
    """The exchanges that are left of a loss on a `hidden` of this shape, for a rank that has failed."""
    step, rows = recipe.chunk_rows(*hidden), hidden[0]
    for start in range(link.rounds * step, rows, step):
        _from_all(torch.zeros(2, min(step, rows - start), dtype=summed_dtype(recipe.dtype), device=device), link)
    link.rounds = 0


split_loss = Operator("chunked_cross_entropy_of_own_classes", _over_own_classes)
