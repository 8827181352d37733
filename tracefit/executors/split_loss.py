"""The chunked cross entropy when each rank has some of the classes. The ranks exchange two numbers for each row."""

from collections.abc import Sequence
from typing import Any

import torch

from tracefit.executors.collectives import Link, finish, start_all_gather
from tracefit.executors.cross_entropy import Recipe, summed_dtype
from tracefit.executors.loss import RULES, Chunking, Gradients, in_chunks
from tracefit.executors.symbols import Operator


def _from_all(numbers: torch.Tensor, link: Link) -> torch.Tensor:
    gathered = finish(start_all_gather(numbers[None], link.group.size(), link.group))
    link.rounds += 1
    return gathered


def _over_own_classes(*args: Any, **options: Any) -> tuple[torch.Tensor, Gradients]:
    """It takes the arguments of `in_chunks`, with a link in the place of the exchange."""
    *usual, link = args

    def exchange(normalisers: torch.Tensor, linear: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        parts = _from_all(torch.stack([normalisers, linear]), link)
        return parts[:, 0].logsumexp(0), parts[:, 1].sum(0)

    usual.append(exchange)
    results = in_chunks(*usual, **options)
    link.started, link.rounds = link.started + 1, 0
    return results


def send_zeros(recipe: Recipe, hidden: Sequence[int], device: torch.device, link: Link) -> None:
    """The exchanges that are left of a loss on a `hidden` of this shape, for a rank that has failed."""
    rows, width = hidden
    step = Chunking().rows_for(rows, width, device.type == "cpu")
    for start in range(link.rounds * step, rows, step):
        _from_all(torch.zeros(2, min(step, rows - start), dtype=summed_dtype(recipe.dtype), device=device), link)
    link.rounds = 0


split_loss = Operator("chunked_cross_entropy_of_own_classes", _over_own_classes, rules=RULES)
