"""Grouping a trace's ops into the regions that are fused.

An op that can be fused waits until another op needs its result. It then takes along the ops that share its tensors. No
other op moves, so collectives, copies and random ops keep their order.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.costs import computes
from tracefit.executors.rules.base import rules_of
from tracefit.executors.rules.elementwise import VIEW
from tracefit.ir import Region, Tag, Tensor, Value, is_symbol, is_view, ops_of, placed_like, rewritten, values_of
from tracefit.transforms.fusion.fuser import Fuser

_LONGEST_WAIT = 4  # In kernels. To wait for longer would hold the inputs.
_MOST_OPS = 64
_MOST_EARLY_USERS = 3  # Each may add a result.
_LEAST_TABLE_OPS = 4


def fuse(trace: TraceCtx, fuser: Fuser) -> TraceCtx:
    """Replace each group of elementwise ops, reductions and their views by one op.

    a = silu(x)           y = mm(h, w)
    y = mm(h, w)    ->    (b,) = TorchCompile0(x, y)
    b = mul(a, y)

    Views, and ops that are tagged as cheap, are repeated in every region that needs them.
    """
    return rewritten(trace, _Grouping(trace, fuser).ops(), f"tracefit's fuse, for {fuser}")


def _elements(value: object) -> int:
    return math.prod(value.shape) if isinstance(value, Tensor) else 0


class _Grouping:
    """The state of one run of `fuse`: which ops are waiting to be fused, and which have been placed.

    Ops are known by their positions in the trace. The trace's return counts as the last of them.
    """

    def __init__(self, trace: TraceCtx, fuser: Fuser) -> None:
        self._ops, self._fuser = trace.bound_symbols, fuser
        self._fusible = {at for at, op in enumerate(ops_of(trace)) if fuser.takes(op)}
        self._views = {at for at in self._fusible if is_view(self._ops[at])}
        self._repeated = self._views | {at for at in self._fusible if {Tag.CHEAP, Tag.RECOMPUTED} <= self._ops[at].tags}
        self._largest = [max(map(_elements, (*x.flat_proxy_args, *x.flat_proxy_outs)), default=0) for x in self._ops]
        self._maker = {each.name: at for at, op in enumerate(self._ops) for each in op.flat_proxy_outs}
        self._symbols = {each.name: each for each in values_of(trace) if is_symbol(each)}
        self._base: dict[str, Tensor] = {}
        self._users: dict[str, list[int]] = defaultdict(list)  # The ops that read each storage, through any view.
        for at, op in enumerate(self._ops):
            if at in self._views:
                self._base |= {each.name: self._storage(op.args[0]) for each in op.flat_proxy_outs}
            else:
                for name in dict.fromkeys(self._storage(each).name for each in op.flat_proxy_args):
                    self._users[name].append(at)

        self._since = {each.name: -1 for each in trace.args}  # The position after which each value is there.
        self._done: set[int] = set()
        self._waiting: dict[int, int] = {}  # The count of kernels at which each began to wait.
        self._placed: list[tuple[int, BoundSymbol]] = []

    def ops(self) -> list[BoundSymbol]:
        """Group the ops, and return the new trace's ops in their order, without the return."""
        kernels = 0
        for at, op in enumerate(self._ops):
            if at in self._done or at in self._repeated:
                continue
            if at == len(self._ops) - 1:
                self._finish(list(self._waiting), at)
            if at in self._fusible:
                self._finish_tables(op, at)
                self._waiting |= {} if at in self._done else {at: kernels}
                self._finish(list(self._waiting) if len(self._waiting) >= _MOST_OPS else [], at)
                continue
            self._finish(self._missing(map(self._storage, op.flat_proxy_args)), at)
            self._place(at, at)
            kernels += computes(op) and rules_of(op) is not VIEW
            while self._waiting and next(iter(self._waiting.values())) < kernels - _LONGEST_WAIT:
                self._finish([next(iter(self._waiting))], at)
        return [op for _, op in sorted(self._placed[:-1], key=lambda each: each[0])]

    def _storage(self, value: Tensor) -> Tensor:
        return self._base.get(value.name, value)

    def _missing(self, values: Iterable[Tensor]) -> list[int]:
        return [self._maker[each.name] for each in values if each.name not in self._since]

    def _with_ancestors(self, roots: Iterable[int], known: Collection[int] = ()) -> set[int] | None:
        """The `roots` and all ops that must still run for them, apart from the `known`. None if one is not fusible."""
        found: set[int] = set()
        pending = list(roots)
        while pending:
            if (at := pending.pop()) in found or at in known:
                continue
            if at not in self._fusible:
                return None
            found.add(at)
            inputs = self._ops[at].flat_proxy_args
            pending += (self._maker[each.name] for each in inputs if each.name in self._base)
            pending += self._missing(
                each for each in inputs if isinstance(each, Tensor) and each.name not in self._base
            )
        return found

    def _finish_tables(self, op: BoundSymbol, at: int) -> None:
        """Give a region of its own to each small but costly input of `op`, such as a table of rotary cosines.

        If it were fused with `op`, the table would be recomputed for each element.
        """
        size = _elements(op.flat_proxy_outs[0])
        for maker in self._missing(x for x in map(self._storage, op.flat_proxy_args) if 1 < 2 * _elements(x) <= size):
            table = (self._with_ancestors([maker]) or set()) - self._views if maker in self._waiting else set()
            if len(table) >= _LEAST_TABLE_OPS and all(2 * self._largest[each] <= size for each in table):
                self._finish([maker], at)

    def _finish(self, roots: Sequence[int], now: int) -> None:
        if not roots:
            return
        members = self._with_ancestors(roots)
        assert members is not None
        pending = sorted(members - self._views, reverse=True)
        while pending:
            for group in self._neighbours(pending.pop(), members):
                new = self._with_ancestors(group, members)
                if new is not None and len(members | new) <= 4 * _MOST_OPS:
                    members |= new
                    pending += sorted(new - self._views, reverse=True)
        self._place_group(sorted(members), now)

    def _neighbours(self, at: int, members: Collection[int]) -> Iterator[list[int]]:
        """The groups of ops that share a tensor with this op, and so could join its region.

        They are the ops that wait already, and later ones if they are the last to read a tensor, which is then not
        stored.
        """
        op = self._ops[at]
        inputs = (each for each in map(self._storage, op.flat_proxy_args) if 2 * _elements(each) >= self._largest[at])
        for tensor in (*op.flat_proxy_outs, *inputs):
            users = [
                x for x in self._users[tensor.name] if not (x in members or x in self._done or x in self._repeated)
            ]
            is_stored = tensor.name in self._since
            users = [x for x in users if not is_stored or 2 * _elements(tensor) >= self._largest[x]]
            yield from ([each] for each in users if each in self._waiting)
            if len(later := [each for each in users if each not in self._waiting]) <= _MOST_EARLY_USERS:
                yield later

    def _place_group(self, members: Sequence[int], now: int) -> None:
        own = [at for at in members if at not in self._repeated]
        self._done.update(own)
        for at in own:
            self._waiting.pop(at, None)
        computing = [at for at in members if at not in self._views]
        ops, first = [self._ops[at] for at in members], min([*own, now])
        tensors = [
            each for op in ops for each in (*op.flat_proxy_args, *op.flat_proxy_outs) if isinstance(each, Tensor)
        ]
        if len(computing) < self._fuser.least_ops or not any(each.torch_dtype.is_floating_point for each in tensors):
            for at in (each for each in computing if each <= now):
                self._place(at, at if at in own else first)
            self._done.difference_update(each for each in own if each > now)
            return

        made = {each.name for op in ops for each in op.flat_proxy_outs}
        inputs = [*{each.name: each for each in tensors if each.name not in made}.values()]
        outputs = [each for at in computing for each in self._ops[at].flat_proxy_outs if self._is_needed(each, at)]
        sizes: list[Any] = [x.expression for op in ops for x in op.flat_proxy_args if isinstance(x, Value)]
        sizes += (size for each in tensors for size in each.sizes if not isinstance(size, int))
        symbols = [self._symbols[name] for name in sorted({x.name for size in sizes for x in size.free_symbols})]
        last = self._ops[(own or computing)[-1]]
        tags = placed_like(last) | {Tag.RECOMPUTED}.intersection(*(self._ops[at].tags for at in computing))
        self._add(self._fuser.bind(Region(symbols, inputs, ops, outputs), tags), first)

    def _is_needed(self, tensor: Tensor, maker: int) -> bool:
        """Whether an op that is still to come needs the region to return this tensor.

        Another region does not need a cheap tensor, because it would recompute it from its inputs.
        """
        users = [each for each in self._users[tensor.name] if each not in self._done]
        if maker in self._repeated:
            return tensor.name not in self._since and any(each not in self._fusible for each in users)
        return any(each not in self._repeated or self._will_repeat(each) for each in users)

    def _will_repeat(self, at: int) -> bool:
        for tensor in self._ops[at].flat_proxy_outs:
            users = [each for each in self._users[tensor.name] if each not in self._done]
            if tensor.name not in self._since and any(x not in self._repeated or self._will_repeat(x) for x in users):
                return True
        return False

    def _place(self, at: int, earliest: int) -> None:
        for each in self._ops[at].flat_proxy_args:
            if each.name not in self._since:  # A view.
                self._place(self._maker[each.name], self._maker[each.name])
        self._done.update([at] if at not in self._repeated else ())
        self._add(self._ops[at], earliest)

    def _add(self, op: BoundSymbol, earliest: int) -> None:
        position = max([earliest, *(self._since[each.name] for each in op.flat_proxy_args)])
        self._since |= dict.fromkeys((each.name for each in op.flat_proxy_outs), position)
        self._placed.append((position, op))
