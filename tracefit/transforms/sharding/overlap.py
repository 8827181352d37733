"""Letting collectives run beside computation.

Every choice here follows from the sequence of collectives alone, so ranks whose other ops differ still agree.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import collectives
from tracefit.ir import Cargo, Tag, in_order, ops_of, rewritten, tag_of
from tracefit.transforms.sharding.bucket import weight_gathers


def overlap_collectives(trace: TraceCtx, window: int) -> TraceCtx:
    """Keep about `window` bytes of gathers in flight, and as many of reductions, but never beyond the next block.

    a = wait(gather_a)                gather_b = all_gather(b_shard)
    y = mm(x, a)                ->    a = wait(gather_a)
    gather_b = all_gather(b_shard)    y = mm(x, a)

    Likewise, a reduction is awaited only when a later one needs its room.
    """
    ops = in_order(list(_gathers_early(ops_of(trace), window)))
    return rewritten(trace, "tracefit's overlap_collectives", _Reductions(window).put_off(ops))


def _block_numbers(cargoes: Iterable[Cargo]) -> list[int]:
    runs = itertools.groupby(cargoes, lambda cargo: cargo.block)
    return [number for number, (_, run) in enumerate(runs) for _ in run]


def _gathers_early(ops: Sequence[BoundSymbol], window: int) -> Iterator[BoundSymbol]:
    gathers = list(weight_gathers(ops))
    blocks = _block_numbers(cargo for _, cargo in gathers)
    before = [0, *itertools.accumulate(cargo.bytes for _, cargo in gathers)]
    position = {op.output.name: index for index, (op, _) in enumerate(gathers)}
    started = 0
    for op in ops:
        if Tag.WAIT in op.tags and (now := position.get(op.args[0].name)) is not None:
            while started < len(gathers) and before[started] - before[now + 1] < window:
                if blocks[started] > blocks[now] + 1:
                    break
                yield gathers[started][0]
                started += 1
        if not (Tag.ASYNC in op.tags and op.output.name in position):
            yield op


@dataclass
class _InFlight:
    bytes: int
    block: int
    ops: list[BoundSymbol]  # Its wait, and all that depends on that.


class _Reductions:
    def __init__(self, window: int) -> None:
        self._window = window
        self._placed: list[BoundSymbol] = []
        self._queue: deque[_InFlight] = deque()
        self._awaiting: dict[str, _InFlight] = {}
        self._block, self._blocks = "", 0

    def put_off(self, ops: Iterable[BoundSymbol]) -> list[BoundSymbol]:
        for op in ops:
            if (cargo := _reduced(op)) and op.args[0].name not in self._awaiting:
                self._block, self._blocks = cargo.block, self._blocks + (cargo.block != self._block)
                for _ in range(len(self._queue)):
                    is_recent = self._queue[0].block >= self._blocks - 1
                    if is_recent and sum(each.bytes for each in self._queue) + cargo.bytes <= self._window:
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
            if cargo := _reduced(op):
                self._queue.append(entry := _InFlight(cargo.bytes, self._blocks, []))
        if entry is not None:
            self._awaiting.update((each.name, entry) for each in op.flat_proxy_outs)

    def _finish_oldest(self) -> None:
        entry = self._queue.popleft()
        self._awaiting = {name: each for name, each in self._awaiting.items() if each is not entry}
        for op in entry.ops:
            self._add(op)


def _reduced(op: BoundSymbol) -> Cargo | None:
    return tag_of(op, Cargo) if Tag.ASYNC in op.tags and op.sym is not collectives.all_gather.symbol else None
