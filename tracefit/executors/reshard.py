"""The ops that reshard an activation: they move it from one placement to another.

All take (tensor, order, source, target). `order` lists the tensor's dimensions from the outermost in memory, and the
result has that memory order too. `source` and `target` are each a `Place`, or None for a tensor of the full size.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from thunder.core.symbol import BoundSymbol

from tracefit.executors.collectives import (
    Messages,
    collective,
    exchange,
    has_native_collectives,
    start_all_to_all,
    start_sum_in_place,
)
from tracefit.executors.rules import sharding
from tracefit.executors.rules.base import Footprint, Rules, ShardingRule, Sizes, kernel_time
from tracefit.executors.rules.elementwise import VIEW
from tracefit.executors.symbols import Operator
from tracefit.ir import Tag, map_proxies
from tracefit.mesh.shards import even_range

Runs = tuple[tuple[int, int], ...]  # (rank, length) along an axis.
Order = Sequence[int]
Pieces = list[torch.Tensor]


class Place(NamedTuple):
    """A sharded placement with its sizes as numbers.

    The whole dimension `dim` is viewed as [outer, length, inner], and the middle axis is sharded. `runs` lists that
    axis's consecutive parts as (rank, length). Without any, the axis is sharded evenly.
    """

    dim: int
    outer: int
    length: int
    inner: int
    runs: Runs

    def ranges(self, rank: int, ranks: int) -> list[range]:
        """The ranges of the sharded axis that a rank holds."""
        if not self.runs:
            return [even_range(self.length, rank, ranks)]
        ends = itertools.accumulate(length for _, length in self.runs)
        return [range(end - n, end) for (owner, n), end in zip(self.runs, ends, strict=True) if owner == rank]


class _Window(NamedTuple):
    """A range of a placement's sharded axis, in a tensor that holds `length` indices of that axis."""

    place: Place
    length: int
    start: int
    count_: int


def _windows(place: Place | None, rank: int, ranks: int) -> list[tuple[list[_Window], list[_Window]]]:
    """For each of a rank's ranges, its window in the rank's own shard and in the whole tensor."""
    if place is None:
        return [([], [])]
    ranges = place.ranges(rank, ranks)
    *starts, own = itertools.accumulate(map(len, ranges), initial=0)
    pairs = zip(starts, ranges, strict=True)
    return [([_Window(place, own, at, len(x))], [_Window(place, place.length, x.start, len(x))]) for at, x in pairs]


@functools.lru_cache(maxsize=4096)
def _route(source: Place | None, target: Place | None, shift: int, sender: int, receiver: int, ranks: int) -> list[Any]:
    """For each piece that one rank sends to another, its windows in the sender's tensor and in the receiver's."""
    pairs = itertools.product(_windows(source, sender, ranks), _windows(target, receiver, ranks))
    if not (source and target and source.dim == target.dim):
        return [(held + wanted_of_all, held_of_all + wanted) for (held, held_of_all), (wanted, wanted_of_all) in pairs]
    pieces = []
    for ((held,), (has,)), ((wanted,), (needs,)) in pairs:
        start = max(has.start, needs.start + shift)
        if (count := min(has.start + has.count_, needs.start + shift + needs.count_) - start) > 0:
            offsets = (held, start - has.start), (wanted, start - shift - needs.start)
            pieces.append(tuple([each._replace(start=each.start + at, count_=count)] for each, at in offsets))
    return pieces


def _piece(tensor: torch.Tensor, order: Order, windows: Sequence[_Window]) -> torch.Tensor:
    tensor = tensor.permute(*order)
    for place, length, start, count in sorted(windows, key=lambda each: -order.index(each.place.dim)):
        dim = order.index(place.dim)
        tensor = tensor.unflatten(dim, (place.outer, length, place.inner)).narrow(dim + 1, start, count)
    return tensor


