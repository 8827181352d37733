"""The chunked cross entropy when each rank has a part of the vocabulary. They exchange two numbers for each row."""

from collections.abc import Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.collectives import Link, finish, start_all_gather
from tracefit.executors.loss.chunks import RULES, Chunking, Gradients, in_chunks
from tracefit.executors.loss.formula import Tensors, spans
from tracefit.executors.symbols import Operator


def _from_all(numbers: torch.Tensor, link: Link) -> torch.Tensor:
    gathered = finish(start_all_gather(numbers[None], link.group.size(), link.group))
    link.rounds += 1
    return gathered


def _over_own_columns(*args: Any, **options: Any) -> tuple[Tensors, Gradients]:
    """Run the loss on this rank's shard of the vocabulary.

    It takes the `LossArguments`, this rank's first column, and the `Link` of the ranks.
    """
    formula, hidden, weight, extras, by_row, gradients, wanted, first, link = args

    def exchange(logsumexp: torch.Tensor, linear: torch.Tensor) -> Tensors:
        parts = _from_all(torch.stack([logsumexp, linear]), link)
        return parts[:, 0].logsumexp(0), parts[:, 1].sum(0)

    own = formula.from_column(by_row, first)
    results = in_chunks(formula, hidden, weight, extras, own, gradients, wanted, exchange=exchange, **options)
    link.started, link.rounds = link.started + 1, 0
    return results


def send_zeros(op: BoundSymbol, hidden: Sequence[int], link: Link) -> None:
    """Finish this op's remaining exchanges with zeros, so that no rank waits for one that has failed.

    `hidden` is the shape of the op's input.
    """
    (rows, width), like = hidden, op.output[0][0]
    parts = [*spans(rows, Chunking().rows_for(rows, width, like.torch_device.type == "cpu"))] or [slice(0, 0)]
    for part in parts[link.rounds :]:
        _from_all(torch.zeros(2, part.stop - part.start, 1, dtype=like.torch_dtype, device=like.torch_device), link)
    link.rounds = 0


vocabulary_parallel_loss = Operator("vocabulary_parallel_loss", _over_own_columns, rules=RULES)
