"""The options that one captured trace has for saving memory, and the plan that follows from a choice among them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from thunder.core.symbol import BoundSymbol

from tracefit.executors.costs import copy_seconds, scratch_bytes, time_of
from tracefit.executors.loss.chunks import Chunking, chunkings_for
from tracefit.executors.rules.base import Sizes
from tracefit.ir import Loop, Region, Tag, is_view, ops_of, tag_of
from tracefit.planner.call import CallSizes
from tracefit.planner.cheap import cheap_values
from tracefit.planner.choose import OtherVariant, Planner
from tracefit.planner.describe import describe, price_offloads, shrink
from tracefit.planner.fold import Estimate
from tracefit.planner.gathers import GatherSchedule
from tracefit.transforms.chunks import chunked, loss_name
from tracefit.transforms.lower import Joint
from tracefit.transforms.plan import InFlight, Plan
from tracefit.transforms.tiles.loops import is_attention_backward

_MOST_TILES, _HEAD_GROUPS = 128, (2, 4, 8)
_SURCHARGES = (0, 1, 30, 1000)  # Multiples of a copy's time, added to its cost until the offloads fit the tier.


class Saving(NamedTuple):
    """One rank's choices for saving memory: what to recompute and offload, and how to chunk and tile."""

    recomputed: frozenset[str] = frozenset()
    offloaded: frozenset[str] = frozenset()
    chunkings: frozenset[tuple[str, Chunking]] = frozenset()  # The losses that do not use their fastest chunking.
    tiles: int = 0
    head_groups: int = 0


class Level(NamedTuple):
    """The choices that change the collectives: how many are in flight, and which weights stay gathered."""

    in_flight: InFlight
    kept_segments: int  # The last ones, whose weights stay gathered.


NOTHING = Saving()
Estimates = Callable[[Saving], Estimate]


