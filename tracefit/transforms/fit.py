"""`Fit` for one captured trace: a program for each situation, within the budget."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable

import torch

from tracefit.errors import TracefitError
from tracefit.ir import ops_of
from tracefit.report.explain import describe_peak
from tracefit.transforms.memory.blocks import Blocks
from tracefit.transforms.memory.budget import enough_for, format_bytes
from tracefit.transforms.memory.describe import describe
from tracefit.transforms.memory.planner import Peaks, Planner
from tracefit.transforms.memory.simulate import Timeline
from tracefit.transforms.pipeline import Choices, Pipeline, Program
from tracefit.transforms.sharding.schedule import GatherSchedule
from tracefit.transforms.situation import Situation

_MOST_PROGRAMS, _MOST_SITUATIONS = 16, 4096
_MARGIN = 1.002  # For the small buffers of kernels that no rule describes.
_WASTEFUL = 0.85  # A plan that recomputes is made anew for a call that would use less of the budget than this.


class Fitter:
    """Each rank chooses what to recompute for its own sizes, since that never changes the collectives.

    What does change them is a `level` that the ranks agree on. 0 overlaps nothing, and 1 gathers one weight ahead.
    Higher ones spend what is left of the budget: on gathering two ahead, then on keeping the last segments' weights.
    """

    def __init__(self, pipeline: Pipeline, budget: int) -> None:
        self._pipeline, self._budget = pipeline, budget
        self._planner = Planner()
        self._chosen: dict[Situation, tuple[frozenset[str], int]] = {}
        self._programs: dict[Choices, Program] = {}
        self._checked: set[tuple[Situation, Choices]] = set()
        self._blocks = Blocks(ops_of(pipeline.joint), pipeline.weights)
        self._plain = pipeline.split(pipeline.joint)
        forward, backward = (ops_of(trace) if trace else [] for trace in self._plain)
        self._gathers = GatherSchedule(forward, backward, self._blocks, pipeline.weights, pipeline.transient)

    def highest_level(self, situation: Situation) -> int:
        if situation not in self._chosen:
            if len(self._chosen) >= _MOST_SITUATIONS:
                self._chosen.clear()
                self._checked.clear()
            self._chosen[situation] = self._choose(situation)
        return self._chosen[situation][1]

    def program(self, situation: Situation, level: int) -> Program:
        choices = self._choices(self._chosen[situation][0], level)
        program = self._program(choices, is_kept=True)
        if (situation, choices) not in self._checked:
            self.check(program.timeline(situation))
            self._checked.add((situation, choices))
        return program

    def check(self, timeline: Timeline) -> None:
        if (need := _need(timeline)) > self._budget:
            raise TracefitError(
                f"This pass needs {format_bytes(need, round_up=True)}, more than Fit planned for a backward pass from "
                f'the loss. Compute the whole loss inside the model or outside it, or try Fit("{enough_for(need)}").'
            )

    def _program(self, choices: Choices, is_kept: bool) -> Program:
        program = self._programs.get(choices) or self._pipeline.program(choices)
        if is_kept:
            self._programs.pop(choices, None)
            self._programs[choices] = program
            if len(self._programs) > _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        return program

    def _choices(self, recomputed: frozenset[str], level: int) -> Choices:
        by_segment = list(self._gathers.by_segment.values())
        kept = max(0, level - 2)
        return Choices(
            recomputed,
            self._gathers.vectors.union(*by_segment[:kept]),
            tuple(item for names in by_segment[kept:] for item in names.items()),
            prefetch=min(level, 2),
            is_fitted=True,
        )

    def _choose(self, situation: Situation) -> tuple[frozenset[str], int]:
        timelines: dict[Choices, Timeline] = {}

        def timeline(recomputed: frozenset[str], level: int) -> Timeline:
            choices = self._choices(recomputed, level)
            if choices not in timelines:
                timelines[choices] = self._program(choices, is_kept=not recomputed).timeline(situation)
            return timelines[choices]

        lowest = int(self._pipeline.is_sharded)
        for recomputed in sorted(dict.fromkeys([frozenset(), *(each.recomputed for each in self._programs)]), key=len):
            if (_WASTEFUL * self._budget if recomputed else 0) <= _need(timeline(recomputed, lowest)) <= self._budget:
                return recomputed, self._raised(situation, recomputed, lowest, timeline)
        for level in range(lowest, -1, -1):
            recomputed = self._plan(situation, functools.partial(timeline, level=level))
            if _need(timeline(recomputed, level)) <= self._budget:
                return recomputed, self._raised(situation, recomputed, level, timeline)
        raise TracefitError(self._refusal(timeline(recomputed, 0), situation))

    def _plan(self, situation: Situation, timeline: Callable[[frozenset[str]], Timeline]) -> frozenset[str]:
        forward, backward = self._plain
        if backward is None or _need(timeline(frozenset())) <= self._budget:
            return frozenset()
        fixed = dict.fromkeys(self._gathers.pinned, False) | self._pipeline.fixed
        graph = describe(
            (forward, backward),
            self._blocks,
            situation.sizes(),
            fixed,
            self._pipeline.transient | self._pipeline.weights.keys(),
        )

        def values(repeated: frozenset[Hashable]) -> frozenset[str]:
            """Their results, apart from those that another segment reads, and those that are recomputed anyway."""
            ops = graph.nodes(data="op")
            return frozenset(
                name
                for node in repeated
                for name in graph.succ[node]
                if name not in fixed and all(ops[user].segment == ops[node].segment for user in graph.succ[name])
            )

        def simulate(repeated: frozenset[Hashable]) -> Peaks:
            result = timeline(values(repeated))
            segments = [*self._blocks.of(result.forward_ops, False)]
            segments += (self._blocks.count + each for each in self._blocks.of(result.backward_ops, True))
            beside = _need(result) - result.peak
            peaks = [0] * (2 * self._blocks.count)
            for segment, size in zip(segments, result.live, strict=False):
                peaks[segment] = max(peaks[segment], size + beside)
            return peaks[: self._blocks.count], peaks[self._blocks.count :], _need(result)

        return values(self._planner.plan(graph, self._budget, simulate).repeated)

    def _raised(
        self,
        situation: Situation,
        recomputed: frozenset[str],
        level: int,
        timeline: Callable[[frozenset[str], int], Timeline],
    ) -> int:
        if level == 0:
            return 0
        sizes, weights = situation.sizes(), self._pipeline.weights
        extras = [max(map(sizes.bytes, weights.values()), default=0)]
        extras += (sum(sizes.bytes(weights[name]) for name in names) for names in self._gathers.by_segment.values())
        spare = self._budget - _need(timeline(recomputed, level))
        level += sum(total <= spare for total in itertools.accumulate(extras))
        while _need(timeline(recomputed, level)) > self._budget:
            level -= 1
        return level

    def _refusal(self, smallest: Timeline, situation: Situation) -> str:
        need = _need(smallest)
        held = smallest.held_output_bytes
        outputs = f" Outputs other than the loss add {format_bytes(held)}." if 100 * held > need else ""
        ways = ["FSDP() on more ranks", *["ChunkedLoss()"] * bool(outputs), "or a smaller batch"]
        accumulating = " while gradients accumulate" if situation.resident.gradients else ""
        return (
            f"No plan fits in {format_bytes(self._budget)}{accumulating}; the smallest needs "
            f"{format_bytes(need, round_up=True)}.\n{describe_peak(smallest)}{outputs}\n"
            f'Try Fit("{enough_for(need)}"), {", ".join(ways)}.'
        )


def _need(timeline: Timeline) -> int:
    return math.ceil(timeline.peak * _MARGIN) + timeline.held_output_bytes


def check_device(budget: int, device: torch.device) -> None:
    """What torch has reserved, and what the device has free, is all that tensors can ever get."""
    if device.type == "cuda":
        usable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        if budget > usable:
            raise TracefitError(
                f"Fit's budget of {format_bytes(budget)} is more than the {format_bytes(usable)} that are usable on "
                f"{device}. Lower it, and leave about a tenth for the allocator's fragmentation."
            )
