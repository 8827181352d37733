"""The collectives of a sharded trace. Each starts asynchronously, and `wait` gives its result."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from thunder.core.symbol import BoundSymbol

from tracefit.compat.collectives import all_gather_single, await_release, reduce_scatter_single
from tracefit.executors.channels import Channel, asynchronous
from tracefit.executors.rules.base import Footprint, Rules, Sizes
from tracefit.executors.symbols import Named, Operator
from tracefit.mesh.groups import closing_on_error, lost_contact
from tracefit.mesh.shards import rows_by_rank

_MESSAGE_TAG = 0x7ACEF17  # Apart from the user's own messages on the same group.


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat uint8 view of a contiguous tensor. Backends lack some dtypes, and moving bytes needs none of them."""
    flat = tensor.view(-1)
    return (flat.as_strided([1], [1]) if len(flat) == 1 else flat).view(torch.uint8)  # One element has any stride.


@dataclass
class Messages:
    """A collective in flight: the backend's `works`, and the function that gives the `result` once they are done."""

    works: list[Any]
    result: Callable[[], torch.Tensor]
    lent: Sequence[torch.Tensor] = ()  # Views that only gloo uses.


def has_native_collectives(device: torch.device, group: dist.ProcessGroup) -> bool:
    """Whether to use the backend's own all-gather, reduce-scatter and all-to-all, as every device but a CPU does.

    gloo's own all-gather and reduce-scatter make a hidden full-size copy, and take several times as long. So on the CPU
    each rank sends its rows point to point, straight to where they are needed.
    """
    return device.type != "cpu"


def padded(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """The tensor, contiguous, with zeros appended so that it has this many rows."""
    missing = rows - len(tensor)
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor.contiguous()


def exchange(
    outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor], group: Any, result: Callable[[], torch.Tensor]
) -> Messages:
    """Start point-to-point messages: send `outgoing[r]` to each other rank r, and receive `incoming[r]` from it.

    Each list has a tensor for each rank. The tensors for this rank are left alone.
    """
    rank, ranks = group.rank(), group.size()
    peers = [step % ranks for step in range(rank + 1, rank + ranks)]
    sources, targets = (
        {peer: as_bytes(tensors[peer]) for peer in peers if tensors[peer].numel()} for tensors in (outgoing, incoming)
    )
    with closing_on_error(), lost_contact():  # Half of an exchange can be neither undone nor repeated.
        works = [group.recv([target], peer, _MESSAGE_TAG) for peer, target in targets.items()]
        works += [group.send([source], peer, _MESSAGE_TAG) for peer, source in sources.items()]
    return Messages(works, result, [*sources.values(), *targets.values()])


def start_all_to_all(
    outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor], group: Any, result: Callable[[], torch.Tensor]
) -> Messages:
    """Start an all-to-all, as a native collective or else as an `exchange`.

    Each list has a contiguous tensor for each rank. Only a native collective moves the tensors for this rank.
    """
    if not has_native_collectives(outgoing[0].device, group):
        return exchange(outgoing, incoming, group, result)
    with lost_contact():
        work = dist.all_to_all([*map(as_bytes, incoming)], [*map(as_bytes, outgoing)], group, async_op=True)
    return Messages([work], result)


def start_all_gather(shard: torch.Tensor, rows: int, group: dist.ProcessGroup) -> Messages:
    """Start to gather a tensor with this many `rows` from the ranks' `Shard(0)` shards, which may be uneven."""
    counts = rows_by_rank(rows, group.size())
    if len(counts) == 1:
        return Messages([], shard.contiguous)
    if has_native_collectives(shard.device, group):
        whole = shard.new_empty(counts[0] * len(counts), *shard.shape[1:])
        target, source = as_bytes(whole), as_bytes(padded(shard, counts[0]))
        with lost_contact():
            work = all_gather_single(target, source, group, async_op=True)
        return Messages([work], lambda: whole[:rows])

    whole = shard.new_empty(rows, *shard.shape[1:])
    parts = whole.split(counts)
    own = parts[group.rank()].copy_(shard)
    return exchange([own] * len(counts), parts, group, lambda: whole)


