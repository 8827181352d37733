"""Letting small weights share a collective."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import buckets, collectives
from tracefit.executors.channels import awaited
from tracefit.ir import Names, Payload, Tag, Tensor, in_order, ops_of, placed_like, rewritten, tag_of
from tracefit.transforms.sharding.float8 import SHARD_SCALES

T = TypeVar("T")


def into_buckets(items: Iterable[tuple[T, Payload, Hashable]], most_bytes: int) -> list[tuple[list[T], Payload]]:
    """Group the items into buckets of at most `most_bytes`. Return each bucket's items with their joint payload.

    Items of one kind share a bucket until it is full or the block ends. An item of more than half a bucket stays alone,
    since copying it would not pay.

    This reads only what is the same on all ranks, and since no bucket spans two blocks, none grows with depth.
    """
    found: list[list[tuple[T, Payload]]] = []
    filling: dict[Hashable, list[tuple[T, Payload]]] = {}
    for item, payload, kind in items:
        members = filling.get(kind, []) if 2 * payload.bytes <= most_bytes and most_bytes else []
        size = sum(each.bytes for _, each in members) + payload.bytes
        if not members or members[0][1].block != payload.block or size > most_bytes:
            found.append(members := [])
        members.append((item, payload))
        if 2 * payload.bytes <= most_bytes:
            filling[kind] = members
        filling = {key: each for key, each in filling.items() if each[0][1].block == payload.block}
    return [([item for item, _ in members], _joined([payload for _, payload in members])) for members in found]


def _joined(payloads: Sequence[Payload]) -> Payload:
    weights = tuple(dict.fromkeys(name for each in payloads for name in each.weights))
    parts = tuple(part for each in payloads for part in each.parts)
    return Payload(weights, payloads[0].block, sum(each.bytes for each in payloads), parts)


def weight_gathers(ops: Iterable[BoundSymbol]) -> Iterator[tuple[BoundSymbol, Payload]]:
    """The all-gathers of weights among these ops, each with its payload."""
    return ((op, payload) for op in ops if op.sym is collectives.all_gather.symbol and (payload := tag_of(op, Payload)))


def bucket_gathers(trace: TraceCtx, most_bytes: int) -> TraceCtx:
    """Gather a block's small weights at once, frozen or not and of any dtype, where the first of them is needed.

    a = wait(all_gather(a_shard))          packed = wait(all_gather(pack_shards([a_shard, b_shard])))
    ...                              ->    (a, b) = unpack_weights(packed)
    b = wait(all_gather(b_shard))
    """
    names, ops = Names(trace), ops_of(trace)
    waits = {op.args[0].name: op for op in ops if Tag.WAIT in op.tags}
    instead: dict[int, list[BoundSymbol]] = {}
    # The shards' float8 scales are needed to make their values, so the two cannot travel together.
    gathers = ((op, payload, payload.parts[0].piece == SHARD_SCALES) for op, payload in weight_gathers(ops))
    for members, payload in into_buckets(gathers, most_bytes):
        if len(members) == 1:
            continue
        first, group = members[0], members[0].args[-1]
        tags = placed_like(first) | (first.tags & {Tag.RECOMPUTED})
        weights = tuple(waits[op.output.name].output for op in members)
        shapes, dtypes = [each.shape for each in weights], [each.torch_dtype for each in weights]
        bucket = buckets.Bucket(names.numbered("bucket"), shapes, dtypes, group.rank, group.size)
        shape = 1, sum(bucket.bytes)
        own = Tensor(names.like(f"t_{bucket.name}_shard"), shape, shape, torch.uint8, weights[0].torch_device)
        packed = own.changed(names.like(f"t_{bucket.name}"), rows=bucket.ranks)
        instead |= {id(each): [] for op in members for each in (op, waits[op.output.name])}
        instead[id(first)] = [
            buckets.pack_shards.bind(([op.args[0] for op in members], bucket), own, tags),
            *awaited(collectives.all_gather, (own, bucket.ranks, group), packed, names, tags, payload),
            buckets.unpack_weights.bind((packed, bucket), weights, tags),
        ]
    ops = [each for op in ops for each in instead.get(id(op), [op])]
    return rewritten(trace, in_order(ops))
