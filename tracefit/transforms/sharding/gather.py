"""The pass that all-gathers each weight from its shards, where it is used."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import coding, collectives
from tracefit.executors.aten import cast
from tracefit.executors.channels import awaited
from tracefit.executors.float8 import to_float8
from tracefit.executors.offload.ops import fetch
from tracefit.ir import (
    Names,
    Origin,
    Part,
    Payload,
    Scratch,
    Tag,
    Tensor,
    ops_of,
    origin_of,
    proxies_in,
    results_of,
    rewritten,
    with_inputs,
)
from tracefit.transforms.graph import Graph
from tracefit.transforms.sharding.float8 import Float8Cast, cast_of, gathered_in_float8
from tracefit.transforms.sharding.sharding import Sharding


def gather_weights(joint: TraceCtx, sharding: Sharding) -> TraceCtx:
    """Gather each sharded weight just before its first use.

    y = mm(x, w)    ->    pending = all_gather(w_shard)
                          w = wait(pending)
                          y = mm(x, w)

    A fetch from a tier and a cast come before the collective, and a custom gather's steps stand around it. With
    `reshard_after_forward` all of this is tagged transient, so the memory plan repeats it for backward.
    """
    names = Names(joint)
    shards = {
        arg.name: arg.changed(names.like(f"{arg.name}_shard"), rows=held.rows, dtype=held.dtype, device=held.device)
        for arg in joint.args
        if (held := sharding.held_as(arg.name, arg))
        and (held.rows or held.coding or held.tier or held.dtype != arg.torch_dtype)
    }
    args = [shards.get(arg.name, arg) for arg in joint.args]
    lifetime: set[object] = {Tag.TRANSIENT} if sharding.reshard_after_forward else set()

    casts = _float8_casts(joint, sharding, shards)
    # The gathered values take the weight's name, by which the planner knows them.
    values = {each.casting.output.name: each.casting.output.renamed(name) for name, each in casts.items()}
    owners = {each.scaling.output.name: name for name, each in casts.items()}
    weights, moved = {each.name: each for each in joint.args}, {id(op) for each in casts.values() for op in each}

    def gather(used: Tensor, origin: Origin, tags: set[object]) -> Iterator[BoundSymbol]:
        if (shard := shards.pop(name := owners.get(used.name, used.name), None)) is not None:
            tags = {origin, *tags, *lifetime}
            yield from _gathered(shard, weights[name], sharding, names, origin, tags, casts.get(name))

    ops = [with_inputs(op, values) for op in ops_of(joint) if id(op) not in moved]
    return before_first_use(joint, ops, gather, args, results_of(joint))


def _float8_casts(joint: TraceCtx, sharding: Sharding, shards: Collection[str]) -> dict[str, Float8Cast]:
    """The casts that each rank can make of its own shard. They take the place of a `Float8Gather`."""
    if not any(op.sym is to_float8.symbol for op in ops_of(joint)):
        return {}
    graph, found = Graph(joint), {}
    for weight in (each for each in joint.args if each.name in shards):
        held = sharding.held_as(weight.name, weight)
        if held and (held.coding is None or held.is_sent_in_float8) and (own := cast_of(weight, graph)):
            found[weight.name] = own
    return found


def before_first_use(
    joint: TraceCtx,
    ops: Sequence[BoundSymbol],
    make: Callable[[Tensor, Origin, set[object]], Iterator[BoundSymbol]],
    args: Sequence[Any],
    results: Any,
) -> TraceCtx:
    """A trace of these ops, where each is preceded by what `make` yields for its inputs, given its origin and pass."""

    def made(used: object, origin: Origin, tags: set[object]) -> list[BoundSymbol]:
        return [op for each in proxies_in(used) for op in make(each, origin, tags)]

    forward, backward = ([op for op in ops if (Tag.BACKWARD in op.tags) is kind] for kind in (False, True))
    placed = [x for op in forward for x in (*made(op.flat_proxy_args, origin_of(op), set()), op)]
    placed += made(results["outputs"], Origin(), set())
    placed += (x for op in backward for x in (*made(op.flat_proxy_args, origin_of(op), {Tag.BACKWARD}), op))
    return rewritten(joint, placed, args=args, results=results)


def _gathered(
    shard: Tensor,
    weight: Tensor,
    sharding: Sharding,
    names: Names,
    origin: Origin,
    tags: set[object],
    in_float8: Float8Cast | None,
) -> Iterator[BoundSymbol]:
    held = sharding.held_as(weight.name, weight)
    assert held is not None
    group = sharding.groups.shards if sharding.groups and held.rows else None

    def all_gather(
        own: Tensor, whole: Tensor, piece: int | str | None = None, tags: set[object] = tags
    ) -> Iterator[BoundSymbol]:
        part = Part(held.name, tuple(whole.shape), whole.torch_dtype, piece)
        payload = Payload((held.name,), origin.block, whole.example_bytes, (part,))
        return awaited(collectives.all_gather, (own, whole.shape[0], group), whole, names, tags, payload)

    if held.tier is not None:
        is_ready = not (group or held.coding or in_float8) and held.dtype == weight.torch_dtype
        fetched = weight if is_ready else shard.changed(names.like(f"{shard.name}_fetched"), device=weight.torch_device)
        payload = Payload((held.name,), origin.block, shard.example_bytes)
        yield from awaited(fetch, (shard, held.tier), fetched, names, tags, payload)
        if is_ready:
            return
        shard = fetched
    if in_float8 is not None:
        if shard.torch_dtype != weight.torch_dtype:
            yield cast(shard, shard := shard.changed(names.like(f"{shard.name}_cast"), dtype=weight.torch_dtype), tags)
        yield from gathered_in_float8(shard, in_float8, weight.name, group, all_gather, names, tags)
    elif held.coding is not None:
        pieces = tuple(
            Tensor(names.like(f"{shard.name}_piece"), shape, shape, dtype, shard.torch_device)
            for shape, dtype in held.coding.pieces
        )
        yield coding.encode.bind((shard, held.coding), pieces, tags | {Scratch(held.coding.encode_scratch)})
        joined = list(pieces)
        for index, piece in enumerate(pieces):
            if group is not None:
                rows = piece.shape[0] * group.size
                joined[index] = piece.changed(names.like(f"{weight.name}_pieces"), rows=rows)
                yield from all_gather(piece, joined[index], index)
        yield coding.decode.bind((joined, held.coding), weight, tags | {Scratch(held.coding.decode_scratch)})
    elif group is None:
        yield cast(shard, weight, tags)
    elif shard.torch_dtype == weight.torch_dtype:
        yield from all_gather(shard, weight)
    else:
        narrow = shard.changed(names.like(f"{shard.name}_cast"), dtype=weight.torch_dtype)
        yield cast(shard, narrow, tags)
        yield from all_gather(narrow, weight)