def start_reduce_scatter(gradient: torch.Tensor, group: dist.ProcessGroup) -> Messages:
    """Start a reduce-scatter, whose result is this rank's rows of the mean over ranks."""
    rank, ranks, rest = group.rank(), group.size(), gradient.shape[1:]
    counts = rows_by_rank(len(gradient), ranks)
    if ranks > 1 and has_native_collectives(gradient.device, group):  # Before 2.29.7, NCCL's mean of one rank is wrong.
        result = gradient.new_empty(counts[0], *rest)
        whole = padded(gradient, counts[0] * ranks)
        with lost_contact():
            work = reduce_scatter_single(_real(result), _real(whole), dist.ReduceOp.AVG, group, async_op=True)
        return Messages([work], lambda: result[: counts[rank]])

    rows = gradient.contiguous().split(counts)
    parts = [rows[rank] if peer == rank else torch.empty_like(rows[rank]) for peer in range(ranks)]

    def mean() -> torch.Tensor:
        # Each part is divided before it is added, or float16 could overflow.
        total = parts.pop((rank + 1) % ranks).div_(ranks) if ranks > 1 else parts.pop().clone()
        while parts:
            total.add_(parts.pop(), alpha=1 / ranks)
        return total

    return exchange(rows, parts, group, mean)


def start_all_reduce(gradient: torch.Tensor, group: dist.ProcessGroup) -> Messages:
    """Start an all-reduce, whose result is the mean over ranks in a new tensor."""
    return start_sum_in_place(torch.div(gradient, group.size(), out=gradient.new_empty(gradient.shape)), group)


def start_sum_in_place(total: torch.Tensor, group: dist.ProcessGroup) -> Messages:
    """Start an all-reduce that overwrites `total` with its sum over ranks."""
    if group.size() == 1:
        return Messages([], lambda: total)
    lent = total.detach()
    with lost_contact():
        return Messages([dist.all_reduce(lent, group=group, async_op=True)], lambda: total, [lent])


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def finish(messages: Messages) -> torch.Tensor:
    """Wait for a collective, and for gloo to release the views that it was lent. Then return the result."""
    with lost_contact():
        while messages.works:
            if work := messages.works.pop():
                work.wait()
            del work
    await_release(messages.lent)
    return messages.result()


def from_first_rank(tensor: torch.Tensor, group: dist.ProcessGroup, device: torch.device) -> torch.Tensor:
    """Broadcast rank 0's value of `tensor`, and return it on `device`. The other ranks' tensors stay as they are."""
    if group.rank() == 0:
        value = tensor.to(device).contiguous()
    else:
        value = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if value.numel() and group.size() > 1:
        with lost_contact():
            dist.broadcast(as_bytes(value), group=group, group_src=0)
    return value


class Group(Named):
    """A trace's placeholder for a process group. The `Link` of the same name replaces it when the trace runs."""

    def __init__(self, name: str, rank: int, size: int) -> None:
        super().__init__(name)
        self.rank, self.size = rank, size


class Link(Channel):
    """The channel of a live process group. `in_trace` is the `Group` that stands for it in traces."""

    def __init__(self, name: str, group: dist.ProcessGroup) -> None:
        super().__init__(name)
        self.group, self.in_trace = group, Group(name, group.rank(), group.size())
        self.rounds = 0  # The exchanges done so far by the current op, if it takes several.


def collective(name: str, start: Callable[..., Messages], rules: Rules) -> Operator:
    """Define an asynchronous collective op. In a trace it takes the arguments of `start`, the last as a `Group`."""
    return asynchronous(name, lambda *args: functools.partial(finish, start(*args[:-1], args[-1].group)), rules)


def is_collective(op: BoundSymbol) -> bool:
    """Whether the op communicates with other ranks, which its last argument shows by being a `Group`."""
    return bool(op.args) and isinstance(op.args[-1], Group)


def _rows_footprint(op: BoundSymbol, sizes: Sizes, input_bytes: int) -> Footprint:
    tensor, group, is_gather = op.args[0], op.args[-1], op.sym is all_gather.symbol
    rows, row_bytes = op.args[1] if is_gather else tensor.shape[0], input_bytes / tensor.shape[0]
    counts = rows_by_rank(rows, group.size)
    own, padded_rows = counts[group.rank], counts[0] * len(counts)
    if len(counts) > 1 and has_native_collectives(tensor.torch_device, group):
        result, sent = (padded_rows, counts[0]) if is_gather else (counts[0], padded_rows)
        copied = sent * (sent != tensor.shape[0] or not tensor.is_contiguous())
    elif is_gather:
        return Footprint(None if len(counts) == 1 else math.ceil(rows * row_bytes))
    else:
        result, copied = own, own * max(0, len(counts) - 2) + rows * (not tensor.is_contiguous())
    return Footprint(math.ceil(result * row_bytes), math.ceil(copied * row_bytes), holds_input=True)


all_gather = collective("all_gather", start_all_gather, Rules(footprint=_rows_footprint))
reduce_scatter = collective("reduce_scatter", start_reduce_scatter, Rules(footprint=_rows_footprint))
all_reduce = collective("all_reduce", start_all_reduce, Rules(footprint=lambda op, _, size: Footprint(size), trips=2))
