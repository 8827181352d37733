"""The tiling pass: each group of ops that holds large tensors becomes a loop."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import tiles
from tracefit.executors.rules.base import Trait, has, tensors_of
from tracefit.ir import (
    Loop,
    Names,
    Tag,
    Tensor,
    is_symbol,
    is_view,
    must_run,
    needed_for,
    ops_of,
    placed_like,
    producers,
    proxies_in,
    results_of,
    rewritten,
    storages_of,
    values_of,
    weights_in,
)
from tracefit.transforms.blocks import Blocks
from tracefit.transforms.fusion.fuser import Fuser
from tracefit.transforms.plan import Plan
from tracefit.transforms.spmd.placement import PARTIAL, Shard
from tracefit.transforms.tiles.body import OWN_ARGUMENTS, Body
from tracefit.transforms.tiles.groups import Group, grouped, is_heavy
from tracefit.transforms.tiles.strategies import by_heads, can_tile

_NO_LARGER, _MUCH_SMALLER = 1.125, 0.5  # The first allows for a norm's statistics.


class Tileable(NamedTuple):
    """What the tiling pass needs to know of the whole step."""

    blocks: Blocks
    weights: Collection[str]  # The model's own tensors, and all that is made of them alone.
    largest: int  # The example bytes of the largest tensor that a loop could hold in tiles.
    fuser: Fuser | None  # If it keeps a region's values in registers, where tiles save nothing.


def tileable_tensors(joint: TraceCtx, own: Collection[str]) -> list[Tensor]:
    """The forward pass's activations that could exist only as tiles."""
    ops, weights = [op for op in ops_of(joint) if Tag.BACKWARD not in op.tags], weights_in(joint, own)
    made = (
        x for op in ops if not (is_view(op) or has(op, Trait.ATTENTION)) and can_tile(op) for x in op.flat_proxy_outs
    )
    return [each for each in made if each.name not in weights]


def run_in_tiles(trace: TraceCtx, step: Tileable, plan: Plan, finish: Callable[[TraceCtx], TraceCtx]) -> TraceCtx:
    """Run each group of ops whose rows are independent in a loop, so that only what leaves it is ever whole.

    h = mm(x, up)
    a = silu(h)        ->    (y,) = in_tiles(loop0, x, up, down)
    y = mm(a, down)

    A loop with smaller tensors gets fewer tiles, or none. `finish` runs the later passes on the trace of a tile.
    """
    ops, results = ops_of(trace), results_of(trace)
    items: Sequence[BoundSymbol | Group] = ops
    if plan.tiles:
        items = grouped(ops, step.blocks.of(ops, is_backward=isinstance(results, dict)), step.weights)
    loops, needed, placed = _Loops(trace, step, plan, finish), {each.name for each in proxies_in(results)}, []
    for item in reversed(items):  # So that a loop knows which of its results are read later.
        for op in reversed(loops.ops_for(item, needed)):
            if must_run(op) or op.tags & {Tag.ASYNC, Tag.WAIT} or any(x.name in needed for x in op.flat_proxy_outs):
                needed.update(each.name for each in op.flat_proxy_args)
                placed.append(op)
    return rewritten(trace, placed[::-1])


