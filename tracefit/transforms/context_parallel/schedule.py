"""When the exchanges of tokens are awaited, and which of them the backward pass repeats."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors import reshard
from tracefit.executors.collectives import Group, is_collective
from tracefit.executors.rules.base import kind_of
from tracefit.ir import Names, Tag, Tensor, Value, needed_for, origin_of, placed_like
from tracefit.transforms.blocks import Blocks


def _waits(ops: Sequence[BoundSymbol], group: Group) -> Iterator[tuple[BoundSymbol, BoundSymbol]]:
    """Each exchange of tokens in the group, and its wait."""
    own = (op for op in ops if is_collective(op) and op.args[-1] is group)
    started = {op.output.name: op for op in own if op.sym is not reshard.all_reduce_sum.symbol}
    return ((started[op.args[0].name], op) for op in ops if Tag.WAIT in op.tags and op.args[0].name in started)


def awaited_late(ops: Sequence[BoundSymbol], group: Group) -> list[BoundSymbol]:
    """Reorder the ops so that each exchange overlaps with those that do not need it, until its block ends."""
    waits, placed, late = {id(op) for _, op in _waits(ops, group)}, list[BoundSymbol](), list[BoundSymbol]()
    pending: set[str] = set()
    place: object = None
    for op in ops:
        if place != (place := (origin_of(op).block, Tag.BACKWARD in op.tags)) and not (late and _is_inner(op, late[0])):
            placed, late, pending = [*placed, *late], [], set()
        needs_one = any(each.name in pending for each in op.flat_proxy_args)
        if id(op) in waits or (needs_one and (Tag.VIEW in op.tags or kind_of(op) is torch.ops.aten.clone)):
            late.append(op)
            pending.update(each.name for each in op.flat_proxy_outs)
            continue
        if needs_one:
            placed += (now := needed_for(op.flat_proxy_args, late, keep=lambda _: False))
            late = [each for each in late if all(each is not other for other in now)]
            pending = {each.name for other in late for each in other.flat_proxy_outs}
        placed.append(op)
    return [*placed, *late]


def _is_inner(op: BoundSymbol, first: BoundSymbol) -> bool:
    """Whether both ops are in the same pass and outside any list of blocks.

    There each module is named as a block of its own, which is no reason to await an exchange.
    """
    is_same_pass = (Tag.BACKWARD in op.tags) == (Tag.BACKWARD in first.tags)
    return is_same_pass and not any(call.is_entry for each in (op, first) for call in origin_of(each).calls)


def repeated_in_backward(
    ops: Sequence[BoundSymbol],
    group: Group,
    parameters: Collection[str],
    outputs: Collection[str],
    names: Names,
    is_planned: bool,
) -> list[BoundSymbol]:
    """Tag the forward exchanges that the backward pass repeats, so that their results are not saved.

    A block can then be recomputed, and no rank keeps other ranks' tokens. The `outputs` are not gathered again.

    If each rank has its own plan (`is_planned`), the ranks must still repeat the same exchanges in the same order. So a
    `hold` op makes them all do that where the block's backward pass starts.
    """
    blocks, forward = Blocks(ops, parameters), [op for op in ops if Tag.BACKWARD not in op.tags]
    backward = ops[len(forward) :]
    segments = blocks.of(forward, is_backward=False), blocks.of(backward, is_backward=True)
    segment_of = dict(zip(map(id, ops), (*segments[0], *segments[1]), strict=True))
    users: dict[str, list[BoundSymbol]] = defaultdict(list)
    for op in ops:
        for each in op.flat_proxy_args:
            users[each.name].append(op)

    # Whether a value's segment could need it in backward, and whether it or a copy of it is read by another segment.
    is_needed: dict[str, bool] = defaultdict(bool)
    is_shared: dict[str, bool] = defaultdict(bool, dict.fromkeys(outputs, True))
    for op in reversed(forward):
        for each in op.flat_proxy_outs:
            for user in users[each.name]:
                made = [x.name for x in user.flat_proxy_outs if Tag.BACKWARD not in user.tags]
                is_near = segment_of[id(user)] == segment_of[id(op)]
                is_needed[each.name] |= is_near and (not made or any(map(is_needed.__getitem__, made)))
                is_copy = Tag.VIEW in user.tags or len(user.flat_proxy_args) == 1
                is_shared[each.name] |= not is_near or (is_copy and any(map(is_shared.__getitem__, made)))

    firsts = {segment_of[id(op)]: op for op in reversed(backward) if blocks.is_captured_backward(op)}
    held: dict[int, list[Tensor]] = defaultdict(list)
    transient: set[int] = set()
    for start, end in _waits(forward, group):
        if is_needed[end.output.name] and not is_shared[end.output.name] and segment_of[id(end)] in firsts:
            transient |= {id(start), id(end)}
            held[id(firsts[segment_of[id(end)]])].append(end.output)
    placed = []
    for op in ops:
        if is_planned and id(op) in held:
            placed.append(reshard.hold.bind(held[id(op)], Value(names.numbered("held"), "nothing"), placed_like(op)))
        placed.append(op.from_bsym(tags=op.tags | {Tag.TRANSIENT}) if id(op) in transient else op)
    return placed