def _pieces(
    own: torch.Tensor, order: Order, source: Any, target: Any, shift: int, rank: int, ranks: int, peers: Sequence[int]
) -> tuple[torch.Tensor, list[Pieces], list[Pieces]]:
    """An empty result, and for each of the `peers` the views of `own` that go to it and of the result that it fills."""
    source, target, shape = source and Place(*source), target and Place(*target), [*own.shape]
    if source:
        shape[source.dim] = source.outer * source.length * source.inner
    if target:
        shape[target.dim] = target.outer * sum(map(len, target.ranges(rank, ranks))) * target.inner
    result = torch.empty_permuted(shape, [*order], dtype=own.dtype, device=own.device)
    sent = [[_piece(own, order, x) for x, _ in _route(source, target, shift, rank, peer, ranks)] for peer in peers]
    filled = [[_piece(result, order, x) for _, x in _route(source, target, shift, peer, rank, ranks)] for peer in peers]
    return result, sent, filled


def _own_shard(whole: torch.Tensor, order: Order, source: None, target: Any, rank: int, ranks: int) -> torch.Tensor:
    """This rank's shard of a whole tensor. It is a copy, since saving a view would keep the whole tensor alive."""
    result, (sent,), (filled,) = _pieces(whole, order, source, target, 0, rank, ranks, [rank])
    for piece, destination in zip(sent, filled, strict=True):
        destination.copy_(piece)
    return result


def _is_message(pieces: Pieces) -> bool:
    """Whether the pieces can be sent or received in place, without a buffer."""
    return len(pieces) == 1 and pieces[0].is_contiguous()


def _buffer(like: torch.Tensor, pieces: Pieces) -> tuple[torch.Tensor, Pieces]:
    """An empty message, and its views that have the pieces' shapes."""
    counts = [each.numel() for each in pieces]
    message = like.new_empty(sum(counts))
    return message, [part.view(each.shape) for part, each in zip(message.split(counts or 1), pieces, strict=False)]


def _packed(like: torch.Tensor, pieces: Pieces) -> torch.Tensor:
    if _is_message(pieces):
        return pieces[0]
    message, parts = _buffer(like, pieces)
    for part, piece in zip(parts, pieces, strict=True):
        part.copy_(piece)
    return message


def _start(own: torch.Tensor, order: Order, source: Any, target: Any, *rest: Any) -> Messages:
    """Start to reshard this rank's tensor from `source` to `target`.

    Without a `source` the ranks' tensors are partial sums. Without a `target` each rank gets the whole.
    """
    *shifted, group = rest
    rank, ranks, nothing = group.rank(), group.size(), own.new_empty(0)
    shift = _shift(source, target, *shifted) if shifted else 0
    result, sent, filled = _pieces(own, order, source, target, shift, rank, ranks, range(ranks))
    result.zero_() if shifted else None
    for piece, destination in zip(sent[rank], filled[rank], strict=True):
        destination.copy_(piece)
    for_all = _packed(own, sent[rank]) if target is None else None
    outgoing, incoming, arrivals = [nothing] * ranks, [nothing] * ranks, list[tuple[torch.Tensor, torch.Tensor]]()
    for peer in (peer for peer in range(ranks) if peer != rank):
        outgoing[peer] = _packed(own, sent[peer]) if for_all is None else for_all
        if source is not None and _is_message(filled[peer]):
            incoming[peer] = filled[peer][0]
        else:
            incoming[peer], parts = _buffer(own, filled[peer])
            arrivals += zip(filled[peer], parts, strict=True)

    def assemble() -> torch.Tensor:
        for destination, arrived in arrivals:
            destination.add_(arrived) if source is None else destination.copy_(arrived)
        return result

    outgoing, incoming = ([each if each.numel() else nothing for each in side] for side in (outgoing, incoming))
    return start_all_to_all(outgoing, incoming, group, assemble)


def _shift(source: Any, target: Any, start: int, pads: bool) -> int:
    """The source's index minus the target's, for the slice from `start` on.

    If the op `pads`, it is the slice's reverse: the source stands at `start` among zeros.
    """
    return -range(target[2])[start:].start if pads else range(source[2])[start:].start


