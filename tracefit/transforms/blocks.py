"""Partitioning a step into the segments that the planner treats one by one: usually the model's blocks.

The size of a run of ops is the number of parameters that it uses. Unlike its ops, those are the same on all ranks,
whatever their batches, so all ranks find the same segments.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from thunder.core.symbol import BoundSymbol

from tracefit.ir import Call, Origin, Tag, origin_of, tag_of

_FEWEST, _MOST = 8, 30  # Parameters: a segment with fewer may grow, and a block with more is split.


class Blocks:
    """Assigns each op of a step to one of `count` segments, which are numbered in forward order.

    `ops` are the ops of a joint trace, and `weights` the names of its parameters.
    """

    def __init__(self, ops: Sequence[BoundSymbol], weights: Collection[str]) -> None:
        forward = [op for op in ops if Tag.BACKWARD not in op.tags]
        self._weights = weights
        self._of_value: dict[str, int] = {}
        self._of_origin: dict[Origin, set[int]] = defaultdict(set)
        runs = list(self._merged(self._split(forward, 0)))
        self.count = max(1, len(runs))
        for index, run in enumerate(runs):
            for op in run:
                if origin := tag_of(op, Origin):  # Without one, it is an op that a pass has put first.
                    self._of_origin[origin].add(index)
                self._of_value.update((each.name, index) for each in op.flat_proxy_outs)
        self._forward_values = set(self._of_value)
        current = self.count - 1
        for op in ops:
            if Tag.BACKWARD in op.tags:
                current = self._of_backward(op, current)
                self._of_value.update((each.name, current) for each in op.flat_proxy_outs)

    def of(self, ops: Sequence[BoundSymbol], is_backward: bool) -> list[int]:
        """The segment of each op of a later trace. An op that a pass has added gets that of the op after it."""
        segments, current = [], 0 if is_backward else self.count - 1
        for op in reversed(ops):
            if op.flat_proxy_outs and Tag.ASYNC not in op.tags and Tag.WAIT not in op.tags:
                current = self._of_value.get(op.flat_proxy_outs[0].name, current)
            segments.append(current)
        return segments[::-1]

    def is_captured_backward(self, op: BoundSymbol) -> bool:
        """Whether `op` computes a value of the joint trace's backward pass, and was not added by a later pass."""
        name = op.flat_proxy_outs[0].name if op.flat_proxy_outs else None
        return name in self._of_value and name not in self._forward_values and not op.tags & {Tag.ASYNC, Tag.WAIT}

    def _of_backward(self, op: BoundSymbol, previous: int) -> int:
        possible = self._of_origin.get(origin_of(op), ())
        if len(possible) > 1:  # Code between the blocks, or a large block that was split.
            read = [self._of_value.get(each.name, previous) for each in op.flat_proxy_args]
            previous = min((each for each in read if each in possible), default=previous)
        return max((each for each in possible if each <= previous), default=min(possible, default=previous))

    def _size(self, ops: Sequence[BoundSymbol]) -> int:
        return len({each.name for op in ops for each in op.flat_proxy_args if each.name in self._weights})

    def _split(self, ops: list[BoundSymbol], depth: int) -> Iterator[tuple[bool, list[BoundSymbol]]]:
        """Group the ops by module call. Each run comes with whether its module is an entry of a list of modules."""
        for call, group in itertools.groupby(ops, lambda op: _call_at(op, depth)):
            run = list(group)
            is_entry = call is not None and call.is_entry
            if call is None:
                yield from ((False, [op]) for op in run)
            elif is_entry and self._size(run) <= _MOST:
                yield True, run
            else:
                yield from self._split(run, depth + 1)

    def _merged(self, runs: Iterator[tuple[bool, list[BoundSymbol]]]) -> Iterator[list[BoundSymbol]]:
        """Join consecutive runs into segments.

        A block is a segment of its own. Any other segment ends when it is large enough and the next run has a
        parameter.
        """
        segment: list[BoundSymbol] = []
        size, is_whole = 0, False
        for is_entry, run in runs:
            own = self._size(run)
            is_block = is_entry and own >= _FEWEST
            if segment and (is_block or is_whole or (own and size >= _FEWEST)):
                yield segment
                segment, size = [], 0
            segment += run
            size, is_whole = size + own, is_block
        if segment:
            yield segment


def _call_at(op: BoundSymbol, depth: int) -> Call | None:
    calls = origin_of(op).calls
    return calls[depth] if depth < len(calls) else None
