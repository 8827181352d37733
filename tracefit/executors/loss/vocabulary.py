"""The chunked cross entropy when each rank has a part of the vocabulary. They exchange two numbers for each row."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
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

    lengths = _lengths(hidden.shape, hidden.device)

    def exchange(logsumexp: torch.Tensor, linear: torch.Tensor) -> Tensors:
        numbers, count = torch.stack([logsumexp, linear]), len(linear)
        parts = _from_all(F.pad(numbers, (0, 0, 0, lengths[link.rounds] - count)), link)[:, :, :count]
        return parts[:, 0].logsumexp(0), parts[:, 1].sum(0)

    own = formula.from_column(by_row, first)
    results = in_chunks(formula, hidden, weight, extras, own, gradients, wanted, exchange=exchange, **options)
    _finish_rounds(lengths, results[0][0].dtype, hidden.device, link)
    link.started += 1
    return results


def _lengths(hidden: Sequence[int], device: torch.device) -> list[int]:
    """The rows of each exchange. Ignored rows count too, since a rank that fails cannot tell them."""
    rows, width = hidden
    return [x.stop - x.start for x in spans(rows, Chunking().rows_for(rows, width, device.type == "cpu"))] or [0]


def _finish_rounds(lengths: Sequence[int], dtype: torch.dtype, device: torch.device, link: Link) -> None:
    for length in lengths[link.rounds :]:
        _from_all(torch.zeros(2, length, 1, dtype=dtype, device=device), link)
    link.rounds = 0


def send_zeros(op: BoundSymbol, hidden: Sequence[int], link: Link) -> None:
    """Finish this op's remaining exchanges with zeros, so that no rank waits for one that has failed.

    `hidden` is the shape of the op's input.
    """
    like = op.output[0][0]
    _finish_rounds(_lengths(hidden, like.torch_device), like.torch_dtype, like.torch_device, link)


vocabulary_parallel_loss = Operator("vocabulary_parallel_loss", _over_own_columns, rules=RULES)
