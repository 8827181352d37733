"""The Pareto front of one segment's strategies: those that no other beats in time, saved bytes and peaks at once."""

from collections.abc import Callable, Iterator

from tracefit.planner.segment import Outcome, Segment, bits

# The search is bounded by work, never by a clock: every rank and every run must find the same.
_OP_VISITS, _FEWEST_OP_VISITS = 500_000, 160_000  # For all distinct segments, and for each.
_PRICE_STEPS, _OFFLOAD_STEPS = 7, 4


def dominates(one: Outcome, other: Outcome) -> bool:
    """Whether `one` is no worse than `other` in cost, in saved bytes and in both peaks."""
    return one[0] <= other[0] and one[1] <= other[1] and one[2] <= other[2] and one[3] <= other[3]


class _Search:
    """A local search over which of a segment's ops are saved. `front` has the undominated outcomes so far."""

    def __init__(self, segment: Segment, op_visits: int) -> None:
        self.front: list[Outcome] = []
        self._segment = segment
        self._seen: dict[int, Outcome] = {}
        self._most_evaluations = max(200, op_visits // max(1, segment.size))
        largest = max(map(segment.bytes_of, bits(segment.free)), default=0)
        self.movable = sum(1 << op for op in bits(segment.free) if 100 * segment.bytes_of(op) > largest)
        self._near = dict.fromkeys(bits(self.movable), 0)
        for op in self._near:
            ancestors = segment.made_from(op)
            for _ in range(2):
                for each in bits(ancestors):
                    ancestors |= segment.made_from(each)
            for each in bits(ancestors & self.movable):
                self._near[op] |= 1 << each
                self._near[each] |= 1 << op

    def has_work_left(self) -> bool:
        """Whether the search has evaluated fewer choices than its limit."""
        return len(self._seen) < self._most_evaluations

    def outcome(self, keep: int) -> Outcome:
        """The outcome of saving the ops in the mask `keep`. It joins the `front` unless another dominates it."""
        keep |= self._segment.free & ~self.movable  # What is tiny is always saved.
        if keep not in self._seen:
            new = self._seen[keep] = self._segment.evaluate(keep)
            if not any(dominates(old, new) for old in self.front):
                self.front = [old for old in self.front if not dominates(new, old)] + [new]
        return self._seen[keep]

    def neighbours(self, start: Outcome) -> Iterator[Outcome]:
        """The outcomes with one more tensor saved than in `start`, one fewer, or one exchanged for another near it."""
        kept = start.kept & self.movable
        for op in bits(self.movable & (kept | start.repeated)):
            yield self.outcome(kept ^ 1 << op)
        for op in bits(kept):
            without = kept ^ 1 << op
            for other in bits(self._near[op] & self.outcome(without).repeated):
                yield self.outcome(without | 1 << other)

    def descend(self, best: Outcome, score: Callable[[Outcome], float]) -> Outcome:
        """Move from `best` to a neighbour with a lower `score`, until there is none or the work limit is reached."""
        while self.has_work_left():
            to_beat = score(best)
            better = next((each for each in self.neighbours(best) if score(each) < to_beat), None)
            if better is None:
                break
            best = better
        return best


def good_choices(segment: Segment, distinct: int) -> list[int]:
    """Search one segment for good sets of ops to save, and return them as bit masks.

    A rising price on bytes gives up the cheapest first; then the gaps are filled in. The work limit is shared among
    that many `distinct` segments.
    """
    search = _Search(segment, max(_FEWEST_OP_VISITS, _OP_VISITS // distinct))
    everything, nothing = search.outcome(segment.free), search.outcome(0)
    prices = sorted(max(segment.cost_of(op), 1e-12) / segment.bytes_of(op) for op in bits(search.movable))
    if prices:
        lowest, highest = prices[0], 4 * prices[-1]
        search.descend(nothing, lambda each: 50 * max(each[2:4]) + each.saved + each.cost / highest)
        for weight in (0.05, 2.0):  # How much a segment's own peak counts against the bytes that it saves.
            best = everything
            for step in range(_PRICE_STEPS):
                price = lowest * (highest / lowest) ** (step / (_PRICE_STEPS - 1))
                best = search.descend(best, _priced(price, weight))

    explored: set[Outcome] = set()
    while search.has_work_left() and (new := [each for each in search.front if each not in explored]):
        explored.add(start := new[len(new) // 2])
        list(search.neighbours(start))
    return [each.kept | segment.free & ~search.movable for each in sorted(search.front)]


def _priced(price: float, weight: float) -> Callable[[Outcome], float]:
    return lambda each: each.cost + price * (each.saved + weight * max(each.forward_peak, each.backward_peak))


def with_offloads(segment: Segment, outcomes: list[Outcome]) -> list[Outcome]:
    """The undominated among `outcomes` and their copies that offload a part of what they save.

    What is computed first is offloaded first, since it is needed last.
    """
    found = list(outcomes)
    for each in outcomes:
        counts = {-(-len(each.movable) * part // _OFFLOAD_STEPS) for part in range(1, _OFFLOAD_STEPS + 1)} - {0}
        evaluate = segment.in_each_variant[each.variant].evaluate
        found += (evaluate(segment.free & ~each.repeated, each.movable[:count]) for count in sorted(counts))
    return undominated(found)


def undominated(found: list[Outcome]) -> list[Outcome]:
    """The outcomes that no other dominates, cheapest first."""
    front: list[Outcome] = []
    for new in sorted(found):
        if not any(dominates(old, new) for old in front):
            front.append(new)
    return front
