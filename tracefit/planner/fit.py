"""`Fit` for one captured trace: a plan for each call, within the budget."""

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from thunder.core.symbol import BoundSymbol

from tracefit.errors import TracefitError
from tracefit.executors.costs import copy_seconds, time_of
from tracefit.executors.loss import Chunking, chunkings_for
from tracefit.executors.rules.base import Sizes
from tracefit.executors.unsynced import Sync
from tracefit.ir import Region, Tag, is_view, ops_of, tag_of
from tracefit.planner.blocks import Blocks
from tracefit.planner.call import CallSizes
from tracefit.planner.cheap import cheap_values
from tracefit.planner.choose import OtherVariant, Planner
from tracefit.planner.describe import describe, price_offloads
from tracefit.planner.fold import Estimate, Folder
from tracefit.planner.gathers import GatherSchedule
from tracefit.planner.refusal import NoPlan, refusal
from tracefit.planner.simulate import Timeline
from tracefit.transforms.budget import enough_for
from tracefit.transforms.chunks import chunked, loss_name
from tracefit.transforms.lower import Joint, Lowered, lower
from tracefit.transforms.plan import InFlight, Plan

_MOST_PROGRAMS, _MOST_CALLS = 16, 4096
_WASTEFUL = 0.85  # A plan that recomputes is made anew for a call that would use less of the budget than this.
_OTHER_OUTPUTS = (
    "Fit has planned for a backward pass from the model's loss, and one from these outputs would exceed the budget. "
    "Compute the whole loss inside the model or outside it"
)
_OTHER_SYNC = (
    "Fit has planned at the forward pass, and this backward pass would exceed the budget because no_sync() has changed "
    "since. Put both passes inside it or both outside"
)


class _Saving(NamedTuple):
    recomputed: frozenset[str] = frozenset()
    offloaded: frozenset[str] = frozenset()
    chunkings: frozenset[tuple[str, Chunking]] = frozenset()  # Where a loss does not run in its fastest way.


class _Level(NamedTuple):
    in_flight: InFlight
    kept_segments: int  # The last ones, whose weights stay gathered.


class Fitted(NamedTuple):
    plan: Plan
    need: int
    saved_bytes: int


_NONE = _Saving()
Estimates = Callable[[_Saving, int], Estimate]


