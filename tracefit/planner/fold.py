"""Estimating a plan on a shorter trace, which leaves out the middle of each run of equal segments with equal choices.

What the missing segments would have saved, and the gradients that they would have left, are added to the peaks of the
others. That is close where a segment's ops reach only its neighbours. `Fitter` checks its choice on the whole trace.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy
from thunder.core.trace import TraceCtx

from tracefit.executors.codegen import take
from tracefit.ir import Tag, halves, results_of, rewritten, substitute, with_inputs
from tracefit.planner.call import CallSizes
from tracefit.planner.simulate import Timeline
from tracefit.transforms.lower import Joint, Lowered
from tracefit.transforms.plan import Plan

_MOST_PLANS = 16
_REACH = 2  # The number of segments that a prefetch or a transfer in flight can span.
_LEAST_SHARE = 0.2  # To leave out a smaller share of the segments would not pay for the check.


class Estimate(NamedTuple):
    """A plan's estimated memory and time.

    `forward` and `backward` have the budget, in bytes, that each segment needs in that pass, and `need` is that of the
    step.
    """

    forward: list[int]
    backward: list[int]
    need: int
    timeline: Timeline
    stands_for: Mapping[str, str]  # For each value that the timeline lacks, its counterpart in a simulated segment.
    seconds: float
    offloaded: int  # The bytes of activations.


class Folder:
    """Estimates the plans of one joint trace quickly, by leaving repeated segments out of the simulation."""

    def __init__(self, joint: Joint) -> None:
        blocks, (forward, backward) = joint.blocks, halves(joint.trace)
        self._joint, self._blocks = joint, blocks
        self._ops = [*zip(forward + backward, blocks.of(forward, False) + blocks.of(backward, True), strict=True)]
        self._values: list[list[Any]] = [[] for _ in range(blocks.count)]
        self._places: dict[str, tuple[int, int, bool]] = {}  # Its segment, its index there, and whether in backward.
        forms: list[list[Hashable]] = [[] for _ in range(blocks.count)]
        for op, segment in self._ops:
            forms[segment].append(op.sym.name)
            for each in op.flat_proxy_args:
                source, at, is_backward = self._places.get(each.name, (segment, -1, False))
                if source in (segment, segment + (1 if is_backward else -1)):
                    forms[segment].append((source - segment, at))
                else:  # A segment that is read from afar is like no other.
                    forms[segment].append(each.name)
                    forms[source].append(source)
            for each in op.flat_proxy_outs if op.sym is not take.symbol else ():
                self._places[each.name] = segment, len(self._values[segment]), Tag.BACKWARD in op.tags
                self._values[segment].append(each)
                forms[segment].append((getattr(each, "sizes", None), getattr(each, "torch_dtype", None)))
        self._weights: list[list[str]] = [[] for _ in range(blocks.count)]  # The parameters that each reads.
        names = {
            joint.trace.args[x.position].name: x.name
            for x in joint.context.parameters.values()
            if x.position is not None
        }
        for op, segment in self._ops:
            self._weights[segment] += (names[each.name] for each in op.flat_proxy_args if each.name in names)
        numbers: dict[Hashable, int] = {}
        self._kinds = [numbers.setdefault(tuple(each), len(numbers)) for each in forms]
        self._lowered = functools.lru_cache(_MOST_PLANS)(self._lower)

    def estimate(self, plan: Plan, call: CallSizes, whole: Callable[[], Timeline], may_fold: bool) -> Estimate:
        """Estimate a plan for one call.

        It uses the exact timeline from `whole` unless it `may_fold` and enough segments can be left out.
        """
        gaps, shorter = self._lowered(plan) if may_fold else ([], None)
        timeline = whole() if shorter is None else Timeline(shorter, call)
        count, turn = self._blocks.count, len(timeline.forward_ops)
        segments = self._blocks.of(timeline.forward_ops, False)
        segments += [count + each for each in self._blocks.of(timeline.backward_ops, True)] + [2 * count]
        if timeline.backward_ops:  # Its first op only takes what is saved, while the outputs are still there.
            segments[turn] = count - 1
        peaks = numpy.zeros(2 * count + 1, numpy.int64)
        numpy.maximum.at(peaks, segments, timeline.live)
        forward, backward, end = peaks[:count], peaks[count:-1], peaks[-1:]
        held, outputs = timeline.held_output_bytes, results_of(self._joint.trace)["outputs"]
        durations = numpy.bincount(segments, timeline.durations())
        seconds, offloaded = durations.sum(), sum(size for _, size in timeline.offloaded.values())
        lasting = [each for each in timeline.storages if each.last == len(segments) - 1]
        for gap in gaps:
            like = gap.start - 1
            made = [x for x in timeline.storages if segments[x.first] == like and x.last >= turn]
            kept, saved = sum(x.bytes for x in made), sum(x.bytes for x in made if x.last > turn)
            left = sum(x.bytes for x in lasting if segments[x.first] == count + like)
            forward[gap], backward[gap] = forward[like], backward[like]
            passed = (numpy.arange(count) - like).clip(0, len(gap))  # Those of the gap, up to each segment.
            forward += kept * passed
            backward += saved * passed + left * (len(gap) - passed)
            end += left * len(gap)
            seconds += len(gap) * durations[like:-1:count].sum()
            offloaded += len(gap) * sum(size for at, (_, size) in timeline.offloaded.items() if segments[at] == like)
            lost = (x for x in outputs if self._places.get(getattr(x, "name", ""), [-1])[0] in gap)
            held += sum(map(timeline.sizes.bytes, lost))
        need = timeline.need_for(int(peaks.max()), held)
        forward, backward = ((each + (each > 0) * (need - peaks.max())).tolist() for each in (forward, backward))
        pairs = (zip(self._values[each], self._values[gap.start - 1], strict=True) for gap in gaps for each in gap)
        stands_for = {x.name: y.name for x, y in itertools.chain(*pairs)}
        return Estimate(forward, backward, need, timeline, stands_for, float(seconds), offloaded)

    def _lower(self, plan: Plan) -> tuple[list[range], Lowered | None]:
        if sum(map(len, gaps := self._gaps(plan))) < _LEAST_SHARE * self._blocks.count:
            return [], None
        shorter = copy.copy(self._joint)
        shorter.trace = self._without(gaps)
        return gaps, Lowered(shorter, plan)

    def _gaps(self, plan: Plan) -> list[range]:
        keys: list[set[Hashable]] = [{kind} for kind in self._kinds]
        for index, names in enumerate((plan.recomputed, plan.kept_gathered, dict(plan.offloaded))):
            for segment, at, _ in map(self._places.__getitem__, self._places.keys() & names):
                keys[segment].add((index, at))
        for key, weights in zip(keys, self._weights, strict=True):
            key.add(tuple(name in names for names in (*plan.off_device, plan.updated) if names for name in weights))
        ends = itertools.accumulate((len([*run]) for _, run in itertools.groupby(keys)), initial=0)
        return [*filter(None, (range(start + _REACH, end - _REACH) for start, end in itertools.pairwise(ends)))]

    def _without(self, gaps: list[range]) -> TraceCtx:
        """The joint trace without the segments in `gaps`.

        The segments on both sides of a gap read each other's values in the place of those from inside it.
        """
        dropped, new = {each for gap in gaps for each in gap}, dict[str, Any]()
        for gap in gaps:
            for inside, outside, in_backward in (gap[-1], gap.start - 1, False), (gap.start, gap.stop, True):
                pairs = zip(self._values[inside], self._values[outside], strict=True)
                new |= {old.name: like for old, like in pairs if self._places[old.name][2] == in_backward}
        ops = (with_inputs(op, new) for op, segment in self._ops if segment not in dropped)
        lost = dict.fromkeys(each.name for segment in dropped for each in self._values[segment])
        return rewritten(self._joint.trace, ops, results=substitute(results_of(self._joint.trace), lost))