def _start_sum(part: torch.Tensor, order: Order, source: None, target: None, group: dist.ProcessGroup) -> Messages:
    """Start an all-reduce of partial sums. Every rank gets the same bits."""
    ordered, back = part.permute([*order]), sorted(range(len(order)), key=order.__getitem__)
    if group.size() == 2 and not has_native_collectives(part.device, group):
        own, other = ordered.contiguous(), part.new_empty(ordered.shape)
        return exchange([own] * 2, [other] * 2, group, lambda: other.add_(own).permute(back))
    total = ordered.clone(memory_format=torch.contiguous_format)
    messages = start_sum_in_place(total, group)
    return Messages(messages.works, lambda: total.permute(back), messages.lent)


def _footprint(op: BoundSymbol, sizes: Sizes, input_bytes: int) -> Footprint:
    tensor, group = op.args[0], op.args[-1]
    order, *places = map_proxies(lambda each: sizes.value(each.expression), (tuple(op.args[1]), *op.args[2:-1]))
    counts = _elements(tuple(sizes.shape(tensor)), tensor.is_dense(), order, group.rank, group.size, *places)
    is_there = tensor.torch_device.type == sizes.profile.type
    result, packed, received = (is_there * sizes.rounded(each * tensor.torch_dtype.itemsize) for each in counts)
    return Footprint(result, packed + received, holds_input=not packed or op.sym is shift.symbol)


@functools.lru_cache(maxsize=1024)
def _elements(shape: Any, is_dense: bool, order: Order, rank: int, ranks: int, *places: Any) -> tuple[int, int, int]:
    """The numbers of elements in an exchange's result, in its buffers for sending, and in those for receiving."""
    source, target, *shifted = places
    own, peers = torch.empty_permuted(shape, [*order], device="meta"), [x for x in range(ranks) if x != rank]
    shift = _shift(source, target, *shifted) if shifted else 0
    result, sent, filled = _pieces(own, order, source, target, shift, rank, ranks, peers)
    packed = [x for each in sent[: None if target else 1] if not (is_dense and _is_message(each)) for x in each]
    received = [x for each in filled if not (source and _is_message(each)) for x in each]
    return math.prod(result.shape), sum(x.numel() for x in packed), sum(x.numel() for x in received)


def _sum_footprint(op: BoundSymbol, sizes: Sizes, input_bytes: int) -> Footprint:
    return Footprint(input_bytes, input_bytes * (not op.args[0].is_dense()), holds_input=True)


def _other_dimensions(op: BoundSymbol) -> ShardingRule:
    """The sharding rule of a reshard: a later mesh axis can shard the dimensions that it leaves alone."""
    return sharding.apart_from(op, {place[0] for place in op.args[2:4] if place})


_RULES = Rules(footprint=_footprint, sharding=_other_dimensions)
all_gather, reduce_scatter, all_to_all = (
    collective(name, _start, _RULES) for name in ("all_gather_shards", "reduce_scatter_shards", "all_to_all")
)
# It also takes `start` and `pads`, and moves only the indices whose owner a slice changes.
shift = collective("shift_shards", _start, _RULES.but(trips=0))
all_reduce_sum = collective("all_reduce_sum", _start_sum, _RULES.but(footprint=_sum_footprint, trips=2))
own_shard = Operator(
    "own_shard",
    _own_shard,
    rules=Rules(lambda op, x: kernel_time(x.profile, 2 * x.bytes(op.output), launches=2), sharding=_other_dimensions),
)
# It does nothing, but its inputs must exist at its place in the trace.
hold = Operator("hold", lambda *_: None, [Tag.EFFECT], rules=VIEW)


def collective_for(source: object, target: object) -> Operator:
    """The collective from a shard, or with no `source` from a partial sum, to a shard or to the whole."""
    return (all_to_all if target else all_gather) if source else reduce_scatter if target else all_reduce_sum
