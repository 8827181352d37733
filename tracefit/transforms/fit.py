"""`Fit` for one captured trace: a program for each situation, within the budget."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.errors import TracefitError
from tracefit.executors.aten import kind_of
from tracefit.executors.loss import Chunking, chunkings_for
from tracefit.executors.rules.base import Sizes
from tracefit.executors.unsynced import Sync
from tracefit.ir import Region, Tag, is_view, ops_of, tag_of
from tracefit.transforms.chunks import chunked, loss_name
from tracefit.transforms.fusion.cheap import cheap_values
from tracefit.transforms.memory.blocks import Blocks
from tracefit.transforms.memory.budget import enough_for, format_bytes
from tracefit.transforms.memory.costs import copy_seconds, time_of
from tracefit.transforms.memory.describe import describe, price_offloads
from tracefit.transforms.memory.planner import OtherWay, Peaks, Planner
from tracefit.transforms.memory.simulate import Timeline
from tracefit.transforms.pipeline import Choices, Pipeline, Program
from tracefit.transforms.sharding.schedule import GatherSchedule
from tracefit.transforms.situation import Situation

_MOST_PROGRAMS, _MOST_SITUATIONS = 16, 4096
_WASTEFUL = 0.85  # A plan that recomputes is made anew for a call that would use less of the budget than this.
_OTHER_OUTPUTS = (
    "Fit has planned for a backward pass from the model's loss, and one from these outputs would exceed the budget. "
    "Compute the whole loss inside the model or outside it"
)
_OTHER_SYNC = (
    "Fit has planned at the forward pass, and this backward pass would exceed the budget because no_sync() has changed "
    "since. Put both passes inside it or both outside"
)


class NoPlan(NamedTuple):
    need: int
    message: str
    kinds: tuple[tuple[str, int], ...]  # What fills the smallest plan's peak.
    notes: tuple[str, ...] = ()


class _Saving(NamedTuple):
    recomputed: frozenset[str] = frozenset()
    offloaded: frozenset[str] = frozenset()
    chunkings: frozenset[tuple[str, Chunking]] = frozenset()  # Where a loss does not run in its fastest way.


_NONE = _Saving()
Timelines = Callable[[_Saving, int], Timeline]


class Fitter:
    """Each rank chooses what to recompute and offload for its own sizes, since that never changes the collectives.

    What does change them is a `level` that ranks agree on. 0 overlaps nothing; 1 gathers one bucket ahead.
    Higher ones spend what is left of the budget: on more prefetching, then on keeping the last segments' weights.

    If it `compiles`, the fused kernels of a plan are made before the plan is accepted, and their own buffers count.
    """

    def __init__(self, pipeline: Pipeline, budget: int, compiles: bool) -> None:
        self._pipeline, self._budget, self._compiles = pipeline, budget, compiles
        self._planner = Planner()
        self._chosen: dict[Situation, tuple[_Saving, int]] = {}
        self._programs: dict[Choices, Program] = {}
        self._checked: dict[tuple[Situation, int], Choices] = {}
        self._blocks = Blocks(ops_of(pipeline.joint), pipeline.weights)
        self._plain = pipeline.split(pipeline.joint)
        forward, backward = (ops_of(trace) if trace else [] for trace in self._plain)
        self._gathers = GatherSchedule(forward, backward, self._blocks, pipeline.weights, pipeline.transient)
        self._fixed = dict.fromkeys(self._gathers.pinned, False) | pipeline.fixed
        self._cheap: frozenset[str] = frozenset()
        if pipeline.fuser is not None and pipeline.fuser.keeps_in_registers and self._plain[1] is not None:
            pinned = {name for name, is_recomputed in self._fixed.items() if not is_recomputed} | pipeline.transient
            self._cheap = cheap_values(self._plain[0], self._plain[1], self._blocks, pipeline.fuser, pinned)
        self._fixed |= dict.fromkeys(self._cheap, True)
        self._fused: dict[str, bool] | None = None

    def highest_level(self, situation: Situation) -> int | NoPlan:
        if situation not in self._chosen:
            if len(self._chosen) >= _MOST_SITUATIONS:
                self._chosen.clear()
                self._checked.clear()
            saving, level, timeline = self._choose(situation)
            while self._has_grown(timeline):
                saving, level, timeline = self._choose(situation)
            if timeline.need > self._budget:
                return self._refusal(timeline, situation)
            self._chosen[situation] = saving, level
        return self._chosen[situation][1]

    def program(self, situation: Situation, level: int) -> Program:
        if (situation, level) not in self._checked:
            choices = self._choices(situation, self._chosen[situation][0], level)
            self.check(self._program(choices, is_kept=True), situation)
            self._checked[situation, level] = choices
        return self._program(self._checked[situation, level], is_kept=True)

    def check(
        self, program: Program, situation: Situation, present: int | None = None, sync: Sync | None = None
    ) -> None:
        planned, situation = situation.sync, dataclasses.replace(situation, sync=sync or situation.sync)
        timeline = program.timeline(situation, present)
        if (program.timeline(situation, present) if self._has_grown(timeline) else timeline).need > self._budget:
            # A larger budget buys a plan that saves more, so only what the largest plan needs is sure to be enough.
            largest = self._program(self._choices(situation, _NONE, 2 + len(self._gathers.by_segment)), is_kept=False)
            reason = _OTHER_OUTPUTS if situation.sync is planned else _OTHER_SYNC
            raise TracefitError(f'{reason}, or try Fit("{enough_for(largest.timeline(situation, present).need)}").')

    def _has_grown(self, timeline: Timeline) -> bool:
        fuser, ops = self._pipeline.fuser, [*timeline.forward_ops, *timeline.backward_ops]
        return self._compiles and fuser is not None and fuser.prepare(ops, timeline.sizes)

    def _program(self, choices: Choices, is_kept: bool) -> Program:
        program = self._programs.get(choices) or Program(self._pipeline, choices)
        if is_kept:
            self._programs.pop(choices, None)
            self._programs[choices] = program
            if len(self._programs) > _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        return program

    def _choices(self, situation: Situation, saving: _Saving, level: int) -> Choices:
        by_segment = list(self._gathers.by_segment.values())
        kept = max(0, level - 2)
        offloaded = saving.offloaded | self._pipeline.routed(situation).offloaded
        fastest = {name: next(iter(forms)) for name, forms in self._loss_forms(situation.sizes()).items()}
        return Choices(
            saving.recomputed,
            self._cheap,
            offloaded,
            tuple((fastest | dict(saving.chunkings)).items()),
            self._gathers.vectors.union(*by_segment[:kept]),
            tuple(item for names in by_segment[kept:] for item in names.items()),
            overlap=min(level, 2),
            is_fitted=True,
            growth=self._pipeline.movable.growth(offloaded, situation.sizes()),
        )

    def _loss_forms(self, sizes: Sizes) -> dict[str, dict[Chunking, BoundSymbol]]:
        """The ways to run each chunked loss, fastest first."""
        found = {}
        for op in self._pipeline.losses:
            forms = ((each, chunked(op, each, self._pipeline.fuses_loss)) for each in chunkings_for(op, sizes.is_cpu))
            found[loss_name(op)] = dict(sorted(forms, key=lambda each: time_of(each[1], sizes).seconds))
        return found

    def _choose(self, situation: Situation) -> tuple[_Saving, int, Timeline]:
        """The fastest that fits, with its level, or else the smallest."""

        @functools.cache
        def timeline(saving: _Saving, level: int) -> Timeline:
            return self._program(self._choices(situation, saving, level), saving == _NONE).timeline(situation)

        lowest = int(self._pipeline.is_sharded or self._pipeline.has_tiers)
        earlier = dict.fromkeys([_NONE, *(saving for saving, _ in list(self._chosen.values())[-_MOST_PROGRAMS:])])
        for saving in sorted(earlier, key=lambda each: sum(map(len, each))):
            if (0 if saving == _NONE else _WASTEFUL * self._budget) <= timeline(saving, lowest).need <= self._budget:
                return saving, (level := self._raised(situation, saving, lowest, timeline)), timeline(saving, level)
        fitting = []
        for level in range(lowest, -1, -1):
            saving = self._plan(situation, level, timeline)
            if timeline(saving, level).need <= self._budget:
                fitting.append((saving, level))
                if self._pipeline.must_move:  # Otherwise the room for copies in flight may be better spent.
                    break
        if fitting:
            saving, level = min(fitting, key=lambda each: timeline(*each).extra_seconds())
            level = self._raised(situation, saving, level, timeline)
        return saving, level, timeline(saving, level)

    def _plan(self, situation: Situation, level: int, timeline: Timelines) -> _Saving:
        (forward, backward), pipeline, sizes = self._plain, self._pipeline, situation.sizes()
        if backward is None:
            return _NONE
        if self._fused is None:
            self._fused = _fused_results(timeline(_NONE, level), self._fixed)
        fixed, fused, forms = self._fixed, self._fused, self._loss_forms(sizes)
        weights, ways = pipeline.transient | pipeline.weights.keys(), {x: [*forms[x].values()] for x in forms}
        graph = describe((forward, backward), self._blocks, sizes, fixed, weights, fused, ways)
        price = functools.partial(copy_seconds, tier=pipeline.movable.spare, profile=sizes.profile)
        price_offloads(graph, pipeline.routed(situation).offloaded, pipeline.movable.free(sizes), price)
        ops = graph.nodes(data="op")

        def saving(chosen: frozenset[Any]) -> _Saving:
            """Ops stand for their results, unless another segment reads those or they are recomputed anyway."""
            ways = {(x.op[0], [*forms[x.op[0]]][x.index]) for x in chosen if isinstance(x, OtherWay)}
            nodes = [each for each in chosen if not isinstance(each, OtherWay)]
            recomputed = frozenset(
                name
                for node in filter(ops.__getitem__, nodes)
                for name in graph.succ[node]
                if name not in fixed and all(ops[user].segment == ops[node].segment for user in graph.succ[name])
            )
            unstored = (name for name in fused if recomputed and not fused[name])
            return _Saving(recomputed.union(unstored), frozenset(x for x in nodes if ops[x] is None), frozenset(ways))

        def simulate(chosen: frozenset[Hashable]) -> Peaks:
            result = timeline(saving(chosen), level)
            segments = [*self._blocks.of(result.forward_ops, False)]
            segments += (self._blocks.count + each for each in self._blocks.of(result.backward_ops, True))
            beside = result.need - result.peak
            peaks = [0] * (2 * self._blocks.count)
            for segment, size in zip(segments, result.live, strict=False):
                peaks[segment] = max(peaks[segment], size + beside)
            return peaks[: self._blocks.count], peaks[self._blocks.count :], result.need

        return saving(self._planner.plan(graph, self._budget, simulate).repeated)

    def _raised(self, situation: Situation, saving: _Saving, level: int, timeline: Timelines) -> int:
        if level == 0:
            return 0
        sizes, weights = situation.sizes(), self._pipeline.weights
        extras = [max(map(sizes.bytes, weights.values()), default=0)]
        extras += (sum(sizes.bytes(weights[name]) for name in names) for names in self._gathers.by_segment.values())
        spare = self._budget - timeline(saving, level).need
        level += sum(total <= spare for total in itertools.accumulate(extras))
        while timeline(saving, level).need > self._budget:
            level -= 1
        return level

    def _refusal(self, smallest: Timeline, situation: Situation) -> NoPlan:
        need, held = smallest.need, smallest.held_output_bytes
        outputs = f" Outputs other than the loss add {format_bytes(held)}." if 100 * held > need else ""
        if has_cache := 100 * (cache := smallest.held_bytes(self._pipeline.cached_outputs)) > need:
            outputs += f" The cache of keys and values that it returns takes {format_bytes(cache)}."
        if others := situation.resident.others:
            outputs += f" Other tensors on the device take about {format_bytes(others)}."
        has_logits = any(kind_of(op) is torch.ops.aten.nll_loss_forward for op in smallest.forward_ops)
        is_new = self._pipeline.movable.spare is None and bool(smallest.backward_ops)
        ways = [
            *["use_cache=False"] * has_cache,
            "FSDP() on more ranks",
            *["ChunkedLoss()"] * has_logits,
            *["offload_to="] * is_new,
            "or a smaller batch",
        ]
        if situation.sync is not Sync.REDUCE:
            note = "Under no_sync(), each rank keeps whole gradients. Without it, they accumulate in their shards."
        elif present := situation.resident.gradients:
            note = f"That counts {format_bytes(present)} of earlier gradients. If they are not meant to accumulate, "
            note += "call zero_grad() before the forward pass."
        else:
            note = (
                f"Gradients that are kept from one call to the next add up to {format_bytes(smallest.gradient_bytes)}."
            )
        return NoPlan(
            need,
            f"No plan fits in {format_bytes(self._budget)}; the smallest needs {format_bytes(need, round_up=True)}.\n"
            f"{smallest.describe_peak()}{outputs}\n{note}\n"
            f'Try Fit("{enough_for(need)}"), {", ".join(ways)}.',
            tuple((kind.value, size) for kind, size in smallest.at_peak()[1].items()),
        )


def _fused_results(timeline: Timeline, fixed: Mapping[str, bool]) -> dict[str, bool]:
    """For each result that a region computes, whether either pass stores it. What must not be recomputed is stored."""
    ops = [*timeline.forward_ops, *timeline.backward_ops]
    stored = {each.name.removesuffix("_again") for op in ops for each in op.flat_proxy_outs}
    inner = (op for each in ops if (region := tag_of(each, Region)) for op in region.ops if not is_view(op))
    names = (each.name for op in inner if Tag.RECOMPUTED not in op.tags for each in op.flat_proxy_outs)
    return {name: name in stored or fixed.get(name) is False for name in names}
