"""The passes that overlap collectives, and copies to and from host memory or disk, with computation.

Every choice about collectives follows from their sequence alone, so ranks whose other ops differ still agree.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import collectives, gradients, updates
from tracefit.executors.offload import ops as copies
from tracefit.executors.symbols import Operator
from tracefit.ir import Payload, Tag, in_order, ops_of, rewritten, tag_of


def overlap_collectives(trace: TraceCtx, window: int) -> TraceCtx:
    """Prefetch gathers and await reductions late, with about `window` bytes of each in flight.

    a = wait(gather_a)                gather_b = all_gather(b_shard)
    y = mm(x, a)                ->    a = wait(gather_a)
    gather_b = all_gather(b_shard)    y = mm(x, a)

    Likewise, a reduction is awaited only when a later one needs its share of the window. Neither moves beyond the next
    block.
    """
    inward, outward = [collectives.all_gather], [collectives.reduce_scatter, collectives.all_reduce]
    return rewritten(trace, _overlapped(ops_of(trace), inward, outward, window))


def overlap_copies(trace: TraceCtx, window: int) -> TraceCtx:
    """Start copies from a tier early and await copies to it late, with about `window` bytes of each in flight."""
    inward, outward = [copies.reload, copies.fetch], [copies.offload, gradients.store]
    return rewritten(trace, _overlapped(ops_of(trace), inward, outward, window))


def overlap_updates(trace: TraceCtx, window: int) -> TraceCtx:
    """Prefetch the state that each weight update needs, and await its copy back late. No op that computes moves."""
    return rewritten(trace, _overlapped(ops_of(trace), [updates.fetch_state], [updates.send], window))


def _overlapped(
    ops: Sequence[BoundSymbol], inward: Sequence[Operator], outward: Sequence[Operator], window: int
) -> list[BoundSymbol]:
    return _Outward(outward, window).delay_waits(in_order(list(_started_early(ops, inward, window))))


def _payload(op: BoundSymbol, operators: Sequence[Operator]) -> Payload | None:
    return tag_of(op, Payload) if any(op.sym is each.symbol for each in operators) else None


def _block_numbers(payloads: Iterable[Payload]) -> list[int]:
    runs = itertools.groupby(payloads, lambda payload: payload.block)
    return [number for number, (_, run) in enumerate(runs) for _ in run]


def _started_early(ops: Sequence[BoundSymbol], operators: Sequence[Operator], window: int) -> Iterator[BoundSymbol]:
    moves = [(op, payload) for op in ops if (payload := _payload(op, operators))]
    blocks = _block_numbers(payload for _, payload in moves)
    before = [0, *itertools.accumulate(payload.bytes for _, payload in moves)]
    position = {op.output.name: index for index, (op, _) in enumerate(moves)}
    started = 0
    for op in ops:
        if Tag.WAIT in op.tags and (now := position.get(op.args[0].name)) is not None:
            while started < len(moves) and before[started] - before[now + 1] < window:
                if blocks[started] > blocks[now] + 1:
                    break
                yield moves[started][0]
                started += 1
        if not (Tag.ASYNC in op.tags and op.output.name in position):
            yield op


@dataclass
class _Transfer:
    """An outgoing reduction or copy that has started, and whose wait is being delayed."""

    bytes: int
    block: int
    ops: list[BoundSymbol]  # Its wait, and all that depends on that.


class _Outward:
    """Delays the waits of outgoing reductions or copies, until the window is full or they are two blocks old."""

    def __init__(self, operators: Sequence[Operator], window: int) -> None:
        self._operators, self._window = operators, window
        self._placed: list[BoundSymbol] = []
        self._queue: deque[_Transfer] = deque()
        self._awaiting: dict[str, _Transfer] = {}
        self._block, self._blocks = "", 0

    def delay_waits(self, ops: Iterable[BoundSymbol]) -> list[BoundSymbol]:
        """The ops in their new order: each delayed wait takes along the ops that depend on it."""
        for op in ops:
            if (payload := _payload(op, self._operators)) and op.args[0].name not in self._awaiting:
                self._block, self._blocks = payload.block, self._blocks + (payload.block != self._block)
                for _ in range(len(self._queue)):
                    is_recent = self._queue[0].block >= self._blocks - 1
                    if is_recent and sum(each.bytes for each in self._queue) + payload.bytes <= self._window:
                        break
                    self._finish_oldest()
            self._add(op)
        while self._queue:
            self._finish_oldest()
        return self._placed

    def _add(self, op: BoundSymbol) -> None:
        entry = next((self._awaiting[each.name] for each in op.flat_proxy_args if each.name in self._awaiting), None)
        if entry is not None:
            entry.ops.append(op)
        else:
            self._placed.append(op)
            if payload := _payload(op, self._operators):
                self._queue.append(entry := _Transfer(payload.bytes, self._blocks, []))
        if entry is not None:
            self._awaiting.update((each.name, entry) for each in op.flat_proxy_outs)

    def _finish_oldest(self) -> None:
        entry = self._queue.popleft()
        self._awaiting = {name: each for name, each in self._awaiting.items() if each is not entry}
        for op in entry.ops:
            self._add(op)
