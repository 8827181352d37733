"""The planner's model of a segment of the step: what recomputing some of its ops saves, and what it costs.

The graph is a networkx DiGraph in the order of the step. An op's node has an `Op` under the key "op", and a storage's
node has its size under "bytes". If it can be offloaded it has the cost of that under "offload", and 0 there means that
it must be. The seconds under "link" add to that cost as far as the segment's computing does not hide them, which it
can for the share of its time under the graph's "idle". Edges run from storages to the ops that read them, and from ops
to what they make.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx


class Variant(NamedTuple):
    """One implementation of an op: its extra seconds over the first, its scratch, and its results' bytes."""

    cost: float
    scratch: int
    results: Mapping[Hashable, int]


@dataclass(frozen=True)
class Op:
    """An op in the planner's graph. `cost` is the seconds that recomputing it takes."""

    segment: int
    is_backward: bool
    cost: float = 0.0
    scratch: int = 0  # Bytes that it needs only while it runs.
    overwrites: tuple[Hashable, ...] = ()  # Inputs that can hold its result, if nothing reads them later.
    recomputed: bool | None = None  # None leaves the choice to the planner.
    variants: tuple[Variant, ...] = ()  # If it has several. A segment's ops all take the same index.


class Outcome(NamedTuple):
    """One strategy for a segment: the seconds that it adds, the bytes that it saves for backward, and its peaks."""

    cost: float
    saved: int
    forward_peak: int
    backward_peak: int
    repeated: int  # The forward ops that run again, as a bit mask.
    kept: int  # The forward ops whose results are saved.
    moved: tuple[int, ...] = ()  # The saved storages that the planner sends to a tier.
    movable: tuple[int, ...] = ()  # The storages that it could still send, in the order in which they are made.
    variant: int = 0


