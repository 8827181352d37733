"""Finding the groups of ops that can share a loop over tiles.

An op joins the groups whose results it reads, and a group stays open until another op needs one of them whole. So the
recomputed forward ops of a feed-forward layer share a loop with its backward ops. An op that only passes a result on,
as the reduction of a weight's gradient does, waits for the loop's end. Collectives and random ops keep their order.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from thunder.core.symbol import BoundSymbol

from tracefit.executors.collectives import is_collective
from tracefit.executors.rules.base import Trait, has, rules_of, tensors_of
from tracefit.executors.rules.sharding import rule_of
from tracefit.ir import Tag, is_view, must_run
from tracefit.transforms.spmd.placement import GroupEnds, Length, Placement, Shard, narrowed, reshaped
from tracefit.transforms.spmd.strategy import Strategy, strategy_for
from tracefit.transforms.tiles.strategies import can_tile, first_strategy, suits_tiles


@dataclass(eq=False)
class Group:
    """The ops that share a loop over an axis, in their order. `made` has the placements of their results."""

    axis: Length
    members: list[tuple[BoundSymbol, Strategy]] = field(default_factory=list)
    made: dict[str, Placement] = field(default_factory=dict)
    is_rigid: bool = False  # It has a grouped matmul, so a tile must be one range of rows.

    def add(self, op: BoundSymbol, strategy: Strategy) -> None:
        """Make an op the last member."""
        self.members.append((op, strategy))
        self.made.update(zip((each.name for each in op.flat_proxy_outs), strategy.results, strict=True))
        self.is_rigid |= any(isinstance(each, GroupEnds) for each in strategy.operands)

    def allows(self, part: Shard | None) -> bool:
        """Whether the group's axis can be narrowed to that of `part`."""
        return part is not None and (part.axis == self.axis or not self.is_rigid)

    def narrow(self, shard: Shard, part: Shard) -> None:
        """Loop over only a factor of the axis, by which `shard` becomes `part`. Independent rows stay so."""
        if part.axis == self.axis or (before := part.outer.over(shard.outer)) is None:
            return

        def moved(placements: Iterable[Placement]) -> list[Placement]:
            return [Shard(x.dim, part.axis, x.outer.times(before)) if isinstance(x, Shard) else x for x in placements]

        members, self.members, self.axis = self.members, [], part.axis
        for op, strategy in members:
            self.add(op, Strategy(*map(moved, strategy)))


def grouped(ops: Sequence[BoundSymbol], segments: Sequence[int], weights: Collection[str]) -> list[BoundSymbol | Group]:
    """The ops as groups and as single ops, in an order in which they can run. No group spans two segments."""
    grouping, current = _Grouping(ops, weights), None
    for op, segment in zip(ops, segments, strict=True):
        if segment != current and not is_view(op):
            grouping.close_all()
            current = segment
        grouping.visit(op)
    grouping.close_all()
    return grouping.placed


def is_heavy(op: BoundSymbol) -> bool:
    """Whether `op` is a matmul, a convolution or attention."""
    return rules_of(op).has_workspace or has(op, Trait.ATTENTION) or getattr(rule_of(op), "is_matmul", False)


