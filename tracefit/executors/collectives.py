"""The collectives of a sharded trace. Each starts asynchronously, and `wait` gives its result.

Rows are dealt as DTensor's `Shard(0)` deals them: `ceil(rows / ranks)` to each rank, and the rest to the last.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from thunder.core.symbol import BoundSymbol

from tracefit.compat.collectives import all_gather_single, await_release, reduce_scatter_single
from tracefit.executors.symbols import Named, Operator
from tracefit.ir import Tag
from tracefit.ranks import lost_contact


def rows_by_rank(rows: int, ranks: int) -> list[int]:
    most = -(-rows // ranks)
    return [max(0, min(most, rows - rank * most)) for rank in range(ranks)]


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory. Backends lack some dtypes, and moving bytes needs none of them."""
    return tensor.view(-1).view(torch.uint8)


@dataclass
class Pending:
    works: list[dist.Work | None]
    result: Callable[[], torch.Tensor]
    lent: Sequence[torch.Tensor] = ()  # Views that only gloo uses.


def has_native_collectives(device: torch.device, group: dist.ProcessGroup) -> bool:
    """gloo's own all-gather and reduce-scatter make a hidden full-size copy, and take several times as long."""
    return device.type != "cpu" and dist.get_backend(group) != "gloo"


def _padded(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    missing = rows - len(tensor)
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor.contiguous()


def start_all_gather(shard: torch.Tensor, rows: int, group: dist.ProcessGroup) -> Pending:
    counts = rows_by_rank(rows, group.size())
    if has_native_collectives(shard.device, group):
        whole = shard.new_empty(counts[0] * len(counts), *shard.shape[1:])
        work = all_gather_single(as_bytes(whole), as_bytes(_padded(shard, counts[0])), group, async_op=True)
        return Pending([work], lambda: whole[:rows])

    whole = shard.new_empty(rows, *shard.shape[1:])
    whole.split(counts)[group.rank()].copy_(shard)
    parts = [as_bytes(part) for part in whole.split(counts)]
    works = [dist.broadcast(part, group=group, group_src=rank, async_op=True) for rank, part in enumerate(parts)]
    return Pending(works, lambda: whole, parts)


def start_reduce_scatter(gradient: torch.Tensor, group: dist.ProcessGroup) -> Pending:
    """This rank's rows of the mean over ranks."""
    ranks, rest = group.size(), gradient.shape[1:]
    counts = rows_by_rank(len(gradient), ranks)
    own = counts[group.rank()]
    if has_native_collectives(gradient.device, group):
        mean = gradient.new_empty(counts[0], *rest)
        whole = _padded(gradient, counts[0] * ranks)
        work = reduce_scatter_single(_real(mean), _real(whole), dist.ReduceOp.AVG, group, async_op=True)
        return Pending([work], lambda: mean[:own])

    parts = gradient.new_empty(ranks * own, *rest)
    lent = parts.detach(), gradient.contiguous().detach()
    work = dist.all_to_all_single(*lent, [own] * ranks, counts, group, async_op=True)
    return Pending([work], lambda: parts.view(ranks, own, *rest).mean(0), lent)


def start_all_reduce(gradient: torch.Tensor, group: dist.ProcessGroup) -> Pending:
    """The mean over ranks."""
    total = (gradient / group.size()).contiguous()
    return Pending([dist.all_reduce(total, group=group, async_op=True)], lambda: total)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def finish(pending: Pending) -> torch.Tensor:
    with lost_contact():
        while pending.works:
            if work := pending.works.pop():
                work.wait()
            del work
    await_release(pending.lent)
    return pending.result()


def from_first_rank(tensor: torch.Tensor, group: dist.ProcessGroup, device: torch.device) -> torch.Tensor:
    """Rank 0's value of `tensor`. The other ranks' own tensors stay as they are."""
    if group.rank() == 0:
        value = tensor.to(device).contiguous()
    else:
        value = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if value.numel():
        with lost_contact():
            dist.broadcast(as_bytes(value), group=group, group_src=0)
    return value


class Link(Named):
    """A process group as a trace names it, with the number of collectives that have started on it."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__("ranks")
        self.group = group
        self.started = 0


def _collective(name: str, start: Callable[..., Pending]) -> Operator:
    """Its arguments in a trace are those of `start`, with a `Link` for the group."""

    def counted(*args: Any) -> Pending:
        *others, link = args
        pending = start(*others, link.group)
        link.started += 1
        return pending

    return Operator(name, counted, [Tag.ASYNC])


all_gather = _collective("all_gather", start_all_gather)
reduce_scatter = _collective("reduce_scatter", start_reduce_scatter)
all_reduce = _collective("all_reduce", start_all_reduce)
wait = Operator("wait", finish, [Tag.WAIT])


def footprint(op: BoundSymbol, input_bytes: int) -> tuple[int, bool]:
    """The bytes that a collective holds until it is awaited, and whether it also holds its input.

    If it does, the result is a new tensor. Otherwise the result is those bytes.
    """
    tensor, link = op.args[0], op.args[-1]
    if op.sym is all_reduce.symbol:
        return input_bytes * (1 if tensor.is_contiguous() else 2), False
    is_gather = op.sym is all_gather.symbol
    rows, row_bytes = op.args[1] if is_gather else tensor.shape[0], input_bytes / tensor.shape[0]
    counts = rows_by_rank(rows, link.group.size())
    padded = counts[0] * len(counts)
    if is_gather:
        held = (
            padded + counts[0] * (padded != rows) if has_native_collectives(tensor.torch_device, link.group) else rows
        )
    elif has_native_collectives(tensor.torch_device, link.group):
        held = counts[0] + padded * (padded != rows or not tensor.is_contiguous())
    else:
        held = len(counts) * counts[link.group.rank()] + rows * (not tensor.is_contiguous())
    return math.ceil(held * row_bytes), not is_gather
