"""Finding the groups of ops that can share a loop over tiles.

An op joins the groups whose results it reads, and a group stays open until another op needs one of them whole. So the
recomputed forward ops of a feed-forward layer share a loop with its backward ops. What only passes a result on, as the
reduction of a weight's gradient does, waits for the loop's end. Collectives and draws keep their order.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from thunder.core.symbol import BoundSymbol

from tracefit.executors.collectives import is_collective
from tracefit.executors.rules.base import Trait, has, rules_of, tensors_of
from tracefit.ir import Tag, Tensor, is_view, must_run
from tracefit.transforms.tiles.cuts import (
    Cut,
    Length,
    Narrowed,
    Role,
    Roles,
    Uncut,
    can_tile,
    first_roles,
    reshaped,
    roles_along,
    rule_for,
    shared_part,
)


@dataclass(eq=False)
class Group:
    """Its `members` are in their order, and `made` has the roles of their results."""

    axis: Length
    members: list[tuple[BoundSymbol, Roles]] = field(default_factory=list)
    made: dict[str, Role] = field(default_factory=dict)
    is_rigid: bool = False  # A tile must be one stretch of rows.

    def add(self, op: BoundSymbol, roles: Roles) -> None:
        self.members.append((op, roles))
        self.made.update(zip((each.name for each in op.flat_proxy_outs), roles.results, strict=True))
        self.is_rigid |= Uncut.ENDS in roles.operands

    def allows(self, part: Narrowed | None) -> bool:
        return part is not None and (part.axis == self.axis or not self.is_rigid)

    def narrow(self, part: Narrowed) -> None:
        """Rows that are independent stay so if a tile takes only some of them."""
        if part.axis == self.axis:
            return

        def moved(roles: Iterable[Role]) -> list[Role]:
            return [Cut(x.dim, x.outer.times(part.outer)) if isinstance(x, Cut) else x for x in roles]

        members, self.members, self.axis = self.members, [], part.axis
        for op, roles in members:
            self.add(op, Roles(*map(moved, roles)))


def grouped(ops: Sequence[BoundSymbol], segments: Sequence[int], weights: Collection[str]) -> list[BoundSymbol | Group]:
    """In an order in which they can run. No group spans two segments."""
    grouping, current = _Grouping(ops, weights), None
    for op, segment in zip(ops, segments, strict=True):
        if segment != current and not is_view(op):
            grouping.close_all()
            current = segment
        grouping.visit(op)
    grouping.close_all()
    return grouping.placed


def is_heavy(op: BoundSymbol) -> bool:
    return rules_of(op).has_workspace or rules_of(op).rows is not None or has(op, Trait.ATTENTION)


class _Grouping:
    def __init__(self, ops: Sequence[BoundSymbol], weights: Collection[str]) -> None:
        self.placed: list[BoundSymbol | Group] = []
        self._weights, self._position = weights, {id(op): at for at, op in enumerate(ops)}
        self._open: dict[str, Group] = {}  # By the names of their results.
        self._waiting: list[BoundSymbol] = []
        self._awaits: dict[str, set[str]] = {}  # For each result of those, the results of open groups that it needs.
        self._last_collective: set[str] = set()  # The same for the last collective that waits.
        self._in_flight = {each.name for op in ops if is_collective(op) for each in op.flat_proxy_outs}

    def close_all(self) -> None:
        while self._open:
            self._close([*self._open])

    def visit(self, op: BoundSymbol) -> None:
        names = [each.name for each in op.flat_proxy_args]
        tiled = [x for x in names if x in self._open and isinstance(self._open[x].made[x], Cut)]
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
        if Tag.VIEW not in op.tags and can_tile(op) and (first := first_roles(op, self._weights)):
            self._add(Group(first[1]), op, first[0])
        else:
            self.placed.append(op)

    def _add(self, group: Group, op: BoundSymbol, roles: Roles) -> None:
        group.add(op, roles)
        self._open |= {each.name: group for each in op.flat_proxy_outs}

    def _cut_of(self, name: str) -> Cut:
        cut = self._open[name].made[name]
        assert isinstance(cut, Cut)
        return cut

    def _join(self, op: BoundSymbol, tiled: Sequence[str]) -> Sequence[str]:
        """Returns the values that it needs whole, if it cannot."""
        group, cut, operands = self._open[tiled[0]], self._cut_of(tiled[0]), tensors_of(op)
        if not can_tile(op) or has(op, Trait.ATTENTION):
            return tiled
        if has(op, Trait.RESHAPE):
            if not (found := reshaped(operands[0], cut, group.axis, op.output)) or not group.allows(found[1]):
                return tiled
            group.narrow(found[1])
            self._add(group, op, Roles([self._cut_of(tiled[0])], [found[0]]))
            return ()

        rule = rule_for(op)
        assert rule is not None
        factors = [(x, own) for x, own in zip(operands, rule.operands, strict=False) if x.name in tiled]
        factor = factors[0][1][cut.dim]
        if others := [x.name for x, own in factors if own[self._cut_of(x.name).dim] != factor]:
            return others
        if others := [name for name in tiled if not self._merge(tiled[0], name)]:
            return others
        roles = roles_along(op, rule, factor, self._cut_of(tiled[0]).outer, self._weights)
        if roles is None or (Uncut.ENDS in roles.operands and not _is_all_of(factors[0][0], cut, group.axis)):
            return tiled
        self._add(group, op, roles)
        return ()

    def _merge(self, name: str, other_name: str) -> bool:
        """Two tensors that an op needs in the same tiles."""
        group, other = self._open[name], self._open[other_name]
        own, theirs = (self._cut_of(name).outer, group.axis), (self._cut_of(other_name).outer, other.axis)
        if group is other:
            return own == theirs
        part, other_part = shared_part(*own, *theirs), shared_part(*theirs, *own)
        if not (part and other_part and group.allows(part) and other.allows(other_part)):
            return False
        group.narrow(part)
        other.narrow(other_part)
        for op, roles in other.members:
            self._add(group, op, roles)
        group.members.sort(key=lambda each: self._position[id(each[0])])
        return True

    def _close(self, names: Iterable[str]) -> None:
        groups = {self._open[name] for name in names}
        self.placed += sorted(groups, key=lambda each: self._position[id(each.members[0][0])])
        self._open = {name: each for name, each in self._open.items() if each not in groups}
        waiting, self._waiting, self._awaits, self._last_collective = self._waiting, [], {}, set()
        for op in waiting:
            self.visit(op)


def _is_all_of(tensor: Tensor, cut: Cut, axis: Length) -> bool:
    return tensor.sizes[cut.dim] == axis.size