class _Access(NamedTuple):
    """The storages that one op reads, writes and may overwrite, by their numbers in the segment, and its scratch."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scratch: int
    overwrites: tuple[int, ...]


def bits(mask: int) -> Iterator[int]:
    """The indices of the bits that are set in `mask`, lowest first."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class Segment:
    """The forward and backward ops of one part of the step, usually a block, in a form that is quick to evaluate.

    Forward ops go by their indices, and sets of them are bit masks. `free` has those that the planner may save or
    recompute. Storages that other segments read are never recomputed: saving them is what ends a chain of
    recomputation.
    """

    def __init__(self, graph: nx.DiGraph, nodes: Sequence[Hashable], variant: int = 0) -> None:
        ops: dict[Hashable, Op] = {node: graph.nodes[node]["op"] for node in nodes}
        self.variants = {node: min(variant, len(op.variants) - 1) for node, op in ops.items() if op.variants}
        variants = {node: ops[node].variants[index] for node, index in self.variants.items()}
        resized = {storage: size for each in variants.values() for storage, size in each.results.items()}
        self._variant, self._variant_cost = variant, sum(each.cost for each in variants.values())
        count = 0 if variant else max((len(op.variants) for op in ops.values()), default=0)
        self.in_each_variant = [self, *(Segment(graph, nodes, other) for other in range(1, count))]
        self.forward = [node for node in nodes if not ops[node].is_backward]
        number: dict[Hashable, int] = {}

        def numbered(storages: Iterable[Hashable]) -> tuple[int, ...]:
            return tuple(number.setdefault(storage, len(number)) for storage in storages)

        def step(node: Hashable) -> _Access:
            scratch, overwrites = variants.get(node, ops[node]).scratch, ops[node].overwrites
            return _Access(numbered(graph.pred[node]), numbered(graph.succ[node]), scratch, numbered(overwrites))

        self._forward = tuple(map(step, self.forward))
        forward_count = len(number)
        self._backward = tuple(step(node) for node in nodes if ops[node].is_backward)
        self._bytes = tuple(resized.get(storage, graph.nodes[storage]["bytes"]) for storage in number)
        self._costs = tuple(ops[node].cost for node in self.forward)

        self.storages = list(number)
        self._offload = tuple(graph.nodes[storage].get("offload") for storage in self.storages[:forward_count])
        self._link = tuple(graph.nodes[storage].get("link", 0) for storage in self.storages[:forward_count])
        self._hidden = graph.graph.get("idle", 0) * sum(self._costs)
        self._routed = frozenset(index for index, cost in enumerate(self._offload) if cost == 0)

        leaving = {index for storage, index in number.items() if not ops.keys() >= graph.succ[storage].keys()}
        unread = {index for storage, index in number.items() if not graph.succ[storage]}
        made = {each: index for index, op in enumerate(self._forward) for each in op.outputs}
        self._outputs = frozenset(leaving & made.keys())
        self._gradients = frozenset(each for op in self._backward for each in op.outputs) & (leaving | unread)
        self._forward_count = forward_count

        choices = [ops[node].recomputed for node in self.forward]
        makers = {
            each: 1 << index for each, index in made.items() if each not in leaving and choices[index] is not False
        }
        self._needs, self._backward_needs = (
            [sum({makers.get(each, 0) for each in op.inputs}) for op in steps]
            for steps in (self._forward, self._backward)
        )
        self.free = sum({mask for mask in makers.values() if choices[mask.bit_length() - 1] is None})
        self.size = len(nodes)
        # Equal for repeated blocks. The first and the last differ from the others in their backward passes only.
        self.forward_key = self._forward, self._bytes[:forward_count], tuple(choices), self.free, self._routed
        self.key = self.forward_key, self._backward, self._bytes, self._outputs, self._gradients, self._offload

    def bytes_of(self, op: int) -> int:
        """The total size of the results of the forward op with this index."""
        return sum(self._bytes[each] for each in self._forward[op].outputs)

    def cost_of(self, op: int) -> float:
        """The seconds that recomputing the forward op with this index takes."""
        return self._costs[op]

    def made_from(self, op: int) -> int:
        """The mask of the recomputable ops whose results this forward op reads."""
        return self._needs[op]

    def evaluate(self, keep: int, moved: tuple[int, ...] = ()) -> Outcome:
        """The outcome of saving the ops in the mask `keep`, and offloading the storages in `moved`.

        Any other op is recomputed just before the backward pass first needs it.
        """
        keep &= self.free
        steps: list[_Access] = []
        repeated = kept = 0
        for op, needs in zip(self._backward, self._backward_needs, strict=True):
            batch = 0
            while needs := needs & ~(repeated | batch):
                kept |= needs & keep
                new, needs = needs & ~keep, 0
                batch |= new
                for index in bits(new):
                    needs |= self._needs[index]
            if batch:
                steps += [self._forward[index] for index in bits(batch)]
                repeated |= batch
            steps.append(op)

        if self._routed or moved:
            steps = list(_with_reloads(steps, {*self._routed, *moved}))
        live = set(self._gradients)
        backward_peak = self._peak(steps, live)
        live = {each for each in live if each < self._forward_count}
        saved = sum(self._bytes[each] for each in live)
        forward_peak = self._peak(self._forward, live | self._outputs)
        cost = sum(self._costs[index] for index in bits(repeated)) + sum(self._offload[each] for each in moved)
        one_direction = sum(self._link[each] for each in moved) / 2  # The backward pass takes about twice as long.
        cost += max(0, one_direction - self._hidden) + max(0, one_direction - 2 * self._hidden)
        movable = tuple(sorted(each for each in live if self._offload[each]))
        return Outcome(
            cost + self._variant_cost, saved, forward_peak, backward_peak, repeated, kept, moved, movable, self._variant
        )

    def _peak(self, steps: Sequence[_Access], live: set[int]) -> int:
        """The peak bytes during `steps`.

        It walks back from what is `live` after them, and leaves in that set what is live before them.
        """
        sizes = self._bytes
        peak = total = sum(sizes[each] for each in live)
        for inputs, outputs, extra, overwrites in reversed(steps):
            for each in overwrites:
                if each not in live:
                    extra -= sizes[each]
                    break
            for each in inputs:
                if each not in live:
                    live.add(each)
                    total += sizes[each]
            for each in outputs:
                extra += sizes[each]
                if each in live:
                    live.remove(each)
                    total -= sizes[each]
            if total + extra > peak:
                peak = total + extra
        return peak


def _with_reloads(steps: Iterable[_Access], away: set[int]) -> Iterator[_Access]:
    for step in steps:
        if back := away.intersection(step.inputs):
            yield _Access((), tuple(back), 0, ())
        away.difference_update(step.inputs, step.outputs)
        yield step


def segments_of(graph: nx.DiGraph) -> list[Segment]:
    """Split the planner's graph into its segments, in the order of the forward pass."""
    nodes: dict[int, list[Hashable]] = {}
    for node, op in graph.nodes(data="op"):
        if op is not None:
            nodes.setdefault(op.segment, []).append(node)
    return [Segment(graph, nodes.get(index, [])) for index in range(max(nodes, default=0) + 1)]
