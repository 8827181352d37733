"""How context-parallel ranks deal out a sequence, and the ops that move its tokens between them.

A `Place` says where an axis lies in a tensor: the dimension, and the three factors of that dimension's whole size, of
which the second is the axis. Each rank has one stretch of the axis. Exchanges see tensors in their memory's `order`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from thunder.core.symbol import BoundSymbol

from tracefit.compat.symbolic import FloorDiv
from tracefit.executors.collectives import Messages, collective, start_all_to_all
from tracefit.executors.rules.base import Footprint, Rules, Sizes, kernel_time
from tracefit.executors.rules.elementwise import VIEW
from tracefit.executors.symbols import Operator
from tracefit.ir import Size, Tag, map_proxies, normal

Place = tuple[int, int, int, int]


def own_length(length: Size, rank: int, ranks: int) -> Size:
    """Where it does not divide, the first ranks get one more."""
    more = ranks - 1 - rank
    return (length + more) // ranks if isinstance(length, int) else normal(FloorDiv(length + more, ranks))


def stretch(length: int, rank: int, ranks: int) -> range:
    start = rank * (length // ranks) + min(rank, length % ranks)
    return range(start, start + own_length(length, rank, ranks))


def _shape(shape: Sequence[int], source: Place | None, target: Place | None, rank: int, ranks: int) -> list[int]:
    """Of a tensor that is cut at `target`, and no longer at `source`."""
    sizes = [*shape]
    if source is not None:
        sizes[source[0]] = math.prod(source[1:])
    if target is not None:
        sizes[target[0]] = target[1] * own_length(target[2], rank, ranks) * target[3]
    return sizes


def _box(tensor: torch.Tensor, order: Sequence[int], *cuts: tuple[Place | None, int, range]) -> torch.Tensor:
    """Each cut has a place, the length of its axis in this tensor, and the part of that to take."""
    tensor = tensor.permute(*order)
    found = [(order.index(place[0]), place, length, part) for place, length, part in cuts if place is not None]
    for dim, (_, outer, _, inner), length, part in sorted(found, key=lambda each: -each[0]):
        tensor = tensor.unflatten(dim, (outer, length, inner)).narrow(dim + 1, part.start, len(part))
    return tensor


def _empty(like: torch.Tensor, shape: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    return torch.empty_permuted(shape, [*order], dtype=like.dtype, device=like.device)


def _own_tokens(whole: torch.Tensor, order: Sequence[int], place: Place, rank: int, ranks: int) -> torch.Tensor:
    """A copy, or saving it would keep all of the whole."""
    own, result = stretch(place[2], rank, ranks), _empty(whole, _shape(whole.shape, None, place, rank, ranks), order)
    _box(result, order, (place, len(own), range(len(own)))).copy_(_box(whole, order, (place, place[2], own)))
    return result


def _send(
    sent: Sequence[torch.Tensor],
    places: Sequence[torch.Tensor],
    result: torch.Tensor,
    group: dist.ProcessGroup,
    adds: bool = False,
) -> Messages:
    """Each rank gets one of the `sent`, and its own go to one of the `places`, which are views of the `result`."""
    rank, nothing = group.rank(), result.new_empty(0)
    places[rank].copy_(sent[rank])
    peers = [peer for peer in range(group.size()) if peer != rank]
    outgoing, incoming = [nothing] * group.size(), [nothing] * group.size()
    for peer in peers:
        outgoing[peer] = sent[peer].contiguous() if sent[peer].numel() else nothing
        if (place := places[peer]).numel():
            incoming[peer] = place if place.is_contiguous() and not adds else place.new_empty(place.shape)

    def assemble() -> torch.Tensor:
        for place, arrived in zip(places, incoming, strict=True):
            if arrived is not nothing and arrived is not place:
                place.add_(arrived) if adds else place.copy_(arrived)
        return result

    return start_all_to_all(outgoing, incoming, group, assemble)


def _start_exchange(
    own: torch.Tensor, order: Sequence[int], source: Place | None, target: Place | None, group: dist.ProcessGroup
) -> Messages:
    """Without a `source` the ranks' tensors are terms of a sum. Without a `target` each rank gets the whole."""
    rank, ranks = group.rank(), group.size()
    result = _empty(own, _shape(own.shape, source, target, rank, ranks), order)
    lengths = [0 if each is None else each[2] for each in (source, target)]
    held, needed = ([stretch(length, peer, ranks) for peer in range(ranks)] for length in lengths)

    def all_of(place: Place | None, part: range) -> tuple[Place | None, int, range]:
        return place, len(part), range(len(part))

    sent = [_box(own, order, all_of(source, held[rank]), (target, lengths[1], each)) for each in needed]
    places = [_box(result, order, (source, lengths[0], each), all_of(target, needed[rank])) for each in held]
    return _send([sent[0].contiguous()] * ranks if target is None else sent, places, result, group, source is None)