class Fitter:
    """Each rank chooses what to recompute and offload for its own sizes, since that never changes the collectives.

    What does change them is a `_Level`, on whose index the ranks agree. Higher ones spend what is left of the budget.

    If it `compiles`, the fused kernels of a plan are made before the plan is accepted, and their own buffers count.
    """

    def __init__(self, joint: Joint, budget: int, compiles: bool) -> None:
        self._joint, self._budget, self._compiles, self._fuser = joint, budget, compiles, joint.context.fuser
        self._planner = Planner()
        self._chosen: dict[CallSizes, tuple[_Saving, int]] = {}
        self._checked: dict[tuple[CallSizes, int], Fitted] = {}
        self._needs: dict[tuple[Plan, CallSizes, int, Sync], int] = {}
        self._recent: deque[Lowered] = deque(maxlen=_MOST_PROGRAMS)  # Held, so that they are not lowered again.
        self._blocks = Blocks(ops_of(joint.trace), joint.weights)
        self._plain, self._folder = joint.unplanned(), Folder(joint, self._blocks)
        forward, backward = (ops_of(trace) if trace else [] for trace in self._plain)
        self._gathers = GatherSchedule(forward, backward, self._blocks, joint.weights, joint.transient)
        self._levels = [_Level(each, 0) for each in InFlight]
        self._levels += (_Level(InFlight.WINDOW, 1 + count) for count in range(len(self._gathers.by_segment)))
        self._fixed = dict.fromkeys(self._gathers.pinned, False) | joint.fixed
        self._cheap: frozenset[str] = frozenset()
        if self._fuser is not None and self._fuser.keeps_in_registers and self._plain[1] is not None:
            pinned = {name for name, is_recomputed in self._fixed.items() if not is_recomputed} | joint.transient
            self._cheap = cheap_values(self._plain[0], self._plain[1], self._blocks, self._fuser, pinned)
        self._fixed |= dict.fromkeys(self._cheap, True)
        self._fused: dict[str, bool] | None = None
        self.unsaved_bytes = functools.lru_cache(_MOST_CALLS)(self._unsaved_bytes)

    def highest_level(self, call: CallSizes) -> int | NoPlan:
        if call not in self._chosen:
            if len(self._chosen) >= _MOST_CALLS:
                self._chosen.clear()
                self._checked.clear()
                self._needs.clear()
            saving, level, timeline = self._choose(call)
            while self._has_grown(timeline):
                saving, level, timeline = self._choose(call)
            if timeline.own_need > self._budget:
                return refusal(timeline, call, self._budget)
            self._hold(timeline.lowered)
            self._chosen[call] = saving, level
        return self._chosen[call][1]

    def plan(self, call: CallSizes, level: int) -> Fitted:
        if (call, level) not in self._checked:
            lowered = self._hold(lower(self._joint, self._plan_for(call, self._chosen[call][0], level)))
            timeline = self.check(lowered, call)
            self._checked[call, level] = Fitted(lowered.plan, timeline.own_need, timeline.saved_bytes)
        return self._checked[call, level]

    def check(
        self, lowered: Lowered, call: CallSizes, present: int | None = None, sync: Sync | None = None
    ) -> Timeline:
        planned, call = call.sync, dataclasses.replace(call, sync=sync or call.sync)
        timeline = Timeline(lowered, call, present)
        timeline = Timeline(lowered, call, present) if self._has_grown(timeline) else timeline
        if timeline.own_need > self._budget:
            # A larger budget buys a plan that saves more, so only what the largest plan needs is sure to be enough.
            largest = Timeline(lower(self._joint, self._plan_for(call, _NONE, -1)), call, present)
            reason = _OTHER_OUTPUTS if call.sync is planned else _OTHER_SYNC
            raise TracefitError(f'{reason}, or try Fit("{enough_for(largest.own_need)}").')
        return timeline

    def _unsaved_bytes(self, call: CallSizes) -> int:
        """What the same call would need under `no_grad`, beside what is there before it."""
        return Timeline(self._hold(lower(self._joint, self._plan_for(call, _NONE, 0))), call, 0).unsaved_bytes

    def need_of(self, lowered: Lowered, call: CallSizes, present: int, sync: Sync) -> int:
        """Checks a backward pass other than the planned one."""
        if (key := (lowered.plan, call, present, sync)) not in self._needs:
            self._needs[key] = self.check(lowered, call, present, sync).own_need
        return self._needs[key]

    def _has_grown(self, timeline: Timeline) -> bool:
        ops = [*timeline.forward_ops, *timeline.backward_ops]
        return self._compiles and self._fuser is not None and self._fuser.prepare(ops, timeline.sizes)

    def _hold(self, lowered: Lowered) -> Lowered:
        if lowered not in self._recent:
            self._recent.append(lowered)
        return lowered

    def _plan_for(self, call: CallSizes, saving: _Saving, level: int) -> Plan:
        (in_flight, kept), by_segment = self._levels[level], list(self._gathers.by_segment.values())
        sizes, gathered = call.sizes(), self._gathers.vectors.union(*by_segment[:kept])
        fastest = {name: next(iter(forms)) for name, forms in self._loss_forms(sizes).items()}
        return dataclasses.replace(
            self._joint.plan(sizes, saving.recomputed | self._cheap, saving.offloaded, gathered, in_flight),
            cheap=self._cheap,
            chunkings=tuple((fastest | dict(saving.chunkings)).items()),
            gathered_before=tuple(item for names in by_segment[kept:] for item in names.items()),
            reuses_buffers=True,
            delivers_early=True,
        )

    def _loss_forms(self, sizes: Sizes) -> dict[str, dict[Chunking, BoundSymbol]]:
        """The ways to run each chunked loss, fastest first."""
        found = {}
        for op in self._joint.losses:
            forms = ((each, chunked(op, each, self._joint.fuses_loss)) for each in chunkings_for(op, sizes.is_cpu))
            found[loss_name(op)] = dict(sorted(forms, key=lambda each: time_of(each[1], sizes).seconds))
        return found

    def _choose(self, call: CallSizes) -> tuple[_Saving, int, Timeline]:
        """The fastest that fits, with its level, or else the smallest."""
        plan_for = functools.cache(functools.partial(self._plan_for, call))

        @functools.cache
        def timeline(saving: _Saving, level: int) -> Timeline:
            lowered = lower(self._joint, plan_for(saving, level))
            return Timeline(self._hold(lowered) if saving == _NONE else lowered, call)

        @functools.cache
        def estimate(may_fold: bool, saving: _Saving, level: int) -> Estimate:
            return self._folder.estimate(plan_for(saving, level), call, lambda: timeline(saving, level), may_fold)

        choice = self._search(call, functools.partial(estimate, True), timeline)
        if self._budget < timeline(*choice).need != estimate(True, *choice).need:
            choice = self._search(call, functools.partial(estimate, False), timeline)
        return *choice, timeline(*choice)

    def _search(self, call: CallSizes, estimate: Estimates, timeline: Callable[..., Timeline]) -> tuple[_Saving, int]:
        lowest = int(self._joint.is_sharded or bool(self._joint.context.places))
        earlier = dict.fromkeys([_NONE, *(saving for saving, _ in list(self._chosen.values())[-_MOST_PROGRAMS:])])
        for saving in sorted(earlier, key=lambda each: sum(map(len, each))):
            if (0 if saving == _NONE else _WASTEFUL * self._budget) <= estimate(saving, lowest).need <= self._budget:
                return saving, self._raised(call, saving, lowest, estimate)
        fitting = []
        for level in range(lowest, -1, -1):
            saving = self._saving(call, level, estimate)
            if estimate(saving, level).need <= self._budget:
                fitting.append((saving, level))
                if self._joint.must_move:  # Otherwise the room for copies in flight may be better spent.
                    break
        if not fitting:
            return saving, level
        saving, level = min(fitting, key=lambda each: len(fitting) > 1 and timeline(*each).extra_seconds())
        return saving, self._raised(call, saving, level, estimate)

    def _saving(self, call: CallSizes, level: int, estimate: Estimates) -> _Saving:
        (forward, backward), joint, sizes = self._plain, self._joint, call.sizes()
        if backward is None:  # Only the losses' chunks can shrink.
            names = [*(by_name := self._loss_forms(sizes))]
            smaller = (
                _Saving(chunkings=frozenset(zip(names, x, strict=True))) for x in zip(*by_name.values(), strict=False)
            )
            choices = [_NONE, *itertools.islice(smaller, 1, None)]
            return next((x for x in choices if estimate(x, level).need <= self._budget), choices[-1])
        if self._fused is None:
            self._fused = _fused_results(estimate(_NONE, level), self._fixed)
        fixed, fused, forms = self._fixed, self._fused, self._loss_forms(sizes)
        weights, ways = joint.transient | joint.weights.keys(), {x: [*forms[x].values()] for x in forms}
        graph = describe((forward, backward), self._blocks, sizes, fixed, weights, fused, ways)
        price = functools.partial(copy_seconds, tier=joint.movable.spare, profile=sizes.profile)
        price_offloads(graph, joint.movable.fixed(sizes), joint.movable.free(sizes), price)
        ops = graph.nodes(data="op")

        def saving(chosen: frozenset[Any]) -> _Saving:
            """Ops stand for their results, unless another segment reads those or they are recomputed anyway."""
            ways = {(x.op[0], [*forms[x.op[0]]][x.index]) for x in chosen if isinstance(x, OtherVariant)}
            nodes = [each for each in chosen if not isinstance(each, OtherVariant)]
            recomputed = frozenset(
                name
                for node in filter(ops.__getitem__, nodes)
                for name in graph.succ[node]
                if name not in fixed and all(ops[user].segment == ops[node].segment for user in graph.succ[name])
            )
            unstored = (name for name in fused if recomputed and not fused[name])
            return _Saving(recomputed.union(unstored), frozenset(x for x in nodes if ops[x] is None), frozenset(ways))

        return saving(self._planner.plan(graph, self._budget, lambda x: estimate(saving(x), level)[:3]).repeated)

    def _raised(self, call: CallSizes, saving: _Saving, level: int, estimate: Estimates) -> int:
        if level == 0:
            return 0
        sizes, weights = call.sizes(), self._joint.weights
        extras = [max(map(sizes.bytes, weights.values()), default=0)]
        extras += (sum(sizes.bytes(weights[name]) for name in names) for names in self._gathers.by_segment.values())
        spare = self._budget - estimate(saving, level).need
        level += sum(total <= spare for total in itertools.accumulate(extras))
        while estimate(saving, level).need > self._budget:
            level -= 1
        return level


def _fused_results(estimate: Estimate, fixed: Mapping[str, bool]) -> dict[str, bool]:
    """For each result that a region computes, whether either pass stores it. What must not be recomputed is stored."""
    ops = [*estimate.timeline.forward_ops, *estimate.timeline.backward_ops]
    stored = {each.name.removesuffix("_again") for op in ops for each in op.flat_proxy_outs}
    inner = (op for each in ops if (region := tag_of(each, Region)) for op in region.ops if not is_view(op))
    names = (each.name for op in inner if Tag.RECOMPUTED not in op.tags for each in op.flat_proxy_outs)
    found = {name: name in stored or fixed.get(name) is False for name in names}
    return found | {name: found[like] for name, like in estimate.stands_for.items() if like in found}