class _Grouping:
    """The state of one run of `grouped`: the open groups, the ops that wait for them, and the `placed` result."""

    def __init__(self, ops: Sequence[BoundSymbol], weights: Collection[str]) -> None:
        self.placed: list[BoundSymbol | Group] = []
        self._weights, self._position = weights, {id(op): at for at, op in enumerate(ops)}
        self._open: dict[str, Group] = {}  # By the names of their results.
        self._waiting: list[BoundSymbol] = []
        self._awaits: dict[str, set[str]] = {}  # For each result of those, the results of open groups that it needs.
        self._last_collective: set[str] = set()  # The same for the last collective that waits.
        self._in_flight = {each.name for op in ops if is_collective(op) for each in op.flat_proxy_outs}

    def close_all(self) -> None:
        """Place all open groups, and the ops that wait for them."""
        while self._open:
            self._close([*self._open])

    def visit(self, op: BoundSymbol) -> None:
        """Take the next op: it joins or starts a group, waits for one, or is placed after the groups that it needs."""
        names = [each.name for each in op.flat_proxy_args]
        tiled = [x for x in names if x in self._open and isinstance(self._open[x].made[x], Shard)]
        later = {x for name in names if name not in tiled for x in self._awaits.get(name, {name} & self._open.keys())}
        is_ordered = is_collective(op) or (Tag.WAIT in op.tags and names[0] in self._in_flight)
        later |= self._last_collective if is_ordered else set()
        is_move = bool(op.tags & {Tag.ASYNC, Tag.WAIT})
        if (later or tiled) and not must_run(op) and (is_move or not (tiled or is_heavy(op))):
            self._waiting.append(op)
            self._awaits |= {each.name: later.union(tiled) for each in op.flat_proxy_outs}
            self._last_collective = later.union(tiled) if is_ordered else self._last_collective
        elif obstacles := later or (self._join(op, tiled) if tiled else ()):
            self._close(obstacles)
            self.visit(op)
        elif not tiled:
            self._start(op)

    def _start(self, op: BoundSymbol) -> None:
        if Tag.VIEW not in op.tags and can_tile(op) and (first := first_strategy(op, self._weights)):
            self._add(Group(first[1]), op, first[0])
        else:
            self.placed.append(op)

    def _add(self, group: Group, op: BoundSymbol, strategy: Strategy) -> None:
        group.add(op, strategy)
        self._open |= {each.name: group for each in op.flat_proxy_outs}

    def _shard_of(self, name: str) -> Shard:
        shard = self._open[name].made[name]
        assert isinstance(shard, Shard)
        return shard

    def _join(self, op: BoundSymbol, tiled: Sequence[str]) -> Sequence[str]:
        """Add an op to the group of its `tiled` operands. If it cannot join, return those that it needs whole."""
        group, shard, operands = self._open[tiled[0]], self._shard_of(tiled[0]), [x.name for x in tensors_of(op)]
        if not can_tile(op) or has(op, Trait.ATTENTION):
            return tiled
        if has(op, Trait.RESHAPE):
            if not (found := reshaped(shard, op.args[0], op.output)) or not group.allows(found[0]):
                return tiled
            group.narrow(shard, found[0])
        elif rule := rule_of(op):
            pairs = zip(operands, rule.operands, strict=True)
            factors = [(name, own[self._shard_of(name).dim]) for name, own in pairs if name in tiled]
            others = [name for name, factor in factors if factor != factors[0][1]]
            if others := others or [name for name in tiled if not self._merge(tiled[0], name)]:
                return others
        strategy = strategy_for(op, operands.index(tiled[0]), self._shard_of(tiled[0]))
        if strategy is None or not suits_tiles(op, strategy, self._weights):
            return tiled
        if any(
            name in tiled and x != self._shard_of(name) for name, x in zip(operands, strategy.operands, strict=True)
        ):
            return tiled
        self._add(group, op, strategy)
        return ()

    def _merge(self, name: str, other_name: str) -> bool:
        """Unite the groups of two tensors that an op needs in the same tiles, if they share a part of their axes."""
        group, other = self._open[name], self._open[other_name]
        own, theirs = self._shard_of(name), self._shard_of(other_name)
        if group is other:
            return own.outer == theirs.outer
        if not ((part := narrowed(own, theirs)) and group.allows(part) and other.allows(part)):
            return False
        group.narrow(own, part)
        other.narrow(theirs, part)
        for op, strategy in other.members:
            self._add(group, op, strategy)
        group.members.sort(key=lambda each: self._position[id(each[0])])
        return True

    def _close(self, names: Iterable[str]) -> None:
        groups = {self._open[name] for name in names}
        self.placed += sorted(groups, key=lambda each: self._position[id(each.members[0][0])])
        self._open = {name: each for name, each in self._open.items() if each not in groups}
        waiting, self._waiting, self._awaits, self._last_collective = self._waiting, [], {}, set()
        for op in waiting:
            self.visit(op)