def _start_shift(
    own: torch.Tensor,
    order: Sequence[int],
    source: Place,
    target: Place,
    start: int,
    pads: bool,
    group: dist.ProcessGroup,
) -> Messages:
    """The slice from `start` on. If it `pads`, the reverse: the source stands at `start` among zeros."""
    rank, ranks = group.rank(), group.size()
    result = _empty(own, _shape(own.shape, source, target, rank, ranks), order)
    offset = -range(target[2])[start:].start if pads else range(source[2])[start:].start
    held = [stretch(source[2], peer, ranks) for peer in range(ranks)]
    needed = [range(x.start + offset, x.stop + offset) for x in (stretch(target[2], at, ranks) for at in range(ranks))]

    def shared(tensor: torch.Tensor, own: range, other: range) -> torch.Tensor:
        part = range(len(own))[max(0, other.start - own.start) : max(0, other.stop - own.start)]
        return _box(tensor, order, (source, len(own), part))

    sent, places = [shared(own, held[rank], x) for x in needed], [shared(result, needed[rank], x) for x in held]
    return _send(sent, places, result.zero_(), group)


def _footprint(op: BoundSymbol, sizes: Sizes, input_bytes: int) -> Footprint:
    """A piece needs a buffer unless it lies in one stretch of memory."""
    tensor, order, group = op.args[0], op.args[1], op.args[-1]
    source, target = map_proxies(lambda each: sizes.value(each.expression), op.args[2:4])
    shape = _shape(given := sizes.shape(tensor), source, target, group.rank, group.size)
    result = sizes.rounded(math.prod(shape) * tensor.torch_dtype.itemsize) * bool(input_bytes or 0 in given)
    if op.sym is shift.symbol:
        return Footprint(result, holds_input=True)

    def is_one_stretch(shape: Sequence[int], place: Place | None) -> bool:
        return place is None or place[1] * math.prod(shape[dim] for dim in order[: order.index(place[0])]) == 1

    others, is_direct = 1 - 1 / group.size, tensor.is_dense() and is_one_stretch(given, target)
    sent = 0 if is_direct else input_bytes * (1 if target is None else others)
    received = (group.size - 1 if source is None else 0 if is_one_stretch(shape, source) else others) * result
    return Footprint(result, math.ceil(sent + received), holds_input=is_direct)


def _exchange(name: str, start: Callable[..., Messages] = _start_exchange, trips: int = 1) -> Operator:
    return collective(name, start, Rules(footprint=_footprint, trips=trips))


def _hold(*_: Any) -> None:
    """It only makes sure that its inputs are there at this point."""


own_tokens = Operator(
    "own_tokens", _own_tokens, rules=Rules(lambda op, x: kernel_time(x.profile, 2 * x.bytes(op.output), launches=2))
)
all_to_all, all_gather, reduce_scatter = map(_exchange, ("all_to_all", "all_gather_tokens", "reduce_scatter_tokens"))
shift = _exchange("shift_tokens", _start_shift, trips=0)
hold = Operator("hold", _hold, [Tag.EFFECT], rules=VIEW)
