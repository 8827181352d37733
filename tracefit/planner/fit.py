"""`Fit` for one captured trace: a plan for each call, within the budget."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from tracefit.errors import TracefitError
from tracefit.executors.tiles import tile_sizes
from tracefit.executors.unsynced import Sync
from tracefit.ir import loops_in, ops_of
from tracefit.planner.call import CallSizes
from tracefit.planner.decide import Choice, Decision, fewest_moves
from tracefit.planner.fold import Folder
from tracefit.planner.host_capacity import HostCapacity, overflow
from tracefit.planner.moves import orders_of
from tracefit.planner.options import NOTHING, Options
from tracefit.planner.refusal import NoPlan, refusal, tier_refusal
from tracefit.planner.simulate import Timeline
from tracefit.transforms.budget import enough_for
from tracefit.transforms.lower import Joint, Lowered, lower
from tracefit.transforms.plan import OffDevice, Plan

_MOST_PROGRAMS, _MOST_CALLS = 16, 4096
_OTHER_OUTPUTS = (
    "Fit has planned for a backward pass from the model's loss, and one from these outputs would exceed the budget. "
    "Compute the whole loss inside the model or outside it"
)
_OTHER_SYNC = (
    "Fit has planned at the forward pass, and this backward pass would exceed the budget because no_sync() has changed "
    "since. Put both passes inside it or both outside"
)


class Fitted(NamedTuple):
    """A plan that fits, with the least budget that it needs and the bytes that it saves for the backward pass."""

    plan: Plan
    need: int
    saved_bytes: int


class Fitter:
    """Finds and caches a plan within the budget for each call of one captured trace.

    Each rank chooses what to recompute, offload and tile for its own sizes. None of that changes the collectives.

    If it `compiles`, the fused kernels of a plan are made before the plan is accepted, and their own buffers count.
    """

    def __init__(self, joint: Joint, budget: int, compiles: bool, capacity: HostCapacity) -> None:
        self._joint, self._budget, self._compiles, self._fuser = joint, budget, compiles, joint.context.fuser
        self._options, self._folder, self._capacity = Options(joint), Folder(joint), capacity
        self._chosen: dict[CallSizes, Choice] = {}
        self._checked: dict[tuple[CallSizes, int], Fitted] = {}
        self._other_passes: set[tuple[Plan, CallSizes, int, Sync]] = set()
        self._equal: dict[Hashable, Any] = {}  # Many calls have equal choices and plans, which are large.
        self._after_moving: list[Choice] = []
        self._recent: deque[Lowered] = deque(maxlen=_MOST_PROGRAMS)  # Held, so that they are not lowered again.
        self.unsaved_bytes = functools.lru_cache(_MOST_CALLS)(self._unsaved_bytes)

    def highest_level(self, call: CallSizes) -> int | NoPlan:
        """Search for the call's plan, and return the index of the highest `Level` that it fits at, or why none fits."""
        if call not in self._chosen:
            if len(self._chosen) >= _MOST_CALLS:
                self._chosen.clear()
                self._checked.clear()
                self._other_passes.clear()
                self._equal.clear()
            choice, timeline = self._choose(call)
            while self._has_grown(timeline):
                choice, timeline = self._choose(call)
            if failure := self._failure(timeline, call):
                return failure
            self._hold(timeline.lowered)
            self._chosen[call] = self._equal.setdefault(choice, choice)
        return self._chosen[call].level

    def off_device_for(
        self, off_device: OffDevice, call_with: Callable[[OffDevice], CallSizes]
    ) -> int | OffDevice | NoPlan | None:
        """What must be off the device for a call to fit that `highest_level` has no plan for with `off_device`.

        `call_with` describes the call for any such set. The result is None if nothing more can move, and a `NoPlan` if
        moving does not help. It is a level if this search finds a plan without moves, which that one has missed.
        """
        if not (orders := orders_of([*self._joint.context.parameters.values()], off_device))[0]:
            return None
        for may_fold in (True, False):
            decision = functools.cache(lambda each, may_fold=may_fold: self._decision(call_with(each), may_fold))
            found, choice = fewest_moves(off_device, orders, decision, self._budget)
            timeline = decision(found).timeline(choice)
            if timeline.need <= self._budget or timeline.need == decision(found).estimate(choice).need:
                break
        self._after_moving = [choice]
        if timeline.own_need > self._budget:
            return refusal(timeline, call_with(found), self._budget)
        if overflow(timeline.lowered, call := call_with(found), self._capacity):  # The real plan may offload less.
            return self._failure(self._choose(call)[1], call) or found
        if found != off_device:
            return found
        if self._has_grown(timeline):
            return self.off_device_for(off_device, call_with)
        self._hold(timeline.lowered)
        self._chosen[call] = choice
        return choice.level

    def plan(self, call: CallSizes, level: int) -> Fitted:
        """The call's plan at the `level` that the ranks have agreed on. `highest_level` must have accepted the call."""
        if (call, level) not in self._checked:
            lowered = self._hold(lower(self._joint, self._options.plan(call, self._chosen[call].saving, level)))
            timeline = self._check(lowered, call)
            plan = self._equal.setdefault(lowered.plan, lowered.plan)
            self._checked[call, level] = Fitted(plan, timeline.own_need, timeline.saved_bytes)
        return self._checked[call, level]

    def check_other(self, lowered: Lowered, call: CallSizes, present: int, sync: Sync) -> None:
        """Raise if a backward pass other than the planned one would exceed the budget."""
        if (key := (lowered.plan, call, present, sync)) not in self._other_passes:
            self._check(lowered, call, present, sync)
            self._other_passes.add(key)

    def _check(
        self, lowered: Lowered, call: CallSizes, present: int | None = None, sync: Sync | None = None
    ) -> Timeline:
        planned, call = call.sync, dataclasses.replace(call, sync=sync or call.sync)
        timeline = Timeline(lowered, call, present)
        timeline = Timeline(lowered, call, present) if self._has_grown(timeline) else timeline
        if timeline.own_need > self._budget:
            # A larger budget buys a plan that saves more, so only what the largest plan needs is sure to be enough.
            largest = Timeline(lower(self._joint, self._options.plan(call, NOTHING, -1)), call, present)
            reason = _OTHER_OUTPUTS if call.sync is planned else _OTHER_SYNC
            raise TracefitError(f'{reason}, or try Fit("{enough_for(largest.own_need)}").')
        return timeline

    def _failure(self, timeline: Timeline, call: CallSizes) -> NoPlan | None:
        if timeline.own_need > self._budget:
            return refusal(timeline, call, self._budget)
        return tier_refusal(timeline, call, self._capacity)

    def _unsaved_bytes(self, call: CallSizes) -> int:
        """The bytes that the same call would need under `no_grad`, beside those that are resident before it."""
        return Timeline(self._hold(lower(self._joint, self._options.plan(call, NOTHING, 0))), call, 0).unsaved_bytes

    def _has_grown(self, timeline: Timeline) -> bool:
        if not self._compiles or self._fuser is None or timeline.own_need > self._budget:
            return False
        ops = [*timeline.forward_ops, *timeline.backward_ops]
        tiles = [(ops_of(each.body), tile_sizes(each, timeline.sizes)[0]) for each in loops_in(ops)]
        return self._fuser.prepare([(ops, timeline.sizes), *tiles])

    def _hold(self, lowered: Lowered) -> Lowered:
        if lowered not in self._recent:
            self._recent.append(lowered)
        return lowered

    def _decision(self, call: CallSizes, may_fold: bool) -> Decision:
        spare = self._joint.movable.spare
        capacity = None if spare is None else self._capacity(spare.name)
        if spare is not None and capacity is not None:
            capacity -= sum(size for tier, _, size in call.resident.away if tier == spare.name)
        return Decision(self._options, self._folder, call, self._budget, capacity, may_fold)

    def _choose(self, call: CallSizes) -> tuple[Choice, Timeline]:
        earlier = [each.saving for each in list(self._chosen.values())[-_MOST_PROGRAMS:]]
        for may_fold in (True, False):
            decision = self._decision(call, may_fold)
            timeline = decision.timeline(choice := decision.choose(earlier, self._after_moving))
            if timeline.need <= self._budget or timeline.need == decision.estimate(choice).need:
                break
        return choice, timeline