class _Loops:
    """Turns groups of ops into loop ops, and chooses each loop's number of tiles."""

    def __init__(self, trace: TraceCtx, step: Tileable, plan: Plan, finish: Callable[[TraceCtx], TraceCtx]) -> None:
        self._step, self._plan, self._finish, self._names = step, plan, finish, Names(trace)
        self._symbols = {each.name: each for each in values_of(trace) if is_symbol(each)}
        self._tensors = {each.name: each for each in values_of(trace)}
        self._makers, self._base = producers(ops_of(trace)), storages_of(ops_of(trace))
        others = (op for op in trace.bound_symbols if not can_tile(op) or has(op, Trait.ATTENTION))
        self._whole = {self._base(each) for op in others for each in op.flat_proxy_args}
        self._sources = functools.cache(self._find_sources)

    def ops_for(self, item: BoundSymbol | Group, needed: Collection[str]) -> list[BoundSymbol]:
        """The ops that replace a group or an op: a loop if that pays, or else plain ops. Later ops read `needed`."""
        if not isinstance(item, Group):
            is_wanted = self._plan.head_groups and is_attention_backward(item)
            if not (is_wanted and (found := by_heads(item))) or found[1].example < 2:
                return [item]
            (group := Group(found[1])).add(item, found[0])
            return [self._loop(group, item.flat_proxy_outs, self._plan.head_groups, lambda _: None)]

        wanted = [self._tensors[name] for name in item.made if name in needed]
        ops = needed_for(wanted, [op for op, _ in item.members])
        outputs = [self._tensors[name] for name in dict.fromkeys(map(self._base, wanted))]
        leaving = {each.name for each in outputs}
        inner = (x for op in ops if not is_view(op) for x in op.flat_proxy_outs if x.name not in leaving)
        largest = max((x.example_bytes for x in inner if isinstance(item.made[x.name], Shard)), default=0)
        is_one_kernel = (fuser := self._step.fuser) is not None and all(map(fuser.takes, ops))
        if (count := -(-self._plan.tiles * largest // self._step.largest)) < 2 or is_one_kernel:
            return ops
        # The views of its results are taken anew.
        views = [op for op in ops if is_view(op) and self._base(op.args[0]) in leaving]
        computing = set(map(id, needed_for(outputs, ops)))
        group = Group(item.axis)
        for op, strategy in item.members:
            if id(op) in computing:
                group.add(op, strategy)
        return [self._loop(group, outputs, count, self._repeats), *views]

    def _loop(
        self, group: Group, outputs: Sequence[Tensor], count: int, repeats: Callable[[Tensor], BoundSymbol | None]
    ) -> BoundSymbol:
        body = Body(group, count, self._names, self._symbols, self._step.weights, repeats).trace(outputs)
        ops, trace, inputs = [op for op, _ in group.members], self._finish(body), body.args[len(OWN_ARGUMENTS) :]
        sums = tuple(at for at, each in enumerate(outputs) if group.made[each.name] is PARTIAL)
        loop = Loop((), inputs, ops, outputs, body=trace, length=group.axis.size, count=count, sums=sums)
        widest = max(ops, key=lambda op: op.flat_proxy_outs[0].example_bytes)
        return tiles.bind(loop, self._names.numbered("loop"), placed_like(widest))

    def _repeats(self, tensor: Tensor) -> BoundSymbol | None:
        """The op that makes `tensor`, if a loop should recompute it tile by tile.

        A norm's result, say, is recomputed from its input, and so need not be kept whole from an earlier loop.
        """
        is_cheap = self._base(tensor) not in self._sources(self._base(tensor)) and can_tile(self._makers[tensor.name])
        return self._makers[tensor.name] if is_cheap else None

    def _find_sources(self, storage: str) -> frozenset[str]:
        """The storages to keep in the place of this one: sources that are no larger, or else the storage itself.

        A matmul is recomputed only if that saves much more.
        """
        op, tensor = self._makers.get(storage), self._tensors[storage]
        if op is None or storage in self._whole or not can_tile(op) or has(op, Trait.ATTENTION):
            return frozenset([storage])
        read = (self._base(each) for each in tensors_of(op) if each.name not in self._step.weights)
        sources = frozenset().union(*map(self._sources, read))
        share = _NO_LARGER if not is_heavy(op) else _MUCH_SMALLER * (Tag.RECOMPUTED in op.tags)
        is_worth = 0 < sum(self._tensors[each].example_bytes for each in sources) <= share * tensor.example_bytes
        return sources if is_worth else frozenset([storage])


def is_attention_backward(op: BoundSymbol) -> bool:
    """Whether `op` is attention's backward, the only kernel whose buffers are as large as its operands."""
    return has(op, Trait.ATTENTION) and Tag.BACKWARD in op.tags and Tag.RECOMPUTED not in op.tags
