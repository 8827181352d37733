"""The search for one call's plan: first without loops, then with tiles, and last with parameters on the tier."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tracefit.planner import moves
from tracefit.planner.call import CallSizes
from tracefit.planner.fold import Estimate, Folder
from tracefit.planner.options import NOTHING, Options, Saving
from tracefit.planner.simulate import Timeline
from tracefit.transforms.lower import lower
from tracefit.transforms.plan import OffDevice

_WASTEFUL = 0.85  # A plan that recomputes is made anew for a call that would use less of the budget than this.
_WINDOW = 2  # The first level with the device's whole window in flight.


class Choice(NamedTuple):
    """A candidate plan: what this rank does to save memory, and the index of the `Level` for its collectives."""

    saving: Saving
    level: int


class Decision:
    """The search for one call's `Choice`, with a cache of the candidates that it has simulated.

    The spare tier has `capacity` for that many bytes of activations. Unless it `may_fold`, each estimate is exact.
    """

    def __init__(
        self, options: Options, folder: Folder, call: CallSizes, budget: int, capacity: int | None, may_fold: bool
    ) -> None:
        self._options, self._joint, self._call, self._budget, self._capacity = (
            options,
            options.joint,
            call,
            budget,
            capacity,
        )
        self._lowest = int(self._joint.is_sharded or bool(self._joint.context.places))
        self._folder, self._may_fold = folder, may_fold
        self._timelines: dict[Choice, Timeline] = {}
        self._estimates: dict[Choice, Estimate] = {}

    def timeline(self, choice: Choice) -> Timeline:
        """The exact simulation of a choice, on the whole lowered trace."""
        if choice not in self._timelines:
            plan = self._options.plan(self._call, *choice)
            self._timelines[choice] = Timeline(lower(self._joint, plan), self._call)
        return self._timelines[choice]

    def estimate(self, choice: Choice) -> Estimate:
        """The memory and the time of a choice, from a shortened trace where that is allowed and worthwhile."""
        if choice not in self._estimates:
            plan, whole = self._options.plan(self._call, *choice), functools.partial(self.timeline, choice)
            self._estimates[choice] = self._folder.estimate(plan, self._call, whole, self._may_fold)
        return self._estimates[choice]

    def fits(self, choice: Choice) -> bool:
        """Whether the choice's estimated need is within the budget."""
        return self.estimate(choice).need <= self._budget

    def choose(self, earlier: Iterable[Saving], known: Iterable[Choice]) -> Choice:
        """The fastest choice found that fits, or else the smallest.

        The `earlier` savings served other calls, and are tried first. The `known` choices should fit, and are the
        fallback.
        """
        for saving in sorted({NOTHING: None} | dict.fromkeys(earlier), key=lambda x: (x.tiles, sum(map(len, x[:3])))):
            choice = Choice(saving, self._lowest)
            least = 0 if saving == NOTHING else _WASTEFUL * self._budget
            if least <= self.estimate(choice).need <= self._budget and (
                not saving.offloaded or self._has_capacity(choice)
            ):
                return self._raised(choice)
        found = self._without_loops()
        if not any(map(self.fits, found)) and not self.estimate(found[-1]).timeline.peaks_at_end():
            found += self._with_loops()
        if fitting := [*filter(self.fits, found)] or [*filter(self.fits, known)]:
            return self._raised(min(fitting, key=lambda x: (not self._has_capacity(x), self.estimate(x).seconds)))
        return min(found, key=lambda each: self.estimate(each).need)

    def _has_capacity(self, choice: Choice) -> bool:
        return self._capacity is None or self.estimate(choice).offloaded <= max(0, self._capacity)

    def _best(self, loops: Saving, level: int, budget: int | None = None) -> Choice:
        def estimate(saving: Saving) -> Estimate:
            return self.estimate(Choice(saving, level))

        budget = self._budget if budget is None else budget
        return Choice(self._options.saving(self._call, loops, level, budget, self._capacity, estimate), level)

    def _without_loops(self) -> list[Choice]:
        """The best choices without tiles, with copies in flight and without.

        The memory for copies in flight may be better spent, so both are tried, unless the first fits and the requests
        alone make copies.
        """
        found = []
        for level in range(self._lowest, -1, -1):
            found.append(self._best(NOTHING, level))
            if self.fits(found[-1]) and level:
                found += self._with_window(found[-1])
                if self._joint.must_move:
                    break
        return found

    def _with_window(self, choice: Choice) -> list[Choice]:
        """The best choice with a whole window of copies in flight, if `choice` offloads from a GPU.

        There, copies are free only as far as enough of them are in flight.
        """
        if self._call.profile.type == "cpu" or not (choice.saving.offloaded or any(self._call.off_device)):
            return []
        return [self._best(Saving(tiles=choice.saving.tiles, head_groups=choice.saving.head_groups), _WINDOW)]

    def _smallest_with_loops(self, level: int) -> Choice | None:
        tiles, heads = self._counts()
        return self._best(Saving(tiles=tiles[-1], head_groups=heads[-1]), level, 0) if tiles[-1] or heads[-1] else None

    def _counts(self) -> tuple[list[int], list[int]]:
        sizes = self._call.sizes()
        return [0, *self._options.tile_counts(sizes)], [0, *self._options.head_counts(sizes)]

    def _with_loops(self) -> list[Choice]:
        """The choices with the fewest tiles and head groups that fit, and with a few more, which may recompute less."""
        found, (tiles, heads) = [], self._counts()
        for level in range(self._lowest, -1, -1):
            if (smallest := self._smallest_with_loops(level)) is None:
                break
            found += [smallest, smallest := self._fewest(smallest, "head_groups", heads)]
            if self.fits(smallest):
                found.append(least := self._fewest(smallest, "tiles", tiles))
                counts = tiles[tiles.index(least.saving.tiles) :: 2][:2]
                better = [self._best(Saving(tiles=x, head_groups=least.saving.head_groups), level) for x in counts]
                return [*found[2:], *better, *(self._with_window(better[-1]) if level else ())]
        return found

    def _fewest(self, choice: Choice, field: str, counts: Sequence[int]) -> Choice:
        """`choice` with the first of `counts` that fits as its `field`, or else the smaller of the two extremes."""
        choices = [choice._replace(saving=choice.saving._replace(**{field: each})) for each in counts]  # type: ignore[arg-type]
        if not self.fits(choices[-1]):
            return min(choices[0], choices[-1], key=lambda each: self.estimate(each).need)
        return choices[bisect.bisect_left(choices, True, hi=len(choices) - 1, key=self.fits)]

    def _raised(self, choice: Choice) -> Choice:
        """`choice` at a higher level, which spends the rest of the budget on prefetching and on gathered weights."""
        if choice.level == 0:
            return choice
        sizes, weights = self._call.sizes(), self._joint.weights
        extras = [max(map(sizes.bytes, weights.values()), default=0)] * (choice.level < _WINDOW)
        by_segment = self._options.gathers.by_segment.values()
        extras += (sum(sizes.bytes(weights[name]) for name in names) for names in by_segment)
        spare = self._budget - self.estimate(choice).need
        level = choice.level + sum(total <= spare for total in itertools.accumulate(extras))
        while not self.fits(choice._replace(level=level)):
            level -= 1
        return choice._replace(level=level)

    def smallest_choices(self) -> Iterable[list[Choice]]:
        """For each level, from the highest that is needed, the smallest saving with more and more loops."""
        tiles, heads = self._counts()
        for level in range(self._lowest, -1, -1):
            ladder = [self._best(NOTHING, level, 0)]
            if smallest := self._smallest_with_loops(level):
                loops = [*((each, 0) for each in tiles[2:-1:2]), *((tiles[-1], each) for each in {0, heads[-1]})]
                ladder += (Choice(smallest.saving._replace(tiles=x, head_groups=y), level) for x, y in loops)
            yield ladder


def fewest_moves(
    off_device: OffDevice,
    orders: Sequence[Sequence[moves.Move]],
    decision: Callable[[OffDevice], Decision],
    budget: int,
) -> tuple[OffDevice, Choice]:
    """The fastest set of offloaded parameters with which the activations' smallest plan fits, and that plan.

    If there is none, it returns all moves with the smallest plan.
    """
    everything = decision(furthest := moves.after(off_device, orders[0]))

    def moved(choice: Choice, order: Sequence[moves.Move]) -> tuple[float, OffDevice, Choice]:
        found = moves.fewest(off_device, order, lambda each: decision(each).estimate(choice).need - budget) or furthest
        return decision(found).estimate(choice).seconds, found, choice

    tried = []
    for ladder in everything.smallest_choices():
        tried += ladder
        best = None
        for choice in filter(everything.fits, ladder):
            if (new := moved(choice, orders[0]))[0] >= (best or [float("inf")])[0]:
                break
            best = new
        if best is not None:
            return min([best, *(moved(best[2], each) for each in orders[1:])], key=lambda each: each[0])[1:]
    return furthest, min(tried, key=lambda each: everything.estimate(each).need)
