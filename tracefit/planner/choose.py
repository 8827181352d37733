"""Choosing the cheapest activation checkpointing and offloading within a budget.

This module sees plain data, and imports no Thunder. Each segment has a few good strategies, searched once for all
segments that are alike. While a segment runs, forward or backward, the earlier ones hold what they have saved, so one
pass over the segments finds the best combination. What else is live at that time is read off the caller's simulation,
which also makes the final check of every plan.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy

from tracefit.planner.search import good_choices, undominated, with_offloads
from tracefit.planner.segment import Outcome, Segment, bits, segments_of

# For the ops that run again and the storages that move: the exact peak of each segment's forward and backward, and of
# everything else.
Peaks = tuple[Sequence[int], Sequence[int], int]
Simulate = Callable[[frozenset[Hashable]], Peaks]

_MOST_STATES = 2000
_MOST_ATTEMPTS = 8


@dataclass(frozen=True)
class OtherVariant:
    """The choice to run `op` as its variant with this index, and not as its first."""

    op: Any
    index: int


@dataclass(frozen=True)
class Solution:
    """The planner's choices for a whole step, with the seconds that they add and the simulated peak in bytes."""

    repeated: frozenset[Hashable]  # Ops, the storages that are offloaded, and each `OtherVariant`.
    cost: float
    peak: int


class Planner:
    """Picks a strategy for each segment of one trace.

    One planner serves all sizes of the trace: the choices that were good for the first size are weighed again for the
    others.
    """

    def __init__(self) -> None:
        self._choices: list[list[int]] = []

    def plan(self, graph: nx.DiGraph, budget: int, simulate: Simulate) -> Solution:
        """The cheapest plan found within `budget`, or else the smallest, which does not depend on the budget."""
        segments = segments_of(graph)
        is_for_other_sizes = bool(self._choices)
        # The search is not exhaustive, so more options do not by themselves promise a plan that is as good.
        can_offload = any(cost for _, cost in graph.nodes(data="offload"))
        plans = [self._plan(segments, budget, simulate, offloads) for offloads in (False, True)[: 1 + can_offload]]
        best = min(plans, key=lambda each: (max(each.peak, budget), each.cost))
        # A refusal must not depend on earlier calls.
        return Planner().plan(graph, budget, simulate) if best.peak > budget and is_for_other_sizes else best

    def _plan(self, segments: Sequence[Segment], budget: int, simulate: Simulate, offloads: bool) -> Solution:
        def attempt(picks: Sequence[Outcome]) -> tuple[Solution, numpy.ndarray]:
            """Simulate the picks. Also returns the bytes in each segment's two peaks that the picks do not explain."""
            repeated = frozenset(
                node
                for segment, pick in zip(segments, picks, strict=True)
                for node in (
                    *(segment.forward[op] for op in bits(pick.repeated)),
                    *(segment.storages[x] for x in pick.moved),
                    *(
                        OtherVariant(op, variant)
                        for op, variant in segment.in_each_variant[pick.variant].variants.items()
                        if variant
                    ),
                )
            )
            forward, backward, rest = simulate(repeated)
            earlier = numpy.cumsum([0, *(pick.saved for pick in picks[:-1])])
            own = numpy.array([(pick.forward_peak, pick.backward_peak) for pick in picks])
            others = numpy.array([forward, backward]).T - own - earlier[:, None]
            return Solution(repeated, sum(pick.cost for pick in picks), max(rest, *forward, *backward)), others

        plan, at_first = attempt([segment.evaluate(segment.free) for segment in segments])
        if plan.peak <= budget:
            return plan
        options = self._options(segments, offloads)
        others, tried, margin = at_first, [], 0
        for count in range(_MOST_ATTEMPTS):
            within = _cheapest(options, others, budget - margin)
            if (picks := within or _smallest(options, others)) not in tried:
                tried.append(picks)
                candidate, observed = attempt(picks)
                if candidate.peak <= budget and (plan.peak > budget or candidate.cost < plan.cost):
                    plan = candidate
                others = numpy.maximum(others, observed) if count else observed
            elif within is None:
                break
            if plan.peak <= budget and (count or candidate.peak > 0.98 * budget):
                break
            if count:  # In a deep model, each new choice can miss by a little for a new reason.
                margin = 2 * (margin + candidate.peak - budget)
        if plan.peak <= budget:
            return plan
        smallest, observed = attempt(_smallest(options, at_first))
        return min(plan, smallest, attempt(_smallest(options, observed))[0], key=lambda each: (each.peak, each.cost))

    def _options(self, segments: Sequence[Segment], offloads: bool) -> list[list[Outcome]]:
        if not self._choices:
            alike = {segment.forward_key: segment for segment in segments}
            searched = {key: good_choices(segment, len(alike)) for key, segment in alike.items()}
            self._choices = [searched[segment.forward_key] for segment in segments]
        weighed: dict[Hashable, list[Outcome]] = {}
        for segment, choices in zip(segments, self._choices, strict=True):
            if segment.key not in weighed:
                own = [each.evaluate(keep) for each in segment.in_each_variant for keep in (segment.free, *choices)]
                own = undominated(own) if segment.variants else own
                weighed[segment.key] = with_offloads(segment, own) if offloads else own
        return [weighed[segment.key] for segment in segments]