class Options:
    """What one joint trace can recompute, offload, chunk and tile, and the search among those options.

    What changes the collectives is a `Level`, on whose index the ranks agree. Higher levels take more bytes.
    """

    def __init__(self, joint: Joint) -> None:
        self.joint, fuser, self._plain = joint, joint.context.fuser, joint.unplanned()
        forward, backward = (ops_of(trace) if trace else [] for trace in self._plain)
        self.gathers = GatherSchedule(forward, backward, joint.blocks, joint.weights, joint.transient)
        self._levels = [Level(each, 0) for each in InFlight]
        self._levels += (Level(InFlight.WINDOW, 1 + count) for count in range(len(self.gathers.by_segment)))
        self._fixed = dict.fromkeys(self.gathers.pinned, False) | joint.fixed
        self._cheap: frozenset[str] = frozenset()
        if fuser is not None and fuser.keeps_in_registers and self._plain[1] is not None:
            pinned = {name for name, is_recomputed in self._fixed.items() if not is_recomputed} | joint.transient
            self._cheap = cheap_values(self._plain[0], self._plain[1], joint.blocks, fuser, pinned)
        self._fixed |= dict.fromkeys(self._cheap, True)
        self._fused: dict[str, bool] | None = None
        self._in_tiles: dict[int, frozenset[str]] = {}
        self._planners: dict[int, Planner] = {}  # By the count of tiles.

    def plan(self, call: CallSizes, saving: Saving, level: int) -> Plan:
        """The `Plan` that carries out `saving` for this call, at the level with this index."""
        (in_flight, kept), by_segment = self._levels[level], list(self.gathers.by_segment.values())
        sizes, gathered = call.sizes(), self.gathers.vectors.union(*by_segment[:kept])
        fastest = {name: next(iter(forms)) for name, forms in self._loss_forms(sizes).items()}
        recomputed = saving.recomputed | self._cheap
        return dataclasses.replace(
            self.joint.plan(sizes, call.off_device, recomputed, saving.offloaded, gathered, in_flight),
            cheap=self._cheap,
            chunkings=tuple((fastest | dict(saving.chunkings)).items()),
            tiles=saving.tiles,
            head_groups=saving.head_groups,
            gathered_before=tuple(item for names in by_segment[kept:] for item in names.items()),
            reuses_buffers=True,
            delivers_early=True,
        )

    def tile_counts(self, sizes: Sizes) -> list[int]:
        """The numbers of tiles to try, in rising order.

        The last gives the smallest tiles that are worth having, so that a smaller batch needs no larger ones.
        """
        most = min(_MOST_TILES, -(-sizes.bytes(self.joint.largest_tileable) // sizes.profile.smallest_tile))
        return [*(2**power for power in range(1, (most - 1).bit_length())), most] if most > 2 else []

    def head_counts(self, sizes: Sizes) -> list[int]:
        """The numbers of head groups to try for attention's backward. There are none if its buffers are small."""
        ops = filter(is_attention_backward, ops_of(self._plain[1]) if self._plain[1] else ())
        largest = max((x for op in ops if 2 * (x := scratch_bytes(op, sizes)) > sizes.bytes(op.args[0])), default=0)
        return [count for count in _HEAD_GROUPS if largest // count >= sizes.profile.smallest_tile]

    def saving(
        self, call: CallSizes, loops: Saving, level: int, budget: int, capacity: int | None, estimate: Estimates
    ) -> Saving:
        """The cheapest saving with these `loops` that fits, or else the smallest.

        It offloads up to `capacity` bytes.
        """
        (forward, backward), joint, sizes = self._plain, self.joint, call.sizes()
        if backward is None:  # Only the losses' chunks can shrink.
            names = [*(by_name := self._loss_forms(sizes))]
            chunkings = (frozenset(zip(names, each, strict=True)) for each in zip(*by_name.values(), strict=False))
            choices = [loops, *(loops._replace(chunkings=each) for each in itertools.islice(chunkings, 1, None))]
            return next((each for each in choices if estimate(each).need <= budget), choices[-1])
        if self._fused is None:
            self._fused = _inner_results(estimate(NOTHING), self._fixed, Region)
        fixed, fused, forms = self._fixed, self._fused, self._loss_forms(sizes)
        weights, variants = joint.transient | joint.weights.keys(), {x: [*forms[x].values()] for x in forms}
        graph = describe((forward, backward), joint.blocks, sizes, fixed, weights, fused, variants)
        ops = graph.nodes(data="op")

        def saving(chosen: frozenset[Any]) -> Saving:
            """The planner's nodes as a `Saving`.

            Ops stand for their results, unless another segment reads those or they are recomputed anyway.
            """
            chunkings = {(x.op[0], [*forms[x.op[0]]][x.index]) for x in chosen if isinstance(x, OtherVariant)}
            nodes = [each for each in chosen if not isinstance(each, OtherVariant)]
            recomputed = frozenset(
                name
                for node in filter(ops.__getitem__, nodes)
                for name in graph.succ[node]
                if name not in fixed and all(ops[user].segment == ops[node].segment for user in graph.succ[name])
            )
            unstored = (name for name in fused if recomputed and not fused[name])
            offloaded = frozenset(each for each in nodes if ops[each] is None)
            return loops._replace(
                recomputed=recomputed.union(unstored), offloaded=offloaded, chunkings=frozenset(chunkings)
            )

        if loops.tiles:
            if loops.tiles not in self._in_tiles:
                everything = saving(frozenset(node for node, op in ops if op and not op.is_backward))
                inner = _inner_results(estimate(everything), fixed, Loop)
                self._in_tiles[loops.tiles] = frozenset(name for name, is_stored in inner.items() if not is_stored)
            shrink(graph, self._in_tiles[loops.tiles], loops.tiles)

        planner, movable = self._planners.setdefault(loops.tiles, Planner()), joint.movable
        is_idle = movable.spare and not sizes.is_cpu and self._levels[level].in_flight is not InFlight.NONE
        idle = estimate(NOTHING).timeline.idle_share(movable.spare) if is_idle else 0
        busy = estimate(NOTHING).timeline.host_share() if is_idle else 1
        price = functools.partial(copy_seconds, tier=movable.spare, profile=sizes.profile, busy=busy)
        for surcharge in _SURCHARGES:
            price_offloads(graph, movable.fixed(sizes), movable.free(sizes), price, surcharge, idle)
            found = saving(planner.plan(graph, budget, lambda each: estimate(saving(each))[:3]).repeated)
            if capacity is None or sum(graph.nodes[name]["bytes"] for name in found.offloaded) <= max(0, capacity):
                break
            if estimate(found).need > budget:
                break
        return found

    def _loss_forms(self, sizes: Sizes) -> dict[str, dict[Chunking, BoundSymbol]]:
        """The variants of each chunked loss, fastest first."""
        found = {}
        for op in self.joint.losses:
            forms = ((each, chunked(op, each, self.joint.fuses_loss)) for each in chunkings_for(op, sizes.is_cpu))
            found[loss_name(op)] = dict(sorted(forms, key=lambda each: time_of(each[1], sizes).seconds))
        return found


def _inner_results(estimate: Estimate, fixed: Mapping[str, bool], kind: type[Region]) -> dict[str, bool]:
    """For each result that a region of this `kind` computes, whether either pass stores it.

    A result that may not be recomputed counts as stored.
    """
    ops = [*estimate.timeline.forward_ops, *estimate.timeline.backward_ops]
    stored = {each.name.removesuffix("_recomputed") for op in ops for each in op.flat_proxy_outs}
    inner = (op for each in ops if (region := tag_of(each, kind)) for op in region.ops if not is_view(op))
    names = (each.name for op in inner if Tag.RECOMPUTED not in op.tags for each in op.flat_proxy_outs)
    found = {name: name in stored or fixed.get(name) is False for name in names}
    return found | {name: found[like] for name, like in estimate.stands_for.items() if like in found}