def _needs(options: Sequence[Outcome], others: numpy.ndarray) -> numpy.ndarray:
    """The peak bytes of each option, apart from what earlier segments have saved."""
    return (numpy.array([(each.forward_peak, each.backward_peak) for each in options]) + others).max(1)


def _cheapest(options: Sequence[Sequence[Outcome]], others: numpy.ndarray, budget: int) -> list[Outcome] | None:
    """The cheapest option for each segment such that all fit in the budget, or None.

    It is dynamic programming over the bytes saved so far, which keeps only the states that no other beats in both bytes
    and cost.
    """
    saved, cost = numpy.zeros(1, dtype=numpy.int64), numpy.zeros(1)
    trail, later = [], _least_needs(options, others)[1:]
    for own, beside, least in zip(options, others, later, strict=True):
        needs = numpy.maximum(_needs(own, beside), least + numpy.array([each.saved for each in own]))
        state, option = numpy.nonzero(saved[:, None] + needs <= budget)
        if not len(state):
            return None
        saved = saved[state] + numpy.array([each.saved for each in own])[option]
        cost = cost[state] + numpy.array([each.cost for each in own])[option]
        order = numpy.lexsort((cost, saved))
        best_so_far = numpy.minimum.accumulate(cost[order])
        order = order[numpy.concatenate([[True], best_so_far[1:] < best_so_far[:-1] * (1 - 1e-9)])]
        order = order[numpy.linspace(0, len(order) - 1, min(len(order), _MOST_STATES)).round().astype(int)]
        saved, cost = saved[order], cost[order]
        trail.append((state[order], option[order]))

    picks, index = [], len(cost) - 1
    for own, (state, option) in zip(reversed(options), reversed(trail), strict=True):
        picks.append(own[option[index]])
        index = state[index]
    return _in_runs(picks[::-1], options, others, budget)


def _in_runs(
    picks: list[Outcome], options: Sequence[Sequence[Outcome]], others: numpy.ndarray, budget: int
) -> list[Outcome]:
    """Reorder the picks of equal segments so that equal picks are adjacent, if that fits too.

    Such a plan is quicker to simulate.
    """
    runs = itertools.groupby(range(len(picks)), lambda at: id(options[at]))
    ordered = [pick for _, run in runs for pick in sorted((picks[at] for at in run), key=lambda x: (x.saved, x))]
    earlier = numpy.cumsum([0, *(pick.saved for pick in ordered[:-1])])
    return ordered if (earlier + _needs(ordered, others)).max() <= budget else picks


def _least_needs(options: Sequence[Sequence[Outcome]], others: numpy.ndarray) -> list[int]:
    """For each segment, the fewest bytes that it and the later ones need, beside what is saved before it."""
    least = [-(2**60)]
    for own, beside in zip(reversed(options), others[::-1], strict=True):
        least.append(numpy.maximum(_needs(own, beside), least[-1] + numpy.array([each.saved for each in own])).min())
    return least[::-1]


def _smallest(options: Sequence[Sequence[Outcome]], others: numpy.ndarray) -> list[Outcome]:
    picks = _cheapest(options, others, _least_needs(options, others)[0])
    assert picks is not None
    return picks
